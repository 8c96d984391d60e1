"""The sparse path of an element-wise body that keeps zero at zero: it runs on the stored values."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.derivation.body import body_of
from opswitch.graph.ir import Graph, Node
from opswitch.graph.tracing.replay import replay
from opswitch.operators.primitives.calls import NumPyCall, numpy_call
from opswitch.operators.primitives.elementwise import (
    numpy_astype,
    numpy_elementwise,
    numpy_full_like,
    numpy_number,
)
from opswitch.operators.primitives.indexing import ARRAY, numpy_write
from opswitch.registry.modes import FALLBACK, FCOMPUTE, FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.records import Attrs, Definition
from opswitch.runtime.errors import Unsupported
from opswitch.storage import CSR, DENSE, Array, Shape, Spec, Tensor
from opswitch.storage.stored import map_stored
from opswitch.storage.tensors import stype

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
    # A storage rule gets no `Runtime` attributes. Examples stand in, as a default may be 0.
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
    if op.derived and op.pure and not op.mutates:
        return _not_elementwise(op, specs, node.attrs) is None
    return op.operator in (numpy_elementwise, numpy_astype, numpy_number)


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
    body, shape = body_of(op), next(each.shape for each in values if each is not None)
    graph: Graph = body.traced(specs, attributes).graph
    graph = attrs.evolve(graph, nodes=tuple(_for_shape(node, shape) for node in graph.nodes))
    # The operator has faster kernels for many values, if it treats their shape as it does this one.
    is_many = math.prod(shape) >= _MANY_VALUES
    if is_many and graph.key() == body.traced(values, attributes).graph.key():
        found = op.operator(*values, **attributes)
        return list(found) if op.returns_tuple else [found]
    with hooks.unwatched():
        results = replay(graph, [*values, *body.attributes(attributes)])
    return [np.asarray(each) for each in results]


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

    def of_values(*values: Array | None) -> tuple[Array, ...]:
        common = np.broadcast_shapes(*(each.shape for each in values if each is not None))
        alike = [
            x if x is None or x.shape == common else np.broadcast_to(x, common) for x in values
        ]
        return tuple(_evaluated(op, specs, alike, attributes))

    results = map_stored(of_values, *inputs)
    return results if op.returns_tuple else results[0]
