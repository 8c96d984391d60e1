"""Loading MKL."""

import os
import re
from typing import Any

import attrs

from opswitch.kernels import loading
from opswitch.kernels.mkl import declarations
from opswitch.kernels.mkl.declarations import C
from opswitch.registry.backends import Library, Missing, register_probe
from opswitch.storage.errors import Unsupported

ffi = loading.new_ffi()

GENERIC = "generic"


@attrs.frozen
class Mkl(Library):
    lib: Any

    @property
    def tuned(self) -> bool:
        """Whether MKL runs code made for this CPU. On AMD it runs its much slower generic code."""
        return self.code_path != GENERIC


def _open(path: str) -> Mkl | Missing:
    lib = loading.open_library(ffi, path)
    _share_gnu_openmp(lib)
    text = ffi.new("char[256]")
    lib.MKL_Get_Version_String(text, len(text))
    found = re.search(r"Version (\d+)[\d.]*", ffi.string(text).decode())
    if found is None or int(found[1]) < 2024:
        return Missing("MKL is older than version 2024", "pip install --upgrade mkl")
    branch = lib.MKL_CBWR_Get_Auto_Branch()
    code_path = (
        "AVX-512"
        if branch >= C.MKL_CBWR_AVX512
        else "AVX2"
        if branch >= C.MKL_CBWR_AVX2
        else GENERIC
    )
    return Mkl(path, found[0].removeprefix("Version "), code_path, lib.MKL_Get_Max_Threads, lib)


def _share_gnu_openmp(lib: Any) -> None:
    """Run on the threads that oneDNN and PyTorch use. MKL ignores this once it has started."""
    # Without the GNU runtime, MKL falls back on Intel's, which comes with it.
    if loading.open_openmp(os.RTLD_GLOBAL) and not os.environ.get("MKL_THREADING_LAYER"):
        lib.MKL_Set_Threading_Layer(C.MKL_THREADING_GNU)


def _load() -> Mkl | Missing:
    ffi.cdef(declarations.TYPES + declarations.FUNCTIONS, True)
    return loading.load("MKL", "OPSWITCH_MKL_LIBRARY", ("mkl",), "libmkl_rt.so.*", _open)


_probe = loading.Once(_load)
register_probe("mkl", _probe)


def mkl() -> Mkl:
    found = _probe()
    if isinstance(found, Missing):
        raise Unsupported(found.problem)
    return found
