"""What a node is to a loop: an element-wise term, a reduction, or an assignment through a mask."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.tracing.lowering.unlowered import UFUNC_OF, changed_copy
from opswitch.operators.arrays import reductions
from opswitch.operators.define.axes import reduced_axes
from opswitch.operators.fused.int8 import int8_quantize
from opswitch.operators.fused.loop_functions import finite
from opswitch.operators.fused.terms import Term, Terms
from opswitch.operators.primitives.calls import NumPyCall, Operand
from opswitch.operators.primitives.elementwise import (
    numpy_astype,
    numpy_elementwise,
    numpy_full_like,
    operands_of,
)
from opswitch.operators.primitives.indexing import (
    ARRAY,
    indexes_first_axes,
    numpy_reshape,
    numpy_view,
    numpy_write,
)
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.primitives.reduction import numpy_reduce
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Shape


def may_be_elementwise(node: Node) -> bool:
    op = node.op
    is_known = op.operator in (numpy_elementwise, numpy_astype, numpy_full_like)
    is_known |= op.operator is int8_quantize and node.attrs["axis"] == -1
    return len(node.outputs) == 1 and bool(is_known or op.expansion)


def values_read(node: Node) -> Sequence[Slot | None]:
    """Its inputs, with None for one that only gives a layout."""
    return (None, *node.inputs[1:]) if node.op.operator is numpy_full_like else node.inputs


def elementwise_term(terms: Terms, node: Node, inputs: Sequence[Term | None]) -> Term:
    if not may_be_elementwise(node) or node.runtime:
        raise Unsupported("it is not element-wise")
    op, (spec,) = node.op, [slot.spec for slot in node.outputs]
    if op.operator in (numpy_astype, numpy_full_like):
        if node.attrs.get("order", "K") != "K" and spec.ndim > 1 and op.operator is numpy_astype:
            raise Unsupported("a loop keeps the order of its inputs")
        return terms.cast(inputs[-1] or terms.number(0, spec.dtype), spec.dtype)
    if op.operator is int8_quantize:
        limits, single = np.iinfo(spec.dtype), np.dtype(np.float32)
        scaled = terms.call(np.multiply, [terms.call(finite, inputs[:1], single), inputs[1]], None)
        within = terms.call(np.clip, [scaled, limits.min, limits.max], single)
        return terms.cast(terms.call(np.rint, [within], None), spec.dtype)
    if op.operator is numpy_elementwise:
        operands = operands_of(inputs, node.attrs["numbers"])
        return terms.call(node.attrs["function"], operands, spec.dtype)
    assert op.expansion is not None
    if not any(slot and slot.spec.shape == spec.shape for slot in node.inputs) and not op.inlined:
        raise Unsupported("no input has the shape of its result")
    body = op.expansion([slot and slot.spec for slot in node.inputs], node.attrs)
    if len(body.outputs) != 1 or op.returns_view:
        raise Unsupported("it is not element-wise")
    found: dict[Slot | None, Term | None] = {None: None}
    found |= {slot: inputs[position] for position, slot in body.inputs.items()}
    for slot, array in body.constants.items():
        if array.ndim:
            raise Unsupported("its body has arrays of its own")
        found[slot] = terms.number(array, array.dtype)
    for inner in body.nodes:
        if inner.has_effects:
            raise Unsupported("its body writes")
        term = elementwise_term(terms, inner, [found[slot] for slot in values_read(inner)])
        found[inner.outputs[0]] = term
    result = found[body.outputs[0]]
    assert result is not None
    return result


class Reduction(NamedTuple):
    ufunc: np.ufunc
    axes: Shape
    averages: bool


def reduction_of(node: Node) -> Reduction | None:
    op, attributes = node.op.operator, node.attrs
    if op is numpy_reduce and attributes["initial"] is None:
        return Reduction(attributes["function"], attributes["axes"], False)
    if op is reductions.mean and node.outputs[0].spec.dtype.kind == "f":
        axes = reduced_axes(node.reads()[0].spec.ndim, attributes["axis"], attributes["exclude"])
        return Reduction(np.add, axes, True)
    return None


def is_scatter(node: Node) -> bool:
    indices = node.reads()[2:] if node.op.operator is numpy_write else []
    are_integers = indices and all(each.spec.dtype.kind in "iu" for each in indices)
    return bool(are_integers and indexes_first_axes(node.attrs["key"], len(indices)))


def keeps_order(node: Node) -> bool:
    """Whether it is a view that has its input's elements in their order, if it has them all."""
    if node.op.operator is numpy_view:
        steps = [entry[2] for entry in node.attrs["key"] if type(entry) is tuple]
        return len(node.inputs) == 1 and set(steps) <= {None, 1}
    return node.op.operator is numpy_reshape


