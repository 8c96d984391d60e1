"""Python's numbers that only a run of the graph knows, such as the index of a loop.

Each is a `Number` whose arithmetic is recorded as nodes. Where Python would raise an error, or an
integer would outgrow 64 bits, the graph gives up, and the function runs as written.

A variable may hold Python's 0 at first and NumPy's float64 later. Such a number has several
*kinds*, and a *tag* that says which it has now.
"""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.tracing.errors import in_engine, refused
from opswitch.graph.tracing.scalars import Lowered, Number, plain, real_power
from opswitch.graph.tracing.stand_ins import BINARY, COMPARISONS, UNARY
from opswitch.operators.primitives.control import require
from opswitch.operators.primitives.elementwise import apply, numpy_astype, numpy_number
from opswitch.runtime import special
from opswitch.runtime.callers import in_users_code
from opswitch.storage import Tensor
from opswitch.storage.lengths import Length, is_free, is_ragged

#: Those that can stand in for each other. A tag is a position in this.
KINDS: tuple[type, ...] = (bool, np.bool_, int, np.int64, float, np.float32, np.float64)
#: No integer has more, apart from its sign. A length or an index has at most `INDEX_BITS`.
ALL_BITS, INDEX_BITS = 63, 47

_BOOL, _INTEGER, _FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
_EXACT_IN_FLOATS = 53
_OPERATORS: dict[Any, np.ufunc] = {
    real_power if name == "pow" else getattr(operator, f"__{name}__"): ufunc
    for name, ufunc in (BINARY | COMPARISONS | UNARY).items()
}
_TO_INTEGER: dict[Any, np.ufunc] = {
    **{int: np.trunc, math.trunc: np.trunc, round: np.rint},
    **{math.floor: np.floor, math.ceil: np.ceil},
}
_SAME_NAMES = """copysign cos cosh exp exp2 expm1 fabs fmod hypot isfinite isinf isnan log log10
log1p log2 sin sinh sqrt tan tanh"""
_MATH: dict[Any, Any] = {
    **{getattr(math, name): getattr(np, name) for name in _SAME_NAMES.split()},
    **{math.asin: np.arcsin, math.acos: np.arccos, math.atan: np.arctan, math.atan2: np.arctan2},
    **{math.pow: np.power, math.radians: np.radians, math.degrees: np.degrees},
    **{math.erf: "erf", math.erfc: "erfc", float: np.positive},
}


@attrs.frozen(eq=False)
class Scalar:
    """`value` is an array without axes, or NumPy's number. `sites` are the loops that change it."""

    value: Tensor
    kinds: frozenset[type]
    tag: Tensor = None
    bits: int = ALL_BITS
    sites: frozenset[Any] = frozenset()

    def as_dtype(self, dtype: np.dtype[Any]) -> Tensor:
        """As an assignment converts it, which refuses a number that an integer cannot hold."""
        value, own = self.value, self.value.dtype
        if dtype.kind in "iu" and not np.can_cast(own, dtype):
            limits = np.iinfo(dtype)
            low, high = max(limits.min, -(1 << 62)), min(limits.max, 1 << 62)
            _demand((value >= low) & (value <= high))
        return converted(value, dtype)

    def kind_tag(self) -> Tensor:
        return np.int8(KINDS.index(next(iter(self.kinds)))) if len(self.kinds) == 1 else self.tag

    def refusal(self) -> Exception:
        if control := getattr(hooks.trace_for(()), "control", None):
            control.blame_loops(self.sites)
        return refused("it needs the value of a number that only a run of its graph has")

    def calculated(self, function: Any, operands: Sequence[Any]) -> Any:
        if function is bool:
            return bool(self.value) if in_users_code.get() else operands[0].bake_in()
        if function is divmod:
            return tuple([calculated(x, *operands) for x in (operator.floordiv, operator.mod)])
        return calculated(function, *operands)


def storage_of(kinds: Iterable[type]) -> np.dtype[Any] | None:
    """The dtype that holds all of these, if there is one."""
    first, *others = kinds = list(kinds)
    if not others and issubclass(first, np.generic):
        return np.dtype(first)
    if not set(kinds) <= set(KINDS):
        return None
    letters = {np.dtype(each).kind for each in kinds}
    return _FLOAT if "f" in letters else _INTEGER if "i" in letters else _BOOL


def kinds_of(value: Any) -> frozenset[type] | None:
    """None unless it is a single number."""
    if type(value) is Number and value.run_time:
        return value.run_time.kinds  # type: ignore[no-any-return]
    if isinstance(value, Lowered):
        traced: Any = value
        return frozenset([traced.dtype.type]) if getattr(value, "kind", 0) is np.generic else None
    kind = type(plain(value))
    return frozenset([kind]) if kind in KINDS or issubclass(kind, np.number) else None


def is_integer(value: Any) -> bool:
    kinds = kinds_of(value)
    return bool(kinds and all(np.dtype(each).kind in "iu" for each in kinds))


