"""The table of lowerings, and what they share."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from opswitch.dispatch.hooks import Traced
from opswitch.graph.tracing.errors import UNFOLLOWED_STORE
from opswitch.graph.tracing.lowering.numbers import as_numpy_scalar, is_run_time
from opswitch.graph.tracing.scalars import Lowered, Number, concrete
from opswitch.graph.tracing.stand_ins import operand
from opswitch.runtime.errors import InvalidType, TracingError
from opswitch.storage import Tensor
from opswitch.storage.tensors import as_tensor

F = TypeVar("F", bound=Callable[..., Any])

#: By NumPy function or method name. A call runs on NumPy as one step if it has no rule, sets a
#: parameter that the rule does not name, or gets NotImplemented from it.
LOWERINGS: dict[Any, Callable[..., Any]] = {}


def lowers(*functions: Any) -> Callable[[F], F]:
    def register(lowering: F) -> F:
        LOWERINGS.update(dict.fromkeys(functions, lowering))
        return lowering

    return register


def leaves_of(arguments: Any) -> Iterator[Any]:
    for each in arguments:
        if issubclass(type(each), tuple | list):
            yield from leaves_of(each)
        else:
            yield each


def mapped(convert: Callable[[Any], Any], argument: Any) -> Any:
    """Lists and tuples are all that NumPy's functions find arrays in."""
    if issubclass(type(argument), tuple | list):
        return (tuple if isinstance(argument, tuple) else list)(
            mapped(convert, x) for x in argument
        )
    return convert(argument)


def mapped_call(
    convert: Callable[[Any], Any], args: Any, kwargs: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]]:
    return mapped(convert, args), {name: mapped(convert, each) for name, each in kwargs.items()}


def as_array(value: Any, dtype: Any = None) -> Tensor:
    """What `numpy.asarray` makes of it. `dtype` is for Python's numbers."""
    if isinstance(value := operand(value), Lowered):
        return value
    if type(value) is Number and value.run_time:
        return as_numpy_scalar(value)
    leaves = leaves_of(value) if isinstance(value, tuple | list) else ()
    if any(isinstance(each, Lowered) or is_run_time(each) for each in leaves):
        return np.stack([as_array(each) for each in value])
    is_pythons = type(value := concrete(value)) in (bool, int, float, complex, list, tuple, range)
    # NumPy stores None as NaN, and a text as the number that it spells.
    is_pythons |= dtype is not None and (value is None or type(value) is str)
    return as_tensor(np.asarray(value, dtype) if is_pythons else value)


def as_mask(where: Any) -> Tensor:
    """For `where=`, which converts Python's values but no array."""
    mask = as_array(where, bool)
    if mask.dtype != bool and mask.ndim:
        raise InvalidType(f"where= must be an array of bools, got {mask.dtype}")
    return mask


def scalar_if_0d(result: Tensor) -> Tensor:
    """NumPy's functions give scalars in place of arrays without axes. `result` must be new."""
    if result.ndim:
        return result
    if not isinstance(result, Traced):
        return result[()]
    result.kind = np.generic
    return result


def as_kind(array: Tensor, kind: type | None) -> Tensor:
    """A result as the class that the plain call gives. A traced one must be new."""
    if isinstance(array, Traced):
        array.kind = kind or array.kind
        return array
    return array if kind is None else array[()] if kind is np.generic else kind(array, copy=False)


def writable(target: Any) -> Tensor:
    if not isinstance(target, Lowered):
        raise TracingError(UNFOLLOWED_STORE)
    if getattr(target, "kind", None) is np.generic:
        raise TracingError("a NumPy scalar cannot be changed in place")
    return target
