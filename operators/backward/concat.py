"""The backward twin of Concat."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.backward import parts
from opswitch.operators.concat import concat, concat_shape
from opswitch.registry.rules import onednn_rule
from opswitch.registry.samples import Sample
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor


@operator(name="_backward_Concat", num_outputs=lambda attrs, input_count: input_count - 1)
def backward_concat(
    out_grad: Tensor, *data: Tensor, dim: int = 1, num_args: int | None = None
) -> tuple[Tensor, ...]:
    """`out_grad` cut along `dim` into pieces with the shapes of `data`."""
    return parts.every_part(_parts(out_grad, *data, dim=dim))


def _parts(out_grad: Array, *data: Array, dim: int, **_: Any) -> parts.Parts:
    cuts = list(accumulate(each.shape[dim] for each in data[:-1]))
    return [partial(np.copy, piece) for piece in np.split(out_grad, cuts, dim)]


@backward_concat.infer_shape
def _shape(out_grad: Spec, *data: Spec, **attrs: Any) -> list[Spec]:
    parts.check_out_grad(out_grad, concat_shape(*data, **attrs))
    return [Spec(each.shape, out_grad.dtype) for each in data]


@concat.gradient
def _gradient(
    dy: Tensor, y: Tensor, *data: Tensor, wanted: Sequence[bool] = (), **attrs: Any
) -> tuple[Tensor, ...]:
    return parts.only_wanted(backward_concat, wanted or [True] * len(data), dy, *data, **attrs)


backward_concat.infer_storage(onednn_rule())
parts.skip_unwanted(backward_concat, _parts)
backward_concat.add_samples(
    Sample((2, 20, 4, 2), (2, 3, 4, 2), (2, 17, 4, 2)), Sample((3, 4), (1, 4), (2, 4), dim=0)
)