def scalar_of(value: Any) -> Scalar:
    if type(value) is Number and value.run_time:
        return value.run_time  # type: ignore[no-any-return]
    kinds = kinds_of(value)
    assert kinds is not None
    dtype = storage_of(kinds)
    assert dtype is not None
    if isinstance(value, Lowered):
        return Scalar(value, kinds)
    if type(value) is Number or is_free(value):
        bits = INDEX_BITS if type(value) is Length else ALL_BITS
        return Scalar(numpy_number(value=value, dtype=dtype), kinds, bits=bits)
    value = int(value) if type(value) is Length else value
    bits = int(value).bit_length() if dtype.kind in "bi" else ALL_BITS
    if bits > ALL_BITS:
        raise refused("it computes with an integer of over 64 bits")
    return Scalar(dtype.type(value), kinds, bits=bits)


def number_of(scalar: Scalar) -> Any:
    """What the function holds for it."""
    kind = min(scalar.kinds, key=lambda each: (issubclass(each, np.generic), each.__name__))
    value = as_node(scalar.value)
    if len(scalar.kinds) == 1 and issubclass(kind, np.generic):
        made = (
            value
            if value.kind is np.generic and value.dtype == kind
            else numpy_astype(value, dtype=np.dtype(kind))
        )
        made.kind = np.generic
        return made
    number = Number(kind(1), hooks.trace_for(()).arithmetic)  # type: ignore[union-attr]
    number.run_time = attrs.evolve(scalar, value=value)
    return number


def as_node(value: Tensor) -> Tensor:
    return value if isinstance(value, Lowered) else numpy_number(value=value, dtype=value.dtype)


def converted(value: Tensor, dtype: np.dtype[Any]) -> Tensor:
    if value.dtype == dtype:
        return value
    return numpy_astype(value, dtype=dtype) if isinstance(value, Lowered) else value.astype(dtype)


def as_dtype(number: Number, dtype: np.dtype[Any]) -> Tensor:
    """Any number that changes, as an array without axes."""
    if number.run_time:
        return number.run_time.as_dtype(np.dtype(dtype))
    return numpy_number(value=number, dtype=dtype)


def is_run_time(value: Any) -> bool:
    if type(value) is slice:
        ends = value.start, value.stop, value.step
        return any(isinstance(each, Lowered) or is_run_time(each) for each in ends)
    return is_ragged(value) or (type(value) is Number and value.run_time is not None)


def as_numpy_scalar(number: Number) -> Tensor:
    """As `np.asarray` sees it."""
    scalar = scalar_of(number)
    if len(dtypes := {np.dtype(each).type for each in scalar.kinds}) > 1:
        raise scalar.refusal()
    return number_of(attrs.evolve(scalar, kinds=frozenset(dtypes)))


def ragged_number(length: Length) -> Any:
    return in_engine(lambda: number_of(scalar_of(length)))


def chosen(condition: Any, if_true: Any, if_false: Any) -> Any:
    first, second, test = scalar_of(if_true), scalar_of(if_false), scalar_of(condition).value
    if (dtype := storage_of(kinds := first.kinds | second.kinds)) is None:
        return if_true if condition else if_false
    value = apply(np.where, test, converted(first.value, dtype), converted(second.value, dtype))
    tag = apply(np.where, test, first.kind_tag(), second.kind_tag()) if len(kinds) > 1 else None
    bits, sites = max(first.bits, second.bits), first.sites | second.sites
    return number_of(Scalar(value, kinds, tag, bits, sites))


def calculated(function: Any, *operands: Any) -> Any:
    """An operator, a ufunc or a function of `math`, of numbers of which one is not known yet."""
    return in_engine(_calculated, function, operands)


def _calculated(function: Any, operands: Sequence[Any]) -> Any:
    scalars = [*map(scalar_of, operands)]
    sites = frozenset().union(*(each.sites for each in scalars))
    ufunc = function if type(function) is np.ufunc else _OPERATORS.get(function)
    if function in _TO_INTEGER and len(scalars) == 1:
        return number_of(_as_integer(_TO_INTEGER[function], scalars[0]))
    if ufunc is None:
        value = _of_floats(function, scalars)
        return number_of(
            Scalar(value, frozenset([bool if value.dtype == bool else float]), sites=sites)
        )
    examples = [
        [each(1) for each in sorted(x.kinds, key=repr)]
        if isinstance(x.value, Lowered)
        else [plain(given)]
        for x, given in zip(scalars, operands, strict=True)
    ]
    with np.errstate(all="ignore"):
        cases = {tuple(map(type, x)): type(function(*x)) for x in itertools.product(*examples)}
    kinds, given = frozenset(cases.values()), frozenset().union(*(x.kinds for x in scalars))
    if len(kinds) == 1 and issubclass(next(iter(kinds)), np.generic):
        dtypes = operand_dtypes(ufunc, [each.kinds for each in scalars])
        return number_of(Scalar(apply(ufunc, *map(Scalar.as_dtype, scalars, dtypes)), kinds))
    if not kinds | given <= set(KINDS):
        raise Scalar(None, kinds, sites=sites).refusal()
    dtype = storage_of([*(given if ufunc in COMPARISONS.values() else kinds), bool])
    assert dtype is not None
    value, bits = _as_python_has_it(ufunc, scalars, dtype)
    return number_of(
        Scalar(value, kinds, _tag(cases, scalars) if len(kinds) > 1 else None, bits, sites)
    )


