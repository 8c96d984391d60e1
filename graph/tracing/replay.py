"""Making a graph's calls again."""

import itertools
import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from opswitch.dispatch import settings
from opswitch.graph.ir import Graph, Node, Slot
from opswitch.graph.tracing.tracer import labelled
from opswitch.graph.tracing.values import Value
from opswitch.storage import Tensor


def replay(graph: Graph, arguments: Sequence[Any]) -> list[Tensor]:
    """Make the graph's calls on these arguments, so that an outer trace or a tape sees them."""
    values: dict[Slot | None, Tensor] = {None: None}
    values.update(graph.constants.items())
    values.update((slot, arguments[at]) for at, slot in graph.inputs.items())
    traced = [each for each in values.values() if isinstance(each, Value)]
    written = graph.written()
    _lift(written.intersection(graph.inputs.values()), values, traced)
    replay_nodes(graph.nodes, values, graph.with_numbers(arguments), written, traced)
    return [values[slot] for slot in graph.outputs]


def _lift(slots: Iterable[Slot], values: dict[Any, Tensor], traced: Sequence[Value]) -> None:
    for slot, each in itertools.product(slots, traced):
        values[slot] = each.lifted(values[slot])


def replay_nodes(
    nodes: Sequence[Node], values: dict[Any, Tensor], arguments: Sequence[Any], written: set[Slot],
    traced: Sequence[Value],
) -> None:  # fmt: skip
    """`values` gains their results. The `written` ones can take any of the `traced` values."""
    values[None] = None
    for node in nodes:
        labels = {"members": node.members, "source": node.source, "note": node.note}
        op, attributes = node.original
        # Numbered names are numbered again, so that they stay distinct.
        if not (op.primitive or re.fullmatch(rf"{re.escape(op.operator.__name__)}\d+", node.name)):
            labels["name"] = node.name
        inputs, (out, req) = [values[slot] for slot in node.inputs], node.out_and_req(values)
        keywords = {**attributes, **node.runtime_values(arguments)}
        errstate = np.errstate(**node.errstate) if node.errstate else nullcontext()
        with settings.overriding(node.settings), labelled(**labels), errstate:
            result = op.operator(*inputs, **keywords, out=out, req=req)
        values.update(
            zip(node.outputs, result if node.op.returns_tuple else [result], strict=False)
        )
        _lift(written.intersection(node.outputs), values, traced)
