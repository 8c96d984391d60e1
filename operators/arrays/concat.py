"""Concat."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Annotated, Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.arrays.reshaping import expand_dims, reshape
from opswitch.operators.define import backward, checks
from opswitch.operators.define.backward import Parts
from opswitch.operators.define.checks import with_axis
from opswitch.operators.define.registration import built_in, call_of, composite
from opswitch.operators.primitives.joining import concat_shape, numpy_concatenate
from opswitch.registry.facts import Int8, largest_input
from opswitch.registry.hints import Must
from opswitch.registry.modes import FALLBACK, FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidOption, Unsupported
from opswitch.storage import CSR, Array, Spec, Tensor


@built_in(
    name="Concat", as_primitive=lambda *_, dim, num_args: call_of(numpy_concatenate, axis=dim)
)
def concat(*data: Tensor, dim: int = 1, num_args: int | None = None) -> Tensor:
    """Join arrays along the axis `dim`."""
    return np.concatenate(data, axis=dim)


def _sparse_rule(query: StorageQuery) -> StorageAnswer:
    stacks_rows = set(query.stypes) == {CSR} and query.attrs["dim"] in (0, -2)
    return (FCOMPUTE_EX, CSR) if stacks_rows else FALLBACK


@concat.int8_form
def _concat_in_int8(_: Array | None, *data: Int8, dim: int, num_args: int | None) -> Int8:
    if data[0].values.ndim < 2 or dim % data[0].values.ndim != 1:
        raise Unsupported("it does not join channels")
    if len({each.values.dtype for each in data}) > 1:
        raise Unsupported("it joins signed and unsigned values")
    values, steps = zip(*data, strict=True)
    return Int8(concat(*values), np.concatenate(steps))


concat.infer_shape(concat_shape)
concat.infer_bound(largest_input)
concat.infer_storage(onednn_rule(sparse=_sparse_rule))
concat.add_samples(
    Sample((2, 3, 4, 2), (2, 17, 4, 2)),
    Sample((1, 3), (2, 3), (4, 3), dim=0),
    Sample(Uniform((2, 5), stype=CSR), Uniform((4, 5), stype=CSR), dim=0),
)


@backward.operator_for(concat, lambda attrs, input_count: input_count - 1)
def backward_concat(out_grad: Array, *data: Array, **attrs: Any) -> Parts:
    """`out_grad` cut along `dim` into pieces with the shapes of `data`."""
    dim = attrs["dim"]
    cuts = list(accumulate(each.shape[dim] for each in data[:-1]))
    return [partial(np.copy, piece) for piece in np.split(out_grad, cuts, dim)]


@backward_concat.infer_shape
def _backward_shape(out_grad: Spec, *data: Spec, **attrs: Any) -> list[Spec]:
    backward.check_out_grad(out_grad, concat_shape(*data, **attrs))
    return [Spec(each.shape, out_grad.dtype) for each in data]


@concat.gradient
def _gradient(
    dy: Tensor, y: Tensor, *data: Tensor, wanted: Sequence[bool] = (), **attrs: Any
) -> tuple[Tensor, ...]:
    return backward.only_wanted(backward_concat, wanted or [True] * len(data), dy, *data, **attrs)


@backward_concat.gradient
def _joined_again(
    dy: Any, y: Any, out_grad: Tensor, *data: Tensor, dim: int, **_: Any
) -> list[Any]:
    pairs = zip(dy, data, strict=True)
    parts = [np.zeros(x.shape, out_grad.dtype) if part is None else part for part, x in pairs]
    return [concat(*parts, dim=dim), *[None] * len(data)]


backward_concat.infer_storage(onednn_rule())
backward_concat.add_samples(
    Sample((2, 20, 4, 2), (2, 3, 4, 2), (2, 17, 4, 2)), Sample((3, 4), (1, 4), (2, 4), dim=0)
)

PartCount = Annotated[int, Must("from 1 to 2**16", lambda n: 0 < n <= 2**16)]


@operator(name="SliceChannel", num_outputs=lambda attrs, _: attrs["num_outputs"], returns_view=True)
def slice_channel(
    data: Tensor, *, num_outputs: PartCount, axis: int = 1, squeeze_axis: bool = False
) -> tuple[Tensor, ...]:
    """Views of `num_outputs` equal parts along `axis`. `squeeze_axis` drops it if it is then 1."""
    parts = np.split(data, num_outputs, axis)
    return tuple(part.squeeze(axis) if squeeze_axis else part for part in parts)


@slice_channel.infer_shape
def _slice_channel_shape(
    data: Spec, *, num_outputs: int, axis: int, squeeze_axis: bool
) -> tuple[Spec, ...]:
    length = data.shape[checks.axis("axis", axis, data.ndim)]
    if length % num_outputs or (squeeze_axis and length != num_outputs):
        raise InvalidOption(
            f"attribute 'num_outputs' must {'equal' if squeeze_axis else 'divide'} the length of "
            f"axis {axis} of 'data', {length}, got {num_outputs}"
        )
    kept = () if squeeze_axis else (length // num_outputs,)
    return (Spec(with_axis(data.shape, axis, *kept), data.dtype),) * num_outputs


@slice_channel.gradient
def _slice_channel_gradient(
    dy: Sequence[Tensor], y: Tensor, data: Tensor, *, axis: int, squeeze_axis: bool, **_: int
) -> tuple[Tensor]:
    if squeeze_axis:
        dy = [reshape(part, shape=with_axis(data.shape, axis, 1)) for part in dy]
    return (concat(*dy, dim=axis),)


slice_channel.add_samples(
    Sample((2, 6, 3), num_outputs=3), Sample((2, 3, 2), num_outputs=2, axis=-1, squeeze_axis=True)
)


@composite(Sample((3, 4), (3, 4), axis=1))
def stack(*data: Tensor, axis: int = 0, num_args: int | None = None) -> Tensor:
    """Join arrays of one shape along a new axis."""
    return concat(*(expand_dims(each, axis=axis) for each in data), dim=axis, num_args=num_args)
