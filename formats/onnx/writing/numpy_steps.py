"""The NumPy functions that run as one step, as ONNX nodes."""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.indexing import gather_elements
from opswitch.formats.onnx.nodes.shapes import padded, tile
from opswitch.formats.onnx.nodes.table import gathered
from opswitch.formats.onnx.writing.arrays import extreme_position, repeated
from opswitch.formats.onnx.writing.builder import Builder, NoForm, Rewritten, Wire, writes
from opswitch.formats.onnx.writing.elementwise import wide
from opswitch.graph.gradients.rewrites import REWRITES
from opswitch.graph.gradients.rules import moves_elements
from opswitch.graph.tracing.lowering.subscripts import grid_of
from opswitch.operators.ordering import top_positions
from opswitch.operators.primitives.calls import NumPyCall, evaluated, numpy_call, numpy_view_call
from opswitch.storage import Spec
from opswitch.storage.lengths import lengths_in


def _cumsum(w: Builder, result: Spec, a: Wire, axis: Any = None, dtype: Any = None) -> Any:
    values = w.cast(a, wide(result.dtype))
    flat = w.reshape(values, [-1]) if axis is None or not a.ndim else values
    return Wire(w("CumSum", flat, np.int64(axis or 0)), Spec(result.shape, values.dtype))


def _einsum(w: Builder, result: Spec, text: str, *operands: Any, optimize: Any = False) -> Any:
    if type(text) is not str:
        raise TypeError
    name = w("Einsum", *(w.cast(x, wide(result.dtype)) for x in operands), equation=text)
    return Wire(name, Spec(result.shape, wide(result.dtype)))


def _position(
    op_type: str, w: Builder, result: Spec, a: Wire, axis: Any = None, *, keepdims: bool = False
) -> str:
    return extreme_position(w, result, a, axis=axis, keepdims=keepdims, op_type=op_type)


_NODES: dict[Any, Callable[..., Any]] = {
    **{np.cumsum: _cumsum, np.einsum: _einsum, np.linalg.det: lambda w, result, a: w("Det", a)},
    **{np.argmax: partial(_position, "ArgMax"), np.argmin: partial(_position, "ArgMin")},
}


def _argsort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = (a.reshape(-1), 0) if axis is None or not a.ndim else (a, axis)
    return top_positions(a, k=a.shape[axis], axis=axis, largest=False)


