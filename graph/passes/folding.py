"""Computing, once, the nodes whose inputs are all constants."""

import weakref
from collections.abc import Callable
from hashlib import blake2b

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.call import plan_for
from opswitch.dispatch.keys import fingerprint
from opswitch.dispatch.settings import config, overriding
from opswitch.graph.execution.program import Program
from opswitch.graph.execution.schedule import schedule
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.registry import table
from opswitch.storage import DENSE, Device, Tensor
from opswitch.storage.casts import constant
from opswitch.storage.constants import handle_of
from opswitch.storage.lengths import lengths_in


class Folder:
    """The folding pass. The programs of one function share its results, while any of them lives."""

    def __init__(self) -> None:
        # Each result by its recipe. A recipe names objects by `id`, so their graph is kept too.
        self._results: dict[bytes, tuple[Callable[[], Tensor], Graph]] = {}

    def __call__(self, graph: Graph) -> Graph:
        self._results = {key: kept for key, kept in self._results.items() if kept[0]() is not None}
        recipes = _recipes(graph)
        folded = [node for node in graph.nodes if node.outputs and node.outputs[0] in recipes]
        if not folded:
            return graph
        nodes = [node for node in graph.nodes if not (node.outputs and node.outputs[0] in recipes)]
        read = [*graph.outputs, *(slot for node in nodes for slot in node.reads())]
        wanted = [s for s in dict.fromkeys(read) if s in recipes and s not in graph.constants]
        found = {s: self._results[recipes[s]][0]() for s in wanted if recipes[s] in self._results}
        missing = tuple(slot for slot in wanted if found.get(slot) is None)
        results = _evaluated(Graph({}, graph.constants, tuple(folded), missing).pruned())
        for slot in reversed(missing):
            found[slot] = constant(results.pop())
            self._results[recipes[slot]] = weakref.ref(found[slot]), graph
        return attrs.evolve(
            graph, constants={**graph.constants, **found}, nodes=tuple(nodes)
        ).pruned()


def _evaluated(graph: Graph) -> list[Tensor]:
    with config(fallback="ignore"), hooks.unwatched(), np.errstate(all="ignore"):
        return Program(schedule(graph, ()), lends_constants=True).run((), ())


def _recipes(graph: Graph) -> dict[Slot, bytes]:
    """For each slot that can be computed now, a digest of how."""
    recipes = {slot: b"%d " % id(handle_of(array)) for slot, array in graph.constants.items()}
    written, owners = graph.written(), graph.owners()
    for node in graph.nodes:
        if not (any(node.inputs) and all(slot in recipes for slot in node.reads())):
            continue
        changed_later = any(owners.get(slot, slot) in written for slot in node.outputs)
        if node.has_effects or changed_later or node.takes_arguments or _must_stay_a_step(node):
            continue
        if lengths_in(node.attrs):
            continue
        contents, noted = fingerprint((node.op, table.generation, node.attrs, node.runtime))
        inputs = [recipes[slot] if slot else None for slot in node.inputs]
        digest = blake2b(repr((contents, [*map(id, noted)], inputs)).encode()).digest()
        recipes |= {slot: b"%d " % at + digest for at, slot in enumerate(node.outputs)}
    return recipes


def _must_stay_a_step(node: Node) -> bool:
    """As does a call that densifies, which the settings can then refuse or report."""
    specs = [slot and slot.spec for slot in node.inputs]
    if all(spec.stype is DENSE and spec.device is Device.CPU for spec in specs if spec):
        return False
    with overriding(node.settings):
        decision = plan_for(node.op, specs, node.attrs).decision
    return bool(decision.densified_bytes) or decision.device is not Device.CPU
