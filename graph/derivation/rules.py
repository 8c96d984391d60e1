"""Giving an operator the rules that follow from its body."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from opswitch.dispatch.operator import OperatorOptions, definition_of, derivers
from opswitch.graph.derivation import generated, sparse
from opswitch.graph.derivation.body import body_of
from opswitch.graph.gradients import rules as _gradient_rules  # noqa: F401 - the primitives' gradients
from opswitch.graph.gradients.backward import usable
from opswitch.graph.tracing.errors import at_line
from opswitch.graph.tracing.scalars import concrete
from opswitch.operators.loop import loop
from opswitch.registry import table
from opswitch.registry.modes import FCOMPUTE, FCOMPUTE_EX, DispatchMode
from opswitch.registry.records import BUILT_IN_PRIORITY, Attrs, Definition, Function, Kernel
from opswitch.runtime.errors import OpswitchError, TracingError
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Spec, Tensor
from opswitch.storage.tensors import stype


def _shape_rule(op: Definition, /, *specs: Spec | None, **attributes: Any) -> Any:
    try:
        recording = body_of(op).traced(specs, attributes)
    except OpswitchError as error:
        error.operator = None  # So that this operator's name goes before the message too.
        raise
    returned = recording.described()
    results = (
        returned if isinstance(returned, tuple | list) else [returned] * (returned is not None)
    )
    if not all(isinstance(each, Spec) for each in results):
        raise TracingError(f"the body must return arrays, got {returned!r}{at_line(op.place)}")
    return returned


def _gradient(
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


def _is_inlined(op: Definition, inputs: Sequence[Any], given: Attrs) -> bool:
    """A step of its own could not give a view, nor draw the same numbers again for its gradient."""
    if op.mutates or any(stype(each) is not DENSE for each in inputs):
        return False
    static = {k: concrete(v) for k, v in given.items() if k not in op.schema.runtime}
    graph = body_of(op).traced([*map(usable, inputs)], op.schema.static_attributes(static)).graph
    owners, given_slots = graph.owners(), set(graph.inputs.values())
    gives_view = any(owners.get(slot, slot) in given_slots for slot in graph.outputs)
    return gives_view or not all(node.op.pure for node in graph.nodes)


def _derive(op: Definition, rules: dict[str, Any]) -> None:
    rules = {
        field: partial(rule, op) for field, rule in rules.items() if getattr(op, field) is None
    }
    for field, rule in rules.items():
        setattr(op, field, rule)
    op.derived_rules |= rules.keys()
    if "storage_rule" in rules:
        is_unary = len(op.schema.inputs) == 1 and not op.schema.variadic
        _attach(
            op,
            "sparse",
            sparse.on_stored_values,
            FCOMPUTE_EX,
            stypes=(frozenset([CSR, ROW_SPARSE]),) if is_unary else None,
            unless=partial(sparse.objection, op),
            explain=partial(sparse.why_dense, op),
        )


def _attach(
    op: Definition, backend: str, function: Function, mode: DispatchMode, **more: Any
) -> None:
    name, priority = f"{backend}_{op.body.__name__}", BUILT_IN_PRIORITY - 1
    kernel = Kernel(name, partial(function, op), mode, backend, priority, **more)
    op.kernels = tuple(sorted((*op.kernels, kernel), key=lambda each: -each.priority))


def _rules(op: Definition, has_sparse_path: bool) -> dict[str, Any]:
    rules: dict[str, Any] = {"shape_rule": _shape_rule}
    if op.pure and not op.mutates:
        rules |= {"gradient": _gradient, "expansion": generated.expansion}
        rules |= {"storage_rule": sparse.storage_rule} if has_sparse_path else {}
    return rules


def _derive_users(op: Definition, options: OperatorOptions) -> None:
    if op.built_in:
        return
    _derive(op, _rules(op, True) | ({"inlined": _is_inlined} if op.pure else {}))
    op.derived_rules |= {"num_outputs"} - options.keys()
    # Each backend that can run a loop can run a body.
    for kernel in definition_of(loop).kernels[:-1] if op.pure else ():
        slower = partial(generated.too_small, op)
        _attach(op, kernel.backend, generated.prepare, FCOMPUTE, prepared=True, slower=slower)


def derive_built_ins() -> None:
    """Once all are defined. MXNet has sparse paths only for those that are one NumPy function."""
    for op in table.built_ins.values():
        if op.derived:
            _derive(op, _rules(op, op.elementwise is not None))
        elif op.elementwise and not op.primitive:
            _derive(op, {"expansion": generated.expansion})


derivers.append(_derive_users)
