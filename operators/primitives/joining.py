"""The primitive that joins arrays."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.registration import primitive
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType
from opswitch.storage import Spec, Tensor


@primitive(Sample((2, 3), (2, 1), axis=-1), name="_concatenate")
def numpy_concatenate(*arrays: Tensor, axis: int) -> Tensor:
    """`numpy.concatenate`. Its gradient is made of views, which a loop reads in place."""
    return np.concatenate(arrays, axis)


def concat_shape(*data: Spec, dim: int, num_args: int | None = None) -> Spec:
    if not data:
        raise InvalidType("input 'data' must be at least one array, got none")
    checks.implied("num_args", num_args, len(data))
    first = data[0]
    axis = checks.axis("dim", dim, first.ndim)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    for position, spec in enumerate(data):
        name = f"data[{position}]"
        checks.rank(name, spec, first.ndim, first.ndim, "like the first")
        checks.shape(
            name, spec, (*before, spec.shape[axis], *after), "like the first but for 'dim'"
        )
    length = sum(spec.shape[axis] for spec in data)
    return Spec((*before, length, *after), np.result_type(*{spec.dtype for spec in data}))


numpy_concatenate.infer_shape(lambda *arrays, axis: concat_shape(*arrays, dim=axis))


@numpy_concatenate.gradient
def _gradient(dy: Tensor, y: Tensor, *arrays: Tensor, axis: int) -> Sequence[Tensor]:
    ends = pairwise(accumulate((each.shape[axis] for each in arrays), initial=0))
    return [dy[(*[slice(None)] * (axis % dy.ndim), slice(*each))] for each in ends]