def operand_dtypes(ufunc: np.ufunc, kinds: Sequence[Iterable[Any]]) -> list[np.dtype[Any]]:
    """What NumPy converts each operand to, and last the result's dtype, for any of their kinds."""
    weak = [
        [x if type(x) is type and x in (int, float, complex) else np.dtype(x) for x in each]
        for each in kinds
    ]
    loops = [ufunc.resolve_dtypes((*each, None)) for each in itertools.product(*weak)]
    if len({each[-1] for each in loops}) > 1:
        raise refused("the dtype of a result depends on the path that a number has taken")
    return [np.result_type(*column) for column in zip(*loops, strict=True)]


def _tag(cases: dict[tuple[type, ...], type], scalars: Sequence[Scalar]) -> Tensor:
    tag: Tensor = np.int8(0)
    for kinds, result in cases.items():
        tests = [
            x.kind_tag() == KINDS.index(k)
            for x, k in zip(scalars, kinds, strict=True)
            if len(x.kinds) > 1
        ]
        tag = apply(np.where, reduce(operator.and_, tests), np.int8(KINDS.index(result)), tag)
    return tag


def _demand(condition: Tensor) -> None:
    if isinstance(condition, Lowered) or not condition:
        require(condition)


def _as_integer(rounding: np.ufunc, scalar: Scalar) -> Scalar:
    is_float = scalar.value.dtype.kind == "f"
    rounded = attrs.evolve(scalar, value=apply(rounding, scalar.value)) if is_float else scalar
    bits = ALL_BITS if is_float else scalar.bits
    return Scalar(rounded.as_dtype(_INTEGER), frozenset([int]), None, bits, scalar.sites)


def _of_floats(function: Callable[..., Any], scalars: Sequence[Scalar]) -> Tensor:
    ufunc = _MATH.get(function)
    ufunc = getattr(special, ufunc) if type(ufunc) is str else ufunc
    is_real = all(each.value.dtype.kind != "c" for each in scalars)
    if ufunc is None or ufunc.nin != len(scalars) or not is_real:
        raise scalars[0].refusal()
    value = apply(ufunc, *(converted(each.value, _FLOAT) for each in scalars))
    if function not in (float, math.fabs, math.copysign) and value.dtype != bool:
        _demand(apply(np.isfinite, value))
    return value


def _as_python_has_it(
    ufunc: np.ufunc, scalars: Sequence[Scalar], dtype: np.dtype[Any]
) -> tuple[Tensor, int]:
    """The result, and its bits if it is an integer."""
    values, bits = [converted(x.value, dtype) for x in scalars], [x.bits for x in scalars]
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        _demand(values[1] != 0)
    if ufunc in COMPARISONS.values():
        for each in scalars if dtype == _FLOAT else ():
            if each.value.dtype == _INTEGER and each.bits > _EXACT_IN_FLOATS:
                _demand(abs(converted(each.value, _FLOAT)) < 2.0**_EXACT_IN_FLOATS)
        return apply(ufunc, *values), 1
    if dtype != _INTEGER:
        value = values[0] if ufunc is np.positive else apply(ufunc, *values)
        if ufunc is np.power:
            _demand(apply(np.isfinite, value))
        return value, ALL_BITS if dtype == _FLOAT else 1
    floats = [converted(each, _FLOAT) for each in values]
    if ufunc in (np.power, np.left_shift, np.right_shift):
        _demand(values[1] >= 0)
    if ufunc is np.power:
        # A float's power may be a few units off in its last place.
        _demand(abs(value := apply(np.power, *floats)) < 2.0**44)
        return converted(apply(np.rint, value), _INTEGER), 44
    grown: dict[Any, int] = {
        np.multiply: sum(bits),
        np.remainder: bits[-1],
        np.left_shift: 2 * ALL_BITS,
    }
    most = grown.get(ufunc, max(bits) + (ufunc is not np.right_shift))
    if most > ALL_BITS and ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert):
        most = ALL_BITS
    elif most > ALL_BITS:
        is_shift = ufunc is np.left_shift
        estimate = floats[0] * apply(np.exp2, floats[1]) if is_shift else apply(ufunc, *floats)
        _demand(abs(estimate) < 2.0**62)
    return apply(ufunc, *values), min(most, ALL_BITS)
