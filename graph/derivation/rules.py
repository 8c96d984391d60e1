"""The shape rule and the gradient that follow from an operator's body."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.derivation.body import body_of
from opswitch.graph.gradients.backward import usable
from opswitch.graph.tracing.errors import at_line
from opswitch.graph.tracing.lowering.table import mapped
from opswitch.graph.tracing.scalars import concrete
from opswitch.registry.records import Attrs, Definition
from opswitch.runtime.errors import OpswitchError, TracingError
from opswitch.storage import DENSE, Spec, Tensor
from opswitch.storage.lengths import example
from opswitch.storage.tensors import stype


def shape_rule(op: Definition, /, *specs: Spec | None, **attributes: Any) -> Any:
    try:
        recording = body_of(op).traced(specs, attributes)
    except OpswitchError as error:
        if isinstance(error, TracingError) and not op.pure:
            return _on_zeros(op, specs, attributes)
        error.operator = None  # So that this operator's name goes before the message too.
        raise
    returned = recording.described()
    results = (
        returned if isinstance(returned, tuple | list) else [returned] * (returned is not None)
    )
    if not all(isinstance(each, Spec) for each in results):
        raise TracingError(f"the body must return arrays, got {returned!r}{at_line(op.place)}")
    return returned


def _on_zeros(op: Definition, specs: Sequence[Spec | None], attributes: Attrs) -> Any:
    """A body with `pure=False` may draw or store. It is then run, as one that is not derived is."""
    arrays = [spec and np.zeros(example(spec.shape), spec.dtype) for spec in specs]
    runtime = {name: op.schema.attributes[name].example for name in op.schema.runtime}
    with hooks.unwatched(), np.errstate(all="ignore"):
        result = op.body(*arrays, **runtime, **attributes)
    return mapped(lambda each: each if each is None else Spec(each.shape, each.dtype), result)


def gradient(
    op: Definition,
    dy: Any,
    y: Any,
    /,
    *inputs: Tensor,
    wanted: Sequence[bool] = (),
    **attributes: Any,
) -> list[Tensor]:
    wanted = wanted or [each is not None and each.dtype.kind == "f" for each in inputs]
    return body_of(op).gradient(dy, inputs, attributes, wanted)


def is_inlined(op: Definition, inputs: Sequence[Any], given: Attrs) -> bool:
    """A step of its own could not give a view, nor make its draws and stores only once."""
    if op.mutates or any(stype(each) is not DENSE for each in inputs):
        return False
    static = {k: concrete(v) for k, v in given.items() if k not in op.schema.runtime}
    recording = body_of(op).traced([*map(usable, inputs)], op.schema.static_attributes(static))
    graph = recording.graph
    owners, given_slots = graph.owners(), set(graph.inputs.values())
    gives_view = any(owners.get(slot, slot) in given_slots for slot in graph.outputs)
    return (
        gives_view or recording.results.has_stores or not all(node.op.pure for node in graph.nodes)
    )
