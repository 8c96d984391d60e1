"""Drawing random numbers."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from opswitch.operators.define.registration import primitive
from opswitch.registry.samples import Sample
from opswitch.storage import Spec, Tensor


@primitive(Sample(shape=(0, 3), distribution="normal"), pure=False)
def _random(
    *,
    shape: Sequence[int],
    distribution: Literal["normal", "uniform"],
    source: np.random.RandomState | None = None,
    dtype: Literal["float32", "float64"] = "float64",
) -> Tensor:
    """Standard normal values, or uniform ones from 0 to 1. Each call draws anew.

    Without a `source`, they follow from NumPy's global state, which `numpy.random.seed` sets.
    """
    if source is not None:
        return np.asarray(getattr(source, distribution)(size=shape), dtype)
    # The global generator is slow and has no float32, so it only seeds a faster one.
    rng = np.random.Generator(np.random.SFC64(np.random.randint(1 << 63, dtype=np.int64)))
    draw: Any = rng.random if distribution == "uniform" else rng.standard_normal
    return np.asarray(draw(shape, dtype))


random = _random


@random.infer_shape
def _random_shape(*, shape: Sequence[int], dtype: str, **_: Any) -> Spec:
    return Spec(shape, dtype)
