"""`Calibration`, and the names under which it finds a value in any trace of its function.

Node names will not do: they need not be unique, and they shift when a shape takes another branch.
"""

from collections import Counter
from collections.abc import Mapping, Sequence, Set
from hashlib import blake2b
from typing import Any, NamedTuple, TypeVar

import attrs

from opswitch.graph.ir import Graph, Slot
from opswitch.graph.passes.writes import without_needless_writes
from opswitch.graph.quantization.scales import Observed
from opswitch.graph.tracing.captures import digest

T = TypeVar("T")


class Calibration(NamedTuple):
    """What was learned of a function's values, by their names.

    weights: the digests of the constants that its layers multiply by. A name refers to one by its
        position here.
    fragile: the values to keep in float32, with the relative error that each would cause.
    excluded: the names of the nodes that the user keeps in float32.
    """

    weights: Sequence[Any]
    observed: Mapping[str, Observed]
    fragile: Mapping[str, float]
    excluded: Set[str]


def weights_of(graph: Graph) -> list[Any]:
    slots = [node.inputs[1] for node in graph.nodes if node.op.int8_layer]
    sources = attrs.evolve(graph, outputs=tuple(filter(None, slots))).pruned()
    return [digest(array) for array in sources.constants.values()]


def value_names(graph: Graph, weights: Sequence[Any]) -> dict[Slot, str]:
    """For each value of a traced graph, a digest of the operators that lead to it.

    The trail starts afresh at each layer, from its weights and the arguments that reach it. It
    leaves out the views on the way: a reshape or a broadcast that changes nothing is not recorded,
    so a trace has them at only some lengths.
    """
    graph = without_needless_writes(graph)
    numbers = {each: number for number, each in enumerate(weights)}
    names = {slot: f"argument {slot.name}" for slot in graph.inputs.values()}
    reaching = {slot: frozenset([name]) for slot, name in names.items()}
    names |= {s: f"weight {numbers.get(digest(x))}" for s, x in graph.constants.items()}
    viewed: dict[Slot, Slot] = {}
    repeats: Counter[str] = Counter()
    for node in graph.nodes:
        sources, kind = node.reads(), [node.op.name]
        arguments = frozenset[str]().union(*(reaching.get(slot, ()) for slot in sources))
        if node.original.op.primitive and node.op.returns_view:
            viewed |= dict.fromkeys(node.outputs, viewed.get(sources[0], sources[0]))
            kind, trail = [], [names[sources[0]]]
        elif node.op.int8_layer and sources[1] not in reaching:
            trail = [names[sources[1]], *sorted(arguments)]
        else:
            # Constants that meet an argument, such as a mask, may be made anew for each shape.
            trail = [names[viewed.get(s, s)] for s in sources if s in reaching or not arguments]
        if node.op.primitive and (function := node.attrs.get("function")):
            kind.append(function.__name__)
        call = repr((kind, trail))
        repeats[call] += 1
        for position, slot in enumerate(node.outputs):
            text = f"{call} {repeats[call]} {position}"
            names[slot] = blake2b(text.encode(), digest_size=16).hexdigest()
        reaching |= dict.fromkeys(node.outputs if arguments else (), arguments)
    return names


def by_slot(by_name: Mapping[str, T], names: Mapping[Slot, str], graph: Graph) -> dict[Slot, T]:
    """For the values that some node of the graph reads."""
    return {slot: by_name[names[slot]] for slot in graph.readers() if names.get(slot) in by_name}