def _sort(a: Any, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    a, axis = (a.reshape(-1), 0) if axis is None or not a.ndim else (a, axis)
    return gather_elements(a, _argsort(a, axis), axis=axis)


def _triangle(keeps: Any, m: Any, k: int = 0) -> Any:
    rows, columns = grid_of((m.shape[0], *m.shape)[-2:])
    return np.where(keeps(columns - rows, k), m, m.dtype.type(0))


def _tile(a: Any, reps: Any) -> Any:
    reps = (1,) * a.ndim + tuple(np.atleast_1d(reps).tolist())
    ndim = max(a.ndim, len(reps) - a.ndim)
    return tile(a[(*[None] * (ndim - a.ndim), ...)], reps[len(reps) - ndim :])


def _pad(array: Any, pad_width: Any, mode: str) -> Any:
    if mode not in ("edge", "reflect"):
        raise TypeError
    return padded(array, np.broadcast_to(pad_width, (array.ndim, 2)).tolist(), mode)


def _take(a: Any, indices: Any, axis: int) -> Any:
    return gathered(
        a, np.asarray(indices) if type(indices) in (int, list) else indices, axis=axis % a.ndim
    )


def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind != "f" and decimals >= 0:
        return a
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    if x.dtype.kind != "f":
        return x
    top = np.finfo(x.dtype).max
    x = np.where(x == np.inf, top if posinf is None else posinf, x)
    return np.where(x != x, nan, np.where(x == -np.inf, -top if neginf is None else neginf, x))


def _in_float64(function: Callable[..., Any], a: Any, *args: Any, **kwargs: Any) -> Any:
    """The statistics of floats have been traced already, so these are of other dtypes."""
    if a.dtype.char in "fd":
        raise TypeError
    return function(a.astype(np.float32 if a.dtype.kind == "f" else np.float64), *args, **kwargs)


# Their rewrites for gradients have the same values too.
_AS_FOR_GRADIENTS = (
    *("ufunc.accumulate", "ufunc.reduce", np.cumprod, np.median, np.average, np.trapezoid, np.kron),
    *(np.block, np.linalg.multi_dot, np.polyval, np.trace, np.modf, np.nanmax, np.nanmin, np.sinc),
    *(np.cross, np.vecdot, np.linalg.vecdot),
)
_FORMULAS: dict[Any, Callable[..., Any]] = {
    **{function: REWRITES[function] for function in _AS_FOR_GRADIENTS},
    **{f: partial(_in_float64, f) for f in (np.mean, np.var, np.std, np.linalg.norm)},
    **{np.argsort: _argsort, np.sort: _sort, np.tile: _tile, np.repeat: repeated, np.pad: _pad},
    **{np.tril: partial(_triangle, operator.le), np.triu: partial(_triangle, operator.ge)},
    **{np.round: _round, np.around: _round, np.fix: np.trunc, np.nan_to_num: _nan_to_num},
    **{np.take: _take, np.fliplr: lambda m: m[:, ::-1], np.flipud: lambda m: m[::-1]},
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: (a != 0).sum(axis, keepdims=keepdims),
    np.isclose: lambda a, b, rtol=1e-5, atol=1e-8: (a == b) | (abs(a - b) <= atol + rtol * abs(b)),
}


def _moved(sources: Any, data: Any) -> Any:
    return gathered(np.concatenate([np.zeros(1, data.dtype), data.reshape(-1)]), sources)


def _rewritten(call: NumPyCall, *inputs: Any) -> Any:
    try:
        return evaluated([call], inputs)
    except TypeError:
        raise NoForm("ONNX has no node for this call, with these arguments") from None


@writes(numpy_call, numpy_view_call)
def _step(
    w: Builder, results: list[Spec], /, *inputs: Wire, calls: Sequence[NumPyCall], **_: Any
) -> Any:
    if len(calls) > 1:
        raise NoForm(
            "it selects by a mask, and so has a shape that depends on values. Use np.where"
        )
    (call,) = calls
    plain = call._replace(args=_as_arrays(call.args))
    args, kwargs = plain.arguments(inputs)
    is_move = len(inputs) == 1 and moves_elements(call, args, kwargs)
    if is_move and not lengths_in(inputs[0].shape) and call.function not in (np.tril, np.triu):
        # The same call on the positions, counted from 1, shows where each element comes from.
        sources = evaluated(calls, [np.arange(1, inputs[0].spec.size + 1).reshape(inputs[0].shape)])
        return Rewritten(partial(_moved, np.array(sources)), inputs)
    if call.function in _NODES:
        try:
            return [_NODES[call.function](w, results[0], *args, **kwargs)]
        except TypeError:
            raise NoForm(f"ONNX has no node for {call.name} with these arguments") from None
    if isinstance(owner := getattr(call.function, "__self__", None), np.ufunc):
        call = NumPyCall(f"ufunc.{call.name.partition('.')[2]}", (owner, *call.args), call.kwargs)
    if call.function in ("ufunc.accumulate", "ufunc.reduce", np.cumprod, np.trace):
        inputs = tuple(w.cast(each, results[0].dtype) for each in inputs)
    if call.function not in _FORMULAS:
        raise NoForm(f"ONNX has no node for {calls[0].name}")
    return Rewritten(partial(_rewritten, call._replace(function=_FORMULAS[call.function])), inputs)


def _as_arrays(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A wire has no scalar form."""
    return tuple(type(x)(x.position) if hasattr(x, "is_scalar") else x for x in args)
