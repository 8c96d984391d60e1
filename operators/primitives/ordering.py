"""Selecting by rank."""

from typing import Any

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Array, Spec, Tensor

# With fewer elements, sorting them all takes less time than the extra calls.
_WORTH_SELECTING = 4096


@built_in(Sample((3, 5), k=2), Sample((4, 3), k=4, axis=0, largest=False))
def _top_positions(data: Tensor, *, k: int, axis: int = -1, largest: bool = True) -> Tensor:
    """The positions of the `k` largest or smallest values, in order. Of equals, the first wins."""
    rows = np.moveaxis(data, axis, -1)
    is_few = k > 0 and rows.size >= _WORTH_SELECTING and rows.shape[-1] >= 4 * k
    if is_few and not np.isnan(rows.max()):
        chosen = _chosen(rows, k, largest)
        order = np.take_along_axis(
            chosen, _order(np.take_along_axis(rows, chosen, -1), largest), -1
        )
    else:
        order = _order(rows, largest)[..., :k]
    return np.moveaxis(order, -1, axis).astype(np.int64)


def _order(rows: Array, largest: bool) -> Array:
    order: Array = (rows[..., ::-1] if largest else rows).argsort(stable=True)
    return rows.shape[-1] - 1 - order[..., ::-1] if largest else order


def _chosen(rows: Array, k: int, largest: bool) -> Array:
    """The same positions in rising order. `argpartition` would choose any of equal values."""
    length = rows.shape[-1]
    at = length - k if largest else k - 1
    last = np.partition(rows, at)[..., at, None]
    better, equal = rows > last if largest else rows < last, rows == last
    if np.count_nonzero(better) + np.count_nonzero(equal) > k * last.size:
        equal &= equal.cumsum(-1) <= k - better.sum(-1, keepdims=True)
    positions: Array = np.flatnonzero(better | equal) % length
    return positions.reshape(*rows.shape[:-1], k)


top_positions = _top_positions


@top_positions.infer_shape
def _top_shape(data: Spec, *, k: int, axis: int, **_: Any) -> Spec:
    checks.real(data=data)
    length = data.shape[checks.axis("axis", axis, data.ndim)]
    if not 0 <= k <= length:
        raise InvalidOption(f"attribute 'k' must be from 0 to the axis's length, {length}, got {k}")
    return Spec(checks.with_axis(data.shape, axis, k), np.int64)
