"""`ufunc.at` as a function, for the ufuncs whose gradients need the array before and after."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.operators.define.registration import composite
from opswitch.operators.primitives.elementwise import numpy_astype
from opswitch.operators.primitives.indexing import (
    ARRAY,
    Key,
    numpy_gather,
    numpy_write,
)
from opswitch.registry.samples import Sample
from opswitch.storage import DENSE, Tensor
from opswitch.storage.tensors import stype

COMBINING = (np.maximum, np.minimum, np.multiply)
_ROWS = np.array([-1, 0, -1])


@composite(
    Sample((4, 5), (3, 5), _ROWS, key=(ARRAY,), function=np.maximum),
    Sample((4,), (3,), _ROWS, key=(ARRAY,), function=np.multiply),
)
def _combined(
    target: Tensor, value: Tensor, *indices: Tensor, key: Key, function: Callable[..., Any]
) -> Tensor:
    """A copy of `target` after `function.at`."""
    result = numpy_astype(target)
    numpy_write(result, value, *indices, key=key, function=function)
    return result


combined = _combined


@combined.gradient
def _combined_gradient(
    dy: Tensor, y: Tensor, target: Tensor, value: Tensor, *indices: Tensor, key: Key, function: Any
) -> Any:
    """Equal candidates for a maximum or a minimum share its gradient, the target's own included."""
    target, value = (x if stype(x) is DENSE else numpy_astype(x) for x in (target, value))
    value, nothing = value.astype(y.dtype, copy=False), [None] * len(indices)

    def of_all(ufunc: np.ufunc, first: Tensor, others: Tensor) -> Tensor:
        first = first.astype(y.dtype, copy=False)
        return combined(first, others, *indices, key=key, function=ufunc)

    def at_places(array: Tensor) -> Tensor:
        return numpy_gather(array, *indices, key=key)

    if function is np.add:
        return dy, at_places(dy), *nothing
    if function is not np.multiply:
        kept, hits = target == y, value == at_places(y)
        share = dy / np.maximum(of_all(np.add, kept, hits), 1)
        return np.where(kept, share, 0), np.where(hits, at_places(share), 0), *nothing
    # Dividing the product by each factor would fail at zeros.
    factors = [np.where(each == 0, 1, each) for each in (target, value)]
    zeros, product = of_all(np.add, target == 0, value == 0), dy * of_all(np.multiply, *factors)
    to_value = np.where(at_places(zeros) == (value == 0), at_places(product) / factors[1], 0)
    return np.where(zeros == (target == 0), product / factors[0], 0), to_value, *nothing
