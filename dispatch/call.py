"""The general path of a call: check the arguments, find the plan, run it, deliver the results."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch import cache, hooks, keys, outputs
from opswitch.dispatch.decision import Decision
from opswitch.dispatch.plan import NOTHING, Plan
from opswitch.dispatch.request import Request
from opswitch.dispatch.settings import check_backend, current_flags, current_settings
from opswitch.registry import plugins, table
from opswitch.registry.records import Definition
from opswitch.runtime.errors import DispatchError, InvalidValue, OpswitchError, Unsupported
from opswitch.storage import DENSE, Device, Spec, Tensor
from opswitch.storage.casts import map_buffers
from opswitch.storage.csr import has_many_values, has_plain_parts
from opswitch.storage.spec import require_numbers
from opswitch.storage.tensors import as_tensor, buffers, mark_written, may_overlap, spec_of, stype


def call(
    op: Definition,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    out: Any = None,
    req: Any = "write",
) -> Any:
    try:
        given, attributes = op.schema.bind(arguments, keywords)
        outs = out if isinstance(out, tuple | list) else (out,)
        if trace := hooks.trace_for((*given, *attributes.values(), *outs)):
            return trace.take_over(hooks.Invocation(op, given, attributes, out, req))
        only_returns = out is None and type(req) is str and req == "write"
        if only_returns and (kernel := _checking_kernel(op, given, attributes)):
            try:
                return kernel(*given)
            except Unsupported:
                pass
        inputs = checked_inputs(op, given)
        plan = plan_for(op, inputs, attributes)
        runtime = op.schema.runtime_attributes(attributes) if op.schema.runtime else NOTHING
        if plan.request.mutated:
            inputs = protect_mutated(plan, given, inputs)
        if only_returns:
            return plan.package(run(plan, inputs, None, runtime)[0])
        return plan.package(_run_into(plan, inputs, runtime, out, req))
    except OpswitchError as error:
        error.blame(op.name)
        raise


def _checking_kernel(
    op: Definition, given: Sequence[Any], attributes: Mapping[str, Any]
) -> Callable[..., Any] | None:
    """The kernel that took such a call before, if it checks CSR indices in its own pass over them.

    Whatever it hands on takes the general path, which alone refuses or tidies an array.
    """
    for each in given:
        if has_many_values(each):
            break
    else:
        return None  # Smaller calls would lose more by this look than they could gain.
    if hooks.watch.get() or not all(type(x) is np.ndarray or has_plain_parts(x) for x in given):
        return None
    plan = _cached_plan(op, given, attributes)[0]
    return plan.direct if plan else None


def checked_inputs(op: Definition, given: Sequence[Any], dry_run: bool = False) -> list[Tensor]:
    inputs = []
    for position, value in enumerate(given):
        try:
            as_given = value is None or (
                dry_run and isinstance(value, Spec) and require_numbers(value)
            )
            inputs.append(value if as_given else as_tensor(value))
        except OpswitchError as error:
            error.args = (f"input {op.schema.input_name(position)!r}: {error}",)
            raise
    return inputs


def _cached_plan(
    op: Definition, inputs: Sequence[Tensor], attributes: Mapping[str, Any]
) -> tuple[Plan | None, tuple[Any, ...] | None]:
    """The plan, if there is one, and the key by which to keep it."""
    declared = op.schema.attributes
    key = (
        op,
        current_flags(),
        *([op.version()] if op.version else ()),
        *keys.tensor_keys(inputs),
        *[
            keys.value_key(attributes[name]) if name in attributes else ...
            for name, attribute in declared.items()
            if not attribute.runtime
        ],
    )
    try:
        plan = cache.plans.get(key)
    except TypeError:
        return None, None  # An attribute such as a dict has no hash, so the plan is not kept.
    return plan if attributes.keys() <= declared.keys() else None, key


def plan_for(op: Definition, inputs: Sequence[Tensor], attributes: Mapping[str, Any]) -> Plan:
    """The cached plan for these validated inputs or Specs, made now if there is none."""
    plan, key = _cached_plan(op, inputs, attributes)
    if plan is None:
        flags, schema = current_flags(), op.schema
        plugins.load()
        generation = table.generation
        if flags.prefer and not any(kernel.backend == flags.prefer for kernel in op.kernels):
            check_backend(*current_settings()["prefer"])
        specs = tuple(None if tensor is None else spec_of(tensor) for tensor in inputs)
        plan = Plan(Request(op, specs, schema.static_attributes(attributes), flags))
        if key is not None:
            cache.store(key, plan, generation)
    return plan


def run(
    plan: Plan,
    inputs: Sequence[Tensor],
    targets: Sequence[Any] | None,
    runtime: Mapping[str, Any],
    trusted: bool = False,
) -> tuple[tuple[Tensor, ...], Decision]:
    """`plan.execute`, told to whoever observes."""
    watching = hooks.watch.get()
    reports = [observer() for observer in watching.observers] if watching else ()
    results, decision = plan.execute(inputs, targets, runtime, trusted)
    for report in reports:
        report(decision)
    return results, decision


def protect_mutated(plan: Plan, given: Sequence[Any], inputs: Sequence[Tensor]) -> list[Tensor]:
    """Check the inputs that the call changes, and copy any other input that overlaps one."""
    request = plan.request
    if request.device is not Device.CPU:
        return list(inputs)
    for position in request.mutated:
        name = f"input {request.op.schema.input_name(position)!r}, which is changed in place,"
        view = outputs.writable(given[position], name)
        values = buffers(view)[0]
        if values.size and not np.may_share_memory(values, buffers(inputs[position])[0]):
            raise InvalidValue(
                f"{name} would have to be copied first; pass it in the machine's byte order and, "
                "if it is sparse, with sorted, distinct indices"
            )
        mark_written(given[position])
    changed = [inputs[position] for position in request.mutated]
    hooks.announce_writes(changed, request.op.name)
    if request.op.takes_overlaps:
        return list(inputs)
    return [
        map_buffers(tensor, lambda array: array.copy("K"))
        if position not in request.mutated and any(may_overlap(tensor, each) for each in changed)
        else tensor
        for position, tensor in enumerate(inputs)
    ]


def checked_destinations(plan: Plan, out: Any, req: Any) -> list[outputs.Destination]:
    request = plan.request
    found = outputs.destinations(request.op, out, req, len(plan.decision.out_stypes))
    if out is not None and request.device is not Device.CPU:
        raise InvalidValue("'out' must be left out for inputs on a GPU: nothing is copied silently")
    if out is not None and (request.op.shape_rule or plan.prepared or request.mutated):
        for destination, spec in zip(found, request.outputs, strict=True):
            destination.check(spec)
    return found


def _run_into(
    plan: Plan, inputs: Sequence[Tensor], runtime: Mapping[str, Any], out: Any, req: Any
) -> list[Tensor]:
    destinations = checked_destinations(plan, out, req)
    wanted = [each for each in destinations if each.req != "null"]
    if destinations and not wanted and not plan.request.mutated:
        return [each.given for each in destinations]
    written = [each.array for each in wanted if each.array is not None]
    hooks.announce_writes(written, plan.request.op.name)
    for each in wanted:
        mark_written(each.given)
    targets = [each.target(inputs) for each in destinations] if plan.prepared else None
    results = list(run(plan, inputs, targets, runtime)[0])
    for position, (destination, result) in enumerate(zip(destinations, results, strict=True)):
        if result is None or (result is destination.array and destination.req == "write"):
            continue
        if not plan.request.op.shape_rule:
            destination.check(spec_of(result))
        elif destination.array is not None and destination.req != "null":
            _check_against_rule(result, plan.request.outputs[position], destination.array)
        # A result that is a view of an input must survive the writing of the other outputs.
        if len(results) > 1 and any(may_overlap(result, array) for array in written):
            results[position] = map_buffers(result, np.copy)
    return [each.deliver(result) for each, result in zip(destinations, results, strict=True)]


def _check_against_rule(result: Tensor, declared: Spec, out: Tensor) -> None:
    """Copying into `out` would otherwise broadcast the result, or change the dtype of `out`."""
    casting: Any = "same_kind" if stype(out) is DENSE else "equiv"
    if result.shape != declared.shape or not np.can_cast(result.dtype, declared.dtype, casting):
        raise DispatchError(f"it gave {spec_of(result)}, but its shape rule says {declared}")


def dry_run(
    op: Definition, arguments: Sequence[Any], keywords: Mapping[str, Any], out: Any, req: Any
) -> Decision:
    given, attributes = op.schema.bind(arguments, keywords)
    described = [each.spec if isinstance(each, hooks.Traced) else each for each in given]
    plan = plan_for(op, checked_inputs(op, described, dry_run=True), attributes)
    outs = out if isinstance(out, tuple | list) else (out,)
    if not any(isinstance(each, Spec) for each in outs):
        checked_destinations(plan, out, req)
    return plan.decision
