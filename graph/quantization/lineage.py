"""Names for values that hold in every trace of a function, and in other processes.

Node names will not do: they need not be unique, and they shift when a shape takes another branch.
"""

import zlib
from collections import Counter
from hashlib import blake2b

import numpy as np

from opswitch.graph.ir import Graph, Slot
from opswitch.storage.constants import derived
from opswitch.storage.tensors import Tensor

_LAYERS = ("Convolution", "FullyConnected")


def lineage(graph: Graph) -> dict[Slot, str]:
    """For each value of a traced graph, a digest of the operators that lead to it.

    The trail starts afresh at each layer, which its weights identify.
    """
    keys = {slot: f"argument {position}" for position, slot in graph.inputs.items()}
    keys |= {slot: _checksum(array) for slot, array in graph.constants.items()}
    fixed = set(graph.constants)
    repeats: Counter[str] = Counter()
    for node in graph.nodes:
        sources = list(node.reads())
        if fixed.issuperset(sources):
            fixed.update(node.outputs)
        elif node.op.name in _LAYERS and sources[1] in fixed:
            sources = sources[1:2]
        else:
            # Other constants, such as a mask, may be made anew for each shape.
            sources = [slot for slot in sources if slot not in fixed]
        call = repr((node.op.name, [keys[slot] for slot in sources]))
        repeats[call] += 1
        for position, slot in enumerate(node.outputs):
            text = f"{call} {repeats[call]} {position}"
            keys[slot] = blake2b(text.encode(), digest_size=16).hexdigest()
    return keys


def _checksum(array: Tensor) -> str:
    if type(array) is not np.ndarray:
        return str(array.shape)
    crc = derived(array, "crc", lambda _: zlib.crc32(np.ascontiguousarray(array).data))
    return f"{array.shape} {crc}"
