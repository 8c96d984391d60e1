"""The view that permutes axes. NumPy and MXNet agree on it, so both record this operator."""

from collections.abc import Sequence

from opswitch.dispatch.operator import operator
from opswitch.operators.define import checks
from opswitch.registry.facts import largest_input
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import Order, Spec, Tensor


@operator(returns_view=True)
def transpose(data: Tensor, *, axes: Sequence[int] | None = None) -> Tensor:
    """A view with the axes in the order `axes`, or reversed if that is left out or empty."""
    return data.transpose(axes or None)


def _permutation(ndim: int, axes: Sequence[int] | None) -> Order:
    order = tuple(checks.axis("axes", axis, ndim) for axis in axes or reversed(range(ndim)))
    if sorted(order) != list(range(ndim)):
        raise InvalidOption(
            f"attribute 'axes' must name each of the {ndim} axes of 'data' once, got {axes}"
        )
    return order


@transpose.infer_shape
def _transpose_shape(data: Spec, *, axes: Sequence[int] | None) -> Spec:
    return Spec([data.shape[axis] for axis in _permutation(data.ndim, axes)], data.dtype)


@transpose.gradient
def _transpose_gradient(
    dy: Tensor, y: Tensor, data: Tensor, *, axes: Sequence[int] | None
) -> tuple[Tensor]:
    order = _permutation(data.ndim, axes)
    return (transpose(dy, axes=tuple(map(order.index, range(data.ndim)))),)


transpose.infer_bound(largest_input)
transpose.add_samples(Sample((3, 4)), Sample((2, 3, 4), axes=(1, -1, 0)))
