"""Activation, LeakyReLU, exp, square, tanh and elemwise_add.

A function of one input is a multiplication by a scalar with post-ops. Unlike the eltwise primitive,
that one can read its input a second time at no cost, which is how relu and exp get back the NaN
that oneDNN drops.
"""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.kernels.onednn.activations import ALGORITHMS, Chain, activation_chain
from opswitch.kernels.onednn.costs import pass_cost
from opswitch.kernels.onednn.declarations import Arg, C
from opswitch.kernels.onednn.kernel import launch, onednn_kernel, smaller_than
from opswitch.kernels.onednn.memory import strided
from opswitch.kernels.onednn.operands import fixed, read, written
from opswitch.kernels.onednn.primitive import Descriptor, PostOp, eltwise_post_op, post_op_role
from opswitch.operators.arrays import unary
from opswitch.operators.arrays.binary import elemwise_add
from opswitch.operators.define import checks
from opswitch.operators.nn.activation import (
    activation,
    backward_activation,
    backward_leaky_relu,
    fixed_slope,
    leaky_relu,
    slopes_shape,
)
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Spec

_SAMPLE_SIZE = 64


def _elementwise(
    data: Spec, chain: Chain, scale: float = 1.0, never_below_input: bool = False
) -> Prepared:
    """`chain(data * scale)`. If that is `never_below_input`, a maximum with it restores NaN."""
    flat, order = strided((data.size,)), data.order
    source = read(0, data, order)
    post_ops = list(chain.post_ops)
    operands: dict[int, Any] = {
        Arg.SRC: source,
        Arg.SRC_1: fixed(np.array([scale], np.float32)),
        Arg.DST: written(order),
    }
    if never_below_input:
        operands[post_op_role(len(post_ops))] = source._replace(desc=flat)
        post_ops.append(PostOp("binary", (C.binary_max, flat)))
    descriptor = Descriptor("binary", C.binary_mul, flat, strided((1,)), flat, post_ops=post_ops)
    guarded: Sequence[int] = () if chain.exact_specials or never_below_input else (0,)
    return attrs.evolve(launch(descriptor, operands, order, guarded), overwrites=0)


def _handing_on_faint_results(kind: str, data: Spec, prepared: Prepared) -> Prepared:
    """A sample of the array must reach outside the range in which the results are faint."""
    if (faint := ALGORITHMS[kind].faint) is None:
        return prepared
    (low, high), compute = faint, prepared.run
    step = data.size // _SAMPLE_SIZE | 1

    def run(array: Array, *others: Array | None) -> None:
        # The first element nearly always settles it, for less than a sample costs.
        if low < array.item(0) < high:
            sample = array.flat[::step]
            if low < sample.min() and sample.max() < high and sample.any():
                raise Unsupported("the results are so small that its rounding would swamp them")
        compute(array, *others)

    return attrs.evolve(prepared, run=run, bind=None)


@onednn_kernel(activation)
def _activation(data: Spec, *, act_type: str) -> Prepared:
    prepared = _elementwise(data, activation_chain(act_type), never_below_input=act_type == "relu")
    return _handing_on_faint_results(act_type, data, prepared)


@onednn_kernel(leaky_relu)
def _leaky_relu(data: Spec, gamma: Spec | None, *, act_type: str, **slopes: float) -> Prepared:
    if gamma is not None:
        return _prelu(data, gamma)
    chain = activation_chain(act_type, fixed_slope(act_type, **slopes))
    return _handing_on_faint_results(act_type, data, _elementwise(data, chain))


