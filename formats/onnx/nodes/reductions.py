"""Nodes that reduce or accumulate along axes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.formats.onnx.nodes.table import Int, Ints, in_dtype, reads
from opswitch.operators.arrays.reductions import argmax
from opswitch.operators.define import checks
from opswitch.operators.fused.loop_functions import neutral
from opswitch.operators.numpy.operands import along
from opswitch.storage import Tensor


def _extreme(function: Callable[..., Tensor], ufunc: np.ufunc) -> Callable[..., Tensor]:
    def reduce(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
        start = {} if x.size else {"initial": neutral(ufunc, x.dtype)}
        return function(x, axes, keepdims=keepdims, **start)

    return reduce


def _sum(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    return np.sum(x, axes, keepdims=keepdims)


def _log_sum_exp(x: Tensor, axes: Any, keepdims: bool) -> Tensor:
    peak = _extreme(np.max, np.maximum)(x := checks.as_float(x), axes, True)
    peak = np.where(np.isfinite(peak), peak, 0)
    result = np.log(_sum(np.exp(x - peak), axes, True)) + peak
    return result if keepdims else np.squeeze(result, axes)


def _reduction(op_type: str, reduce: Callable[[Tensor, Any, bool], Tensor]) -> None:
    @reads(op_type)
    def rule(
        data: Tensor, axes: Ints = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        given = axes or (() if noop_with_empty_axes else range(data.ndim))
        chosen = normalize_axis_tuple(given, data.ndim, allow_duplicate=True)
        return in_dtype(reduce(data, tuple(sorted(set(chosen))), bool(keepdims)), data.dtype)


_reduction("ReduceSum", _sum)
_reduction("ReduceMax", _extreme(np.max, np.maximum))
_reduction("ReduceMin", _extreme(np.min, np.minimum))
_reduction("ReduceLogSumExp", _log_sum_exp)
_reduction("ReduceMean", lambda x, axes, keep: np.mean(x, axes, keepdims=keep))
_reduction("ReduceProd", lambda x, axes, keep: np.prod(x, axes, keepdims=keep))
_reduction("ReduceL1", lambda x, *rest: _sum(np.abs(x), *rest))
_reduction("ReduceSumSquare", lambda x, *rest: _sum(np.square(x), *rest))
_reduction("ReduceL2", lambda x, *rest: np.sqrt(_sum(np.square(checks.as_float(x)), *rest)))
_reduction("ReduceLogSum", lambda x, *rest: np.log(_sum(x, *rest)))


@reads("ArgMax")
def _argmax(data: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
    if select_last_index:
        return data.shape[axis] - 1 - _argmax(np.flip(data, axis), axis=axis, keepdims=keepdims)
    return argmax(data, axis=axis, keepdims=bool(keepdims))


@reads("ArgMin")
def _argmin(data: Tensor, **attributes: int) -> Tensor:
    return _argmax(-data if data.dtype.kind == "f" else ~data, **attributes)


def _cumulative(op_type: str, function: Callable[..., Tensor], identity: int) -> None:
    @reads(op_type)
    def rule(x: Tensor, axis: Int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        x = np.flip(x, axis) if reverse else x
        if exclusive:
            first = np.full_like(along(x, axis, slice(1)), identity)
            x = np.concatenate([first, along(x, axis, slice(-1))], axis)
        result = function(x, axis, x.dtype)
        return np.flip(result, axis) if reverse else result


_cumulative("CumSum", np.cumsum, 0)
_cumulative("CumProd", np.cumprod, 1)
