"""Selecting by rank."""

from typing import Any

import numpy as np

from opswitch.operators import checks
from opswitch.operators.composite import newer
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Spec, Tensor


@newer(Sample((3, 5), k=2), Sample((4, 3), k=4, axis=0, largest=False))
def _top_positions(data: Tensor, *, k: int, axis: int = -1, largest: bool = True) -> Tensor:
    """The positions of the `k` largest or smallest values, in order. Of equals, the first wins."""
    rows = np.moveaxis(data, axis, -1)
    if largest:
        order = rows.shape[-1] - 1 - rows[..., ::-1].argsort(stable=True)[..., ::-1][..., :k]
    else:
        order = rows.argsort(stable=True)[..., :k]
    return np.moveaxis(order, -1, axis).astype(np.int64)


top_positions = _top_positions


@top_positions.infer_shape
def _top_shape(data: Spec, *, k: int, axis: int, **_: Any) -> Spec:
    checks.real(data=data)
    length = data.shape[checks.axis("axis", axis, data.ndim)]
    if not 0 <= k <= length:
        raise InvalidOption(f"attribute 'k' must be from 0 to the axis's length, {length}, got {k}")
    return Spec(checks.with_axis(data.shape, axis, k), np.int64)
