"""Operators that give the same elements another shape."""

import math
from collections.abc import Sequence

from opswitch.dispatch.operator import operator
from opswitch.operators import checks
from opswitch.registry.samples import Sample
from opswitch.storage.errors import InvalidOption
from opswitch.storage.layout import Shape
from opswitch.storage.spec import Spec
from opswitch.storage.tensors import Tensor

__all__ = ["flatten", "reshape"]

_KEEP, _INFER, _REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4


@operator(name="Flatten", returns_view=True)
def flatten(data: Tensor) -> Tensor:
    """Merge every axis but the first. The result is a view where the layout allows."""
    return data.reshape(data.shape[0], math.prod(data.shape[1:]))


@flatten.infer_shape
def _flatten_shape(data: Spec) -> Spec:
    checks.rank("data", data, 1)
    return Spec((data.shape[0], math.prod(data.shape[1:])), data.dtype)


flatten.add_samples(Sample((2, 3, 4)), Sample((5,)))


@operator(name="Reshape", returns_view=True)
def reshape(data: Tensor, *, shape: int | Sequence[int], reverse: bool = False) -> Tensor:
    """Give the elements a new shape. The result is a view where the layout allows.

    In `shape`, 0 keeps an axis, -1 is inferred, -2 keeps all remaining axes, -3 merges two, and -4
    splits one into the next two entries. `reverse` matches the codes from the right.
    """
    return data.reshape(_new_shape(data.shape, shape, reverse))


@reshape.infer_shape
def _reshape_shape(data: Spec, *, shape: int | Sequence[int], reverse: bool) -> Spec:
    return Spec(_new_shape(data.shape, shape, reverse), data.dtype)


reshape.add_samples(Sample((2, 3, 4), shape=(0, -1)), Sample((6, 4), shape=(-4, 2, -1, -2)))


@operator(name="_backward_Reshape", returns_view=True)
def backward_reshape(out_grad: Tensor, *, shape: Sequence[int]) -> Tensor:
    """The gradient of Flatten or Reshape of an array of `shape`, in which 0 is only a length."""
    return out_grad.reshape(shape)


@backward_reshape.infer_shape
def _backward_shape(out_grad: Spec, *, shape: Shape) -> Spec:
    result = Spec(shape, out_grad.dtype)
    if result.size != out_grad.size:
        raise InvalidOption(f"attribute 'shape' must have {out_grad.size} elements, got {shape}")
    return result


backward_reshape.add_samples(Sample((6, 4), shape=(2, 3, 4)))

for _op in (flatten, reshape):
    _op.gradient(lambda dy, y, data, **_: (backward_reshape(dy, shape=data.shape),))


def _new_shape(old: Shape, shape: int | Sequence[int], reverse: bool) -> Shape:
    codes = (shape,) if isinstance(shape, int) else tuple(shape)
    step = -1 if reverse else 1
    try:
        return _inferred(_decoded(list(old[::step]), list(codes[::step])), math.prod(old))[::step]
    except (IndexError, ValueError):
        raise InvalidOption(
            f"attribute 'shape' must describe the {math.prod(old)} elements of 'data', of shape "
            f"{old}, in lengths and the codes 0 to -4 with at most one -1, got {codes}"
        ) from None


def _decoded(axes: list[int], codes: list[int]) -> list[int]:
    lengths: list[int] = []
    while codes:
        code = codes.pop(0)
        if code == _KEEP:
            lengths.append(axes.pop(0))
        elif code == _REST:
            lengths, axes = lengths + axes, []
        elif code == _MERGE:
            lengths.append(axes.pop(0) * axes.pop(0))
        elif code == _SPLIT:
            lengths += _inferred([codes.pop(0), codes.pop(0)], axes.pop(0))
        else:
            lengths, axes = [*lengths, code], axes[1:]
    return lengths


def _inferred(lengths: list[int], size: int) -> Shape:
    if lengths.count(_INFER) > 1 or min(lengths, default=0) < _INFER:
        raise ValueError
    known = math.prod(length for length in lengths if length != _INFER)
    missing = size // known if known else 0
    filled = tuple(missing if length == _INFER else length for length in lengths)
    if math.prod(filled) != size:
        raise ValueError
    return filled
