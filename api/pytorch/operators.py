"""The operators that `to_torch` registers with `torch.library`.

Each function gets one with its own name and parameters. `opswitch::call` serves the calls that such
a schema cannot describe, and all gradients.
"""

import ast
import hashlib
import inspect
import marshal
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from inspect import Parameter
from pathlib import Path
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.graph.compile.compiled import is_compiled
from opswitch.pytorch.calls import NUMBERS, Flat, functions, results_of, split
from opswitch.pytorch.outside import require_unchanged_since, stamp_of
from opswitch.pytorch.shapes import empty_results
from opswitch.pytorch.tensors import array_of, as_tensors, require_no_tangent
from opswitch.runtime import locks
from opswitch.runtime.errors import InvalidType

Tensors = list[torch.Tensor]

_MOST_RECIPES = 1024
_CLASSES: dict[str | None, Any] = {"Tensor": torch.Tensor, "Scalar": NUMBERS, "str": str}
_REAL = frozenset([torch.Tensor, torch.nn.Parameter])
_made: dict[object, "TorchOperator"] = {}


@lru_cache(maxsize=_MOST_RECIPES)
def _flat(recipe: str) -> Flat:
    return Flat(*ast.literal_eval(recipe))


def _run(tensors: Tensors, numbers: list[Any], recipe: str, stamp: torch.Tensor | None) -> Tensors:
    """`recipe` spells the arguments of a `Flat`. A gradient may get its call's `stamp`."""
    if stamp is not None:
        require_unchanged_since(int(stamp))
    return as_tensors(_flat(recipe).run([*map(array_of, tensors)], numbers), tensors)


_SCHEMA = "(Tensor[] tensors, Scalar[] numbers, str recipe, Tensor? stamp) -> Tensor[]"
_call = torch.library.custom_op("opswitch::call", _run, mutates_args=(), schema=_SCHEMA)


def _stamped(tensors: Tensors, numbers: list[torch.types.Number], recipe: str) -> torch.Tensor:
    return torch.tensor(stamp_of(_flat(recipe).outside(tensors, numbers)), device="cpu")


def _pinned(stamp: torch.Tensor, result: torch.Tensor) -> None:
    """It claims a write, or `torch.compile` would put the stamp off until the backward pass."""


_pin = torch.library.custom_op("opswitch::pin", _pinned, mutates_args=["result"])
_stamp = torch.library.custom_op("opswitch::stamp", _stamped, mutates_args=())
_stamp.register_fake(lambda *_: torch.empty((), dtype=torch.int64, device="cpu"))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    tensors, ctx.numbers, ctx.recipe = inputs[:3]
    wanted = tuple([at for at, each in enumerate(tensors) if each.requires_grad])
    floats = [x for x in (output if type(output) is list else [output]) if x.is_floating_point()]
    recipe = _pulled(ctx.recipe, len(tensors), wanted)
    ctx.outside = stamp = None
    if _are_real(tensors):
        ctx.outside = _flat(recipe).outside([*tensors, *floats], ctx.numbers)
    elif _flat(recipe).may_read:
        stamp = _stamp([*map(torch.empty_like, (*tensors, *floats))], ctx.numbers, recipe)
        for result in floats:
            _pin(stamp, result)
    ctx.save_for_backward(stamp, *tensors)


def _are_real(tensors: Tensors) -> bool:
    return all(type(each) in _REAL and each.is_cpu for each in tensors)


@lru_cache(maxsize=_MOST_RECIPES)
def _pulled(recipe: str, count: int, wanted: tuple[int, ...]) -> str:
    name, template, pulls = ast.literal_eval(recipe)
    return repr((name, template, (*pulls, (count, wanted))))


