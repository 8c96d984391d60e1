"""Computing, once, the nodes whose inputs are all constants."""

import weakref
from collections import Counter
from collections.abc import Callable, Hashable

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.call import plan_for
from opswitch.dispatch.settings import config, overriding
from opswitch.graph.execution.program import Program
from opswitch.graph.execution.schedule import schedule
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.registry import table
from opswitch.storage import DENSE, Device, Tensor
from opswitch.storage.casts import constant
from opswitch.storage.lengths import lengths_in


class ConstantFolding:
    """The pass. The programs of one function share its results, while any of them lives."""

    def __init__(self, folds_users: bool = True) -> None:
        self._folds_users = folds_users
        # Each result by its slot's key, which holds only while the graph lives.
        self._results: dict[Hashable, tuple[Callable[[], Tensor], Graph]] = {}

    def __call__(self, graph: Graph) -> Graph:
        self._results = {key: kept for key, kept in self._results.items() if kept[0]() is not None}
        known = _known_now(graph, self._folds_users)
        keys = {slot: (key, table.generation) for slot, key in known.items()}
        folded = [node for node in graph.nodes if node.outputs and node.outputs[0] in keys]
        if not folded:
            return graph
        nodes = [node for node in graph.nodes if not (node.outputs and node.outputs[0] in keys)]
        read = [*graph.outputs, *(slot for node in nodes for slot in node.reads())]
        read += [
            slot
            for node in folded
            if node.is_guess
            for slot in node.outputs[:1]
            if not node.op.built_in
        ]
        wanted = [s for s in dict.fromkeys(read) if s in keys and s not in graph.constants]
        found = {s: self._results[keys[s]][0]() for s in wanted if keys[s] in self._results}
        missing = tuple(slot for slot in wanted if found.get(slot) is None)
        results = _evaluated(Graph({}, graph.constants, tuple(folded), missing).pruned())
        for slot in reversed(missing):
            found[slot] = constant(results.pop())
            self._results[keys[slot]] = weakref.ref(found[slot]), graph
        return attrs.evolve(
            graph, constants={**graph.constants, **found}, nodes=tuple(nodes)
        ).pruned()


def _evaluated(graph: Graph) -> list[Tensor]:
    with config(fallback="ignore"), hooks.unwatched(), np.errstate(all="ignore"):
        return Program(schedule(graph, ()), lends_constants=True).run((), ())


def _known_now(graph: Graph, folds_users: bool) -> dict[Slot, bytes]:
    """The key of each slot that can be computed before any call."""
    written, owners = graph.written(), graph.owners()
    # Results that share memory would be copied apart.
    returned = Counter(owners.get(slot, slot) for slot in graph.outputs)
    written |= {slot for slot, count in returned.items() if count > 1}

    def can_fold(node: Node) -> bool:
        changed_later = any(owners.get(slot, slot) in written for slot in node.outputs)
        varies = node.takes_arguments or lengths_in([dict(node.attrs), dict(node.call.attrs)])
        is_fixed = any(node.inputs) and not (node.has_effects or changed_later or varies)
        return is_fixed and (folds_users or node.op.built_in) and not _must_stay_a_step(node)

    return attrs.evolve(graph, inputs={}).slot_keys(can_fold)


def _must_stay_a_step(node: Node) -> bool:
    """As does a call that densifies, which the settings can then refuse or report."""
    specs = [slot and slot.spec for slot in node.inputs]
    if all(spec.stype is DENSE and spec.device is Device.CPU for spec in specs if spec):
        return False
    with overriding(node.settings):
        decision = plan_for(node.call.op, specs, node.call.attrs).decision
    return bool(decision.densified_bytes) or decision.device is not Device.CPU
