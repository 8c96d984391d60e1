"""The nodes for one call: those of its rule, those of its body, or one in our own domain."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import AttributeProto, FunctionProto, helper, numpy_helper

from opswitch.formats.onnx import annotations
from opswitch.formats.onnx.writer import (  # noqa: F401 - each fills the table
    arrays,
    boxes,
    int8,
    layers,
    normalization,
    numpy_steps,
    pooling,
    quantized,
    resizing,
)
from opswitch.formats.onnx.writer.builder import (
    OPSET,
    RULES,
    Builder,
    NoForm,
    Rewritten,
    Wire,
    is_always_empty,
)
from opswitch.graph.ir import Graph, Node
from opswitch.graph.passes.writes import without_needless_writes
from opswitch.graph.tracing.recording import graph_of
from opswitch.graph.tracing.sandbox.following import followed
from opswitch.runtime.errors import OpswitchError, TracingError
from opswitch.storage import Spec

if TYPE_CHECKING:
    from opswitch.formats.onnx.writer.graphs import GraphWriter

logger = logging.getLogger("opswitch.onnx")


class CallWriter:
    """`functions` collects those of the whole model. `writer_for` gives the writer of a body."""

    def __init__(
        self,
        w: Builder,
        functions: list[FunctionProto],
        writer_for: Callable[[Builder, Graph], "GraphWriter"],
    ) -> None:
        self._w, self._functions, self._writer_for = w, functions, writer_for

    def write(self, node: Node, inputs: Sequence[Wire | None], attrs: Any) -> list[Wire]:
        w, specs = self._w, [slot.spec for slot in node.outputs]
        if all(is_always_empty(spec.shape) for spec in specs):
            found: Any = [w.expand(np.zeros((), spec.dtype), spec.shape) for spec in specs]
        elif node.op.built_in:
            found = self.built_in(node, inputs, attrs)
        elif node.op.derived and node.op.pure:
            found = self._derived(node, inputs, attrs)
        else:
            found = self._in_own_domain(node, inputs, attrs)
        return [self.wire(each, spec) for each, spec in zip(found, specs, strict=True)]

    def wire(self, found: Any, spec: Spec) -> Wire:
        if isinstance(found, Rewritten):
            (found,) = self._inlined(*found)
        if not isinstance(found, Wire):
            found = Wire(found if type(found) is str else self._w("Identity", found), spec)
        return Wire(self._w.cast(found, spec.dtype).name, Spec(spec.shape, spec.dtype))

    def built_in(self, node: Node, inputs: Sequence[Wire | None], attrs: Any) -> Sequence[Any]:
        op, specs, before = node.op, [slot.spec for slot in node.outputs], len(self._w.nodes)
        try:
            if op.operator in RULES:
                result = specs if op.returns_tuple else specs[0]
                found = RULES[op.operator](self._w, result, *inputs, **attrs)
            elif op.primitive:
                raise NoForm("ONNX has no node for it")
            else:
                found = Rewritten(partial(op.body, **attrs), inputs)
            if isinstance(found, Rewritten):
                return self._inlined(*found)
        except (NoForm, TracingError) as why:
            op, attrs = node.original if node.row else (op, attrs)
            if op.primitive:
                raise NoForm(str(why).partition("\n")[0]) from None
            self._w.keep_first(before)
            logger.warning("%s has no standard form, so only opswitch can run the file.", op.name)
            return self._in_own_domain(node, inputs, attrs)
        return found if op.returns_tuple else [found]

    def _inlined(self, function: Callable[..., Any], operands: Sequence[Any]) -> list[Wire]:
        try:
            graph, count = _traced(function, operands)
        except TypeError as why:
            raise NoForm(f"ONNX has no nodes for this call, with these arguments: {why}") from None
        return self._writer_for(self._w, graph).write(operands)[:count]

    def _derived(self, node: Node, inputs: Sequence[Wire | None], attrs: Any) -> Sequence[Any]:
        """As a function or, if it needs a free length that its inputs lack, in place."""
        before = len(self._w.nodes)
        with suppress(NoForm, OpswitchError):
            return self._as_function(node, inputs, attrs)
        try:
            return self._inlined(partial(_body, node, **attrs), inputs)
        except (NoForm, OpswitchError) as why:
            self._w.keep_first(before)
            logger.warning("Only opswitch can run %s from the file: %s", node.op.name, why)
            return self._in_own_domain(node, inputs, attrs)

    def _as_function(self, node: Node, inputs: Sequence[Wire | None], attrs: Any) -> Sequence[Any]:
        formal = [x and Wire(f"input_{at}", x.spec) for at, x in enumerate(inputs)]
        w = Builder([*filter(None, formal)], [], is_function=True)
        graph, count = _traced(partial(_body, node, **attrs), formal)
        results = self._writer_for(w, graph).write(formal)[:count]
        function = helper.make_function(
            annotations.DOMAIN, node.op.name, [x.name for x in formal if x],
            [w("Identity", each) for each in results], w.nodes, opsets(w.nodes),
        )  # fmt: skip
        namesakes = [x for x in self._functions if x.doc_string == node.op.name]
        known = next((each for each in namesakes if each.node == function.node), None)
        if known is None:
            function.name += f"_{len(namesakes) + 1}" * bool(namesakes)
            function.doc_string = node.op.name
            self._functions.append(known := function)
        given = [*filter(None, inputs)]
        return self._w.nodes_for(known.name, len(results), given, domain=annotations.DOMAIN)

    def _in_own_domain(self, node: Node, inputs: Sequence[Wire | None], attrs: Any) -> list[str]:
        op = node.original.op
        names = self._w.nodes_for(op.name, len(node.outputs), inputs, domain=annotations.DOMAIN)
        defaults = {name: each.default for name, each in op.schema.attributes.items()}
        for name, value in attrs.items():
            if value is not None or defaults[name] is not None:
                self._w.nodes[-1].attribute.append(_attribute(name, value))
        return names


def _body(node: Node, /, *inputs: Any, **attributes: Any) -> Any:
    return followed(node.op.body)(*inputs, **attributes)


def _traced(function: Callable[..., Any], operands: Sequence[Any]) -> tuple[Graph, int]:
    """The graph of NumPy code on these wires and numbers, and how many results it has."""
    leaves = [each.spec if isinstance(each, Wire) else each for each in operands]
    with np.errstate(all="ignore"):
        recording = graph_of(lambda *given: function(*given), leaves)
    returned = recording.described()
    count = len(returned) if isinstance(returned, tuple | list) else 1
    return without_needless_writes(recording.graph), count


def opsets(nodes: Sequence[Any]) -> list[Any]:
    is_used = any(each.domain for node in nodes for each in annotations.with_inner_nodes(node))
    own = [helper.make_opsetid(annotations.DOMAIN, 1)] * is_used
    return [helper.make_opsetid("", OPSET), *own]


def _attribute(name: str, value: Any) -> Any:
    if isinstance(value, np.dtype):
        value = value.name
    items = value if type(value) in (tuple, list) else [value]
    try:
        if type(value) is np.ndarray:
            return helper.make_attribute(name, numpy_helper.from_array(value))
        if not all(isinstance(each, int | float | str | np.number) for each in items):
            raise TypeError
        plain = [int(each) if isinstance(each, int) else each for each in items]
        if not plain:
            return helper.make_attribute(name, [], attr_type=AttributeProto.INTS)
        return helper.make_attribute(name, plain if items is value else plain[0])
    except (TypeError, ValueError):
        raise NoForm(f"no ONNX attribute can hold {name}={value!r:.60}") from None
