"""Nodes that run a registered operator."""

import keyword
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto

from opswitch.dispatch.hooks import Traced, described
from opswitch.dispatch.request import Request
from opswitch.dispatch.settings import current_flags
from opswitch.formats.onnx.annotations import DOMAIN
from opswitch.formats.onnx.nodes.table import Rule, rule_of
from opswitch.formats.onnx.nodes.values import known
from opswitch.formats.onnx.reader.body import Operation
from opswitch.registry import table
from opswitch.registry.schema import Attribute
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Tensor


def is_registered(name: str, by_a_user: bool) -> bool:
    return bool(table.users_own(name) or (not by_a_user and table.built_in(name)))


def overrides_function(node: NodeProto) -> bool:
    """Whether a user's operator takes the place of a function that the model defines.

    One that `save_onnx` wrote is what the operator was then, so it stays.
    """
    return node.domain != DOMAIN and is_registered(node.op_type, by_a_user=True)


def rule_and_attributes(node: NodeProto, attrs: Mapping[str, Any]) -> tuple[Rule, dict[str, Any]]:
    """In our own domain, a node without a note means the built-in operator if there is one."""
    name = node.op_type
    op = (node.domain == DOMAIN and table.built_in(name)) or table.find(name)
    known_attributes = op.schema.attributes
    converted = {key: _as_typed(value, known_attributes.get(key)) for key, value in attrs.items()}
    if op.mutated_positions(op.schema.static_attributes(converted)):
        raise InvalidValue(f"the operator {name!r} changes an input in place, which no node may do")
    return calling(name, op.pure, op.built_in), converted


def calling(name: str, folds: bool, built_in: bool = False) -> Rule:
    return rule_of(partial(_call, name, built_in), folds=folds)


def _as_typed(value: Any, attribute: Attribute | None) -> Any:
    """As its author typed it: ONNX has no bool, and rounds a float to float32."""
    if type(value) is tuple:
        return tuple(_as_typed(each, None) for each in value)
    if type(value) is int and value in (0, 1) and attribute:
        with suppress(InvalidOption):
            attribute.check(value)
            return value
        return bool(value)
    return float(str(np.float32(value))) if type(value) is float else value


def _call(name: str, built_in: bool, /, *inputs: Tensor, **attrs: Any) -> Any:
    op = (built_in and table.built_in(name)) or table.find(name)
    if op.shape_rule is None and any(isinstance(each, Traced) for each in inputs):
        specs = tuple(x if x is None else described(x) for x in op.schema.bind(inputs, {})[0])
        request = Request(op, specs, op.schema.static_attributes(attrs), current_flags())
        if request.shapes_depend_on_values:
            known(list(inputs))
    result = op.operator(*inputs, **attrs)
    return tuple(result) if op.returns_tuple else result


def how_to_register(operations: Sequence[Operation]) -> str:
    listed = ", ".join(
        f"{x.op_type!r:.200} (first at node {x.labels['name']!r:.200}) "
        f"of the domain {x.domain or 'ai.onnx'!r:.200}"
        for x in operations
    )
    first = operations[0]
    is_name = first.op_type.isidentifier() and not keyword.iskeyword(first.op_type)
    parameters = [f"x{at}" for at in range(min(len(first.inputs), 16))]
    parameters += ["*", *map(str, first.attrs)] if first.attrs else []
    return (
        f"it uses unknown operators: {listed}. Register each under its name before loading the "
        "model, or end the model before them with outputs=...\n\n"
        f"    @opswitch.operator(name={first.op_type!r:.200}, derive=True)\n"
        f"    def {first.op_type.lower() if is_name else 'body':.200}({', '.join(parameters)}):\n"
        "        return ...  # NumPy code"
    )
