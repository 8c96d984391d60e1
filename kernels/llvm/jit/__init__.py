"""Compiling a kernel, keeping it on disk, loading it and calling it."""