def _gradients(ctx: Any, dys: Sequence[Any], needs: Sequence[bool]) -> list[Any]:
    if ctx.outside:
        ctx.outside.require_unchanged()
    wanted = tuple([at for at, is_needed in enumerate(needs) if is_needed])
    floats = [x for x in dys if x is not None and x.is_floating_point()]
    seeds = [x.to_sparse_csr() if x.is_sparse else x for x in floats]
    recipe = _pulled(ctx.recipe, len(needs), wanted)
    stamp, *saved = ctx.saved_tensors
    tensors = [*saved, *seeds]
    # PyTorch's dispatcher takes longer than a small gradient, and only recording needs it.
    is_recorded = torch.is_grad_enabled() or torch.compiler.is_compiling() or get_proxy_mode()
    run = _run if _are_real(tensors) and not is_recorded else _call
    found = iter(run(tensors, ctx.numbers, recipe, stamp))
    return [next(found) if is_needed else None for is_needed in needs]


def _call_backward(ctx: Any, dys: Tensors) -> tuple[Any, ...]:
    return _gradients(ctx, dys, ctx.needs_input_grad[0]), None if ctx.numbers else [], None, None


_call.register_fake(
    lambda tensors, numbers, recipe, _: empty_results(_flat(recipe), tensors, numbers)
)
_call.register_autograd(_call_backward, setup_context=_save)


def _schema_type(parameter: Parameter) -> str:
    """A guess from its hint and default. A call that proves it wrong goes to `opswitch::call`."""
    spelt = f"{parameter.annotation} {type(parameter.default)}"
    if re.search(r"Tensor|NDArray|ndarray", spelt):
        return "Tensor"
    if re.search(r"tuple|list|Sequence", spelt):
        return "SymInt[]"
    if re.search(r"\bstr\b|Literal\['", spelt):
        return "str"
    is_number = parameter.kind is Parameter.KEYWORD_ONLY or re.search(
        r"\b(int|float|bool)\b", spelt
    )
    return "Scalar" if is_number else "Tensor"


def _fits(value: Any, kind: str | None) -> bool:
    if kind == "SymInt[]":
        return type(value) is tuple and all(
            type(x) is not bool and isinstance(x, int) for x in value
        )
    return isinstance(value, _CLASSES.get(kind, ()))


