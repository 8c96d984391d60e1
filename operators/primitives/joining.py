"""The primitive that joins arrays."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from opswitch.operators.composite import primitive
from opswitch.operators.concat import concat_shape
from opswitch.registry.samples import Sample
from opswitch.storage import Tensor


@primitive(Sample((2, 3), (2, 1), axis=-1), name="_concatenate")
def numpy_concatenate(*arrays: Tensor, axis: int) -> Tensor:
    """`Concat`, with a gradient that is made of views, which a loop reads in place."""
    return np.concatenate(arrays, axis)


numpy_concatenate.infer_shape(lambda *arrays, axis: concat_shape(*arrays, dim=axis, num_args=None))


@numpy_concatenate.gradient
def _gradient(dy: Tensor, y: Tensor, *arrays: Tensor, axis: int) -> Sequence[Tensor]:
    ends = pairwise(accumulate((each.shape[axis] for each in arrays), initial=0))
    return [dy[(*[slice(None)] * (axis % dy.ndim), slice(*each))] for each in ends]
