"""Dropout."""

from collections.abc import Sequence
from typing import Literal

from opswitch.operators.define import checks
from opswitch.operators.define.checks import Fraction
from opswitch.operators.define.registration import built_in
from opswitch.operators.primitives.elementwise import numpy_astype
from opswitch.operators.primitives.randomness import random
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType
from opswitch.storage import DENSE, Tensor
from opswitch.storage.tensors import stype


# A trace sees the mask as a value of its own, which the gradient then shares.
@built_in(name="Dropout", inlined=lambda inputs, attrs: bool(attrs.get("training")))
@checks.quiet
def dropout(
    data: Tensor,
    *,
    p: Fraction = 0.5,
    mode: Literal["training"] = "training",
    axes: Sequence[int] = (),
    training: bool = False,
) -> Tensor:
    """With `training`, zero each element with probability `p`, and scale the rest by `1 / (1 - p)`.

    Each call draws a new mask, which is shared along `axes`. `numpy.random.seed` makes the masks
    repeat. Without `training` the result is a copy. MXNet's mode "always" is not offered.
    """
    if not training:
        return data.copy("K")
    if data.dtype.kind != "f":
        raise InvalidType(f"'data' must have a float dtype in training, got {data.dtype}")
    shared = {checks.axis("axes", axis, data.ndim) for axis in axes}
    shape = [1 if axis in shared else length for axis, length in enumerate(data.shape)]
    is_kept = random(shape=shape, distribution="uniform", dtype="float32") >= p
    dense = data if stype(data) is DENSE else numpy_astype(data)
    return dense * is_kept * (1 / (1 - p) if p < 1 else 1.0)


dropout.infer_shape(lambda data, **_: data)
dropout.gradient(lambda dy, y, data, **_: (dy,))
dropout.add_samples(Sample((3, 4), p=0.3), Sample((3, 4), p=0.0, training=True))
