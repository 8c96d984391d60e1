"""A block's nodes as views, element-wise functions and reductions, which fused loops can hold."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.graph.ir import Graph, Node
from opswitch.graph.passes.loops import forms
from opswitch.graph.tracing.paths import repeat
from opswitch.graph.tracing.tracer import Tracer, labelled
from opswitch.operators.arrays import reductions
from opswitch.operators.arrays.dot import batch_dot, dot
from opswitch.operators.fused.loop import uninitialised
from opswitch.operators.primitives.elementwise import apply, numpy_astype, numpy_full_like
from opswitch.operators.primitives.indexing import (
    ARRAY,
    SCALAR,
    WHOLE,
    Key,
    entries_by_axis,
    numpy_broadcast,
    numpy_gather,
    numpy_reshape,
    numpy_view,
    numpy_write,
    place_of_arrays,
    selected_shape,
)
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.primitives.reduction import numpy_reduce
from opswitch.runtime.errors import Unsupported
from opswitch.storage import DENSE, Tensor
from opswitch.storage.lengths import example
from opswitch.storage.spec import broadcast_shapes

# Past this many multiplications BLAS gains more than a driver saves. A thin product may have more.
_MOST_PRODUCTS, _MOST_THIN_PRODUCTS, _THIN = 1 << 16, 1 << 18, 4
# A reduction of this many elements goes by rows first, which threads can share.
_SHARED_FROM = 1 << 14


def expanded(graph: Graph) -> Graph:
    """Its outputs keep their slots."""
    tracer, nodes = Tracer(), list[Node]()
    with tracer.recording():
        for node in graph.nodes:
            nodes += _expanded(tracer, node)
    return tracer.in_place_of(graph, nodes) if nodes else graph


def _expanded(tracer: Tracer, node: Node) -> list[Node]:
    rule = _RULES.get(node.op.operator)
    is_plain = not node.settings and all(x.spec.stype is DENSE for x in node.reads())
    if not (rule and is_plain) or any(slot for slot, _ in node.into):
        return [node]
    start = len(tracer.nodes)
    with labelled(name=node.name, members=node.members, source=node.source):
        result = rule(node, *[slot and tracer.value_of(slot) for slot in node.inputs])
    if result is NotImplemented:
        return [node]
    renames = {result.slot: node.outputs[0]} if node.outputs else {}
    return [attrs.evolve(x.renamed(renames), errstate=node.errstate) for x in tracer.nodes[start:]]


def _stored(target: Tensor, value: Tensor, function: Any = None) -> None:
    while value.ndim > target.ndim:
        value = numpy_view(value, key=(0, ...))
    value = apply(function, target, value) if function else value
    whole = numpy_full_like(value, value, shape=target.shape, dtype=target.dtype)
    numpy_write(target, whole, key=(...,))


def _indexed_first(
    data: Tensor, key: Key, arrays: Sequence[Tensor]
) -> tuple[Tensor, list[Tensor], int]:
    """A view whose first axes the arrays of the index take, and where their axes belong after."""
    words, entries = (
        iter([x for x in key if type(x) is str]),
        entries_by_axis(data.ndim, key, arrays),
    )
    basic, scalars, indices, axes = list[Any](), list[Tensor](), list[Tensor](), list[int]()
    for _, entry in entries:
        word = next(words) if hasattr(entry, "dtype") else None
        if word == ARRAY:
            axes.append(sum(each is None or type(each) is tuple for each in basic))
        (indices if word == ARRAY else scalars).extend([entry] if word else [])
        basic.append(WHOLE if word == ARRAY else SCALAR if word else entry)
    view = numpy_view(data, *scalars, key=tuple(basic))
    place = place_of_arrays([entry for _, entry in entries])
    return np.moveaxis(view, axes, range(len(axes))), indices, place


def _gather(node: Node, data: Tensor, *arrays: Tensor) -> Any:
    view, indices, place = _indexed_first(data, node.attrs["key"], arrays)
    if not indices:
        return numpy_astype(view)
    taken = numpy_gather(view, *indices, key=(ARRAY,) * len(indices))
    rank = max(each.ndim for each in indices)
    return np.moveaxis(taken, range(rank), range(place, place + rank)) if place else taken


def _write(node: Node, target: Tensor, value: Tensor, *arrays: Tensor) -> Any:
    key, function = node.attrs["key"], node.attrs["function"]
    if any(each.dtype == bool for each in arrays):
        return NotImplemented
    view, indices, place = _indexed_first(target, key, arrays)
    if not indices:
        return _stored(view, value, function)
    shape, selected = (
        broadcast_shapes(*(x.shape for x in indices)),
        selected_shape(target.shape, key, arrays),
    )
    while value.ndim > len(selected):
        value = numpy_view(value, key=(0, ...))
    # The value and the indices may lie in the target.
    value = numpy_broadcast(numpy_astype(value), shape=selected)
    value = np.moveaxis(value, range(place, place + len(shape)), range(len(shape)))
    indices = [numpy_broadcast(numpy_astype(each), shape=shape) for each in indices]

    def one(*at: Tensor) -> None:
        if len(at) < len(shape):
            return repeat(target.recorder, shape[len(at)], lambda position: one(*at, position))
        here = (*[SCALAR] * len(at), ...)
        places = [numpy_view(each, *at, key=here) for each in indices]
        part = numpy_view(view, *places, key=(*[SCALAR] * len(places), ...))
        return _stored(part, numpy_view(value, *at, key=here), function)

    return one()


def _concatenate(node: Node, *parts: Tensor) -> Tensor:
    spec, start = node.outputs[0].spec, 0
    result, axis = uninitialised(shape=spec.shape, dtype=spec.dtype), node.attrs["axis"] % spec.ndim
    for part in parts:
        key = *[WHOLE] * axis, (start, start := start + part.shape[axis], 1)
        if example(part.size):
            _stored(numpy_view(result, key=key), part)
    return result


def _summed(terms: Tensor, function: Any, axes: Sequence[int], node: Node) -> Tensor:
    spec = node.outputs[0].spec
    axes = [axis for axis in axes if terms.shape[axis] != 1]
    parts = [axes]
    if len(axes) > 1 and spec.size == 1 and example(terms.size) >= _SHARED_FROM:
        parts = [axes[1:], axes[:1]]
    for each in parts if axes else ():
        terms = numpy_reduce(
            terms, function=function, axes=tuple(each), keepdims=True, dtype=spec.dtype
        )
    terms = terms if axes else numpy_astype(terms, dtype=spec.dtype)
    return terms if terms.shape == spec.shape else numpy_reshape(terms, shape=spec.shape)


def _reduce(node: Node, data: Tensor) -> Any:
    if (reduction := forms.reduction_of(node)) is None:
        return NotImplemented
    count = math.prod(data.shape[axis] for axis in reduction.axes)
    if reduction.averages and type(count) is not int:
        return NotImplemented
    total = _summed(data, reduction.ufunc, reduction.axes, node)
    return apply(np.divide, total, count) if reduction.averages else total


def _require_small(rows: int, depth: int, columns: int) -> None:
    rows, depth, columns = example((rows, depth, columns))
    most = _MOST_PRODUCTS if min(rows, columns) > _THIN else _MOST_THIN_PRODUCTS
    if rows * columns > 1 and rows * depth * columns > most:
        raise Unsupported("it multiplies matrices that are better left to BLAS")


def _dot(node: Node, lhs: Tensor, rhs: Tensor) -> Tensor:
    lhs = np.moveaxis(lhs, 0, -1) if node.attrs["transpose_a"] else lhs
    rhs = np.moveaxis(rhs, -1, 0) if node.attrs["transpose_b"] else rhs
    _require_small(math.prod(lhs.shape[:-1]), rhs.shape[0], math.prod(rhs.shape[1:]))
    terms = apply(np.multiply, numpy_view(lhs, key=(..., *[None] * (rhs.ndim - 1))), rhs)
    return _summed(terms, np.add, [lhs.ndim - 1], node)


def _batch_dot(node: Node, lhs: Tensor, rhs: Tensor) -> Tensor:
    lhs, rhs = (x.mT if node.attrs[f"transpose_{n}"] else x for x, n in ((lhs, "a"), (rhs, "b")))
    _require_small(lhs.shape[-2], lhs.shape[-1], rhs.shape[-1])
    terms = apply(
        np.multiply,
        numpy_view(lhs, key=(..., None)),
        numpy_view(rhs, key=(..., None, WHOLE, WHOLE)),
    )
    return _summed(terms, np.add, [terms.ndim - 2], node)


_RULES: dict[Any, Callable[..., Any]] = {
    numpy_gather: _gather,
    numpy_write: _write,
    numpy_concatenate: _concatenate,
    numpy_reduce: _reduce,
    reductions.mean: _reduce,
    dot: _dot,
    batch_dot: _batch_dot,
    # A driver lays all its arrays out in C order.
    numpy_astype: lambda node, data: numpy_astype(data, dtype=node.attrs["dtype"]),
}
