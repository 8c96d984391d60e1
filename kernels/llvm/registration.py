"""What the generated kernels of all operators share: their registration and their listing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.operator import Operator
from opswitch.kernels.llvm import steps
from opswitch.kernels.llvm.library import llvm
from opswitch.kernels.llvm.machine import load_jit
from opswitch.kernels.llvm.variant import Variant
from opswitch.registry.records import BUILT_IN_PRIORITY, Prepared
from opswitch.runtime.errors import DispatchError
from opswitch.runtime.native import NativeCalls
from opswitch.storage import Array, Spec
from opswitch.storage.spec import has_layout
from opswitch.storage.tensors import spec_of

Prepare = Callable[..., Prepared]


def _only_in_networks(*_: Any, **__: Any) -> str:
    return "compiling pays only in a compiled network, which then prefers it"


def llvm_kernel(op: Operator[..., Any], **options: Any) -> Callable[[Prepare], Prepare]:
    """Register a function from Specs and attributes to `Prepared` as the generated kernel.

    By default it comes after oneDNN and MKL, and runs only where it is preferred.
    """
    usual = {"name": f"llvm_{op.__name__.lstrip('_')}", "priority": BUILT_IN_PRIORITY - 2}
    options = {**usual, "slower": _only_in_networks, **options}

    def register(kernel: Prepare) -> Prepare:
        op.fcompute(kernel, backend="llvm", prepared=True, **options)
        return kernel

    return register


def of_launches(
    specs: Sequence[Spec | None],
    launches: Sequence[tuple[steps.Launch, Callable[[Sequence[Array]], Sequence[Array]]]],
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

    def bind(*given: Any) -> NativeCalls:
        arrays = checked(given)
        return NativeCalls([launch.bound(select(arrays)) for launch, select in launches])

    result: Any = specs[-1]
    return Prepared(
        run,
        implementation=llvm().code_path,
        orders=[result.order],
        bind=bind if lasting else None,
        code=Listing(launches[0][0].variant),
        **fields,
    )


class Listing(NamedTuple):
    variant: Variant

    def ir(self) -> str:
        return str(load_jit().listing(self.variant, False))

    def assembly(self) -> str:
        return str(load_jit().listing(self.variant, True))
