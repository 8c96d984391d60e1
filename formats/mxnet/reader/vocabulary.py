"""What each operator name in a symbol file means: a rule of the table, or a registered operator."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from opswitch.formats.mxnet.nodes.table import GIVING_WAY, RULES, USUAL_NAMES, spelled
from opswitch.formats.mxnet.reader.attributes import parse_attributes
from opswitch.formats.mxnet.reader.symbol import Node
from opswitch.registry import table
from opswitch.registry.records import Function
from opswitch.registry.schema import Schema

spelled("Concat", "concat")
spelled("Flatten", "flatten")
spelled("Pad", "pad")
spelled("SliceChannel", "split")
spelled("SwapAxis", "swapaxes")
spelled("add_n", "ElementWiseSum")
spelled("broadcast_add", "broadcast_plus")
spelled("broadcast_axis", "broadcast_axes")
spelled("broadcast_maximum", "_Maximum", "_maximum")
spelled("broadcast_minimum", "_Minimum", "_minimum")
spelled("broadcast_power", "_Power", "_power")
spelled("broadcast_sub", "broadcast_minus")
spelled("elemwise_add", "_Plus", "_plus", "_add", "_grad_add")
spelled("elemwise_div", "_Div", "_div")
spelled("elemwise_mul", "_Mul", "_mul")
spelled("elemwise_sub", "_Minus", "_minus", "_sub")
spelled("max", "max_axis")
spelled("min", "min_axis")
spelled("reverse", "flip")
spelled("slice", "crop")
spelled("sum", "sum_axis")
for _name in "Div Maximum Minimum Minus Mul Plus Power RDiv RMinus RPower".split():  # noqa: SIM905
    spelled(f"_{_name.lower()}_scalar", f"_{_name}Scalar")
spelled("Concat", "_rnn_param_concat", gives_way=True)
spelled("Embedding", "_contrib_SparseEmbedding", gives_way=True)
spelled("_copy", "_contrib_gradientmultiplier", gives_way=True)

_schema_of: Callable[[Function], Schema] = cache(Schema)


class Translation(NamedTuple):
    """A node computes `run(*inputs, **attrs)`. `run` is an operator, or a function of operators."""

    run: Function
    schema: Schema
    attrs: dict[str, Any]
    output_count: int


def known_names() -> set[str]:
    return {*USUAL_NAMES, *RULES, *table.names()}


def is_replaced(name: str) -> bool:
    """Whether the node runs a user's operator, although the reader has one of this name."""
    return name in GIVING_WAY and table.users_own(name) is not None


def for_inference(node: Node) -> Node:
    """The node under its operator's usual name, and without what only training reads."""
    op = node.op if is_replaced(node.op) else USUAL_NAMES.get(node.op, node.op)
    if op not in RULES or not RULES[op].is_loss_head or is_replaced(op):
        return node._replace(op=op)
    read = _schema_of(RULES[op].run).attributes
    attrs = {name: text for name, text in node.attrs.items() if name in read}
    return Node(node.name, op, attrs, node.inputs[:1])


def translation_of(node: Node) -> Translation:
    if (rule := RULES.get(node.op)) and not is_replaced(node.op):
        attrs = parse_attributes(schema := _schema_of(rule.run), node.attrs)
        return Translation(rule.run, schema, attrs, rule.output_count(attrs))
    op = table.built_in(node.op) or table.find(node.op)
    attrs = parse_attributes(op.schema, node.attrs)
    return Translation(op.operator, op.schema, attrs, op.output_count(attrs, len(node.inputs)))
