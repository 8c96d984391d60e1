"""Any call, and each of its gradients, as a function from a list of arrays to a list of arrays.

PyTorch's graphs hold only tensors, numbers and text. So a call's arguments are split into their
tensors, their numbers and a *template*, which is all the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.dispatch.settings import current_flags, overriding
from opswitch.graph.compile.compiled import Compiled
from opswitch.graph.compile.pipeline import Pipeline
from opswitch.graph.gradients.taping import pulled_at_once
from opswitch.graph.ir import Graph
from opswitch.graph.passes.costs import preferring
from opswitch.graph.tracing.arguments import Mode, is_array
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.hazards import is_lasting
from opswitch.graph.tracing.lowering.matrices import constructed
from opswitch.graph.tracing.lowering.table import as_array
from opswitch.graph.tracing.recording import Call
from opswitch.graph.tracing.sandbox.following import call_traced
from opswitch.graph.tracing.stand_ins import operand
from opswitch.pytorch.outside import Outside
from opswitch.pytorch.tensors import array_of, dtype_of
from opswitch.runtime import sparse
from opswitch.runtime.errors import InvalidType, TracingError
from opswitch.runtime.locks import lazy
from opswitch.storage import CSR, Spec, Tensor
from opswitch.storage.tensors import stype

_TENSOR, _NUMBER = b"tensor", b"number"
_SMALL = 1 << 14
NUMBERS = (bool, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)

#: By the name of its operator in PyTorch, which never forgets one.
functions: dict[str, Callable[..., Any]] = {}


def split(arguments: Any) -> tuple[Any, list[torch.Tensor], list[Any]]:
    """Their template, tensors and numbers. Dynamo traces this."""
    tensors: list[torch.Tensor] = []
    numbers: list[Any] = []
    return _template(arguments, tensors, numbers), tensors, numbers


def _template(value: Any, tensors: list[torch.Tensor], numbers: list[Any]) -> Any:
    kind = type(value)
    if kind is tuple or kind is list or kind is torch.Size:
        parts = [_template(each, tensors, numbers) for each in value]
        return parts if kind is list else tuple(parts)
    if kind is dict:
        return {key: _template(each, tensors, numbers) for key, each in value.items()}
    if isinstance(value, NUMBERS):
        numbers.append(value)
        return _NUMBER
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return _TENSOR
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, torch.dtype):
        return dtype_of(value).name
    if isinstance(value, np.generic):
        return _template(value.item(), tensors, numbers)
    raise InvalidType(
        "an argument must be a tensor, a number, a string or a torch.dtype, alone or in lists, "
        f"tuples and dicts, got {type(value).__name__}"
    )


def _filled(template: Any, arrays: Iterator[Any], numbers: Iterator[Any]) -> Any:
    kind = type(template)
    if kind is bytes:
        return next(arrays if template == _TENSOR else numbers)
    if kind is dict:
        return {key: _filled(each, arrays, numbers) for key, each in template.items()}
    if kind is tuple or kind is list:
        return kind([_filled(each, arrays, numbers) for each in template])
    return template


def results_of(result: Any) -> list[Any]:
    if type(result) is np.ndarray:
        return [result]
    results = [*result] if isinstance(result, tuple | list) else [result]
    for each in map(operand, results):
        if not (is_array(each) or isinstance(each, (*NUMBERS, np.generic))):
            raise InvalidType(
                f"the function must return an array or a tuple of arrays, got {type(each).__name__}"
            )
    return results


class Pull(NamedTuple):
    """A gradient. It takes the `count` arrays of a function, then one for each float result."""

    count: int  # type: ignore[assignment]
    wanted: tuple[int, ...]


class Flat:
    """A function with the template of its arguments, after each of `pulls` in turn."""

    def __init__(self, name: str, template: Any, pulls: Sequence[tuple[Any, ...]]) -> None:
        self.name, self.template, self.pulls = name, template, [Pull(*each) for each in pulls]
        fn = functions[name]
        self.may_read = not (isinstance(fn, Operator) and definition_of(fn).built_in)

    def run(self, arrays: Sequence[Tensor], numbers: Sequence[Any]) -> list[Any]:
        if not self.pulls:
            args, kwargs = _filled(self.template, iter(arrays), iter(numbers))
            return results_of(functions[self.name](*args, **kwargs))
        try:
            return self._compiled(arrays, numbers)  # type: ignore[no-any-return]
        except TracingError as error:
            error.add_note("A gradient in PyTorch needs the function as one graph.")
            raise

    def outside(self, tensors: Sequence[torch.Tensor], numbers: Sequence[Any]) -> Outside | None:
        """What it would read from outside, as that is now."""
        if not self.may_read:
            return None
        function, forms = self.traced, self.traced.forms
        if not forms or (found := Outside.now(forms[0], function.fn)).state is None:
            arrays = [
                Spec(x.shape, dtype_of(x.dtype)) if x.layout is torch.strided else array_of(x)
                for x in tensors
            ]
            try:
                form = function.trace(Call(function.fn, (arrays, numbers), {}, dry=True))[1].form
            except Exception:
                # The backward pass will fail in the same way, if there is one.
                return None
            found = Outside.now(form, function.fn)
        return found

    @lazy
    def traced(self) -> TracedFunction:
        kind = _Repeatable if self.pulls else TracedFunction
        return kind(self._whole, Mode.WHOLE)

    @lazy
    def _compiled(self) -> Compiled:
        return Compiled(self.traced, passes=_ForTraining)

    def _whole(self, arrays: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        return self._after(len(self.pulls), arrays, numbers)

    def _after(self, pulls: int, arrays: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        if not pulls:
            args, kwargs = _filled(self.template, iter(arrays), iter(numbers))
            results = results_of(call_traced(functions[self.name], *args, **kwargs))
            return [as_array(operand(each)) for each in results]
        (count, wanted), arrays = self.pulls[pulls - 1], [*arrays]

        def floats(*chosen: Tensor) -> list[Tensor]:
            given = arrays[:count]
            for at, values in zip(wanted, chosen, strict=True):
                given[at] = _with_values(given[at], values)
            return [x for x in self._after(pulls - 1, given, numbers) if x.dtype.kind == "f"]

        # In PyTorch, a sparse tensor has a gradient at its stored places only.
        values = [arrays[at].data if stype(arrays[at]) is CSR else arrays[at] for at in wanted]
        found = pulled_at_once(floats, values, [True] * len(values), arrays[count:])
        return [_with_values(arrays[at], each) for at, each in zip(wanted, found, strict=True)]


def _with_values(array: Tensor, values: Tensor) -> Tensor:
    if stype(array) is not CSR:
        return values
    return constructed(sparse.csr_array, (values, array.indices, array.indptr), array.shape)


class _ForTraining(Pipeline):
    """A gradient has many steps and runs many times, so even one of a few elements is generated."""

    def for_running(self, traced: Graph, is_tuned: bool = False) -> Graph:
        sizes = [slot.spec.size for node in traced.nodes for slot in (*node.reads(), *node.outputs)]
        is_small = not current_flags().prefer and all(size < _SMALL for size in sizes)
        with overriding(preferring("llvm") if is_small else {}):
            return super().for_running(traced, is_tuned)


class _Repeatable(TracedFunction):
    """A gradient computes again what it needs of the function, which must then do the same."""

    def _settled(self, call: Call, spec_for: Any) -> Any:
        made = super()._settled(call, spec_for)
        if made.results and (made.results.has_stores or any(map(is_lasting, made.nodes))):
            raise TracingError("it is random or changes something outside, so it cannot run again")
        return made
