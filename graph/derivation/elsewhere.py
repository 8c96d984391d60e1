"""Whether a graph's stored values are zero wherever its sparse inputs store nothing.

That is computed, on zeros and the dense inputs, as far as it takes no more memory than those do.
What a sum or a product gives, or a row combined with a column, is *unknown*. Zero times that, or
divided by it, counts as zero, as in SciPy.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.derivation.places import (
    Places,
    is_elementwise,
    is_transposition,
    named,
    results_of,
)
from opswitch.graph.derivation.sampling import applied
from opswitch.graph.ir import Node, Slot
from opswitch.graph.passes.loops.forms import values_read
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.elementwise import numpy_elementwise, operands_of

# A storage rule is told no values, so it tries these. The kernel checks the real ones.
_TRIED = np.array([[-3.25, -1.5, -0.25], [0.75, 2.5, 7.0]])
_UNKNOWN: Any = None


class Elsewhere:
    def __init__(self, places: Places) -> None:
        self._places, graph = places, places.graph
        self._written = graph.written() - places.stored.keys()
        needed, self._steps = {slot for slot, _ in places.sampled}, list[Node]()
        for node in reversed(graph.nodes):
            results = results_of(node)
            if node in places.joins:
                self._steps += [node] * places.runs_whole(node)
            elif not needed.isdisjoint(results) and self._written.isdisjoint(results):
                is_followed = is_elementwise(node) or node.op.returns_view
                needed.update(node.reads() if is_followed else ())
                self._steps += [node] * is_followed
        self._steps.reverse()

    def why_not_zero(self, arguments: Sequence[Any], is_trial: bool) -> str | None:
        """In a trial, the arrays among the arguments may be Specs."""
        places, graph = self._places, self._places.graph
        values, numbers = self._given(arguments, is_trial), graph.with_numbers(arguments)
        with np.errstate(all="ignore"), hooks.unwatched():
            for node in self._steps:
                if (source := places.joins.get(node)) and (reason := _not_zero(values.get(source))):
                    return f"the operand of {named(node)} does not keep zero at zero: {reason}"
                inputs = [*map(values.get, values_read(node))]
                found = () if source else _evaluated(node, inputs, numbers, is_trial)
                for slot, each in zip(results_of(node), found, strict=False):
                    values[slot] = _simplest(each, is_trial) if slot in places.stored else each
        reasons = (_not_zero(values.get(slot)) for slot in graph.outputs if slot in places.stored)
        reason = next(filter(None, reasons), None)
        return reason and f"the body does not keep zero at zero: {reason}"

    def _given(self, arguments: Sequence[Any], is_trial: bool) -> dict[Slot | None, Any]:
        graph, values = self._places.graph, dict[Slot | None, Any]()
        inputs = ((slot, arguments[at]) for at, slot in graph.inputs.items())
        for slot, array in (*inputs, *graph.constants.items()):
            is_number = slot in graph.constants and slot.spec.size == 1
            if slot in self._places.stored:
                values[slot] = np.zeros((), slot.spec.dtype)
            elif is_trial and not is_number:
                values[slot] = (abs(_TRIED) if slot.spec.dtype.kind == "u" else _TRIED).astype(
                    slot.spec.dtype
                )
            elif slot not in self._written:
                values[slot] = array
        return values


def _evaluated(node: Node, inputs: list[Any], numbers: Sequence[Any], is_trial: bool) -> list[Any]:
    known = [each for each, slot in zip(inputs, values_read(node), strict=True) if slot]
    is_known = all(each is not _UNKNOWN for each in known)
    if not is_elementwise(node):
        if not is_known:
            return [_UNKNOWN] * len(node.outputs)
        if is_trial or (is_transposition(node) and not inputs[0].ndim):
            return [inputs[0]] * len(node.outputs)
        return applied(node, [np.broadcast_to(inputs[0], node.reads()[0].spec.shape)], numbers)
    if node.attrs.get("function") is chain and any(map(_is_zero, inputs)):
        is_known = False
    arrays = [each for each in known if is_known and each.ndim]
    if is_known and (len(arrays) < 2 or _size_of(arrays) <= max(each.size for each in arrays)):
        return [*map(np.asarray, applied(node, inputs, numbers))]
    return [
        np.zeros((), x.spec.dtype) if _stays_zero(node, inputs) else _UNKNOWN
        for x in results_of(node)
    ]


def _size_of(arrays: Sequence[Any]) -> int:
    return math.prod(np.broadcast_shapes(*(each.shape for each in arrays)))


def _stays_zero(node: Node, inputs: list[Any]) -> bool:
    if node.op.operator is not numpy_elementwise:
        return False
    function, operands = node.attrs["function"], operands_of(inputs, node.attrs["numbers"])
    if function is np.where:
        condition, *choices = operands
        if condition is not _UNKNOWN and (np.all(condition) or not np.any(condition)):
            choices = [choices[not np.any(condition)]]
        return all(map(_is_zero, choices))
    if function in (np.multiply, chain, np.logical_and, np.bitwise_and):
        return any(map(_is_zero, operands))
    return function is np.divide and _is_zero(operands[0])


def _is_zero(value: Any) -> bool:
    return value is not _UNKNOWN and not np.count_nonzero(value)


def _simplest(value: Any, is_trial: bool) -> Any:
    """NaN beside zeros says only that a tried value was outside the domain of some function."""
    if value is _UNKNOWN or not value.ndim:
        return value
    known = value[value == value] if is_trial and (value == 0).any() else value
    return np.zeros((), value.dtype) if _is_zero(known) else value


def _not_zero(value: Any) -> str | None:
    if value is _UNKNOWN:
        return "its elements there depend on the dense inputs"
    return None if _is_zero(value) else f"it gives {value[value != 0].flat[0]} there"
