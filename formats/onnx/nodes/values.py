"""The values that flow between nodes while a model is traced.

An ordinary array is known at trace time, and nodes on such arrays run at once. That is how shape
arithmetic folds away. A `Lengths` is known too, in terms of the free lengths. Any other array is
traced. A sequence is a list, and an absent optional is None.

No trace holds an *opaque* value, which is an array of strings, a dict, or a list of those. A
`Withheld` stands for it, and the nodes that read it wait until the model runs.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.hooks import Traced
from opswitch.operators.primitives.elementwise import numpy_number
from opswitch.storage import Array, Shape, Tensor
from opswitch.storage.lengths import is_free


class Blocked(Exception):
    """The node needs the contents of a traced array, so it has to wait until the model runs."""


class Lengths:
    """A small array of whole numbers, of which some are free lengths."""

    def __init__(self, items: Sequence[Any], shape: Shape, dtype: np.dtype[Any]) -> None:
        self.items, self.shape, self.dtype = list(items), shape, dtype
        self.ndim, self.size = len(shape), len(items)

    def fixed(self) -> Array:
        return np.array([*map(int, self.items)]).astype(self.dtype).reshape(self.shape)

    def traced(self) -> Tensor:
        parts = [numpy_number(value=each, dtype=self.dtype) for each in self.items]
        return (np.stack(parts) if len(parts) > 1 else parts[0]).reshape(self.shape)


class Withheld(NamedTuple):
    """A classifier's labels are its `names` at the traced `places`. Any other has neither."""

    names: tuple[str, ...] = ()
    places: Tensor = None

    def labels(self) -> Array:
        found: Array = np.array(self.names, object)[known(self.places)]
        return found


def is_opaque(value: Any) -> bool:
    if type(value) is np.ndarray:
        return bool(value.dtype.hasobject)
    if type(value) is list:
        return any(map(is_opaque, value[:1]))
    return isinstance(value, dict | Withheld)


def array_of(items: Sequence[Any], shape: Shape, dtype: Any = np.int64) -> Array | Lengths:
    if any(map(is_free, items)):
        return Lengths(items, shape, np.dtype(dtype))
    return np.array(items, None if len(items) else dtype).astype(dtype).reshape(shape)


def is_static(value: Any) -> bool:
    if type(value) is list:
        return all(map(is_static, value))
    return not isinstance(value, Traced | Withheld)


def follows_from_lengths(value: Any) -> bool:
    return is_static(value) or "recipe" in getattr(value, "__dict__", ())


def with_recipe(value: Any, recipe: Callable[[], Array]) -> None:
    """Note how to compute a traced value from the lengths alone, in case it has to be known."""
    if isinstance(value, Traced):
        vars(value).setdefault("recipe", recipe)


def known(value: Any) -> Any:
    """The contents. For a value that follows from free lengths, this fixes them."""
    if type(value) is Lengths:
        return value.fixed()
    if type(value) is list:
        return [*map(known, value)]
    if not isinstance(value, Traced):
        return value
    if "recipe" in vars(value):
        return vars(value)["recipe"]()
    if (contents := value.contents(bool)) is None:  # type: ignore[attr-defined]
        raise Blocked
    return contents


def as_operand(value: Any) -> Any:
    if type(value) is list and not is_opaque(value):
        return [*map(as_operand, value)]
    if type(value) is not Lengths:
        return value
    with_recipe(traced := value.traced(), value.fixed)
    return traced


def integers(value: Any) -> tuple[int, ...]:
    if type(value) is Lengths:
        return tuple(value.items)
    return tuple(map(int, known(value).ravel().tolist()))


def integer(value: Any) -> int:
    (only,) = integers(value)
    return only
