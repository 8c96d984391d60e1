"""The ways in which one step could run: other kernels, and what its own kernel offers."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import attrs
import numpy as np

from opswitch.dispatch.plan import Plan
from opswitch.dispatch.resolution import Choice, choose
from opswitch.registry import backends
from opswitch.registry.modes import FALLBACK
from opswitch.registry.records import Kernel, Prepared
from opswitch.runtime.errors import DispatchError, Unsupported
from opswitch.storage import Tensor
from opswitch.storage.tensors import buffers, stype

DEFAULT = "default"

# How far a candidate may be from the dispatcher's own choice, in units in the last place of the
# largest value. Two orders of summation differ by a few; bfloat16 would be off by thousands.
_MAX_ULPS = 32
# Stored files may name oneDNN's Winograd convolutions. These generated ones are as accurate.
_SUCCESSORS = {"winograd": "winograd_2x2", "winograd_2d": "winograd_4x4"}


def signature(plan: Plan) -> str:
    """What a choice is kept under. Steps with the same signature share one."""
    request = plan.request
    return f"{request.op.name}{request.specs} {dict(request.attrs)} {plan.kernel.name}"


def choice_for(plan: Plan, choices: Mapping[str, str]) -> str | None:
    """The stored choice, also where another kernel was the default when the step was timed."""
    step = signature(plan).removesuffix(plan.kernel.name)
    for default in (plan.kernel, *plan.request.op.kernels):
        if (choice := choices.get(step + default.name)) is not None:
            return default.name if choice == DEFAULT and default is not plan.kernel else choice
    return None


def candidates(plan: Plan) -> dict[str, Callable[[], Plan]]:
    """Functions that make the other plans for this step, by name. Each may raise `Unsupported`."""
    if plan.decision.mode is FALLBACK or not plan.request.all_dense:
        return {}
    found = _offered(plan)
    kernels = plan.request.op.kernels
    # The body has lost to a built-in kernel already, and the idle threads of NumPy's BLAS would
    # spin on into the steps after it and spoil their times.
    for kernel in kernels[:-1] if backends.find(plan.kernel.backend).built_in else kernels:
        if kernel is not plan.kernel and (other := _with_kernel(plan, kernel)):
            found |= {kernel.name: partial(_same, other), **_offered(other)}
    return found


def named(plan: Plan, name: str) -> Plan | None:
    """The candidate of this name, or the one that has taken its place."""
    offered = candidates(plan)
    if name not in offered and (successor := _SUCCESSORS.get(name.partition(": ")[2])):
        name = next((each for each in offered if each.endswith(f": {successor}")), name)
    return made(offered.get(name))


def _same(plan: Plan) -> Plan:
    return plan


def _with_kernel(plan: Plan, kernel: Kernel) -> Plan | None:
    request = plan.request
    # Preferring its backend sets aside "should not", which is what the timing will settle.
    request = attrs.evolve(request, flags=attrs.evolve(request.flags, prefer=kernel.backend))
    others = {
        each.name: "tuning chose another" for each in request.op.kernels if each is not kernel
    }
    try:
        return Plan(plan.request, choice=choose(request, others))
    except DispatchError:
        return None


def _offered(plan: Plan) -> dict[str, Callable[[], Plan]]:
    def made(make: Callable[[], Prepared]) -> Plan:
        prepared = make()
        decision = attrs.evolve(plan.decision, implementation=prepared.implementation)
        return Plan(plan.request, choice=Choice(decision, plan.kernel, prepared))

    offered = plan.prepared.candidates() if plan.prepared and plan.prepared.candidates else {}
    return {f"{plan.kernel.name}: {name}": partial(made, make) for name, make in offered.items()}


def made(make: Callable[[], Plan] | None) -> Plan | None:
    try:
        return make() if make else None
    except Unsupported:
        return None


def agrees(results: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    return all(
        stype(result) is stype(wanted) and all(map(_close, buffers(result), buffers(wanted)))
        for result, wanted in zip(results, expected, strict=True)
    )


def _close(result: Tensor, wanted: Tensor) -> bool:
    if (result.shape, result.dtype) != (wanted.shape, wanted.dtype):
        return False
    if wanted.dtype.kind != "f":
        return bool(np.array_equal(result, wanted))
    largest = np.abs(wanted).max(where=np.isfinite(wanted), initial=0)
    slack = _MAX_ULPS * np.finfo(wanted.dtype).eps * largest
    return bool(np.allclose(result, wanted, rtol=0, atol=slack, equal_nan=True))