def _prelu(data: Spec, gamma: Spec) -> Prepared:
    if not 1 <= data.ndim <= 5:
        raise Unsupported(f"takes 1 to 5 dimensions, not {data.ndim}")
    order, shape = data.order, slopes_shape(data.shape, gamma.shape)
    layout, slopes = strided(data.shape, order), strided(shape, order)
    if data.ndim > 2 and math.prod(shape) == shape[1] > 1:
        # oneDNN takes the wrong slopes if the channels lie between two spatial axes in memory.
        # So whatever lies outside them counts as the batch.
        batch = math.prod(data.shape[axis] for axis in order[: order.index(1)])
        layout = strided((batch, shape[1], data.size // batch // shape[1]))
        slopes = strided((1, shape[1], 1))
    descriptor = Descriptor("prelu_forward", C.forward_inference, layout, slopes, layout)
    operands: dict[int, Any] = {
        Arg.SRC: read(0, data, order),
        Arg.WEIGHTS: read(1, gamma, order if gamma.ndim == data.ndim else None),
        Arg.DST: written(order),
    }
    return launch(descriptor, operands, order, needs_moderate=(0, 1))


@onednn_kernel(unary.exp, fcompute=True, slower=smaller_than(1 << 16))
def _exp(data: Spec) -> Prepared:
    # oneDNN's exp gives 0 below 2e-38. The square of exp(x / 2) reaches every subnormal.
    chain = Chain([eltwise_post_op(C.eltwise_exp), eltwise_post_op(C.eltwise_square)])
    return _elementwise(data, chain, scale=0.5, never_below_input=True)


@onednn_kernel(unary.square, fcompute=True, slower=smaller_than(3 << 18))
def _square(data: Spec) -> Prepared:
    return _elementwise(data, Chain([eltwise_post_op(C.eltwise_square)]))


@onednn_kernel(unary.tanh, fcompute=True, slower=smaller_than(3 << 18))
def _tanh(data: Spec) -> Prepared:
    return _elementwise(data, activation_chain("tanh"))


def _derivative(kind: str, specs: Sequence[Spec], known: int, alpha: float = 0.0) -> Prepared:
    """`known` is the position of the input from which the derivative follows."""
    row = ALGORITHMS[kind]
    algorithm, role = (row.from_output, Arg.DST) if row.from_output else (row.forward, Arg.SRC)
    alpha = alpha if row.alpha is None else row.alpha
    # The forward pass's layout is the one that the next gradient wants.
    flat, order = strided((specs[known].size,)), specs[known].order
    forward = Descriptor("eltwise_forward", C.forward_training, algorithm, flat, flat, alpha, 0)
    descriptor = Descriptor("eltwise_backward", algorithm, flat, flat, flat, alpha, 0, forward)
    operands = {
        Arg.DIFF_DST: read(0, specs[0], order),
        role: read(known, specs[known], order),
        Arg.DIFF_SRC: written(order),
    }
    return launch(descriptor, operands, order, (known,) if role is Arg.SRC else ())


@onednn_kernel(backward_activation)
def _backward_activation(
    out_grad: Spec, output: Spec, data: Spec | None, *, act_type: str
) -> Prepared:
    if ALGORITHMS[act_type].from_output:
        return _derivative(act_type, (out_grad, output), known=1)
    assert data is not None
    return _derivative(act_type, (out_grad, output, data), known=2)


@onednn_kernel(backward_leaky_relu)
def _backward_leaky_relu(
    out_grad: Spec, data: Spec, gamma: None, *, act_type: str, **slopes: float
) -> Prepared:
    prepared = _derivative(act_type, (out_grad, data), 1, fixed_slope(act_type, **slopes))

    @checks.quiet
    def run(dy: Array, x: Array, _: None, out: tuple[Array]) -> None:
        (result,) = out
        prepared.run(dy, x, result)
        if (scale := ALGORITHMS[act_type].scale) != 1:
            result *= scale

    return attrs.evolve(prepared, run=run, bind=None)


@onednn_kernel(elemwise_add, slower=smaller_than(1 << 17), cost=pass_cost)
def _add(lhs: Spec, rhs: Spec) -> Prepared:
    # Of two layouts, the one that is not C order is a convolution's, and the next one wants it too.
    order = rhs.order if lhs.is_contiguous() and rhs.is_contiguous(rhs.order) else lhs.order
    flat = strided((lhs.size,))
    operands = {
        Arg.SRC: read(0, lhs, order),
        Arg.SRC_1: read(1, rhs, order),
        Arg.DST: written(order),
    }
    prepared = launch(Descriptor("binary", C.binary_add, flat, flat, flat), operands, order)
    return attrs.evolve(prepared, overwrites=0)
