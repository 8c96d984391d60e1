"""Writes that could change what their own loop has yet to read. Those go through a buffer."""

from collections.abc import Sequence

from opswitch.kernels.llvm.driver.codegen import views
from opswitch.kernels.llvm.driver.codegen.buffers import Buffers
from opswitch.kernels.llvm.driver.codegen.nests import Work
from opswitch.kernels.llvm.driver.codegen.views import Integer, View, is_number, value
from opswitch.kernels.llvm.ir.builder import INT64, Builder, Value


def repeated_sources(work: Work) -> list[int]:
    """Those that a write may reach and that broadcast. A copy of one is cheaper than a buffer."""
    targets = {target for target, _ in work.program.writes}
    owners, others = {work.sources[at].owner for at in targets}, targets | {*work.program.tables()}

    def long_axes(shape: Sequence[Integer]) -> int:
        return sum(not is_number(length, 1) for length in shape)

    return [
        at
        for at, view in enumerate(work.sources)
        if at not in others and view.owner in owners
        if long_axes(view.shape) < long_axes(work.shape)
    ]


def clashes(b: Builder, work: Work, target: View) -> Value | None:
    """Whether this write does, or None if it never can."""
    safe, own = [], work.strides_of(target)
    needed, tables = work.program.needed(x for x, _ in work.sinks), work.program.tables()
    for at, (source, strides) in enumerate(zip(work.sources, work.source_strides(), strict=True)):
        if (
            at not in needed
            or source.owner != target.owner
            or (source is target and at not in tables)
        ):
            continue
        pairs = [(b.ptrtoint(source.pointer, INT64), b.ptrtoint(target.pointer, INT64))]
        pairs += zip(map(value, strides), map(value, own), strict=True)
        is_same = views.all_of(b, (b.icmp_signed("==", *pair) for pair in pairs))
        is_alike = at not in tables and source.dtype.itemsize == target.dtype.itemsize
        is_apart = views.are_apart(b, source, target)
        safe.append(b.or_(is_same, is_apart) if is_alike else is_apart)
    return b.not_(views.all_of(b, safe)) if safe else None


def staged(
    b: Builder, work: Work, target: View, condition: Value, buffers: Buffers, buffer: Value
) -> View:
    """A view that lies in the buffer if the condition holds, and otherwise is the target."""
    itemsize = target.dtype.itemsize
    size = value(views.product(b, [itemsize, *target.shape]))
    pointer = buffers.address(buffer, b.select(condition, size, INT64(0)))
    last = work.vector_axis() - len(work.shape) + len(target.shape)
    pairs = zip(views.packed_strides(b, target.shape, itemsize, last), target.strides, strict=True)
    return target._replace(
        pointer=b.select(condition, pointer, target.pointer),
        strides=[
            x if type(x) is int and is_number(y, x) else b.select(condition, value(x), value(y))
            for x, y in pairs
        ],
        is_contiguous=target.is_contiguous and last in (-1, len(target.shape) - 1),
    )
