"""Kernels on MKL."""
