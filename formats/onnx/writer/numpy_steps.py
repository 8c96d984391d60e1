"""Scans, and the NumPy functions that run as one step, as ONNX nodes."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import Builder, NoForm, Rewritten, Wire, writes
from opswitch.formats.onnx.writer.elementwise import wrapping
from opswitch.formats.onnx.writer.reductions import extreme_position
from opswitch.graph.gradients.moves import moved_input
from opswitch.graph.tracing.lowering.table import leaves_of
from opswitch.operators.define.decompositions import DECOMPOSITIONS
from opswitch.operators.primitives.calls import (
    Calls,
    NumPyCall,
    Operand,
    evaluated,
    numpy_call,
    numpy_view_call,
)
from opswitch.operators.primitives.scans import numpy_accumulate, numpy_position
from opswitch.storage import Spec
from opswitch.storage.lengths import lengths_in


@writes(numpy_accumulate)
def _accumulate(
    w: Builder, result: Spec, data: Wire, *, function: Any, axis: int, dtype: Any
) -> Any:
    if function is not np.add:
        steps = partial(DECOMPOSITIONS["ufunc.accumulate"], function, axis=axis, dtype=dtype)
        return Rewritten(steps, [data])
    values = w.cast(w.cast(data, result.dtype), wrapping(result.dtype))
    return Wire(w("CumSum", values, np.int64(axis)), Spec(result.shape, values.dtype))


@writes(numpy_position)
def _position(w: Builder, result: Spec, data: Wire, *, function: Any, **attrs: Any) -> str:
    op_type = "ArgMax" if function is np.argmax else "ArgMin"
    return extreme_position(w, result, data, op_type=op_type, **attrs)


def _einsum(w: Builder, result: Spec, text: str, *operands: Any, optimize: Any = False) -> Any:
    if type(text) is not str:
        raise TypeError
    dtype = wrapping(result.dtype)
    given = [w.cast(x, dtype) for x in operands]
    left, arrow, output = text.replace(" ", "").partition("->")
    terms, letters = left.split(","), sorted(set(left) & set(string.ascii_letters))
    if not arrow:
        output = "..." * ("..." in left) + "".join(x for x in letters if left.count(x) == 1)
    for letter in letters if dtype.kind != "f" else ():
        holders = [at for at, term in enumerate(terms) if letter in term]
        if letter not in output and len(holders) == 1:
            # ONNX Runtime sums integers in floats, unless it multiplies them by something.
            axis = _axis_of(letter, terms[holders[0]])
            given.append(w.expand(np.ones((), dtype), [given[holders[0]].shape[axis]]))
            terms.append(letter)
    name = w("Einsum", *given, equation=f"{','.join(terms)}->{output}")
    return Wire(name, Spec(result.shape, dtype))


def _axis_of(letter: str, term: str) -> int:
    before, _, after = term.partition("...")
    return before.index(letter) if letter in before else after.index(letter) - len(after)


def _determinant(w: Builder, result: Spec, a: Wire) -> str:
    return w("Det", w.cast(a, result.dtype))


_NODES: dict[Any, Callable[..., Any]] = {np.einsum: _einsum, np.linalg.det: _determinant}


def _moved(sources: Any, data: Any) -> Any:
    return np.take(np.concatenate([np.zeros(1, data.dtype), data.reshape(-1)]), sources)


def _is_fixed_move(call: NumPyCall, inputs: Sequence[Wire]) -> bool:
    """Whether each element of the result always comes from the same place in the one input."""
    leaves = [*leaves_of((call.args, *call.kwargs.values()))]
    follows_layout = any(type(x) is str and x.upper() in ("A", "K") for x in leaves)
    return (
        sum(type(each) is Operand for each in leaves) == 1
        and not (follows_layout or lengths_in((inputs[0].shape, call)))
        and call.function not in (np.tril, np.triu)
        and moved_input({"calls": [call]}) == 0
    )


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
    if _is_fixed_move(plain, inputs):
        # The same call on the positions, counted from 1, shows where each element comes from.
        sources = evaluated(calls, [np.arange(1, inputs[0].spec.size + 1).reshape(inputs[0].shape)])
        return Rewritten(partial(_moved, np.array(sources)), inputs)
    if call.function in _NODES:
        try:
            return [_NODES[call.function](w, results[0], *args, **kwargs)]
        except TypeError:
            raise NoForm(f"ONNX has no node for {call.name} with these arguments") from None
    if (decomposed := call.decomposed()) is None:
        raise NoForm(f"ONNX has no node for {call.name}")
    return Rewritten(Calls([decomposed]), inputs)


def _as_arrays(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A wire has no scalar form."""
    return tuple(type(x)(x.position) if hasattr(x, "is_scalar") else x for x in args)
