"""Kernels on oneDNN, one file per primitive."""