def stacked_parts(graph: Graph) -> dict[Slot, Node]:
    """The views that only give an array the axis along which it is concatenated, as in `stack`."""
    joins = [node for node in graph.nodes if node.op.operator is numpy_concatenate]
    makers = {slot: node for node in graph.nodes for slot in node.outputs if joins}
    readers = graph.readers() if joins else {}
    found: dict[Slot, Node] = {}
    for join, slot in [(each, part) for each in joins for part in each.reads()]:
        view, axis, shape = makers.get(slot), join.attrs["axis"] % slot.spec.ndim, slot.spec.shape
        if view and keeps_order(view) and len(readers[slot]) == 1 and slot not in graph.outputs:
            is_new = view.reads()[0].spec.shape == (*shape[:axis], *shape[axis + 1 :])
            found |= {slot: view} if is_new and shape[axis] == 1 and not view.has_effects else {}
    return found


def masked_term(terms: Terms, node: Node, inputs: Sequence[Term]) -> Term:
    """The new contents of `x` after `x[mask] = number`, or `x[mask] = f(y[mask], ...)`."""
    specs = [slot.spec for slot in node.inputs if slot]
    calls: Sequence[NumPyCall] = node.attrs.get("calls", ())
    if node.attrs.get("key") == (ARRAY,) and node.attrs["function"] is None:
        calls = [NumPyCall(operator.setitem, (Operand(0), Operand(2), Operand(1)), {})]
    if not calls or calls[-1].function is not operator.setitem or any(x.kwargs for x in calls):
        raise Unsupported("it is no assignment through a mask")
    values, masks = list(inputs), set()

    def whole(operand: Any) -> Term:
        is_input = type(operand) is Operand and operand.position < len(specs)
        if not is_input or specs[operand.position].shape != specs[0].shape:
            raise Unsupported("the mask does not cover the array")
        found: Term = values[operand.position]
        return found

    def selected(operand: Any) -> Any:
        if type(operand) is not Operand:
            if not isinstance(operand, int | float | np.generic):
                raise Unsupported("an operand is no number")
            return operand
        if operand.position < len(specs) and specs[operand.position].ndim:
            raise Unsupported("an operand's length must match the count of the mask")
        return values[operand.position]

    for function, args, _ in calls[:-1]:
        function, args = (args[0], args[1:]) if function is changed_copy else (function, args)
        if function is operator.getitem:
            masks.add(whole(args[1]))
            values.append(whole(args[0]))
        elif isinstance(function := UFUNC_OF.get(function, function), np.ufunc):
            is_update = calls[len(values) - len(inputs)].function is changed_copy
            operands = [*map(selected, args)]
            values.append(terms.call(function, operands, operands[0].dtype if is_update else None))
        else:
            raise Unsupported("it is not element-wise")
    _, mask, value = calls[-1].args
    if masks - {whole(mask)} or whole(mask).dtype != bool:
        raise Unsupported("the masks may differ")
    return terms.call(np.where, [whole(mask), selected(value), inputs[0]], inputs[0].dtype)
