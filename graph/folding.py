"""Computing, once, the nodes whose inputs are all constants."""

import weakref
from collections.abc import Hashable

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.cache import value_key
from opswitch.dispatch.call import plan_for
from opswitch.dispatch.settings import config, overriding
from opswitch.graph.ir import Graph, Node
from opswitch.registry import table
from opswitch.storage.casts import constant
from opswitch.storage.kinds import Device
from opswitch.storage.tensors import Tensor


@attrs.frozen(eq=False)
class Folded:
    """Holds the inputs too, so that their ids stay theirs while this can be found by them."""

    inputs: list[Tensor]
    results: list[Tensor]


class Folder:
    """Shares folded constants between the programs of one function, while any of them lives."""

    def __init__(self) -> None:
        self._known: weakref.WeakValueDictionary[Hashable, Folded] = weakref.WeakValueDictionary()

    def fold(self, graph: Graph, keep_alive: list[Folded]) -> Graph:
        constants, nodes = dict(graph.constants), []
        written, owners = graph.written(), graph.owners()
        for node in graph.nodes:
            changed_later = any(owners.get(slot, slot) in written for slot in node.outputs)
            known = all(slot in constants for slot in node.reads()) and any(node.inputs)
            folded = None
            if known and not (node.has_effects or changed_later or node.takes_arguments):
                folded = self._evaluate(node, [slot and constants[slot] for slot in node.inputs])
            if folded is None:
                nodes.append(node)
            else:
                keep_alive.append(folded)
                constants.update(zip(node.outputs, folded.results, strict=True))
        return attrs.evolve(graph, constants=constants, nodes=tuple(nodes)).pruned()

    def _evaluate(self, node: Node, inputs: list[Tensor]) -> Folded | None:
        attributes = value_key([*node.attrs.values(), *node.runtime.values()])
        key = node.op, table.generation, repr(attributes), *map(id, inputs)
        if (folded := self._known.get(key)) is not None:
            return folded
        with overriding(node.settings), config(fallback="ignore"), hooks.unwatched():
            plan = plan_for(node.op, inputs, node.attrs)
            # A call that densifies stays a step, where the settings can refuse or report it.
            if plan.decision.densified_bytes or plan.decision.device is not Device.CPU:
                return None
            with np.errstate(all="ignore"):
                results = plan.execute(inputs, None, node.runtime)[0]
        folded = self._known[key] = Folded(inputs, [constant(result) for result in results])
        return folded
