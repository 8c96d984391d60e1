"""The product by which gradients apply the chain rule."""

import numpy as np

from opswitch.storage import Array


def chain(gradient: Array, slope: Array) -> Array:
    """`gradient * slope`, but exactly 0 where `gradient` is 0, even if `slope` is inf or NaN.

    A branch that `np.where` did not take has a gradient of 0, whatever its slope is there.
    """
    with np.errstate(invalid="ignore"):
        product = np.multiply(gradient, slope)
    return np.where(np.equal(gradient, 0), product.dtype.type(0), product)
