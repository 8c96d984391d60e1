"""What the generated kernels of all operators share: their registration and their listing."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.machine import load_compiler
from opswitch.kernels.llvm.jit.variant import Compilable
from opswitch.registry import table
from opswitch.registry.costs import PER_ELEMENT, PER_PRODUCT, Cost, Work
from opswitch.registry.modes import FCOMPUTE
from opswitch.registry.records import BUILT_IN_PRIORITY, Kernel, Prepared
from opswitch.runtime.errors import DispatchError
from opswitch.runtime.native import Launched
from opswitch.storage import Array, Spec
from opswitch.storage.spec import has_layout
from opswitch.storage.tensors import spec_of

Prepare = Callable[..., Prepared]


# In microseconds.
_CALL, _COMPILING = 0.6, 35_000


def _only_in_graphs(*_: Any, **__: Any) -> str:
    return "compiling pays only in a graph, which prefers it where its estimate is the lowest"


def too_few(count: int, least: int, unit: str = "elements") -> str | None:
    """The objection to a call that is too small to repay compiling."""
    return f"compiling does not pay below {least} {unit}" if count < least else None


def loop_cost(work: Work) -> Cost:
    """One pass, however many steps it takes on the way."""
    return Cost(_CALL + PER_ELEMENT * work.elements, compiling=_COMPILING)


def layer_cost(work: Work, speed: float = 1) -> Cost:
    """Only constant weights are packed ahead. Packing on each call costs more than it saves."""
    run = _CALL + PER_PRODUCT * work.products / speed if work.weights else math.inf
    return Cost(run, compiling=_COMPILING)


def llvm_kernel(op: Operator[..., Any], **options: Any) -> Callable[[Prepare], Prepare]:
    """Register a function from Specs and attributes to `Prepared` as the generated kernel.

    By default it comes after oneDNN and MKL, runs only where it is preferred, and costs as a loop.
    """
    usual = {"name": f"llvm_{op.__name__.lstrip('_')}", "priority": BUILT_IN_PRIORITY - 2}
    options = {**usual, "slower": _only_in_graphs, "cost": loop_cost, **options}

    def register(kernel: Prepare) -> Prepare:
        record = Kernel(function=kernel, mode=FCOMPUTE, backend="llvm", prepared=True, **options)
        table.add_kernel(definition_of(op), record)
        return kernel

    return register


def of_launches(
    specs: Sequence[Spec | None],
    launches: Sequence[tuple[Launch, Callable[[Sequence[Array]], Sequence[Array]]]],
    lasting: bool = True,
    **fields: Any,
) -> Prepared:
    """A kernel on arrays with exactly these `specs`, of which the last is the output's.

    Each launch comes with a function from those arrays to its own, which are `lasting` if they can
    be used again.
    """
    layouts = [spec and (spec.shape, spec.strides, spec.dtype) for spec in specs]

    def checked(given: Sequence[Any]) -> list[Any]:
        arrays: list[Any] = [each if each is None else np.asarray(each) for each in given]
        for array, layout, spec in zip(arrays, layouts, specs, strict=True):
            if (
                spec
                and (array.shape, array.strides, array.dtype) != layout
                and not has_layout(array, spec)
            ):
                raise DispatchError(f"the kernel was prepared for {spec!r}, got {spec_of(array)!r}")
        return arrays

    def run(*given: Any) -> None:
        arrays = checked(given)
        for launch, select in launches:
            launch(select(arrays))

    def launched(*given: Any) -> list[Launched]:
        return [launch.on(select(given)) for launch, select in launches]

    result: Any = specs[-1]
    return Prepared(
        run,
        implementation=llvm().code_path,
        orders=[result.order],
        launches=launched if lasting else None,
        code=Listing(launches[0][0].variant),
        **fields,
    )


class Listing(NamedTuple):
    variant: Compilable

    def ir(self) -> str:
        return str(load_compiler().listing(self.variant, False))

    def assembly(self) -> str:
        return str(load_compiler().listing(self.variant, True))
