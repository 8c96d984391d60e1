"""Kernels that LLVM generates at run time.

Only `ir`, `jit.compiler` and the modules named `codegen` import llvmlite.
"""
