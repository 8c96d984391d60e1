"""Running a region by its driver."""

import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

import attrs
import numpy as np
from cffi import FFI

from opswitch.kernels.llvm.jit.launch import out_of_memory
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.machine import compiled
from opswitch.kernels.llvm.jit.registration import Listing, llvm_kernel
from opswitch.kernels.llvm.jit.variant import Driver, Failure, Layout
from opswitch.operators.fused.script import Script
from opswitch.operators.primitives.control import Abandoned, region
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import DispatchError
from opswitch.runtime.locks import lazy
from opswitch.storage import Array, Spec
from opswitch.storage.spec import has_layout
from opswitch.storage.tensors import spec_of

# What a signal's handler has raised. Only the main thread runs those, and it takes this at once.
_raised: list[BaseException] = []


@cache
def _poll() -> tuple[int, object]:
    """A function that does nothing. Python runs the handlers of signals as it enters it."""
    ffi = FFI()
    callback: Any = ffi.callback(
        "int64_t(void)", lambda: 0, 1, lambda _, error, __: _raised.append(error)
    )
    return int(ffi.cast("intptr_t", callback)), callback


def _layout(spec: Spec) -> Layout:
    steps = enumerate(zip(spec.shape, spec.strides, strict=True))
    units = [at for at, (length, step) in steps if length != 1 and step == spec.dtype.itemsize]
    return Layout(spec.is_contiguous(), None if spec.is_contiguous() or not units else units[-1])


def _overlap(arrays: Sequence[Array], written: Sequence[int], outputs: int) -> bool:
    """Whether one that changes may share memory with another. The `outputs` are the last."""
    changed = *written, *range(len(arrays) - outputs, len(arrays))
    pairs = ((arrays[at], x) for at in changed for other, x in enumerate(arrays) if other != at)
    return any(np.may_share_memory(*pair) for pair in pairs)


class _Run:
    def __init__(self, script: Script, specs: Sequence[Spec]) -> None:
        self._constants, self._specs = script.constants, specs
        given = [*specs, *map(spec_of, script.constants)]
        self.driver = Driver(script.code, tuple(map(_layout, given)), len(script.integers))
        strides = [step for spec in given if not spec.is_contiguous() for step in spec.strides]
        self._table = [*script.integers, *strides]

    @lazy
    def _code(self) -> tuple[Any, list[bytes]]:
        """The machine, and its table for other threads and for the main one."""
        tables = [[*llvm().runtime, poll, *self._table] for poll in (0, _poll()[0])]
        return compiled(self.driver), [struct.pack(f"{len(x)}q", *x) for x in tables]

    @lazy
    def _uncut(self) -> Driver:
        return self.driver._replace(code=attrs.evolve(self.driver.code, strips=None))

    def __call__(self, *given: Any) -> None:
        *inputs, outputs = given
        arrays = [*map(np.asarray, inputs), *self._constants, *outputs]
        if not all(map(has_layout, arrays, self._specs)):
            raise DispatchError(f"the driver was prepared for {', '.join(map(repr, self._specs))}")
        machine, tables = self._code
        if (strips := self.driver.code.strips) and _overlap(arrays, strips.written, len(outputs)):
            machine = compiled(self._uncut)
        table = tables[is_main := threading.current_thread() is threading.main_thread()]
        objects = struct.pack(f"{len(arrays)}P", *map(id, arrays))
        status = machine.function(table, objects, llvm().threads())
        if is_main and _raised:
            raise _raised.pop()
        if status == Failure.NO_MEMORY:
            out_of_memory()
        if status:
            raise Abandoned


def _has_no_script(*_: Spec, body: Any, script: Script | None) -> str | None:
    return None if script else "not all of its steps can be generated"


@llvm_kernel(region, unless=_has_no_script, slower=None, cost=None)
def _driver(*specs: Spec, body: Any, script: Script) -> Prepared:
    run = _Run(script, specs)
    return Prepared(run, implementation=llvm().code_path, code=Listing(run.driver))
