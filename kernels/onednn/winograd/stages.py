"""A kernel made of several primitives, which take a batch in groups of images."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from opswitch.kernels.onednn.declarations import Arg
from opswitch.kernels.onednn.kernel import PRIMITIVE_BYTES, slow_implementation
from opswitch.kernels.onednn.memory import MemoryDesc, strided
from opswitch.kernels.onednn.operands import packed, read
from opswitch.kernels.onednn.primitive import Descriptor, PostOp, Primitive
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.runtime.native import NativeCalls
from opswitch.runtime.pool import CACHE_LINE, Scratch
from opswitch.storage import Array, Order, Shape, Spec
from opswitch.storage.layout import channels_last, row_major

ORDER = channels_last(4)
Call = tuple[Primitive, Sequence[Array]]

_points = Scratch()


class Stages(NamedTuple):
    """`calls(weight, bias, source, result, first, second)` does one group of `images`.

    `first` and `second` are working memory of `room` floats each. `bias` is a list of one or none.
    """

    calls: Callable[[Array, list[Array], Array, Array, Array, Array], list[Call]]
    images: int
    room: int
    implementation: str
    primitives: int


def group_size(batch: int, at_most: int) -> int:
    return max(count for count in range(1, max(at_most, 1) + 1) if batch % count == 0)


def fast_primitive(descriptor: Descriptor, with_bias: bool = False) -> Primitive:
    if slow_implementation(descriptor.implementation):
        raise Unsupported("oneDNN has only a slow implementation for one of the stages")
    roles = [Arg.SRC, Arg.WEIGHTS, Arg.DST, *[Arg.BIAS] * with_bias]
    return Primitive(descriptor, dict.fromkeys(roles))


def transform(
    matrix: Array,
    counts: Shape,
    columns: int,
    orders: tuple[Order | None, Order | None] = (None, None),
    with_bias: bool = False,
    post_ops: Sequence[PostOp] = (),
) -> Primitive:
    """`matrix` times each block of `columns`. The blocks lie in `orders`, before and after."""
    (outputs, inputs), single = matrix.shape, (1,) * len(counts)
    descriptor = Descriptor(
        "matmul",
        strided((*single, outputs, inputs)),
        strided((*counts, inputs, columns), orders[0]),
        strided((*single, 1, columns)) if with_bias else None,
        strided((*counts, outputs, columns), orders[1]),
        post_ops=post_ops,
    )
    return fast_primitive(descriptor, with_bias)


def packer(grouped: Shape, layout: MemoryDesc) -> Callable[[Array], Array]:
    """From transformed weights of the shape `grouped` to the layout of the multiplying stage."""
    spec = Spec(grouped, np.float32)
    pack = packed(0, spec, strided(grouped), row_major(spec.ndim), layout).convert
    return lambda points: pack(np.ascontiguousarray(points, np.float32))


def staged(data: Spec, bias: Spec | None, stages: Stages) -> Prepared:
    source, offsets = read(0, data, ORDER), [read(2, bias)] if bias else []
    half = -(-4 * stages.room // CACHE_LINE) * CACHE_LINE

    def calls(arrays: Sequence[Array], memory: Array) -> list[Call]:
        inputs, outputs = source.convert(arrays[0]), arrays[-1].transpose(ORDER)
        biases = [offset.convert(arrays[2]) for offset in offsets]
        groups = (slice(at, at + stages.images) for at in range(0, len(inputs), stages.images))
        return [
            call
            for group in groups
            for call in stages.calls(
                arrays[1], biases, inputs[group], outputs[group], memory[:half], memory[half:]
            )
        ]

    def run(*arrays: Array) -> None:
        for primitive, arguments in calls(arrays, _points.array(2 * half)):
            primitive(*arguments)

    def bind(*arrays: Array) -> Callable[[], None]:
        latest: tuple[Array, NativeCalls] | None = None

        def bound() -> None:
            nonlocal latest
            memory = _points.array(2 * half)
            if latest is None or latest[0] is not memory:
                latest = (
                    memory,
                    NativeCalls([each.bound(given) for each, given in calls(arrays, memory)]),
                )
            latest[1]()

        return bound

    return Prepared(
        run,
        bind=bind if source.lasting and (not bias or bias.constant) else None,
        implementation=stages.implementation,
        orders=[ORDER],
        # A NaN would spread over its whole row.
        needs_moderate=(0, 1),
        nbytes=stages.primitives * PRIMITIVE_BYTES,
    )
