"""`check_op`: every kernel, rule and gradient of an operator against its reference body."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.dispatch.call import call, checked_inputs, plan_for
from opswitch.dispatch.operator import Operator, definition_of
from opswitch.dispatch.request import blaming
from opswitch.dispatch.settings import config
from opswitch.registry import plugins
from opswitch.registry.modes import FALLBACK, FCOMPUTE_EX
from opswitch.registry.records import Definition, Kernel
from opswitch.runtime.errors import (
    DeviceError,
    InvalidOption,
    InvalidType,
    InvalidValue,
    LimitError,
)
from opswitch.storage import Device, Tensor
from opswitch.testing import _variants
from opswitch.testing._case import BODY, Case
from opswitch.testing._compiled import check_compiled
from opswitch.testing._gradient import check_gradient
from opswitch.testing._trial import Trial

# pytest then shows a failure at the line of the test, and not in here.
__tracebackhide__ = True

# How the caller is told that a call is not valid, and how any rule may turn down a storage type.
_BAD_CALL = (InvalidValue, InvalidType, LimitError)
_REFUSAL = (ValueError, TypeError, NotImplementedError)


def check_op(
    op: Operator[..., Any] | str,
    /,
    *inputs: Any,
    tolerance: float | None = None,
    gradient: bool = True,
    attrs: Mapping[str, Any] | None = None,
    **attributes: Any,
) -> None:
    """Run every kernel that can take these inputs, and raise AssertionError naming any at fault.

    Layouts, storage types, `out` and `req` are varied; the rules, the gradient and the compiled
    result are checked too. The inputs themselves are never changed. Without any, the operator's
    samples are used, in float32 and float64.

    `tolerance` is relative, and by default 1e-4 for float32 and 1e-9 for float64. `gradient=False`
    says that the operator has none. `attrs` takes attributes whose names collide with these
    keywords.
    """
    definition, rng = definition_of(op), np.random.default_rng(0)
    if tolerance is not None and not (isinstance(tolerance, numbers.Real) and tolerance >= 0):
        raise InvalidOption(f"tolerance must be a number, 0 or more, got {tolerance!r}")
    plugins.load()
    keywords = {**attributes, **(attrs or {})}
    with (
        blaming(definition),
        hooks.unwatched(),
        config(fallback="ignore"),
        np.errstate(all="ignore"),
    ):
        for case, is_derived in _cases(definition, inputs, keywords, tolerance, rng):
            if not definition.pure:
                # Two calls need not agree, so only the rules can be held to the body.
                _check_rules(case, _BAD_CALL)
                continue
            _check_case(case, rng)
            if gradient and definition.gradient and not is_derived:
                check_gradient(case, rng)
            check_compiled(case)


def _cases(
    op: Definition,
    inputs: Sequence[Any],
    keywords: Mapping[str, Any],
    tolerance: float | None,
    rng: np.random.Generator,
) -> Iterator[tuple[Case, bool]]:
    """Each call to check, and whether it only repeats the one before in float64."""

    def case_of(arguments: Sequence[Any], named: Mapping[str, Any]) -> Case:
        given, attributes = op.schema.bind(arguments, named)
        case = Case(op, checked_inputs(op, given), attributes, tolerance)
        op.schema.runtime_attributes(attributes)
        if case.request.device is not Device.CPU:
            raise DeviceError("check_op compares results on the CPU, so it takes CPU arrays only")
        return case

    if inputs or keywords.keys() & op.schema.inputs:
        yield case_of(inputs, keywords), False
    elif op.samples:
        for sample in op.samples:
            yield case_of(sample.arrays(rng), {**sample.attrs, **keywords}), False
            wide = case_of(sample.arrays(rng, np.float64), {**sample.attrs, **keywords})
            if wide.is_accepted():
                yield wide, True
    elif op.schema.inputs or op.schema.variadic:
        raise InvalidValue(
            "there are no samples to check; pass inputs to check_op, or register some with "
            f"{op.body.__name__}.add_samples(opswitch.testing.Sample(...))"
        )
    else:
        yield case_of((), keywords), False


def _check_case(case: Case, rng: np.random.Generator) -> None:
    _check_rules(case, _BAD_CALL)
    _check_kernels(case)
    for variant in _variants.storage_variants(case):
        try:
            _check_rules(variant, _REFUSAL)
        except _REFUSAL:
            continue
        if variant.request.storage[0] is FCOMPUTE_EX and not variant.request.all_dense:
            thin = _variants.thinned(variant, rng)
            if thin.is_accepted():
                _check_kernels(thin)
        _check_kernels(variant)


def _check_rules(case: Case, allowed: tuple[type[Exception], ...]) -> None:
    """Lets through the `allowed` errors, by which the operator refuses the call."""
    request = case.request
    with case.accusing("the storage rule", allowed=allowed):
        mode, _ = request.storage
    with case.accusing("the shape rule", allowed=allowed):
        declared = request.declared_outputs
    with case.accusing(BODY, allowed=allowed):
        expected = case.expected.outputs
    # Before any kernel runs: a native one would write past an output that is too small.
    for spec, output in zip(declared or (), expected, strict=False):
        if (spec.shape, spec.dtype) != (output.shape, output.dtype):
            case.fail(
                "the shape rule",
                f"gives shape {spec.shape} and dtype {spec.dtype}, "
                f"but {BODY} gives shape {output.shape} and dtype {output.dtype}",
            )
    if mode is FCOMPUTE_EX and not any(
        kernel.mode is mode and request.device in kernel.device and kernel.takes(request.stypes)
        for kernel in case.op.kernels
    ):
        case.fail(
            "the storage rule",
            f"promises FComputeEx for ({', '.join(request.stypes)}), but there is no kernel "
            "behind it; register one with fcompute_ex, or return FCOMPUTE or FALLBACK",
        )


def _check_kernels(case: Case) -> None:
    request, body = case.request, case.op.kernels[-1]
    if request.storage[0] is FALLBACK and not request.all_dense:
        # The dense kernels get their turn with dense inputs, so one call is enough for the casts.
        Trial(case, BODY, partial(_call, _with_only(case.op, body), case)).check_call(case.fresh())
        return
    # The body first, so that a fault of its own is not blamed on a kernel that hands over to it.
    for kernel in reversed(case.op.kernels):
        if request.all_dense or (kernel.mode is FCOMPUTE_EX and kernel.takes(request.stypes)):
            named = f"kernel {kernel.name!r} of backend {kernel.backend!r}"
            with config(prefer=kernel.backend):
                _check_kernel(case, kernel, BODY if kernel is body else named)


def _check_kernel(case: Case, kernel: Kernel, culprit: str) -> None:
    alone = _with_only(case.op, kernel)
    trial = Trial(case, culprit, partial(_call, alone, case))

    def is_chosen(inputs: Sequence[Tensor], how: str = "") -> bool:
        with case.accusing(culprit, how):
            return plan_for(alone, inputs, case.attrs).kernel is kernel

    results = trial.check_twice() if is_chosen(case.fresh()) else ()
    for how, inputs in _variants.layouts(case):
        if is_chosen(inputs, how):
            trial.check_call(inputs, how)
    if results:
        trial.check_new_values(partial(_call, _with_only(case.op, kernel), case))
        trial.check_destinations(results)
        trial.check_overwriting(plan_for(alone, case.fresh(), case.attrs))


def _with_only(op: Definition, kernel: Kernel) -> Definition:
    """The operator with this kernel alone, and the body for whatever it declines."""
    return attrs.evolve(op, kernels=tuple(dict.fromkeys((kernel, op.kernels[-1]))))


def _call(op: Definition, case: Case, inputs: Sequence[Tensor], **destination: Any) -> Any:
    return call(op, inputs, case.attrs, **destination)
