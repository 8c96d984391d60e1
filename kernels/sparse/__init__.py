"""Kernels that keep sparse data sparse."""
