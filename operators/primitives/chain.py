"""The product in the chain rule."""

from typing import Any

import numpy as np


def chain(dy: Any, slope: Any) -> Any:
    """`dy * slope`, but zero wherever `dy` is: what the result does not use has no gradient.

    So the branch that `where` did not take passes no NaN back, even where its slope is infinite.
    """
    with np.errstate(invalid="ignore"):
        product = np.multiply(dy, slope)
    # The largest element is NaN if any is.
    is_clean = not product.size or not np.isnan(product.max())
    return product if is_clean else np.where(dy == 0, product.dtype.type(0), product)
