"""What each operator name in a symbol file means.

A name that is not here is that of a registered operator, whose attributes are MXNet's already.

Each module in `_FAMILIES` has three tables by operator name. `TRANSLATIONS` gives a function whose
signature has MXNet's inputs, attributes and defaults. `SPELLINGS` gives other names, separated by
spaces. `OUTPUT_COUNTS` gives the number of outputs from the attributes, where it may exceed 1.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from opswitch.dispatch.operator import definition_of
from opswitch.formats.mxnet import (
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
from opswitch.formats.mxnet.attributes import parse_attributes
from opswitch.formats.mxnet.symbol import Node
from opswitch.operators import reductions
from opswitch.registry import table
from opswitch.registry.records import Definition, Function
from opswitch.registry.schema import Schema
from opswitch.runtime.errors import UnknownOperator

_FAMILIES = (attention, detection, elementwise, selection, sequences, shapes, statistics)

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

_OUTPUT_COUNTS = {name: count for x in _FAMILIES for name, count in x.OUTPUT_COUNTS.items()}
_NEWER = {name: run for family in _FAMILIES for name, run in family.TRANSLATIONS.items()}
_NEWER_NAMES = {name: name for name in _NEWER} | {
    other: name
    for family in _FAMILIES
    for name, others in family.SPELLINGS.items()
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
    return {*_USUAL_NAME, *_TRANSLATIONS, *_NEWER_NAMES, *table.names()}


def is_supplied(name: str) -> bool:
    """Whether a user has registered this operator of a family, as the first release needed."""
    try:
        return name in _NEWER_NAMES and not table.find(name).built_in
    except UnknownOperator:
        return False


def for_inference(node: Node) -> Node:
    """The node under its operator's usual name, and without what only training reads."""
    op = _USUAL_NAME.get(node.op, node.op)
    if op in _NEWER_NAMES and not is_supplied(op):
        op = _NEWER_NAMES[op]
    if op not in (*_LOSS_HEADS, "WarpCTC") or is_supplied(op):
        return node._replace(op=op)
    read = _schema_of(_LOSS_HEADS.get(op) or _NEWER[op]).attributes
    attrs = {name: text for name, text in node.attrs.items() if name in read}
    return Node(node.name, op, attrs, node.inputs[:1])


def _operator(name: str) -> Definition:
    """A name that users are free to take still has MXNet's meaning in a file."""
    built_in = table.built_ins.get(name)
    return built_in if built_in and built_in.yields_name else definition_of(name)


def translation_of(node: Node) -> Translation:
    run = _TRANSLATIONS.get(node.op)
    if node.op in integers.ARITHMETIC and not _operator(node.op).built_in:
        run = None
    if node.op in _NEWER and not is_supplied(node.op):
        run = _NEWER[node.op]
    if run:
        attrs = parse_attributes(_schema_of(run), node.attrs)
        count = 3 if attrs.get("output_mean_var") else attrs.get("num_outputs", 1)
        count = _OUTPUT_COUNTS[node.op](attrs) if node.op in _OUTPUT_COUNTS else count
        return Translation(run, _schema_of(run), attrs, count)
    op = _operator(node.op)
    attrs = parse_attributes(op.schema, node.attrs)
    return Translation(op.operator, op.schema, attrs, op.output_count(attrs, len(node.inputs)))
