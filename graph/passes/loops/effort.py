"""How much compiling a graph repays."""

import math
from typing import NamedTuple

import numpy as np

from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node
from opswitch.operators.dot import dot
from opswitch.operators.loop import WORTH_COMPILING
from opswitch.storage import DENSE, Shape
from opswitch.storage.lengths import example, is_free

# In elements times instructions. Below this, calling a kernel costs more than it saves.
WORTH_CALLING = 1 << 12
_SMALLEST_GROUP = 256
# Layers with this many weights, or this many multiplications, make a graph a network.
_MANY_WEIGHTS, _MANY_PRODUCTS = 1 << 16, 1 << 22
# So do three matrix products, if one has this many multiplications and the weights are arguments.
_LARGE_PRODUCT = 1 << 19


class Effort(NamedTuple):
    """least_size: that of the smallest group.

    is_network: every step that can be is generated, so that no Python runs between the layers.
    may_grow: a size with a free length in it counts as large.
    """

    least_size: int
    is_network: bool
    may_grow: bool

    @property
    def takes_all(self) -> bool:
        return self.least_size == 1

    def size(self, shape: Shape) -> int:
        size = math.prod(shape)
        return max(example(size), WORTH_COMPILING * (self.may_grow and is_free(size)))


def effort_for(graph: Graph, layers: list[Node], is_tuned: bool) -> Effort:
    """Free lengths that are all small leave a guard, so that large ones get a graph with loops."""
    is_preferred = current_flags().prefer is not None
    layers = [each for each in layers if each.reads()[1].spec.dtype in (np.float32, np.int8)]
    weights = [each.reads()[1].spec for each in layers]
    products = sum(
        example(layer.outputs[0].spec.size) * math.prod(weight.shape[1:])
        for layer, weight in zip(layers, weights, strict=True)
    )
    is_large = sum(each.size for each in weights) >= _MANY_WEIGHTS or products >= _MANY_PRODUCTS
    is_network = (bool(layers) and (is_large or is_tuned or is_preferred)) or _is_trained(graph)
    sizes = [slot.spec.size for node in graph.nodes for slot in (*node.reads(), *node.outputs)]
    largest = max(filter(is_free, sizes), key=example, default=0)
    may_grow = is_network or example(largest) >= WORTH_CALLING or largest >= WORTH_CALLING
    return Effort(1 if is_network or is_preferred else _SMALLEST_GROUP, is_network, may_grow)


def _is_trained(graph: Graph) -> bool:
    """Whether it has as many float32 matrix products as a layer and its two gradients."""
    dots = [(*node.reads()[:2], *node.outputs) for node in graph.nodes if node.op.operator is dot]
    specs = [[slot.spec for slot in each] for each in dots]
    works = [
        math.isqrt(math.prod(example(spec.size) for spec in each))
        for each in specs
        if all(x.dtype == np.float32 and x.stype is DENSE and x.ndim > 1 for x in each)
    ]
    return len(works) >= 3 and max(works) >= _LARGE_PRODUCT
