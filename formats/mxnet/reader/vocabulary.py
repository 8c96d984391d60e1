"""What each operator name in a symbol file means.

A name that is not here is that of a built-in operator, whose attributes are MXNet's already, or
else of a user's.

Each module in `_GROUPS` has three tables by operator name. `TRANSLATIONS` gives a function whose
signature has MXNet's inputs, attributes and defaults. `SPELLINGS` gives other names, separated by
spaces. `OUTPUT_COUNTS` gives the number of outputs from the attributes, where it may exceed 1.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from opswitch.formats.mxnet.nodes import (
    arrays,
    attention,
    detection,
    elementwise,
    integers,
    layers,
    selection,
    sequences,
    shapes,
    statistics,
)
from opswitch.formats.mxnet.reader.attributes import parse_attributes
from opswitch.formats.mxnet.reader.symbol import Node
from opswitch.operators.arrays import reductions
from opswitch.registry import table
from opswitch.registry.records import Function
from opswitch.registry.schema import Schema

_GROUPS = (attention, detection, elementwise, selection, sequences, shapes, statistics)

# Other spellings, by the name under which the table below or the registry knows them.
_SPELLINGS = {
    "BatchNorm": "BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm",
    "Cast": "cast",
    "Concat": "concat",
    "Convolution": "Convolution_v1",
    "Flatten": "flatten",
    "Pad": "pad",
    "Reshape": "reshape",
    "SliceChannel": "split",
    "SoftmaxOutput": "Softmax",
    "SwapAxis": "swapaxes",
    "_copy": "identity BlockGrad stop_gradient _CrossDeviceCopy MakeLoss make_loss",
    "add_n": "ElementWiseSum",
    "broadcast_add": "broadcast_plus",
    "broadcast_axis": "broadcast_axes",
    "broadcast_maximum": "_Maximum _maximum",
    "broadcast_minimum": "_Minimum _minimum",
    "broadcast_power": "_Power _power",
    "broadcast_sub": "broadcast_minus",
    "elemwise_add": "_Plus _plus _add _grad_add",
    "elemwise_div": "_Div _div",
    "elemwise_mul": "_Mul _mul",
    "elemwise_sub": "_Minus _minus _sub",
    "max": "max_axis",
    "min": "min_axis",
    "reverse": "flip",
    "slice": "crop",
    "sum": "sum_axis",
}
_USUAL_NAME = {other: name for name, others in _SPELLINGS.items() for other in others.split()}
_USUAL_NAME |= {
    f"_{name}Scalar": f"_{name.lower()}_scalar"
    for name in "Div Maximum Minimum Minus Mul Plus Power RDiv RMinus RPower".split()  # noqa: SIM905
}

# Their label, and most of their attributes, bear only on training.
_LOSS_HEADS: dict[str, Function] = {
    "LinearRegressionOutput": arrays.identity,
    "LogisticRegressionOutput": layers.logistic_output,
    "MAERegressionOutput": arrays.identity,
    "SVMOutput": arrays.identity,
    "SoftmaxOutput": layers.softmax_output,
}

_REDUCTIONS = ("max", "mean", "min", "prod", "sum")
_TRANSLATIONS: dict[str, Function] = {
    **_LOSS_HEADS,
    **integers.ARITHMETIC,
    **{name: partial(arrays.reduce, getattr(reductions, name)) for name in _REDUCTIONS},
    "BatchNorm": layers.batch_norm,
    "Cast": arrays.cast,
    "Convolution": layers.convolution,
    "Deconvolution": layers.deconvolution,
    "Dropout": layers.dropout,
    "Embedding": layers.embedding,
    "FullyConnected": layers.fully_connected,
    "LayerNorm": layers.layer_norm,
    "LeakyReLU": layers.leaky_relu,
    "Pooling": layers.pooling,
    "Pooling_v1": layers.pooling_v1,
    "Reshape": arrays.reshape,
    "SoftmaxActivation": layers.softmax_activation,
    "UpSampling": layers.up_sampling,
    "_arange": arrays.arange,
    "_copy": arrays.identity,
    "_full": arrays.full,
    "_ones": partial(arrays.full, value=1.0),
    "_zeros": partial(arrays.full, value=0.0),
    "amp_cast": arrays.amp_cast,
    "amp_multicast": arrays.amp_multicast,
    "argmax": arrays.argmax,
    "log_softmax": layers.log_softmax,
    "norm": arrays.norm,
    "softmax": layers.softmax,
    "squeeze": arrays.squeeze,
}

_OUTPUT_COUNTS = {name: count for x in _GROUPS for name, count in x.OUTPUT_COUNTS.items()}
# A user's operator of the same name takes the place of these.
_REPLACEABLE = {name: run for group in _GROUPS for name, run in group.TRANSLATIONS.items()}
_REPLACEABLE_NAMES = {name: name for name in _REPLACEABLE} | {
    other: name
    for group in _GROUPS
    for name, others in group.SPELLINGS.items()
    for other in others.split()
}

_schema_of: Callable[[Function], Schema] = cache(Schema)


class Translation(NamedTuple):
    """A node computes `run(*inputs, **attrs)`. `run` is an operator, or a function of operators."""

    run: Function
    schema: Schema
    attrs: dict[str, Any]
    output_count: int


def known_names() -> set[str]:
    return {*_USUAL_NAME, *_TRANSLATIONS, *_REPLACEABLE_NAMES, *table.names()}


def is_replaced(name: str) -> bool:
    """Whether the node runs a user's operator, although the reader has one of this name."""
    return name in _REPLACEABLE_NAMES and table.users_own(name) is not None


def for_inference(node: Node) -> Node:
    """The node under its operator's usual name, and without what only training reads."""
    op = _USUAL_NAME.get(node.op, node.op)
    if op in _REPLACEABLE_NAMES and not is_replaced(op):
        op = _REPLACEABLE_NAMES[op]
    if op not in (*_LOSS_HEADS, "WarpCTC") or is_replaced(op):
        return node._replace(op=op)
    read = _schema_of(_LOSS_HEADS.get(op) or _REPLACEABLE[op]).attributes
    attrs = {name: text for name, text in node.attrs.items() if name in read}
    return Node(node.name, op, attrs, node.inputs[:1])


def translation_of(node: Node) -> Translation:
    run = _TRANSLATIONS.get(node.op)
    if node.op in _REPLACEABLE and not is_replaced(node.op):
        run = _REPLACEABLE[node.op]
    if run:
        attrs = parse_attributes(_schema_of(run), node.attrs)
        count = 3 if attrs.get("output_mean_var") else attrs.get("num_outputs", 1)
        count = _OUTPUT_COUNTS[node.op](attrs) if node.op in _OUTPUT_COUNTS else count
        return Translation(run, _schema_of(run), attrs, count)
    op = table.built_in(node.op) or table.find(node.op)
    attrs = parse_attributes(op.schema, node.attrs)
    return Translation(op.operator, op.schema, attrs, op.output_count(attrs, len(node.inputs)))