class TorchOperator(torch.library.CustomOpDef):  # type: ignore[misc]
    """Call it like the operator or the function, with tensors for its arrays."""

    def __init__(self, fn: Callable[..., Any], name: str) -> None:
        op = definition_of(fn) if isinstance(fn, Operator) else None
        self.function, self.name, self.__doc__ = fn, name, fn.__doc__
        functions[name] = fn
        listed = inspect.signature(fn).parameters.values()
        own = [x for x in listed if not (op and x.name in ("out", "req"))]
        positional = {x.name: _schema_type(x) for x in own if x.kind <= x.POSITIONAL_OR_KEYWORD}
        self._positional = positional or dict.fromkeys(getattr(fn, "input_names", ()), "Tensor")
        named = {x.name: _schema_type(x) for x in own if x.kind is x.KEYWORD_ONLY}
        self._named = {key: kind for key, kind in named.items() if kind != "Tensor"}
        self._written = op.mutates if op and not callable(op.mutates) else ()
        #: None for a function, which gives a tuple if it has several results.
        self._returns_tuple = op and op.returns_tuple
        self._count = 1 if op and not op.returns_tuple else None
        self._count = 0 if op and not op.num_outputs else self._count
        super().__init__("opswitch", name, self._own_schema(), self._compute)
        self.register_kernel(None, self._compute)
        self.register_fake(self._describe)
        if not self._written and self._count != 0:
            self.register_autograd(self._backward, setup_context=self._save)

    def _own_schema(self) -> str:
        """None stands for an argument that was left out."""
        parts = [
            f"{kind}{f'(a{at}!)' * (name in self._written)}? {_plain(name)}=None"
            for at, (name, kind) in enumerate(self._positional.items())
        ]
        parts += ["*"] * bool(self._named)
        parts += [f"{kind}? {name}=None" for name, kind in self._named.items()]
        results = {0: "()", 1: "Tensor", None: "Tensor[]"}[self._count]
        return f"({', '.join(parts)}) -> {results}"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        fits = (
            len(args) <= len(self._positional)
            and all(map(_fits, args, self._positional.values()))
            and all(map(_fits, kwargs.values(), map(self._named.get, kwargs)))
        )
        if fits:
            self._check([each for each in args if isinstance(each, torch.Tensor)])
            results = super().__call__(*args, **kwargs)
            if self._count is not None:
                return results
        else:
            template, tensors, numbers = split((args, kwargs))
            self._check(tensors)
            results = _call(tensors, numbers, repr((self.name, template, ())), None)
        return results[0] if len(results) == 1 and not self._returns_tuple else tuple(results)

    def _check(self, tensors: Tensors) -> None:
        if not tensors:
            raise InvalidType(f"{self.function!r} takes at least one tensor in PyTorch")
        if self._written and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise InvalidType(
                f"{self.function!r} changes an input, so it has no gradient; use torch.no_grad()"
            )
        for tensor in tensors:
            require_no_tangent(tensor)

    def _flattened(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensors, Any, str]:
        template, tensors, numbers = split(_given(args, kwargs))
        return tensors, numbers, repr((self.name, template, ()))

    def _packed(self, results: Tensors) -> Any:
        return results if self._count is None else results[0] if self._count else None

    def _compute(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _given(args, kwargs)
        arrays = [
            array_of(x, name in self._written) if isinstance(x, torch.Tensor) else x
            for name, x in zip(self._positional, args, strict=False)
        ]
        result = self.function(*arrays, **kwargs)
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        return self._packed(as_tensors(results_of(result), tensors) if self._count != 0 else [])

    def _describe(self, *args: Any, **kwargs: Any) -> Any:
        tensors, numbers, recipe = self._flattened(args, kwargs)
        return self._packed(
            empty_results(_flat(recipe), tensors, numbers) if self._count != 0 else []
        )

    def _save(self, ctx: Any, inputs: Any, output: Any, keyword_only_inputs: Any = None) -> None:
        ctx.are_tensors = [isinstance(each, torch.Tensor) for each in inputs]
        _save(ctx, self._flattened(inputs, keyword_only_inputs or {}), output)

    def _backward(self, ctx: Any, dy: Any) -> tuple[Any, ...]:
        pairs = [*zip(ctx.needs_input_grad, ctx.are_tensors, strict=False)]
        needs = [is_needed for is_needed, is_tensor in pairs if is_tensor]
        found = iter(_gradients(ctx, dy if self._count is None else [dy], needs))
        return tuple([next(found) if is_tensor else None for _, is_tensor in pairs])

    def __reduce__(self) -> tuple[Any, ...]:
        return operator_for, (self.function,)

    def __deepcopy__(self, memo: object) -> "TorchOperator":
        return self

    def __repr__(self) -> str:
        return f"to_torch({self.function!r})"


def _given(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The call as it was written. The dispatcher has added Nones, and made lists of the tuples."""
    args = [tuple(x) if type(x) is list else x for x in args]
    while args and args[-1] is None:
        args.pop()
    named = {key: tuple(x) if type(x) is list else x for key, x in kwargs.items() if x is not None}
    return tuple(args), named


def _plain(name: str) -> str:
    return re.sub(r"\W|^(?=\d)", "_", name, flags=re.ASCII)


def _new_name(fn: Callable[..., Any]) -> str:
    """PyTorch keeps graphs on disk by their operators' names, so a name follows the code.

    That includes this file, whose operators those graphs call.
    """
    code = getattr(inspect.unwrap(fn), "__code__", None)
    digest = marshal.dumps(code and (code.co_code, code.co_names), 2) + Path(__file__).read_bytes()
    stem = _plain(getattr(fn, "__name__", "model").strip("_<>"))
    while True:
        digest = hashlib.sha256(digest).digest()
        if (name := f"{stem}_{digest.hex()[:8]}") not in functions:
            return name


def operator_for(fn: Callable[..., Any] | str) -> TorchOperator:
    fn = definition_of(fn).operator if isinstance(fn, str) else fn
    if not (isinstance(fn, Operator) or is_compiled(fn)):
        raise InvalidType(
            f"to_torch takes an operator or a compiled function, got {fn!r}; use osw.compile first"
        )
    with locks.tables:
        if fn not in _made:
            _made[fn] = TorchOperator(fn, _new_name(fn))
        return _made[fn]
