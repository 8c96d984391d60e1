"""The functions of `scipy.special` that are no ufuncs, and that a graph should hold whole."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.graph.tracing.lowering.table import as_array
from opswitch.graph.tracing.scalars import concrete
from opswitch.operators.numpy.special_slopes import hurwitz_zeta
from opswitch.operators.primitives.control import require
from opswitch.operators.primitives.elementwise import apply
from opswitch.runtime import special
from opswitch.storage import Tensor


def _floats(value: Any) -> Tensor | None:
    array = as_array(value)
    is_usual = (
        array.dtype.char in "fd" and array.ndim and array.kind is None and 0 not in array.shape
    )
    return array if is_usual else None


def _finite_or_zero(peak: Tensor) -> Tensor:
    return np.where(np.isfinite(peak), peak, 0)


def _softmax(x: Any, axis: Any = None) -> Any:
    if (x := _floats(x)) is None:
        return NotImplemented
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def _log_softmax(x: Any, axis: Any = None) -> Any:
    if (x := _floats(x)) is None:
        return NotImplemented
    shifted = x - _finite_or_zero(x.max(axis, keepdims=True))
    with np.errstate(divide="ignore"):
        return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    if return_sign or (a := _floats(a) if b is None else None) is None:
        return NotImplemented
    peak = a.max(axis := concrete(axis), keepdims=True)
    is_peak = a == peak
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        # The largest terms stay out of the sum, so that a result near zero keeps its digits.
        count = is_peak.astype(a.dtype).sum(axis, keepdims=True)
        rest = np.where(is_peak, 0, np.exp(a - _finite_or_zero(peak))).sum(axis, keepdims=True)
        result = np.log1p(rest / count) + np.log(count) + peak
    result = result if keepdims else np.squeeze(result, axis)
    return result if result.ndim else result[()]


def _polygamma(n: Any, x: Any) -> Any:
    if (n := as_array(n)).dtype.kind != "i" or (x := _floats(x)) is None:
        return NotImplemented
    zeta = apply(hurwitz_zeta, np.where(n == 0, 2, n + 1), x)
    return np.where(n == 0, special.psi(x), (-1.0) ** (n + 1) * special.gamma(n + 1.0) * zeta)


def _multigammaln(a: Any, d: Any) -> Any:
    if type(d := concrete(d)) is not int or d < 1 or (a := _floats(a)) is None:
        return NotImplemented
    require(~(a <= (d - 1) / 2).any())
    terms = sum(special.gammaln(a - j / 2) for j in range(d))
    return d * (d - 1) / 4 * np.log(np.pi) + terms


#: By name. Each gives NotImplemented for a call that it does not cover.
SPECIAL: dict[str, Callable[..., Any]] = {
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "polygamma": _polygamma,
    "multigammaln": _multigammaln,
}
