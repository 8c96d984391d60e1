"""Loss functions."""

import numpy as np

from opswitch.operators.arrays.embedding import checked_ids
from opswitch.operators.define import checks
from opswitch.operators.define.registration import composite
from opswitch.operators.nn.softmax import softmax
from opswitch.registry.samples import Sample
from opswitch.storage import Tensor


@composite(Sample((4, 5), np.array([2, 0, 4, 2])))
@checks.quiet
def softmax_cross_entropy(data: Tensor, label: Tensor) -> Tensor:
    """The sum over the rows of `-log(softmax(row)[label])`, as an array of one element.

    `data` has a row of scores for each label. No score is too large, and a class may be ruled out
    with a score of minus infinity. A label that is no class is an error.
    """
    checks.numbers(data=data)
    checks.rank("data", data, 2, 2, "a row of scores for each label")
    checks.shape("label", label, data.shape[:1], "one class for each row of 'data'")
    is_label, scores = _one_hot(label, data.shape[1]), checks.as_float(data)
    # oneDNN's log_softmax is 4e-6 off, which is all of the loss of a confident row.
    shifted = scores - scores.max(1, keepdims=True, initial=-np.inf)
    losses = np.log(np.exp(shifted).sum(1)) - np.where(is_label, shifted, 0).sum(1)
    return losses.sum(keepdims=True).astype(checks.floating(data.dtype), copy=False)


def _one_hot(label: Tensor, count: int) -> Tensor:
    return checked_ids(label, count=count, name="label")[:, None] == np.arange(count)


@softmax_cross_entropy.gradient
def _cross_entropy_gradient(
    dy: Tensor, y: Tensor, data: Tensor, label: Tensor
) -> tuple[Tensor, None]:
    return dy * (softmax(data) - _one_hot(label, data.shape[1])), None
