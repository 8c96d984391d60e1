"""The kernels of element-wise loops, reductions, copies and updates."""
