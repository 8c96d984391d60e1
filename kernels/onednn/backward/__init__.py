"""oneDNN kernels of the backward operators."""
