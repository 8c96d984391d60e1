"""Running a NumPy function that has no lowering as one step.

Its results' shapes are found by running it on a few made-up inputs. If they differ, as for
`x[mask]`, the call is deferred, and runs in one step with the later calls that give a fixed shape.
"""

import operator
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import optree

from opswitch.dispatch import hooks
from opswitch.dispatch.keys import fingerprint
from opswitch.graph.tracing.errors import (
    at_line,
    doubtful_lines,
    in_engine,
    leave_to_python,
    refused,
)
from opswitch.graph.tracing.lowering.parameters import with_out_by_name
from opswitch.graph.tracing.lowering.table import as_kind, leaves_of, mapped_call, writable
from opswitch.graph.tracing.methods import ArrayMethods
from opswitch.graph.tracing.scalars import concrete
from opswitch.graph.tracing.stand_ins import operand
from opswitch.operators.primitives.calls import (
    NumPyCall,
    Operand,
    evaluated,
    numpy_call,
    numpy_view_call,
    numpy_write_call,
)
from opswitch.runtime.caches import Bounded
from opswitch.runtime.callers import users_line
from opswitch.runtime.errors import OpswitchError, TracingError
from opswitch.storage import Array, Spec, Tensor
from opswitch.storage.lengths import Fix, example, is_ragged, symbolic_shapes
from opswitch.storage.spec import broadcast_shapes, guessed, require_memory

_REMEMBERED_TRIALS = 1024
UFUNC_OF: dict[Any, Any] = {operator.mul: np.multiply, operator.pow: np.power}


class _Pending:
    """A call that has not run. It keeps what its operands hold now, whatever is written later."""

    def __init__(self, function: Any, args: Any, kwargs: dict[str, Any]) -> None:
        def held(leaf: Any) -> Any:
            return leaf.pending if type(leaf) is Deferred else concrete(leaf)

        self.call = NumPyCall(function, args, kwargs)
        self.replace(held)

    def replace(self, convert: Callable[[Any], Any]) -> None:
        function, args, kwargs = self.call
        self.call = NumPyCall(function, *mapped_call(convert, args, kwargs))

    def written(self, array: Tensor, operator: str) -> None:
        def preserved(leaf: Any) -> Any:
            is_hit = hasattr(leaf, "owner") and leaf.owner is getattr(array, "owner", None)
            return leaf.copy("K") if is_hit else leaf

        self.replace(preserved)

    def flattened(self) -> tuple[list[NumPyCall], list[Tensor]]:
        """This call after the pending ones that it needs, and the arrays that they read."""
        order, arrays = dict[int, _Pending](), dict[int, Tensor]()

        def visit(pending: _Pending) -> None:
            for leaf in leaves_of((pending.call.args, *pending.call.kwargs.values())):
                if type(leaf) is _Pending and id(leaf) not in order:
                    visit(leaf)
                elif isinstance(leaf, hooks.Traced | np.ndarray):
                    arrays[id(leaf)] = leaf
            order[id(pending)] = pending

        for first in self.call.args[:1]:
            arrays |= {id(first): first} if isinstance(first, hooks.Traced) else {}
        visit(self)
        positions = {key: at for at, key in enumerate((*arrays, *order))}

        def placed(leaf: Any) -> Any:
            if id(leaf) not in positions:
                return leaf
            return Operand(
                positions[id(leaf)], isinstance(leaf, hooks.Traced) and leaf.kind is np.generic
            )

        calls = [
            NumPyCall(function, *mapped_call(placed, args, kwargs))
            for function, args, kwargs in (each.call for each in order.values())
        ]
        return calls, list(arrays.values())


class _Trial(NamedTuple):
    """What a call returned."""

    structure: optree.PyTreeSpec
    specs: tuple[Spec, ...]
    kinds: tuple[type | None, ...]
    is_view: bool


