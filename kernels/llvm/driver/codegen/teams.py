"""Sharing one fused loop of a driver between threads."""

from collections.abc import Callable
from itertools import count
from typing import Any

from llvmlite import ir

from opswitch.kernels.llvm.driver.codegen import views
from opswitch.kernels.llvm.driver.codegen.nests import Nest, Work
from opswitch.kernels.llvm.driver.codegen.views import View, value
from opswitch.kernels.llvm.ir.builder import BYTE, INT32, INT64, POINTER, VOID, Builder, Value
from opswitch.kernels.llvm.ir.tasks import call_on_threads, call_runtime
from opswitch.kernels.llvm.jit.variant import Field

# Elements times arrays and instructions, from which a team repays waking it.
_THREADED_FROM = 150_000
#: A strip, and a thread's part of the vector axis, start at a multiple of this.
GRAIN = 64
_MOST_THREADS = 64
# What the threads share, as int64s: from `_TAKEN` on a byte for each part, and then the operands.
_TABLE, _PARTS, _FAILED, _TAKEN, _OPERANDS = 0, 1, 2, 3, 3 + _MOST_THREADS // 8


def shared_axis(work: Work) -> int | None:
    """The outermost along which results do not depend on each other, if one is long enough."""
    vector, reduced = work.vector_axis(), work.program.axes
    axes = [at for at, n in enumerate(work.shape) if at not in reduced and type(n) is not int]
    return min(axes, key=lambda axis: axis == vector, default=None)


def in_team(
    b: Builder, work: Work, table: Value, threads: Value, fail_if: Callable[[Value], None]
) -> None:
    """Each thread takes the part that it had in the last pass, and then any that is left."""
    operands: list[Value] = []
    _with_operands(work, operands.append)
    size = views.multiply(b, views.product(b, work.shape), work.weight + work.accesses)
    is_large = b.icmp_signed(">=", value(size), INT64(_THREADED_FROM))
    parts = b.select(is_large, b.smaller(threads, INT64(_MOST_THREADS)), INT64(1))
    shared = b.slot(ir.ArrayType(INT64, _OPERANDS + len(operands)))
    for at, each in enumerate([table, parts, *[INT64(0)] * (_OPERANDS - _FAILED), *operands]):
        b.store(each, b.offset(shared, at, INT64))
    call_on_threads(b, table, _worker(b.module, work), shared, parts)
    fail_if(b.icmp_signed("!=", b.load(b.offset(shared, _FAILED, INT64), typ=INT64), INT64(0)))


def _with_operands(work: Work, convert: Callable[[Value], Value]) -> Work:
    def each_of(integers: Any) -> list[Any]:
        return [each if type(each) is int else convert(each) for each in integers]

    def view_of(view: View) -> View:
        return view._replace(
            pointer=convert(view.pointer), shape=each_of(view.shape), strides=each_of(view.strides)
        )

    return work._replace(
        shape=each_of(work.shape),
        sources=[*map(view_of, work.sources)],
        sinks=[(number, view_of(view)) for number, view in work.sinks],
    )


def _worker(module: Value, work: Work) -> Value:
    function = ir.Function(module, ir.FunctionType(VOID, [POINTER]), module.get_unique_name("work"))
    function.linkage = "internal"
    function.attributes.add("noinline")
    b, (shared,), places = Builder(function), function.args, count(_OPERANDS)

    def field(at: int, kind: Any = INT64) -> Value:
        return b.load(b.offset(shared, at, INT64), typ=kind)

    def fail_if(condition: Value) -> None:
        with b.if_then(condition, likely=False):
            b.store(INT64(1), b.offset(shared, _FAILED, INT64))
            b.ret_void()

    def own_number() -> list[Value]:
        return [b.zext(call_runtime(b, field(_TABLE, POINTER), Field.THREAD_NUMBER, INT32), INT64)]

    work, parts = _with_operands(work, lambda each: field(next(places), each.type)), field(_PARTS)
    (first,) = b.either(b.icmp_signed(">", parts, INT64(1)), own_number, lambda: [INT64(0)])
    with b.counting(first, b.add(first, parts)) as turn:
        flag = b.offset(b.offset(shared, _TAKEN, INT64), part := b.urem(turn, parts))
        with b.if_then(
            b.icmp_unsigned("==", b.atomic_rmw("xchg", flag, BYTE(1), "monotonic"), BYTE(0))
        ):
            Nest(b, _part_of(b, work, part, parts), fail_if).emit()
    b.ret_void()
    return function


def _part_of(b: Builder, work: Work, part: Value, parts: Value) -> Work:
    axis = shared_axis(work)
    assert axis is not None
    length, grain = work.shape[axis], INT64(GRAIN if axis == work.vector_axis() else 1)
    unit = b.mul(parts, grain)
    each = b.mul(b.udiv(b.add(length, b.sub(unit, INT64(1))), unit), grain)
    start = b.smaller(b.mul(part, each), length)

    def shifted(view: View, strides: list[Any]) -> View:
        return views.moved(b, view, views.multiply(b, start, strides[axis]))

    return work._replace(
        shape=[
            b.smaller(each, b.sub(length, start)) if at == axis else n
            for at, n in enumerate(work.shape)
        ],
        sources=[*map(shifted, work.sources, work.source_strides())],
        sinks=[(number, shifted(view, work.strides_of(view))) for number, view in work.sinks],
    )
