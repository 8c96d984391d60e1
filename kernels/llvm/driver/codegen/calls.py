"""The driver of a graph's launches. It is the same for all graphs, whose orders it reads."""

from typing import Any

from llvmlite import ir

from opswitch.kernels.llvm.ir.builder import BIT, INT64, POINTER, Builder, Value
from opswitch.kernels.llvm.ir.tasks import data_of
from opswitch.kernels.llvm.jit.variant import ENTRY
from opswitch.runtime.native import ORDER_LENGTH, Order


def generate() -> Any:
    """`run(orders, words, threads)` returns 0, or the last field of the call that has failed."""
    module, kind = ir.Module("calls"), ir.FunctionType(INT64, [POINTER, POINTER, INT64])
    b = Builder(ir.Function(module, kind, ENTRY))
    orders, words, threads = b.function.args
    place = b.variable(orders)

    def word(at: Value) -> Value:
        return b.offset(words, at, INT64)

    with b.repeating(lambda: BIT(1)):
        order, first, second, third, last = (
            b.load(b.offset(place.get(), at, INT64), typ=INT64) for at in range(ORDER_LENGTH)
        )
        place.set(b.offset(place.get(), ORDER_LENGTH, INT64))
        with b.if_then(b.icmp_signed("==", order, INT64(Order.STOP.value))):
            b.ret(INT64(0))
        with b.if_then(b.icmp_signed("==", order, INT64(Order.ADD.value))):
            b.store(b.add(*(b.load(word(at), typ=INT64) for at in (second, third))), word(first))
        with b.if_then(b.icmp_signed("==", order, INT64(Order.LOCATE.value))):
            b.store(data_of(b, word(first), 0, INT64), word(first))
        with b.if_then(b.icmp_signed(">=", order, INT64(Order.CALL.value))):
            team = b.select(b.icmp_signed("==", order, INT64(Order.CALL.value)), INT64(1), threads)
            status = b.call(b.inttoptr(first, kind.as_pointer()), [word(second), word(third), team])
            with b.if_then(b.icmp_signed("!=", status, INT64(0)), likely=False):
                b.ret(last)
    b.unreachable()
    return module
