"""Loops that LLVM generates at run time."""
