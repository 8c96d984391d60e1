"""What a graph does with each value, which says whether an engine's quick node is close enough.

Engines compute Sigmoid and Erf to a rounding error of 1, and their Where may drop the sign of a
zero. A network keeps those nodes, since its next layer's sums round away more than that. It also
keeps a bare MaxPool, which may skip NaN.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.operators.arrays import dot, reductions
from opswitch.operators.fused import int8, linear
from opswitch.operators.nn import convolution
from opswitch.operators.nn.activation import activation, leaky_relu
from opswitch.operators.nn.batch_norm import batch_norm
from opswitch.operators.nn.dropout import dropout
from opswitch.operators.nn.fully_connected import fully_connected
from opswitch.operators.nn.normalization import layer_norm, lrn
from opswitch.operators.nn.pooling import pooling
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_elementwise
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.primitives.reduction import numpy_reduce
from opswitch.operators.vision.interpolation import resize
from opswitch.operators.vision.upsampling import up_sampling
from opswitch.storage.lengths import example

_LAYERS = {
    *(dot.dot, dot.batch_dot, fully_connected, convolution.convolution, convolution.deconvolution),
    *(linear.fused_convolution, linear.fused_fully_connected),
    *(int8.int8_quantize, int8.int8_convolution, int8.int8_fully_connected),
}
_BETWEEN_LAYERS = {
    *(np.multiply, np.add, np.subtract, np.maximum, np.clip, numpy_astype, numpy_concatenate),
    *(np.sum, reductions.mean, pooling, up_sampling, resize),
    *(batch_norm, layer_norm, lrn, dropout, activation, leaky_relu),
}
_SOFTMAX = np.subtract, np.exp, np.sum, np.divide
_MAGNIFIERS = {np.log, np.log2, np.log10, np.reciprocal, np.divide, np.sqrt, np.cbrt}


class Use(NamedTuple):
    """is_summed: it reaches the results only through the sums of layers.
    is_gate: it is summed, and first multiplies something, as in SiLU and GELU.
    shows_tail: its smallest values may matter, as it is no part of a network, or is a divisor or
        has its logarithm or a root taken.
    is_shift: it is the maximum that a softmax takes off, whose sum spreads a NaN in any case.
    """

    is_summed: bool = False
    is_gate: bool = False
    shows_tail: bool = True
    is_shift: bool = False


def _function(node: Node) -> Any:
    if node.op.operator is numpy_reduce and node.attrs["function"] is np.add:
        return np.sum
    return node.attrs["function"] if node.op.operator is numpy_elementwise else node.op.operator


def _magnifies(node: Node) -> bool:
    """Whether its result depends on the tiniest values of its last input."""
    if (function := _function(node)) is np.power:
        exponent = dict(node.attrs["numbers"]).get(1, 1)
        return bool(example(exponent).real < 1)
    return function in _MAGNIFIERS


def _is_shift(node: Node, readers: Mapping[Slot, list[Node]], outputs: Sequence[Slot]) -> bool:
    """Whether `e = exp(x - x.max(axis))` and `e / e.sum(axis)` are all that follow from it."""
    found, slot = [], node.outputs[0]
    for function in _SOFTMAX:
        fitting = [each for each in readers[slot] if _function(each) is function]
        if not fitting or not fitting[0].outputs or slot in outputs:
            return False
        found.append(fitting[0])
        slot = fitting[0].outputs[0]
    difference, exp, total, quotient = found
    return (
        all(each in found for x in (node, difference, exp, total) for each in readers[x.outputs[0]])
        and difference.inputs[0] is node.inputs[0]
        and quotient.inputs[0] is exp.outputs[0]
        and total.outputs[0].spec.ndim == node.outputs[0].spec.ndim == exp.outputs[0].spec.ndim
        and total.attrs["axes"] == node.attrs.get("axes")
    )


def uses_in(graph: Graph) -> dict[Slot, Use]:
    """For the results of its nodes."""
    exposed, readers, uses = set(graph.outputs), defaultdict[Slot, list[Node]](list), {}
    is_network, magnified = not _LAYERS.isdisjoint(map(_function, graph.nodes)), set[Slot]()
    for node in reversed(graph.nodes):
        for slot in node.outputs:
            is_summed = slot not in exposed and not node.written
            is_gate = is_summed and all(_function(x) is np.multiply for x in readers[slot])
            shows_tail = slot in magnified or not is_network
            uses[slot] = Use(
                is_summed, is_gate, shows_tail, _is_shift(node, readers, graph.outputs)
            )
        function = _function(node)
        passes_on = function in _BETWEEN_LAYERS or node.op.returns_view
        is_hidden = passes_on and all(uses[slot].is_summed for slot in node.outputs)
        keeps_tail = passes_on and (len(node.inputs) == 1 or function is np.multiply)
        if _magnifies(node) or (keeps_tail and not magnified.isdisjoint(node.outputs)):
            magnified.update(filter(None, node.inputs[-1:] if not keeps_tail else node.inputs))
        for slot in node.reads():
            readers[slot].append(node)
            if not (is_hidden or function in _LAYERS):
                exposed.add(slot)
    return uses
