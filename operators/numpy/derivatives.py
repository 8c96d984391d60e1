"""The derivatives of element-wise functions. Each is NumPy code, and so has its own."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.operators.arrays.binary import times
from opswitch.operators.arrays.unary import TABLE, negative, sigmoid
from opswitch.operators.numpy import special_slopes
from opswitch.operators.numpy.scans import lead
from opswitch.operators.numpy.special_slopes import bessel, hurwitz_zeta, widened
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.elementwise import (
    NUMBER,
    Function,
    Numbers,
    apply,
    densified,
    numpy_elementwise,
    operands_of,
)
from opswitch.registry.facts import Reads, reading
from opswitch.registry.records import Attrs
from opswitch.runtime import special
from opswitch.runtime.errors import GradientError
from opswitch.storage import DENSE, Tensor
from opswitch.storage.tensors import stype

# From the result and the operands to the derivative by one operand, or None where it is zero.
Slope = Callable[..., Any]

_LN2, _LN10, _ROOT_PI = math.log(2), math.log(10), math.sqrt(math.pi)


def _flat(*_: Any) -> None:
    return None


def _share(wins: Any, ties: Any, y: Any) -> Any:
    """1 for the operand that was taken, and a half for each of two equal ones."""
    return np.where(ties, y.dtype.type(0.5), wins)


_EXTREME = (
    lambda y, a, b: _share(a == y, a == b, y),
    lambda y, a, b: _share(b == y, a == b, y),
)
_POWER = (
    lambda y, a, b: apply(chain, b, a ** (b - 1)),
    lambda y, a, b: apply(chain, y, np.log(np.where(a == 0, y.dtype.type(1), a))),
)
_CLIP = (
    lambda y, x, low, high: _share(x > low, x == low, y) * _share(x < high, x == high, y),
    lambda y, x, low, high: _share(x < low, x == low, y) * (low < high),
    lambda y, x, low, high: _share((x > high) | (low > high), x == high, y),
)


def _over_squares(top: Any, a: Any, b: Any) -> Any:
    """`top / (a² + b²)`, without squares that overflow or underflow."""
    length = np.hypot(a, b)
    return top / length / length


def _quotient(a: Any, b: Any) -> Any:
    """Zero where both are."""
    return a / np.where((a == 0) & (b == 0), 1, b)


def _log_ratio(a: Any, b: Any) -> Any:
    return np.where(np.abs(a - b) < b / 2, np.log1p((a - b) / b), np.log(a) - np.log(b))


def _both_ways(slope: Slope) -> tuple[Slope, Slope]:
    """For a function that is symmetric in its operands."""
    return slope, lambda y, a, b: slope(y, b, a)


def _density(x: Any) -> Any:
    return np.exp(-x * x / 2) / math.sqrt(2 * math.pi)


def _of_row(name: str) -> tuple[Slope]:
    return (lambda y, x: TABLE[name].derivative(x, y),)


#: By each function's `special.key`: the slope for each operand, or None where it is not known.
SLOPES: dict[Any, Sequence[Slope | None]] = {
    **{row.key: _of_row(name) for name, row in TABLE.items()},
    **dict.fromkeys((np.ceil, np.floor, np.trunc, np.rint, np.sign, np.spacing), (_flat,)),
    **dict.fromkeys((np.positive, np.conjugate), (lambda y, x: 1,)),
    **dict.fromkeys((np.deg2rad, np.radians), (lambda y, x: math.pi / 180,)),
    **dict.fromkeys((np.rad2deg, np.degrees), (lambda y, x: 180 / math.pi,)),
    **dict.fromkeys((np.maximum, np.minimum, np.fmax, np.fmin), _EXTREME),
    **dict.fromkeys((np.power, np.float_power), _POWER),
    **dict.fromkeys((np.exp2, "special.exp2"), (lambda y, x: y * _LN2,)),
    np.reciprocal: _of_row("reciprocal"),
    np.fabs: _of_row("abs"),
    np.add: (lambda *_: 1, lambda *_: 1),
    np.subtract: (lambda *_: 1, lambda *_: -1),
    np.multiply: (lambda y, a, b: b, lambda y, a, b: a),
    chain: (lambda y, a, b: b, lambda y, a, b: a),
    np.divide: (lambda y, a, b: 1 / b, lambda y, a, b: -y / b),
    np.floor_divide: (_flat, _flat),
    np.remainder: (lambda *_: 1, lambda y, a, b: -(a // b)),
    np.fmod: (lambda *_: 1, lambda y, a, b: -np.rint((a - y) / b)),
    np.arctan2: (lambda y, a, b: _over_squares(b, a, b), lambda y, a, b: _over_squares(-a, a, b)),
    np.hypot: _both_ways(lambda y, a, b: _quotient(a, y)),
    np.logaddexp: _both_ways(lambda y, a, b: sigmoid(lead(a, b))),
    np.logaddexp2: _both_ways(lambda y, a, b: sigmoid(lead(a, b) * _LN2)),
    np.copysign: (lambda y, a, b: np.sign(a) * np.sign(y), _flat),
    np.heaviside: (_flat, lambda y, a, b: a == 0),
    np.nextafter: (lambda *_: 1, _flat),
    np.ldexp: (lambda y, a, b: np.exp2(b),),
    np.clip: _CLIP,
    "special.cbrt": _of_row("cbrt"),
    "special.expm1": _of_row("expm1"),
    "special.log1p": _of_row("log1p"),
    "special.exp10": (lambda y, x: y * _LN10,),
    "special.erfc": (lambda y, x: -2 / _ROOT_PI * np.exp(-x * x),),
    "special.erfcx": (widened(special_slopes.erfcx),),
    "special.erfcinv": (lambda y, x: -_ROOT_PI / 2 * np.exp(y * y),),
    "special.ndtr": (lambda y, x: _density(x),),
    "special.ndtri": (lambda y, x: 1 / _density(y),),
    "special.log_ndtr": (widened(special_slopes.log_ndtr),),
    "special.logit": (lambda y, x: 1 / (x * (1 - x)),),
    "special.log_expit": (lambda y, x: special.expit(-x),),
    "special.loggamma": _of_row("gammaln"),
    "special.rgamma": (widened(special_slopes.rgamma),),
    "special.psi": (widened(special_slopes.trigamma),),
    hurwitz_zeta: (_flat, lambda y, s, x: -s * apply(hurwitz_zeta, s + 1, x)),
    "special.betaln": _both_ways(widened(special_slopes.betaln)),
    "special.beta": _both_ways(widened(special_slopes.beta)),
    "special.xlogy": (lambda y, a, b: np.log(b), lambda y, a, b: _quotient(a, b)),
    "special.xlog1py": (lambda y, a, b: np.log1p(b), lambda y, a, b: _quotient(a, 1 + b)),
    "special.entr": (widened(lambda x: -np.log(x) - 1),),
    "special.rel_entr": (
        widened(lambda a, b: _log_ratio(a, b) + 1),
        lambda y, a, b: -_quotient(a, b),
    ),
    "special.kl_div": (
        widened(_log_ratio),
        lambda y, a, b: np.where(b == 0, 1 - _quotient(a, b), (b - a) / b),
    ),
    "special.huber": (
        lambda y, delta, r: np.maximum(np.abs(r) - delta, 0),
        lambda y, delta, r: np.clip(r, -delta, delta),
    ),
    "special.i0": (lambda y, x: special.i1(x),),
    "special.i1": (widened(special_slopes.i1),),
    "special.i0e": (widened(special_slopes.i0e),),
    "special.i1e": (widened(special_slopes.i1e),),
    "special.j0": (lambda y, x: -special.j1(x),),
    "special.j1": (widened(special_slopes.j1),),
    "special.iv": (None, widened(lambda *operands: bessel(special.iv, 1, *operands))),
    "special.ive": (None, widened(special_slopes.ive)),
    "special.jv": (None, widened(lambda *operands: bessel(special.jv, -1, *operands))),
    "special.gammainc": (None, widened(special_slopes.gammainc)),
    "special.gammaincc": (None, widened(lambda a, x: -special_slopes.gammainc(a, x))),
    "special.chdtr": (None, widened(lambda v, x: special_slopes.gammainc(v / 2, x / 2) / 2)),
    "special.chdtrc": (None, widened(lambda v, x: -special_slopes.gammainc(v / 2, x / 2) / 2)),
    "special.betainc": (None, None, widened(special_slopes.betainc)),
    "special.betaincc": (None, None, widened(lambda *given: -special_slopes.betainc(*given))),
    "special.stdtr": (None, widened(special_slopes.stdtr)),
    "special.expi": (widened(lambda x: np.exp(x) / x),),
    "special.expn": (None, widened(special_slopes.expn)),
    "special.spence": (widened(lambda x: np.where(x == 1, -1, np.log(x) / (1 - x))),),
    "special.gammasgn": (_flat,),
    "special.hyp1f1": (None, None, lambda y, a, b, x: a / b * special.hyp1f1(a + 1, b + 1, x)),
    "special.poch": (
        widened(lambda z, m: special.poch(z, m) * (special.psi(z + m) - special.psi(z))),
        lambda y, z, m: y * special.psi(z + m),
    ),
}


def _reads(attrs: Attrs) -> Reads:
    is_sum = attrs["function"] in (np.add, np.subtract)
    return Reads(inputs=not is_sum, result=not is_sum)


@numpy_elementwise.gradient
@reading(_reads)
def _gradient(
    dy: Tensor,
    y: Tensor,
    *arrays: Tensor,
    function: Function,
    numbers: Numbers,
    wanted: Sequence[bool] = (),
) -> list[Tensor]:
    operands = operands_of(arrays, numbers)
    positions = sorted({*range(len(operands))} - {at for at, _ in numbers})
    with np.errstate(all="ignore"):
        return [
            _pulled_back(dy, y, function, operands, at) if is_wanted else None
            for at, is_wanted in zip(positions, wanted or [True] * len(arrays), strict=True)
        ]


def _pulled_back(dy: Tensor, y: Tensor, function: Function, operands: list[Any], at: int) -> Tensor:
    if function is np.where:
        dy = densified(dy)
        return np.where(operands[0], *((dy, 0) if at == 1 else (0, dy))) if at else None
    slopes = SLOPES.get(special.key(function), ())
    if at >= len(slopes) or not (slope_at := slopes[at]):
        raise GradientError(no_gradient(function.__name__))
    slope = slope_at(y, *(_as_float(each, y.dtype) for each in operands))
    if slope is None or (type(slope) is int and not slope):
        return None
    if type(slope) is int:
        return dy if slope == 1 else negative(dy)
    if stype(dy) is DENSE:
        return apply(chain, dy, slope)
    return times(dy, np.asarray(slope, y.dtype) if isinstance(slope, NUMBER) else slope)


def _as_float(operand: Any, dtype: np.dtype[Any]) -> Any:
    if isinstance(operand, NUMBER):
        return dtype.type(operand)
    return operand if operand.dtype == dtype else operand.astype(dtype)


def no_gradient(name: str) -> str:
    return (
        f"no gradient is known for this call of {name}. Write it in other NumPy functions, or "
        "register it as an operator and give that a gradient"
    )
