"""The functions that a `Loop` may hold, and which of them a kernel can be generated for."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import attrs
import numpy as np

from opswitch.operators.define.axes import Axes
from opswitch.operators.define.checks import DType
from opswitch.operators.define.summation import total
from opswitch.operators.primitives.chain import chain
from opswitch.runtime import special
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Array

Function = Callable[..., Any]


def cast(value: Array) -> Array:
    """Nothing but the conversion to its dtype that ends every instruction."""
    return value


class NotFinite(InvalidValue):
    """NaN or an infinity would have to be stored in 8 bits."""


def finite(value: Array) -> Array:
    """The value, on its way to 8 bits."""
    if not np.isfinite(value).all():
        raise NotFinite("8 bits cannot hold NaN or an infinity; the values must be finite")
    return value


def gather(table: Array, *indices: Array) -> Array:
    """Index the first axes of `table`. Its other axes broadcast against the indices.

    So NumPy's `table[ids]` is `gather(table, ids[..., None])` for a matrix.
    """
    return np.asarray(table[_places(table, indices)])


def _places(table: Array, indices: Sequence[Array]) -> tuple[Array, ...]:
    if any(index.dtype.kind not in "iu" for index in indices):
        raise TypeError("the indices of a gather or a scatter must be integers")
    others = np.indices(table.shape[len(indices) :], sparse=True)
    return *(index.astype(np.intp) for index in indices), *others


@attrs.frozen
class Scatter:
    """Its operands are a table, indices as for `gather`, and values. It gives the changed table.

    ufunc: combines each value with what is there. Without one, the last value for a place stays.
    is_scratch: nothing reads the table after an error, which may so leave it half changed.
    """

    ufunc: np.ufunc | None
    is_scratch: bool = False

    def __call__(self, table: Array, *operands: Array) -> Array:
        *places, values = np.broadcast_arrays(*_places(table, operands[:-1]), operands[-1])
        table = table.copy("K")
        if self.ufunc:
            self.ufunc.at(table, tuple(places), values)
        else:
            table[tuple(places)] = values
        return table


@attrs.frozen
class Reduce:
    """`ufunc.reduce` over the loop's axes, which stay with a length of 1."""

    ufunc: np.ufunc

    def __call__(self, value: Array, axes: Axes) -> Any:
        if self.ufunc is np.add and value.dtype.kind == "f":
            return total(value, axes, keepdims=True)
        dtype = None if self.ufunc in (np.logical_and, np.logical_or) else value.dtype
        return self.ufunc.reduce(value, axes, dtype, keepdims=True)


@attrs.frozen
class Position(Reduce):
    """Where along the loop's one axis the maximum or the minimum first stands, or else a NaN."""

    def __call__(self, value: Array, axes: Axes) -> Any:
        return (np.argmax if self.ufunc is np.maximum else np.argmin)(value, axes[0], keepdims=True)


@attrs.frozen
class Accumulate:
    """`ufunc.accumulate` along the loop's one axis."""

    ufunc: np.ufunc

    def __call__(self, value: Array, axes: Axes) -> Any:
        return self.ufunc.accumulate(value, axes[0], value.dtype)


def _ufuncs(names: str) -> frozenset[Any]:
    return frozenset(getattr(np, name) for name in names.split())


REDUCING = _ufuncs("add multiply maximum minimum logical_and logical_or")
_SCATTERING = REDUCING | _ufuncs("subtract bitwise_and bitwise_or bitwise_xor") | {None}

# Approximated by polynomials, for floats only. Each is here by its `special.key`.
TRANSCENDENTAL = {"special.erf", "special.erfc", "special.expit", "special.ndtr"} | _ufuncs(
    """arccos arcsin arctan arctan2 cos cosh exp exp2 expm1 hypot log log10 log1p log2 logaddexp
    power sin sinh sqrt tan tanh""",
)

# These give NumPy's very bits, for every dtype for which NumPy has a loop.
EXACT = _ufuncs(
    """absolute add bitwise_and bitwise_or bitwise_xor ceil conjugate copysign divide equal fabs
    floor floor_divide fmax fmin fmod greater greater_equal heaviside invert isfinite isinf isnan
    left_shift less less_equal logical_and logical_not logical_or logical_xor maximum minimum
    multiply negative not_equal positive reciprocal remainder right_shift rint sign signbit square
    subtract trunc""",
)


def neutral(ufunc: np.ufunc, dtype: DType) -> float:
    """What leaves every operand of a `REDUCING` function as it is, even the sign of a zero."""
    if ufunc.identity is not None:
        return -0.0 if ufunc is np.add and dtype.kind == "f" else int(ufunc.identity)
    if dtype.kind in "iu":
        return np.iinfo(dtype).min if ufunc is np.maximum else np.iinfo(dtype).max
    lowest, highest = (0, 1) if dtype.kind == "b" else (-np.inf, np.inf)
    return lowest if ufunc is np.maximum else highest


def is_transcendental(function: Function) -> bool:
    return special.key(function) in TRANSCENDENTAL


@lru_cache(maxsize=1024)
def converted_dtypes(
    function: Function, dtypes: tuple[DType, ...], result: DType
) -> tuple[DType, ...]:
    """What an instruction converts its operands to first. NumPy decides that for a ufunc."""
    if isinstance(function, np.ufunc):
        return function.resolve_dtypes((*dtypes, None))[:-1]
    if function is np.where:
        return np.dtype(bool), result, result
    if type(function) is Scatter:
        return *dtypes[:-1], result
    return dtypes if function is gather or type(function) is Position else (result,) * len(dtypes)


def can_generate(function: Function, dtypes: Sequence[DType], result: DType) -> bool:
    """Whether a kernel can be generated for `function` of operands with these dtypes."""
    if isinstance(function, np.ufunc) and not (function in EXACT or is_transcendental(function)):
        return False
    try:
        converted = converted_dtypes(function, tuple(dtypes), result)
    except TypeError:
        return False
    every = (*dtypes, *converted, result)
    if not all(each.isnative and (each.kind in "biu" or each.char in "fd") for each in every):
        return False
    if isinstance(function, Reduce | Accumulate | Scatter):
        if function.ufunc in (np.logical_and, np.logical_or) and result.kind != "b":
            return False
        if type(function) is not Scatter:
            return function.ufunc in REDUCING
        are_indices = all(each.kind in "iu" for each in dtypes[1:-1])
        return function.ufunc in _SCATTERING and are_indices and result == dtypes[0]
    if function is gather:
        return all(each.kind in "iu" for each in dtypes[1:])
    if isinstance(function, np.ufunc):
        # An integer power can raise, and an integer reciprocal of 0 depends on the platform.
        floats_only = is_transcendental(function) or function is np.reciprocal
        return len(set(converted)) == 1 and (converted[0].kind == "f" or not floats_only)
    return function in (cast, chain, finite, np.where, np.clip)
