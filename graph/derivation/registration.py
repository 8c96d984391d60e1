"""Giving operators the rules that this folder provides, without importing those yet.

Importing the tracer would add a tenth to the start of a program that only calls operators.
"""

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from typing import Any

from opswitch.dispatch.operator import OperatorOptions, definition_of, derivers
from opswitch.operators.fused.loop import loop
from opswitch.operators.primitives.calls import numpy_call, numpy_view_call
from opswitch.operators.primitives.control import region
from opswitch.operators.primitives.scans import numpy_accumulate, numpy_reduceat
from opswitch.operators.primitives.structure import sparsifiers
from opswitch.registry import table
from opswitch.registry.modes import FCOMPUTE, FCOMPUTE_EX, DispatchMode
from opswitch.registry.records import BUILT_IN_PRIORITY, Definition, Function, Kernel
from opswitch.storage import CSR, ROW_SPARSE


@cache
def _imported(module: str, name: str) -> Any:
    return getattr(import_module(f"opswitch.graph.{module}"), name)


def _call(module: str, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    return _imported(module, name)(*arguments, **keywords)


def _later(module: str, name: str) -> Function:
    return partial(_call, module, name)


def _gradient(
    module: str, name: str, /, *given: Any, wanted: Sequence[bool] = (), **attrs: Any
) -> Any:
    """A gradient gets `wanted` only if its signature shows it."""
    return _imported(module, name)(*given, wanted=wanted, **attrs)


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
            _later("derivation.sparse", "on_stored_values"),
            FCOMPUTE_EX,
            stypes=(frozenset([CSR, ROW_SPARSE]),) if is_unary else None,
            explain=partial(_later("derivation.sparse", "why_dense"), op),
        )


def _attach(
    op: Definition, backend: str, function: Function, mode: DispatchMode, **more: Any
) -> None:
    name, priority = f"{backend}_{op.body.__name__}", BUILT_IN_PRIORITY - 1
    kernel = Kernel(name, partial(function, op), mode, backend, priority, **more)
    op.kernels = tuple(sorted((*op.kernels, kernel), key=lambda each: -each.priority))


def _rules(op: Definition) -> dict[str, Any]:
    rules: dict[str, Any] = {"shape_rule": _later("derivation.rules", "shape_rule")}
    if op.pure and not op.mutates:
        rules["gradient"] = partial(_gradient, "derivation.rules", "gradient")
        rules["expansion"] = _later("derivation.generated", "expansion")
        # MXNet has no sparse path for a built-in that is several NumPy functions.
        if not op.built_in:
            rules["storage_rule"] = _later("derivation.sparse", "storage_rule")
    return rules


def _derive_all(op: Definition, options: OperatorOptions) -> None:
    _derive(op, _rules(op))
    if op.built_in:
        return
    # Any call of it needs the tracer, and its first call should not also wait for that import.
    for module in ("rules", "generated", "sparse"):
        import_module(f"opswitch.graph.derivation.{module}")
    op.version = _imported("derivation.body", "body_of")(op).version
    op.derived_rules |= {"num_outputs"} - options.keys()
    if not op.pure:
        return
    _derive(op, {"inlined": _later("derivation.rules", "is_inlined")})
    # Each backend that can run a loop can run a body.
    for kernel in definition_of(loop).kernels[:-1]:
        slower = partial(_later("derivation.generated", "too_small"), op)
        prepare = _later("derivation.generated", "prepare")
        _attach(op, kernel.backend, prepare, FCOMPUTE, prepared=True, slower=slower)


derivers.append(_derive_all)
for _registered in table.built_ins():
    if _registered.derived:
        _derive_all(_registered, {})
for _op in (numpy_call, numpy_view_call):
    _op.gradient(partial(_gradient, "gradients.rules", "step_gradient"))
definition_of(numpy_accumulate).gradient = _later("gradients.rules", "scan_gradient")
definition_of(numpy_reduceat).gradient = _later("gradients.rules", "segments_gradient")
sparsifiers.append(_later("derivation.stored", "sparsified"))
definition_of(region).gradient = _later("gradients.loops", "reverse_region")
