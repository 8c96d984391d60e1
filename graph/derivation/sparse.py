"""The sparse path of an element-wise body that keeps zero at zero: it runs on the stored values."""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.keys import fingerprint
from opswitch.graph.derivation.body import body_of
from opswitch.graph.ir import Graph, Node
from opswitch.graph.tracing.replay import replay
from opswitch.operators.primitives.calls import NumPyCall, numpy_call
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_full_like, numpy_number
from opswitch.operators.primitives.indexing import ARRAY, numpy_write
from opswitch.registry.modes import FALLBACK, FCOMPUTE, FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.records import Attrs, Definition
from opswitch.runtime.errors import Unsupported
from opswitch.storage import CSR, DENSE, Array, Shape, Spec, Tensor
from opswitch.storage.csr import flat_positions, index_dtype, stored_rows, trusted_csr
from opswitch.storage.row_sparse import trusted_row_sparse
from opswitch.storage.tensors import buffers, stype

# A storage rule is not told shapes and values, so it tries these for the dense inputs. The kernel
# checks the real ones.
_DENSE_VALUES = np.array([[-3.25, -1.5, -0.25], [0.75, 2.5, 7.0]])
_MANY_VALUES = 1 << 14
_NO_FLOAT16 = "SciPy has no float16 arrays"

# They are no ufuncs, so they run as one step, but they take each element alone.
_ELEMENTWISE_STEPS = (np.round, np.around, np.fix, np.nan_to_num, np.sinc, np.isclose, np.i0)


def storage_rule(op: Definition, query: StorageQuery) -> StorageAnswer:
    if query.all_dense:
        return FCOMPUTE
    if why_dense(op, query):
        return FALLBACK
    return FCOMPUTE_EX, next(each for each in query.stypes if each is not DENSE)


def why_dense(op: Definition, query: StorageQuery) -> str | None:
    if query.all_dense:
        return "the inputs are dense"
    if len(set(query.stypes) - {DENSE}) > 1:
        return "the sparse inputs differ in storage type"
    absent = [None] * (len(op.schema.inputs) - len(query.stypes))
    # Nor is it told the `Runtime` attributes, for which a default of 0 would be no fair trial.
    examples = {name: op.schema.attributes[name].example for name in op.schema.runtime}
    attributes = {**examples, **query.attrs}
    for dtype in (np.float64, np.int64):
        inputs = [(_DENSE_VALUES * (each is DENSE)).astype(dtype) for each in query.stypes]
        try:
            specs = [*map(hooks.described, inputs), *absent]
            reason = _not_elementwise(op, specs, attributes)
            results = [] if reason else _quietly(op, specs, [*inputs, *absent], attributes)
        except Exception:
            # The inputs are made up, so no error says anything of the real call.
            continue
        if CSR in query.stypes and any(each.dtype == np.float16 for each in results):
            return _NO_FLOAT16
        # NaN beside zeros says only that a trial value was outside the body's domain.
        found = [x[x == x] if DENSE in query.stypes and (x == 0).any() else x for x in results]
        return reason or (_not_zero(found) if found else "the body returns nothing")
    return "the body is not element-wise: it takes only some shapes"


def _not_elementwise(op: Definition, specs: Sequence[Spec | None], attributes: Attrs) -> str | None:
    if op.elementwise:
        return None
    graph = body_of(op).traced(specs, attributes).graph
    for node in graph.nodes:
        if not _is_elementwise(node):
            return f"the body is not element-wise: {node.members[0]} at {node.source}"
    if any(slot.spec.ndim for slot in graph.constants):
        return "the body is not element-wise: it has arrays of its own"
    return None


def _is_elementwise(node: Node) -> bool:
    op, specs = node.op, [slot.spec if slot else None for slot in node.inputs]
    if op.operator is numpy_write:
        target, value, *masks = (slot.spec for slot in node.inputs if slot)
        is_masked = node.attrs["key"] == (ARRAY,) and masks[0] == Spec(target.shape, bool)
        return is_masked and not (value.ndim or node.attrs["function"])
    if op.operator is numpy_full_like:
        return bool(specs[0] and node.attrs["shape"] == specs[0].shape)
    if op.operator is numpy_call:
        return all(map(_is_elementwise_call, node.attrs["calls"]))
    if op.derived and op.pure and not (op.elementwise or op.mutates):
        return _not_elementwise(op, specs, node.attrs) is None
    return bool(op.elementwise) or op.operator in (numpy_astype, numpy_number)


def _is_elementwise_call(call: NumPyCall) -> bool:
    function, given = call.function, (*call.args, *call.kwargs.values())
    is_ufunc = isinstance(function, np.ufunc) and not function.signature
    return (is_ufunc or function in _ELEMENTWISE_STEPS) and not any(map(np.ndim, given))


def _not_zero(results: Sequence[Array]) -> str | None:
    for result in results:
        if (others := result[result != 0]).size:
            return f"the body does not keep zero at zero: it gives {others[0]} there"
    return None


