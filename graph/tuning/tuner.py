"""The choices of one compiled function: timed once, then reused and perhaps saved."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.plan import Plan
from opswitch.graph.execution.schedule import Schedule, schedule
from opswitch.graph.ir import Graph, Node
from opswitch.graph.tuning import store
from opswitch.graph.tuning.candidates import DEFAULT, choice_for, named, signature
from opswitch.graph.tuning.timing import fastest
from opswitch.runtime.errors import InvalidOption
from opswitch.storage import DENSE, Device, Spec
from opswitch.storage.casts import cast, map_buffers
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.spec import zeros_like_spec

Tune: TypeAlias = bool | str | os.PathLike[str]


class Tuner:
    """Holds one function's choices, by step signature."""

    def __init__(self, tune: Tune) -> None:
        if not isinstance(tune, bool | str | os.PathLike):
            raise InvalidOption(f"tune must be True, False or the path of a file, got {tune!r}")
        self._path = None if isinstance(tune, bool) else store.checked_path(tune)
        self._machine: dict[str, Any] | None = None
        self._choices: dict[str, str] = {}
        self._nearby: dict[Hashable, str] = {}
        self._saves = False

    def schedule(self, graph: Graph, leaves: Sequence[Any]) -> Schedule:
        if self._machine != (here := store.machine()):
            stored = store.load(self._path) if self._path else None
            self._machine, self._choices, self._saves = here, stored or {}, stored is not None
            self._nearby = {}
        plain = schedule(graph, leaves)
        steps = [x for x in plain.steps if x.node.op.pure and not x.plan.request.op.primitive]
        unknown = {signature(x.plan) for x in steps if self._choice(x.node, x.plan) is None}
        if unknown and all(slot.spec.device is Device.CPU for slot in graph.inputs.values()):
            self._choices |= _timed(plain, leaves, unknown)
            if self._path and self._saves:
                store.save(self._path, self._choices)
        return schedule(graph, leaves, self._chosen)

    def _chosen(self, node: Node, plan: Plan) -> Plan:
        choice = self._choice(node, plan) or DEFAULT
        return (choice != DEFAULT and named(plan, choice)) or plan

    def _choice(self, node: Node, plan: Plan) -> str | None:
        """A step that was timed at about these lengths is not timed again."""
        sizes = tuple(length.bit_length() for each in plan.request.present for length in each.shape)
        alike = node.name, plan.kernel, sizes
        if (choice := choice_for(plan, self._choices)) is not None:
            self._nearby[alike] = choice
        return self._nearby.get(alike)


def _timed(plain: Schedule, leaves: Sequence[Any], wanted: set[str]) -> dict[str, str]:
    """Timing runs the graph many times, so it must leave out the steps that draw or have effects.

    Their results become inputs, for which noise stands in.
    """
    graph = plain.graph
    made_up = [slot for node in graph.nodes if not node.op.pure for slot in node.outputs]
    quiet = attrs.evolve(
        graph,
        inputs={**graph.inputs, **dict(enumerate(made_up, len(leaves)))},
        nodes=tuple(node for node in graph.nodes if node.op.pure),
    )
    leaves = [*leaves, *(plain.specs[slot] for slot in made_up)]
    trial = schedule(quiet, leaves)
    try:
        with hooks.unwatched(), np.errstate(all="ignore"):
            return fastest(trial, leaves, _stand_ins(trial, leaves), wanted)
    except Exception as error:
        if len(quiet.nodes) == len(graph.nodes):
            raise
        store.logger.warning("Not tuned: a step refuses made-up random values: %s", error)
        return {}


def _stand_ins(plain: Schedule, leaves: Sequence[Any]) -> list[Any]:
    """Copies of the arguments. Blank arrays, on which any kernel agrees, turn to noise."""
    copies, rng = list(leaves), np.random.default_rng(0)
    for position, slot in plain.graph.inputs.items():
        given, spec = leaves[position], plain.specs[slot]
        if spec.stype is not DENSE:
            if isinstance(given, Spec):
                nothing = np.zeros((0, *spec.shape[1:]), spec.dtype)
                given = cast(RowSparse(nothing, [], spec.shape), spec.stype)
            copies[position] = map_buffers(given, np.copy)
        elif not spec.constant or isinstance(given, Spec):
            copies[position] = copy = zeros_like_spec(spec)
            copy[...] = 0 if isinstance(given, Spec) else given
            if spec.dtype.kind == "f" and spec.size and copy.min() == copy.max():
                copy[...] = rng.random(spec.shape)
    return copies
