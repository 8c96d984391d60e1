"""A kernel's machine code: from this process, from the disk, or else from the compiler."""

from functools import cache, lru_cache
from types import ModuleType
from typing import Any

import numpy as np
from cffi import FFI

from opswitch.dispatch.settings import current_flags
from opswitch.kernels.llvm.jit import disk, keys, linker
from opswitch.kernels.llvm.jit.library import compiling
from opswitch.kernels.llvm.jit.variant import ENTRY, Compilable
from opswitch.runtime.cpu import cpu_flags, cpu_name
from opswitch.runtime.errors import Unsupported

MAX_KERNELS = 256


def load_compiler() -> ModuleType:
    """It imports LLVM and the generator, which only a call that compiles should wait for."""
    with compiling:
        from opswitch.kernels.llvm.jit import compiler
    return compiler


@cache
def _signature() -> tuple[Any, Any]:
    ffi = FFI()
    return ffi, ffi.typeof("int64_t (*)(const char *, const char *, int64_t)")


def as_argument(array: Any) -> Any:
    """An array's memory, as a kernel's function takes it."""
    return _signature()[0].from_buffer(array)


class Machine:
    """A loaded kernel. `function` can be called for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        loaded: tuple[int, object] = linker.load(code, ENTRY) or load_compiler().load(code, ENTRY)
        self.address, self._memory = loaded
        ffi, signature = _signature()
        self.function = ffi.cast(signature, self.address)


@cache
def _cpu() -> str:
    """LLVM is asked only where the system does not list the CPU's features."""
    if not cpu_flags():
        return " ".join(load_compiler().host_cpu())
    # Under an emulator the system describes the real CPU, and NumPy the one that LLVM will see.
    seen = np.show_config("dicts").get("SIMD Extensions", {}).get("found", [])
    return " ".join([cpu_name(), *sorted(cpu_flags()), *seen])


def _object_code(kernel: Compilable) -> bytes:
    key = keys.key_of(kernel, _cpu()) if current_flags().disk_cache else None
    if key and (stored := disk.read(key)):
        return stored
    code: bytes = load_compiler().object_code(kernel)
    if key and keys.is_source_as_imported():
        disk.write(key, code)
    return code


@lru_cache(maxsize=MAX_KERNELS)
def compiled(kernel: Compilable) -> Machine:
    try:
        with compiling:
            return Machine(_object_code(kernel))
    except (ImportError, OSError) as error:
        raise Unsupported(f"llvmlite does not work here: {error}") from None