def _evaluated(
    op: Definition, specs: Sequence[Spec | None], values: Sequence[Any], attributes: Attrs
) -> list[Array]:
    """What the body does for inputs like `specs`, done to `values`, which have one other shape."""
    if op.elementwise:
        return [np.asarray(op.body(*values, **attributes))]
    body, shape = body_of(op), next(each.shape for each in values if each is not None)
    graph: Graph = body.traced(specs, attributes).graph
    # The operator has faster kernels for many values, if it treats their shape as it does this one.
    if math.prod(shape) >= _MANY_VALUES and _steps(graph) == _steps(
        body.traced(values, attributes).graph
    ):
        found = op.operator(*values, **attributes)
        return list(found) if op.returns_tuple else [found]
    graph = attrs.evolve(graph, nodes=tuple(_for_shape(node, shape) for node in graph.nodes))
    with hooks.unwatched():
        results = replay(graph, [*values, *body.attributes(attributes)])
    return [np.asarray(each) for each in results]


def _steps(graph: Graph) -> object:
    """What an element-wise graph does, without the shapes to which it does that."""
    slots = [*graph.inputs.values(), *graph.constants, *(x for n in graph.nodes for x in n.outputs)]
    numbers = {slot: number for number, slot in enumerate(slots)}
    nodes = [
        (node.op, {**node.attrs, "shape": None}, node.runtime, [*map(numbers.get, node.reads())])
        for node in graph.nodes
    ]
    return fingerprint(
        (nodes, graph.numbers, [*graph.constants.values()], [*map(numbers.get, graph.outputs)])
    )


def _for_shape(node: Node, shape: Shape) -> Node:
    is_filled = node.op.operator is numpy_full_like
    return attrs.evolve(node, attrs={**node.attrs, "shape": shape}) if is_filled else node


_quietly = np.errstate(all="ignore")(_evaluated)


def objection(op: Definition, /, *specs: Spec | None, **attributes: Any) -> str | None:
    sparse = {(each.stype, each.shape) for each in specs if each and each.stype is not DENSE}
    if len(sparse) != 1:
        return (
            "the sparse inputs differ in shape or storage type"
            if sparse
            else "the inputs are dense"
        )
    if op.elementwise:
        return None
    ((storage, shape),) = sparse
    results = [slot.spec for slot in body_of(op).traced(specs, attributes).graph.outputs]
    if storage is CSR and any(each.dtype == np.float16 for each in results):
        return _NO_FLOAT16
    reason = _not_elementwise(op, specs, attributes)
    if reason is None and any(each.shape != shape for each in results):
        return "the result does not have the shape of the sparse input"
    return reason


def on_stored_values(op: Definition, /, *inputs: Tensor, **attributes: Any) -> Any:
    specs = [None if each is None else hooks.described(each) for each in inputs]
    sparse = [each for each in inputs if each is not None and stype(each) is not DENSE]
    dense = [each for each in inputs if type(each) is np.ndarray]
    shape = np.broadcast_shapes(*(each.shape for each in dense))
    at_zero = [
        each
        if each is None
        else np.broadcast_to(each if stype(each) is DENSE else each.dtype.type(0), shape)
        for each in inputs
    ]
    # The body may take another branch for these `Runtime` attributes.
    reason = op.schema.runtime and objection(op, *specs, **attributes)
    if reason := reason or _not_zero(_quietly(op, specs, at_zero, attributes)):
        raise Unsupported(reason)
    union = _Union(sparse)
    values = [None if each is None else union.values_of(each) for each in inputs]
    results = [union.holding(each, values) for each in _evaluated(op, specs, values, attributes)]
    return tuple(results) if op.returns_tuple else results[0]


class _Union:
    """The places at which any of some sparse arrays, of one kind and shape, stores a value."""

    def __init__(self, arrays: Sequence[Tensor]) -> None:
        self._first, self._places = arrays[0], None
        self._pattern = self._first
        if not all(map(self._has_same_places, arrays[1:])):
            self._places = reduce(np.union1d, map(self._places_of, arrays))
            self._pattern = self._of_places(self._places)

    def _has_same_places(self, array: Tensor) -> bool:
        return all(map(np.array_equal, buffers(array)[1:], buffers(self._first)[1:]))

    def _places_of(self, array: Tensor) -> Array:
        places: Array = flat_positions(array) if stype(array) is CSR else array.indices
        return places

    def _of_places(self, places: Array) -> Tensor:
        shape = self._first.shape
        if stype(self._first) is not CSR:
            return trusted_row_sparse(np.empty((len(places), *shape[1:]), bool), places, shape)
        rows, columns = np.divmod(places, shape[1])
        index_type = index_dtype(shape, len(places))
        starts = np.searchsorted(rows, np.arange(shape[0] + 1)).astype(index_type)
        return trusted_csr(np.empty(len(places), bool), columns.astype(index_type), starts, shape)

    def values_of(self, array: Tensor) -> Array:
        pattern = self._pattern
        if stype(array) is DENSE:
            rows = (stored_rows(pattern),) if stype(pattern) is CSR else ()
            found: Array = np.broadcast_to(array, pattern.shape)[(*rows, pattern.indices)]
            return found
        if self._places is None:
            return buffers(array)[0]
        values = np.zeros(buffers(pattern)[0].shape, array.dtype)
        values[np.searchsorted(self._places, self._places_of(array))] = buffers(array)[0]
        return values

    def holding(self, values: Array, inputs: Sequence[Array | None]) -> Tensor:
        """A sparse array in memory of its own."""
        if any(each is not None and np.may_share_memory(values, each) for each in inputs):
            values = values.copy()
        indices = [each.copy() for each in buffers(self._pattern)[1:]]
        make: Any = trusted_csr if stype(self._pattern) is CSR else trusted_row_sparse
        return make(values, *indices, self._pattern.shape)
