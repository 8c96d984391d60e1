"""Computing a dense graph at the stored places, as NumPy code on vectors of the stored values."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.derivation.places import Placed, Places, is_transposition, results_of
from opswitch.graph.ir import Node, Slot
from opswitch.graph.passes.loops.forms import reduction_of, values_read
from opswitch.graph.tracing.known import filled, zeros
from opswitch.graph.tracing.replay import replay_nodes
from opswitch.graph.tracing.tracer import labelled
from opswitch.operators.arrays.dot import dot
from opswitch.operators.fused.loop_functions import neutral
from opswitch.operators.primitives.calls import evaluated, numpy_call
from opswitch.operators.primitives.elementwise import (
    numpy_astype,
    numpy_elementwise,
    numpy_full_like,
    numpy_number,
)
from opswitch.operators.primitives.indexing import (
    ARRAY,
    numpy_broadcast,
    numpy_gather,
    numpy_reshape,
    numpy_write,
)
from opswitch.operators.primitives.structure import stored_rows
from opswitch.runtime.locks import lazy
from opswitch.storage import CSR, Tensor

_BLANK = np.zeros((), bool)
# Outside a trace these run as their bodies, which takes a tenth of the time of a call.
_SINGLE = (numpy_elementwise, numpy_number, numpy_astype)

#: A result for each row or column, and a function that counts the values which each stores.
Reduced = tuple[Tensor, Callable[[], Tensor]]


def applied(node: Node, inputs: Sequence[Any], numbers: Sequence[Any]) -> list[Tensor]:
    """An element-wise node or a view, on arrays of other shapes. Nothing is spread or changed."""
    op, result = node.op.operator, results_of(node)[0]
    if op is numpy_write:
        target, value, mask = inputs
        return [np.where(mask, value.astype(result.spec.dtype), target)]
    if op is numpy_full_like:
        value = inputs[-1] if len(inputs) > 1 and inputs[-1] is not None else _BLANK
        return [value.astype(result.spec.dtype)]
    is_same = op is numpy_reshape and node.reads()[0].spec.shape == result.spec.shape
    if op is numpy_broadcast or is_same:
        return [inputs[0]]
    if op is numpy_call:
        found = evaluated(node.attrs["calls"], inputs)
        return list(found) if type(found) is tuple else [found]
    if op in _SINGLE and hooks.trace_for(()) is None and not node.errstate:
        return [np.asarray(node.op.body(*inputs, **node.attrs, **node.runtime_values(numbers)))]
    values = dict(zip(node.inputs, inputs, strict=True))
    replay_nodes([attrs.evolve(node, row=None)], values, numbers, set(), ())
    return [values[slot] for slot in node.outputs]


def _taken(array: Tensor, *indices: Tensor) -> Tensor:
    """A constant's own indexing would not take traced indices."""
    return numpy_gather(array, *indices, key=(ARRAY,) * len(indices))


