"""Drawing random numbers."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opswitch.operators.composite import primitive
from opswitch.registry.samples import Sample
from opswitch.storage import Spec, Tensor


@primitive(Sample(shape=(0, 3), distribution="normal"), pure=False)
def _random(
    *,
    shape: Sequence[int],
    distribution: Literal["normal", "uniform"],
    source: np.random.RandomState | None = None,
) -> Tensor:
    """Standard normal values, or uniform ones from 0 to 1, in float64. Each call draws anew."""
    return np.asarray(getattr(source or np.random.default_rng(), distribution)(size=shape))


random = _random


@random.infer_shape
def _random_shape(*, shape: Sequence[int], **_: Any) -> Spec:
    return Spec(shape, np.float64)
