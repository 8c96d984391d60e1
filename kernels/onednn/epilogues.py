"""A layer on oneDNN, and then its epilogue as a loop over the result, for tuning to time."""

from collections.abc import Callable
from typing import Any

import attrs

from opswitch.dispatch.operator import definition_of
from opswitch.dispatch.settings import current_flags
from opswitch.kernels.llvm.loops.kernel import prepare
from opswitch.kernels.onednn.kernel import adapted
from opswitch.operators.define.checks import not_float32
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_layers import Layer, layer_loop
from opswitch.registry import backends
from opswitch.registry.records import BUILT_IN_PRIORITY, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array
from opswitch.storage.layout import row_major
from opswitch.storage.spec import spec_in_order


@layer_loop.fcompute(
    name="onednn_layer_loop",
    backend="onednn",
    priority=BUILT_IN_PRIORITY - 3,
    prepared=True,
    unless=lambda *specs, layer, **_: (
        backends.why_not("llvm", current_flags()) or not_float32(*specs[: layer.inputs])
    ),
)
def _layer_then_loop(*specs: Any, layer: Layer, program: Loop) -> Prepared:
    op, count = definition_of(layer.op), layer.inputs
    if not (kernel := next((each for each in op.kernels if each.backend == "onednn"), None)):
        raise Unsupported(f"has no {op.name}")
    result: Any = op.shape_rule and op.shape_rule(*specs[:count], **layer.attrs)
    if program.dtypes([result, *specs[count:]])[program.outputs[0]] != result.dtype:
        raise Unsupported("the loop cannot work in place")

    def with_loop(first: Prepared) -> Prepared:
        order = first.orders[0] if first.orders else row_major(result.ndim)
        last = prepare(program, [spec_in_order(result, order), *specs[count:]])

        def run(*arrays: Array) -> None:
            first.run(*arrays[:count], arrays[-1])
            last.run(arrays[-1], *arrays[count:])

        def bind(*arrays: Array) -> Callable[[], object]:
            assert first.bind is not None
            layer = first.bind(*arrays[:count], arrays[-1])
            return lambda: (layer(), last.run(arrays[-1], *arrays[count:]))

        return attrs.evolve(first, run=run, bind=first.bind and bind, tolerates=None)

    return adapted(kernel.function(*specs[:count], **layer.attrs), with_loop)
