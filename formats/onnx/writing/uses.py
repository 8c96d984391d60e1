"""What a graph does with each value, which says whether an engine's quick node is close enough.

Engines compute Sigmoid and Erf to a rounding error of 1, and their Where may drop the sign of a
zero. A network keeps those nodes, since its next layer's sums round away more than that. It also
keeps a bare MaxPool, which may skip NaN.
"""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from opswitch.graph.ir import Graph, Node, Slot
from opswitch.operators import binary, convolution, dot, fused, int8, reductions, scalar, unary
from opswitch.operators.activation import activation, leaky_relu
from opswitch.operators.batch_norm import batch_norm
from opswitch.operators.concat import concat
from opswitch.operators.dropout import dropout
from opswitch.operators.fully_connected import fully_connected
from opswitch.operators.interpolation import resize
from opswitch.operators.normalization import layer_norm, lrn
from opswitch.operators.pooling import pooling
from opswitch.operators.primitives.elementwise import numpy_astype, numpy_elementwise
from opswitch.operators.primitives.joining import numpy_concatenate
from opswitch.operators.upsampling import up_sampling

_LAYERS = {
    *(dot.dot, dot.batch_dot, fully_connected, convolution.convolution, convolution.deconvolution),
    *(fused.fused_convolution, fused.fused_fully_connected),
    *(int8.int8_quantize, int8.int8_convolution, int8.int8_fully_connected),
}
_PRODUCTS = {np.multiply, binary.elemwise_mul, binary.broadcast_mul, scalar.mul_scalar}
_BETWEEN_LAYERS = {
    *(*_PRODUCTS, np.add, np.subtract, binary.elemwise_add, binary.broadcast_add, numpy_astype),
    *(concat, numpy_concatenate, reductions.sum, reductions.mean, pooling, up_sampling, resize),
    *(batch_norm, layer_norm, lrn, dropout, activation, leaky_relu, unary.relu, scalar.clip),
    *(np.maximum, np.clip),
}
_LOGARITHMS = {np.log, np.log2, np.log10, unary.log, unary.log2, unary.log10}


class Use(NamedTuple):
    """is_summed: it reaches the results only through the sums of layers.
    is_gate: it is summed, and first multiplies something, as in SiLU and GELU.
    is_logged: its logarithm is taken.
    """

    is_summed: bool = False
    is_gate: bool = False
    is_logged: bool = False


def _function(node: Node) -> Any:
    return node.attrs["function"] if node.op.operator is numpy_elementwise else node.op.operator


def uses_in(graph: Graph) -> dict[Slot, Use]:
    """For the results of its nodes."""
    exposed, readers, uses = set(graph.outputs), defaultdict[Slot, set[Any]](set), {}
    for node in reversed(graph.nodes):
        for slot in node.outputs:
            is_summed = slot not in exposed and not node.written
            is_gate = is_summed and readers[slot] <= _PRODUCTS
            uses[slot] = Use(is_summed, is_gate, not _LOGARITHMS.isdisjoint(readers[slot]))
        function = _function(node)
        passes_on = function in _BETWEEN_LAYERS or node.op.returns_view
        is_hidden = passes_on and all(uses[slot].is_summed for slot in node.outputs)
        for slot in node.reads():
            readers[slot].add(function)
            if not (is_hidden or function in _LAYERS):
                exposed.add(slot)
    return uses
