"""Checks and attribute types that the built-in shape rules share.

A shape rule runs before any kernel does, so it is where bad input is refused. The engine puts the
operator's name before each message.
"""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import numpy as np

from opswitch.registry.hints import Must
from opswitch.runtime.errors import InvalidOption, InvalidType, InvalidValue
from opswitch.storage import Array, Shape, Spec

DType = np.dtype[Any]

Positive = Annotated[int, Must("from 1 to 2**31 - 1", lambda n: 0 < n < 2**31)]
Finite = Annotated[float, Must("finite", np.isfinite)]
NotNegative = Annotated[Finite, Must("0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, Must("from 0 to 1", lambda x: 0 <= x <= 1)]

F = TypeVar("F", bound=Callable[..., Any])


def quiet(body: F) -> F:
    """For the body of a layer, over which `np.errstate` then has no say on any backend.

    Native kernels never warn, and a body's steps may overflow on the way to a result that is right.
    """
    return np.errstate(all="ignore")(body)


def numbers(**inputs: Spec | None) -> None:
    for name, spec in inputs.items():
        if spec is not None and spec.dtype.kind not in "fiu":
            raise InvalidType(f"{name!r} must have a float or integer dtype, got {spec.dtype}")


def floats(**inputs: Spec) -> None:
    for name, spec in inputs.items():
        if spec.dtype.kind != "f":
            raise InvalidType(f"{name!r} must have a float dtype, got {spec.dtype}")


def real(**inputs: Spec) -> None:
    for name, spec in inputs.items():
        if spec.dtype.kind == "c":
            raise InvalidType(
                f"{name!r} must have a float, integer or boolean dtype, got {spec.dtype}"
            )


def one_dtype(**inputs: Spec | None) -> DType:
    """The dtype of the first input, which the others must share."""
    numbers(**inputs)
    (first_name, first), *others = [(name, spec) for name, spec in inputs.items() if spec]
    for name, spec in others:
        if spec.dtype != first.dtype:
            raise InvalidType(
                f"{name!r} must have the dtype of {first_name!r}, {first.dtype}, got {spec.dtype}"
            )
    return first.dtype


def rank(name: str, spec: Spec, least: int, most: int | None = None, meaning: str = "") -> None:
    if spec.ndim < least or (most is not None and spec.ndim > most):
        wanted = f"at least {least}" if most is None else f"{least} to {most}"
        raise InvalidValue(
            f"{name!r} must have {least if least == most else wanted} dimensions"
            f"{f' ({meaning})' if meaning else ''}, got shape {spec.shape}"
        )


def shape(name: str, spec: Spec | None, wanted: Shape, why: str) -> None:
    if spec is not None and spec.shape != wanted:
        raise InvalidValue(f"{name!r} must have shape {wanted}, {why}, got {spec.shape}")


def axis(name: str, given: int, ndim: int) -> int:
    """The axis counted from the front."""
    if not -ndim <= given < ndim:
        allowed = f"from {-ndim} to {ndim - 1}" if ndim else "an axis, and there is none,"
        raise InvalidOption(
            f"attribute {name!r} must be {allowed} for an input of {ndim} dimensions, got {given}"
        )
    return given % ndim


def implied(name: str, given: object, actual: object) -> None:
    """Check an optional attribute that the inputs already imply."""
    if given is not None and given != actual:
        raise InvalidOption(
            f"attribute {name!r} must be {actual} for these inputs, or be left out, got {given}"
        )


def result_dtype(function: Callable[..., Any], **inputs: Spec) -> DType:
    """The dtype that an element-wise function gives, found by running it on no elements."""
    real(**inputs)
    try:
        with np.errstate(all="ignore"):
            result: Array = function(*(np.empty(0, spec.dtype) for spec in inputs.values()))
    except (TypeError, OverflowError) as error:
        got = ", ".join(f"{name!r} of dtype {spec.dtype}" for name, spec in inputs.items())
        raise InvalidType(f"cannot take {got}; cast to a float dtype first ({error})") from None
    return result.dtype


def floating(dtype: DType) -> DType:
    """The dtype of a result that need not be whole: the same if it is a float, else float64."""
    return dtype if dtype.kind == "f" else np.dtype(np.float64)


def widened(array: Array) -> Array:
    """float16 as float32, in which sums keep their accuracy. Other dtypes stay as they are."""
    return array.astype(np.float32) if array.dtype == np.float16 else array


def as_float(array: Array) -> Array:
    """The array as float32 or wider."""
    return widened(array.astype(floating(array.dtype), copy=False))


def floating_result(data: Spec, least_rank: int) -> Spec:
    numbers(data=data)
    rank("data", data, least_rank)
    return Spec(data.shape, floating(data.dtype))


def with_axis(shape: Shape, at: int, *lengths: int) -> Shape:
    """`shape` with one axis replaced by any number of others."""
    at = axis("axis", at, len(shape))
    return (*shape[:at], *lengths, *shape[at + 1 :])


def listed(given: int | Sequence[int]) -> Sequence[int]:
    return (given,) if isinstance(given, int) else given


def not_float32(*specs: Spec | None, **_: Any) -> str | None:
    """The objection of a kernel that takes nothing else."""
    other = next((spec.dtype for spec in specs if spec and spec.dtype != np.float32), None)
    return None if other is None else f"takes float32, not {other}"