class Deferred(ArrayMethods):
    """An array whose shape depends on values. With `shares`, another one may share its memory."""

    def __init__(self, pending: _Pending, example: Spec, shares: bool) -> None:
        self.pending, self.dtype, self.ndim = pending, example.dtype, example.ndim
        self.shares, self._source = shares, users_line()

    def lower(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return in_engine(with_deferred, function, *mapped_call(operand, args, kwargs))

    def refusal(self) -> TracingError:
        return refused(
            "it needs an array whose shape depends on values. Keep the full shape with np.where, "
            f"or count with mask.sum(){at_line(self._source)}"
        )

    @property
    def shape(self) -> Any:
        raise self.refusal()

    size = shape

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise self.refusal()

    def plain_class(self) -> type:
        return np.ndarray

    def description(self) -> str:
        return f"<traced {self.dtype} array of unknown shape>"


def changed_copy(function: Callable[..., Any], array: Array, *args: Any) -> Array:
    """What `function` makes of a copy of `array`, which is also its `out` if it is a ufunc."""
    copy = array.copy("K")
    function(copy, *args, **({"out": copy} if isinstance(function, np.ufunc) else {}))
    return copy


def with_deferred(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = with_out_by_name(function, args, kwargs)
    out = kwargs.pop("out", None)
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    writes = function is operator.setitem or getattr(function, "__name__", "") == "at"
    if function in (np.shape, np.size) or function in ("fill", "sort", "partition"):
        raise next(x for x in leaves_of(args) if type(x) is Deferred).refusal()
    if not writes and out is None:
        return as_one_step(function, args, kwargs)
    if (
        type(args[0]) is Deferred
        and (writes or out is args[0])
        and not args[0].shares
        and not kwargs
    ):
        function = UFUNC_OF.get(function, function)
        args[0].pending = _kept(_Pending(changed_copy, (function, *args), {}))
        return out
    if writes and type(args[0]) is not Deferred:
        # As in `x[mask] = f(y[mask])`, which a loop does in one pass.
        doubtful_lines().discard(users_line())
        return as_one_write(function, args, kwargs)
    if isinstance(out, hooks.Traced):
        function = UFUNC_OF.get(function, function)
        return with_out([writable(out)], function, args, kwargs)[0]
    raise TracingError(
        "an array whose shape depends on values cannot be written to here; bind a new one"
    )


def with_out(targets: list[Any], function: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """Let NumPy write to copies of `targets`, so that it decides what `out` means for this call."""
    results = as_one_step(into_copies, (function, targets, *args), kwargs)
    pairs = list(zip(targets, results, strict=True))
    for target, result in pairs:
        if target is not None:
            target[...] = result
    return [result if target is None else target for target, result in pairs]


def into_copies(function: Any, targets: list[Any], /, *args: Any, **kwargs: Any) -> list[Any]:
    copies = tuple(each if each is None else each.copy() for each in targets)
    if isinstance(function, str):
        function, args = getattr(args[0], function), args[1:]
    results = function(*args, **kwargs, out=copies if len(copies) > 1 else copies[0])
    return list(results if len(copies) > 1 else copies)


def _kept(pending: _Pending) -> _Pending:
    pending.replace(lambda leaf: leaf.copy("K") if type(leaf) is np.ndarray else leaf)
    hooks.listen_to_writes(pending)
    return pending


def as_one_write(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """For a function that changes its first argument."""
    if writable(args[0]).contents(bool) is not None:
        raise TracingError(
            f"no gradient follows {NumPyCall(function, (), {}).name}; assign through an index or a "
            "mask instead"
        )
    calls, inputs = _Pending(function, args, kwargs).flattened()
    numpy_write_call(*inputs, calls=calls)


def as_one_step(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    pending = _Pending(function, args, kwargs)
    calls, inputs = pending.flattened()
    if any(is_ragged(length) for each in inputs for length in each.shape):
        raise refused(f"it calls {calls[-1].name} on an array whose length changes in a loop")
    first, *others = _trials(calls, *(given := _described(inputs)))
    sources = [x for x in leaves_of((args, *kwargs.values())) if type(x) is Deferred]
    may_be_view = (
        bool(sources) and not isinstance(function, np.ufunc) and function is not operator.mul
    )
    is_part = function is operator.getitem and type(args[0]) is Deferred and not any(first.kinds)
    if not is_part and all(each[:2] == first[:2] for each in others):
        op = numpy_view_call if first.is_view else numpy_call
        specs = first.specs
        if symbolic_shapes():
            find = partial(_specs_at, calls, *given)
            specs = guessed(find, [each for each in given[0] if isinstance(each, Spec)])
        results = op(*inputs, calls=calls, results=specs)
        return first.structure.unflatten([*map(as_kind, results, first.kinds)])
    if any(each.structure != first.structure for each in others):
        raise TracingError(f"how many arrays {calls[-1].name} gives depends on values")
    if not sources:
        cause = f"the shape that {calls[-1].name} gives depends on values"
        leave_to_python(cause, is_doubtful=function is operator.getitem)
    for source in sources:
        source.shares |= may_be_view
    _kept(pending)
    shares = may_be_view or first.is_view
    if first.structure.is_leaf():
        return Deferred(pending, first.specs[0], shares)
    parts: list[Any] = [
        Deferred(_Pending(_leaves, (pending, at), {}), spec, shares)
        for at, spec in enumerate(first.specs)
    ]
    # Some results may have a fixed shape, as the solution of `lstsq` has beside its residuals.
    fixed = [at for at, x in enumerate(first.specs) if all(x == each.specs[at] for each in others)]
    if fixed and not shares:
        found = as_one_step(_leaves, (pending, *fixed), {})
        for at, each in zip(fixed, found if len(fixed) > 1 else [found], strict=True):
            parts[at] = each
    return first.structure.unflatten(parts)


def _leaves(results: Any, *positions: int) -> Any:
    return operator.itemgetter(*positions)(optree.tree_leaves(results))


_known: Bounded[object, list[_Trial]] = Bounded(_REMEMBERED_TRIALS)


def _described(inputs: Sequence[Tensor]) -> tuple[list[Spec | Array], list[bool]]:
    """The real array of each input if that is known, or else its Spec. And whether it is traced."""
    are_traced = [isinstance(each, hooks.Traced) for each in inputs]
    real = [x.contents(bool) if isinstance(x, hooks.Traced) else x for x in inputs]  # type: ignore[attr-defined]
    pairs = zip(inputs, real, strict=True)
    return [x.spec if array is None else array for x, array in pairs], are_traced


def _specs_at(
    calls: list[NumPyCall], inputs: list[Spec | Array], are_traced: list[bool], fix: Fix
) -> tuple[Spec, ...]:
    (specs,) = {each.specs for each in _trials(calls, fix(inputs), are_traced)}
    return specs


def _trials(
    calls: list[NumPyCall], inputs: list[Spec | Array], are_traced: list[bool]
) -> list[_Trial]:
    """The outcomes of the calls on the real inputs if those are known, or else on made-up ones."""
    described, real = example(inputs), [each for each in inputs if not isinstance(each, Spec)]
    is_known, is_small = len(real) == len(inputs), all(array.size <= 64 for array in real)
    is_long = not is_known and any(length > 2 for each in described for length in each.shape)
    if is_long and len(calls) == 1 and calls[0].is_elementwise:
        # The arrays may stand for sparse ones, whose dense forms no memory could hold.
        shape = broadcast_shapes(*(each.shape for each in described))
        short: list[Any] = [Spec([min(n, 2) for n in x.shape], x.dtype) for x in described]
        return [
            trial._replace(specs=tuple(Spec(shape, each.dtype) for each in trial.specs))
            for trial in _trials(calls, short, are_traced)
        ]
    key = fingerprint((calls, described)) if is_small and not is_known else None
    if remembered := _known.find(key):
        return remembered
    found, failure = [], None
    # LAPACK prints a complaint about the fit to constant data.
    is_tried_once = is_known or calls[-1].function is np.polyfit
    for make in (_varied,) if is_tried_once else (_varied, np.ones, np.zeros):
        try:
            found.append(_trial(calls, [_made_up(make, each) for each in described], are_traced))
        except OpswitchError:
            raise
        except Exception as error:
            failure = failure or error
    if not found:
        writes = "read-only" in str(failure)
        if is_known and not writes:
            raise failure  # type: ignore[misc]
        cure = "If the call is right, register it as an operator with a shape rule"
        cure = "Use its result in place of letting it write" if writes else cure
        raise TracingError(f"{calls[-1].name} cannot be traced: {failure}. {cure}") from failure
    if key is not None:
        _known[key] = found
    return found


def _varied(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Floats rise, and square matrices are positive definite. Integers are small indices."""
    require_memory(Spec(shape, dtype))
    count = np.arange(int(np.prod(shape))).reshape(shape)
    if dtype.kind not in "fc":
        return np.asarray(count % (2 if dtype.kind == "b" else 3), dtype)
    if len(shape) > 1 and shape[-1] == shape[-2]:
        return np.broadcast_to(np.diag(np.arange(1.0, shape[-1] + 1)), shape).astype(dtype, "C")
    return np.asarray(count / max(count.size, 1), dtype)


def _made_up(make: Callable[..., Array], given: Spec | Array) -> Array:
    array = make(given.shape, given.dtype) if isinstance(given, Spec) else given.view()
    # A function that would write to an argument then says so.
    array.flags.writeable = False
    return array


def _trial(calls: list[NumPyCall], arrays: list[Array], are_traced: list[bool]) -> _Trial:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"), hooks.unwatched():
        leaves, structure = optree.tree_flatten(evaluated(calls, arrays))
    results = [np.asarray(leaf) for leaf in leaves]
    if not results or any(each.dtype.kind not in "biufc" for each in results):
        raise TracingError(f"{calls[-1].name} gives no arrays of numbers, so it cannot be traced")
    pairs = list(zip(arrays, are_traced, strict=True))
    views = [[traced and _is_view(leaf, array) for array, traced in pairs] for leaf in leaves]
    is_view = all(each[0] for each in views)
    if not is_view and any(map(any, views)):
        raise TracingError(
            f"{calls[-1].name} gives views of several arrays; call it for each alone"
        )
    specs = tuple(Spec(each.shape, each.dtype) for each in results)
    return _Trial(structure, specs, tuple(map(_kind_of_result, leaves)), is_view)


def _kind_of_result(result: Any) -> type | None:
    if isinstance(result, np.ndarray):
        return np.matrix if isinstance(result, np.matrix) else None
    return np.generic


def _is_view(result: Any, array: Array) -> bool:
    return isinstance(result, np.ndarray) and np.may_share_memory(result, array)
