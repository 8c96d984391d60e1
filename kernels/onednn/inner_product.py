"""FullyConnected."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from attrs import evolve

from opswitch.kernels.onednn.costs import matrix_cost
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.gradients import Output, bias_gradient, separately
from opswitch.kernels.onednn.kernel import (
    launch,
    onednn_kernel,
    other_implementations,
    require_short_sums,
    require_size,
)
from opswitch.kernels.onednn.memory import MemoryDesc, any_layout, strided
from opswitch.kernels.onednn.operands import Operand, packed, read, written
from opswitch.kernels.onednn.primitive import Descriptor, PostOp
from opswitch.operators.define.backward import layer_output_count
from opswitch.operators.nn.fully_connected import (
    backward_fully_connected,
    fully_connected,
    split_features,
)
from opswitch.registry.records import Prepared
from opswitch.storage import Spec
from opswitch.storage.layout import row_major


def prepare_inner_product(
    data: Spec,
    weight: Spec,
    bias: Spec | None,
    flatten: bool,
    post_ops: Sequence[PostOp] = (),
    extra: Mapping[int, Operand] | None = None,
) -> Prepared:
    leading, features = split_features(data.shape, flatten)
    rows, hidden = math.prod(leading), weight.shape[0]
    require_size((rows, hidden))
    require_short_sums(rows, features, hidden)
    plain, order = strided(weight.shape, weight.order), row_major(len(leading) + 1)
    describe = partial(
        Descriptor,
        "inner_product_forward",
        C.forward_inference,
        strided((rows, features)),
        # Packing takes longer than one product, so only a constant is worth it.
        any_layout(weight.shape) if weight.constant else plain,
        bias and strided((hidden,)),
        strided((rows, hidden)),
        post_ops=post_ops,
    )

    def prepare(descriptor: Descriptor) -> Prepared:
        operands = {
            Arg.SRC: read(0, data),
            Arg.WEIGHTS: packed(1, weight, plain, weight.order, descriptor.memory(Arg.WEIGHTS)),
            Arg.DST: written(order),
            **(extra or {}),
        }
        if bias:
            operands[Arg.BIAS] = read(2, bias)
        return launch(descriptor, operands, order)

    return evolve(prepare(describe()), candidates=partial(other_implementations, describe, prepare))


@onednn_kernel(fully_connected, cost=matrix_cost)
def _fully_connected(
    data: Spec, weight: Spec, bias: Spec | None, *, flatten: bool, **_: Any
) -> Prepared:
    return prepare_inner_product(data, weight, bias, flatten)


def _product(lhs: Operand, rhs: Operand, layouts: Sequence[MemoryDesc], result: Spec) -> Output:
    left, right, product = layouts
    descriptor, order = Descriptor("matmul", left, right, None, product), row_major(result.ndim)
    operands = {Arg.SRC: lhs, Arg.WEIGHTS: rhs, Arg.DST: written(order)}
    return Output(lambda: launch(descriptor, operands, order).run, order, descriptor.implementation)


@onednn_kernel(backward_fully_connected)
def _backward_fully_connected(
    out_grad: Spec, data: Spec, weight: Spec, bias: Spec | None, **attrs: Any
) -> Prepared:
    hidden, features = weight.shape
    rows = out_grad.size // hidden
    require_short_sums(rows, hidden, features)
    require_short_sums(hidden, rows, features)
    inputs, weights = strided((rows, features)), strided(weight.shape, weight.order)
    dy, w = read(0, out_grad), packed(2, weight, weights, weight.order, weights)
    transposed = strided((hidden, rows), (1, 0))
    outputs = [
        _product(dy, w, (strided((rows, hidden)), weights, inputs), data),
        _product(dy, read(1, data), (transposed, inputs, strided(weight.shape)), weight),
        bias_gradient(axis=-1, ndim=bias.ndim if bias else 1),
    ]
    return separately(outputs[: layer_output_count(attrs, 3 + bool(bias))])
