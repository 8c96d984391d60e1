"""Fusing element-wise steps, reductions and writes into loops that can be generated."""
