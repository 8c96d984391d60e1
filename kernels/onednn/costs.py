"""The estimates of oneDNN's kernels, in microseconds."""

from opswitch.operators.fused.int8 import NARROW_WEIGHT, largest_weight
from opswitch.registry.costs import PER_ELEMENT, PER_PRODUCT, PER_WEIGHT_BYTE, Cost, Work

# oneDNN generates a primitive's code for each shape.
_CALL, _MATRIX_CALL, _NEW_PRIMITIVE = 0.6, 3, 2000
# If each weight is used this often, the arithmetic hides the wait for it.
_MANY_USES = 512


def pass_cost(work: Work) -> Cost:
    return Cost(_CALL + PER_ELEMENT * work.elements, _NEW_PRIMITIVE)


def checked_pass_cost(work: Work) -> Cost:
    """For a kernel that first looks at its input, in Python, for values that it would get wrong."""
    return pass_cost(work)._replace(in_python=True)


def convolution_cost(work: Work) -> Cost:
    """It waits for weights that are in no cache, where it uses each only a few times."""
    uses = 4 * work.products / max(work.weights, 1)
    wait = work.is_cold * PER_WEIGHT_BYTE * work.weights * max(1 - uses / _MANY_USES, 0)
    return Cost(_CALL + PER_PRODUCT * work.products + wait, _NEW_PRIMITIVE)


def matrix_cost(work: Work) -> Cost:
    """It is slow on a vector, and a little slower than generated code on packed weights."""
    slowdown = 1.15 if work.weights else 2 if work.products < 2 * work.elements else 1
    return Cost(_MATRIX_CALL + PER_PRODUCT * work.products * slowdown, _NEW_PRIMITIVE)


def int8_cost(work: Work) -> Cost:
    speed = 1.5 if largest_weight() == NARROW_WEIGHT else 4
    return Cost(_CALL + PER_PRODUCT * work.products / speed, _NEW_PRIMITIVE)