class Sampling:
    """One run. The structure is a CSR array's indices and `indptr`, or the row-sparse indices."""

    def __init__(self, places: Places, structure: Sequence[Tensor], given: Sequence[Any]) -> None:
        """`given` are the graph's arguments, with the stored values in place of the sparse ones."""
        self._places, self._structure, graph = places, structure, places.graph
        self._numbers, self._sampled = graph.with_numbers(given), dict[Placed, Tensor]()
        self._dense: dict[Any, Tensor] = dict(graph.constants)
        self._makers = {slot: node for node in graph.nodes for slot in node.outputs}
        for at, slot in graph.inputs.items():
            if slot in places.stored:
                self._sampled[slot, False], self._dense[slot] = given[at], _BLANK
            else:
                self._dense[slot] = given[at]

    def results(self) -> list[Tensor]:
        places = self._places
        for node in places.graph.nodes:
            with labelled(members=node.members, source=node.source):
                self._run(node)
        return [
            self._whole(slot, False) if slot in places.stored else self._dense[slot]
            for slot in places.graph.outputs
        ]

    def _run(self, node: Node) -> None:
        places, results = self._places, results_of(node)
        if places.runs_whole(node) and (source := places.joins.get(node)):
            join = self._product if node.op.operator is dot else self._reduced
            spec = results[0].spec
            self._dense[results[0]] = (
                join(node, source).astype(spec.dtype, copy=False).reshape(spec.shape)
            )
        elif places.runs_whole(node):
            replay_nodes([node], self._dense, self._numbers, set(), ())
        for way in (False, True):
            if any((x, way) in places.sampled for x in results) and places.can_sample(node, way):
                found = zip(results, self._sample(node, way), strict=True)
                self._sampled |= {(slot, way): value for slot, value in found}
        # A stored value serves a dense step only as the array that a new one imitates.
        self._dense |= {slot: _BLANK for slot in results if slot in places.stored}

    @lazy
    def _rows(self) -> Tensor:
        return stored_rows(*self._structure[::-1])

    def _along(self, axis: int, is_transposed: bool) -> Tensor:
        """Each stored value's position along this axis."""
        return self._structure[0] if axis != is_transposed else self._rows

    def _sample(self, node: Node, is_transposed: bool) -> list[Tensor]:
        if is_transposition(node):
            return [self._at(node.reads()[0], not is_transposed)]
        if node.op.operator is dot:
            turns = node.attrs["transpose_a"], not node.attrs["transpose_b"]
            left, right = (
                _taken(self._by_rows(slot, turns[axis]), self._along(axis, is_transposed))
                for axis, slot in enumerate(node.reads())
            )
            return [(left * right).sum(1, results_of(node)[0].spec.dtype)]
        inputs = [slot and self._at(slot, is_transposed) for slot in values_read(node)]
        return applied(node, inputs, self._numbers)

    def _by_rows(self, slot: Slot, is_transposed: bool) -> Tensor:
        """A gather of rows is slow unless each lies in one piece."""
        array, maker = self._dense[slot], self._makers.get(slot)
        array = array.T if is_transposed else array
        is_turned = bool(maker and is_transposition(maker)) != is_transposed
        return numpy_astype(array, order="C") if is_turned and min(slot.spec.shape) > 1 else array

    def _at(self, slot: Slot, is_transposed: bool) -> Tensor:
        """Its elements at the stored places, in a shape that broadcasts against those."""
        if (found := self._sampled.get((slot, is_transposed))) is not None:
            return found
        array, rank = self._dense[slot], len(self._places.shape)
        shape = (1,) * (rank - slot.spec.ndim) + slot.spec.shape
        if math.prod(shape) == 1:
            return array.reshape(()) if array.ndim else array
        if self._places.stype is not CSR:
            return array if shape[0] == 1 else _taken(array, self._structure[0])
        axes = [axis for axis in (0, 1) if shape[axis] != 1]
        array = array if array.ndim == len(axes) else array[:, 0] if axes == [0] else array[0]
        return _taken(array, *(self._along(axis, is_transposed) for axis in axes))

    def _whole(self, slot: Slot, is_transposed: bool) -> Tensor:
        """With an element for each stored one."""
        values, shape = self._at(slot, is_transposed), self._structure[0].shape
        shape += () if self._places.stype is CSR else self._places.shape[1:]
        if values.shape == shape:
            return values
        return numpy_full_like(_BLANK, values, shape=shape, dtype=values.dtype, order="C")

    def _reduced(self, node: Node, source: Slot) -> Tensor:
        reduction, is_transposed = reduction_of(node), self._places.stored[source]
        assert reduction is not None
        (ufunc, axes, averages), shape = reduction, source.spec.shape
        dtype, count = node.outputs[0].spec.dtype, math.prod(shape[axis] for axis in axes)
        values = self._whole(source, is_transposed).astype(dtype, copy=False)
        if len(axes) == 2 and ufunc is np.add:
            return values.sum(dtype=dtype) / count if averages else values.sum(dtype=dtype)
        axis = axes[0] if len(axes) == 1 else int(not is_transposed)
        by_lines = self._by_columns if axis == is_transposed else self._in_rows
        totals, counts = by_lines(ufunc, values, shape[1 - axis])
        if ufunc is np.add:
            return totals / count if averages else totals
        totals = np.where(counts() < shape[axis], ufunc(totals, dtype.type(0)), totals)
        return ufunc.reduce(totals) if len(axes) == 2 else totals

    def _in_rows(self, ufunc: np.ufunc, values: Tensor, _: int) -> Reduced:
        """`reduceat` gives an empty row the next value, of which the last row needs one too."""
        indptr, start = self._structure[1], np.full(1, _start(ufunc, values.dtype), values.dtype)
        totals, counts = (
            ufunc.reduceat(np.concatenate([values, start]), indptr),
            indptr[1:] - indptr[:-1],
        )
        return np.where(counts > 0, totals[:-1], start[0]), lambda: counts

    def _by_columns(self, ufunc: np.ufunc, values: Tensor, length: int) -> Reduced:
        def scattered(function: np.ufunc, terms: Tensor, dtype: np.dtype[Any]) -> Tensor:
            totals = filled((length,), np.array(_start(function, dtype), dtype))
            function.at(totals, self._structure[0], terms)
            return totals

        dtype = _wide(values.dtype) if ufunc is np.add else values.dtype
        return scattered(ufunc, values, dtype), partial(scattered, np.add, 1, np.dtype(np.int64))

    def _product(self, node: Node, source: Slot) -> Tensor:
        (lhs, rhs), is_transposed = node.reads(), self._places.stored[source]
        is_left, options = source is lhs, node.attrs
        summed = int(not options["transpose_a"]) if is_left else int(options["transpose_b"])
        other, turns = (
            (rhs, options["transpose_b"]) if is_left else (lhs, not options["transpose_a"])
        )
        table = self._by_rows(other, turns) if other.spec.ndim == 2 else self._dense[other]
        values, dtype = self._whole(source, is_transposed), node.outputs[0].spec.dtype
        values = values[:, None] if table.ndim == 2 else values
        totals = zeros((source.spec.shape[1 - summed], *table.shape[1:]), _wide(dtype))
        terms = values * _taken(table, self._along(summed, is_transposed))
        np.add.at(totals, self._along(1 - summed, is_transposed), terms)
        return totals if is_left else totals.T


def _start(ufunc: np.ufunc, dtype: np.dtype[Any]) -> float:
    return 0 if ufunc is np.add else neutral(ufunc, dtype)


def _wide(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """A scatter adds one term after another, which would drift in float32."""
    return np.dtype(np.float64) if dtype.kind == "f" else dtype
