"""What the backward kernels share: outputs that may be skipped, and notes from a forward pass."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from opswitch.kernels.onednn.declarations import Arg
from opswitch.kernels.onednn.kernel import PRIMITIVE_BYTES, slow_implementation
from opswitch.kernels.onednn.operands import read
from opswitch.kernels.onednn.primitive import Descriptor, Primitive
from opswitch.operators.define import checks
from opswitch.operators.define.backward import channel_sums
from opswitch.registry.records import Function, Prepared
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Order, Spec
from opswitch.storage.layout import channels_last, row_major


class Output(NamedTuple):
    """`make()` gives `run(*inputs, out)`. It is called when the output is first wanted."""

    make: Callable[[], Function]
    order: Order
    implementation: str | None = None


def separately(outputs: Sequence[Output]) -> Prepared:
    makers = [cache(output.make) for output in outputs]

    def run(*arrays: Any) -> None:
        for make, target in zip(makers, arrays[-1], strict=True):
            if target is not None:
                make()(*arrays[:-1], target)

    names = ", ".join(dict.fromkeys(filter(None, (each.implementation for each in outputs))))
    return Prepared(
        run,
        implementation=names,
        orders=[output.order for output in outputs],
        slower=slow_implementation(names),
        skips_null=True,
        nbytes=PRIMITIVE_BYTES * len(outputs),
    )


def bias_gradient(axis: int, ndim: int = 1) -> Output:
    @checks.quiet
    def run(out_grad: Array, *others: Array) -> None:
        out = others[-1]
        out[...] = channel_sums(out_grad, axis).reshape(out.shape)

    return Output(lambda: run, row_major(ndim))


def after_forward(
    forward: Descriptor, backward: Descriptor, out_grad: Spec, data: Spec, reads_data: bool
) -> Prepared:
    """Operators keep no state between calls, so the forward primitive runs again for its notes."""
    order = channels_last(data.ndim)
    dy_in_order, x_in_order = (read(0, spec, order).convert for spec in (out_grad, data))
    note_bytes = forward.memory(Arg.WORKSPACE).nbytes
    shared = [Arg.WORKSPACE] * bool(note_bytes)
    note = Primitive(forward, dict.fromkeys([Arg.SRC, Arg.DST, *shared]))
    roles = [Arg.DIFF_DST, Arg.DIFF_SRC, *shared] + [Arg.SRC] * reads_data
    differentiate = Primitive(backward, dict.fromkeys(roles))

    def run(dy: Array, x: Array, out: Array) -> None:
        x, notes = x_in_order(x), [recycled_bytes(note_bytes) for _ in shared]
        if notes:
            note(x, recycled_bytes(out_grad.nbytes), *notes)
        differentiate(dy_in_order(dy), out.transpose(order), *notes, *[x] * reads_data)

    name = backward.implementation
    return Prepared(
        run,
        implementation=name,
        orders=[order],
        slower=slow_implementation(name),
        needs_moderate=(0, 1) if reads_data else (1,),
    )
