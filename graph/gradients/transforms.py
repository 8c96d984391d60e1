"""Reverse-mode gradients: `vjp` and `value_and_grad`."""

import functools
import gc
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.hooks import described, tape_level, trace_for
from opswitch.dispatch.queries import invoke
from opswitch.graph.gradients.backward import ValueId, in_dtype, usable
from opswitch.graph.gradients.saved import memory_owners
from opswitch.graph.gradients.tape import Tape, is_differentiable
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.errors import in_engine, located
from opswitch.graph.tracing.known import KnownArray, zeros
from opswitch.graph.tracing.lowering.matrices import as_kind, kind_of
from opswitch.graph.tracing.lowering.subscripts import as_stored
from opswitch.graph.tracing.lowering.unlowered import Deferred
from opswitch.graph.tracing.sandbox.classes import plain_class
from opswitch.graph.tracing.sandbox.following import call_traced
from opswitch.graph.tracing.sandbox.live import replace_stored, stored_in
from opswitch.graph.tracing.stand_ins import is_stand_in, operand
from opswitch.graph.tracing.trees import flatten, unflatten
from opswitch.graph.tracing.values import Value
from opswitch.operators.arrays.casting import cast
from opswitch.runtime import sparse
from opswitch.runtime.dynamo import is_in_dynamo, outside_dynamo
from opswitch.runtime.errors import InvalidOption, InvalidType, InvalidValue, TracingError, citing
from opswitch.runtime.scoping import Assigned
from opswitch.storage import CSR, DENSE, Spec, Tensor
from opswitch.storage.casts import map_buffers
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.tensors import buffers, is_dense_array

Function = Callable[..., Any]

_CALLS = (MethodType, functools.partial)


def vjp(
    fn: Function | str, /, *arguments: Any, **keywords: Any
) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Run `fn(*arguments, **keywords)`, and return its result and its pullback.

    `pullback(dy)` takes the gradient of the result and gives a tuple with the gradient of each
    argument. Arguments and results may be nested in containers and objects. Float arrays, dense
    or sparse, get a gradient; everything else, integer arrays included, gets None.
    """
    if is_in_dynamo():
        return outside_dynamo(vjp, (fn, *arguments), keywords)  # type: ignore[no-any-return]
    return in_engine(_vjp, _followed(_callable(fn)), arguments, keywords, outlives=True)


def _followed(function: Function) -> Function:
    return functools.partial(call_traced, function)


def _vjp(
    function: Function,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    *,
    of_numbers: bool = False,
    outlives: bool = False,
) -> tuple[Any, "_Pullback"]:
    """A pullback that `outlives` this call has copies of the arrays that its caller can change."""
    opaque = [x for x in arguments if type(x) in _CALLS or _is_opaque(x, of_numbers)]
    # The function gets these as they are, and may store its values in them.
    shared = trees.Changes(trees.mutable_parts((function, opaque, keywords)))
    tape, originals, copies = Tape(outlives), list[Any](), list[Any]()
    closed = {id(each) for each in opaque}
    given, structure = flatten(arguments, lambda node: id(node) in closed, originals)
    followed = [_follow(tape, leaf, of_numbers) for leaf in given]
    tape.arguments = [leaf.primal for leaf in followed if tape.owns(leaf)]
    tape.saved.expose(tape.arguments)
    starts = [_Followed(leaf.node, leaf.spec) if tape.owns(leaf) else None for leaf in followed]
    arguments = unflatten(structure, followed)
    flatten(arguments, lambda node: id(node) in closed, copies)
    changes = trees.Changes(copies)
    containers: dict[int, Any] = {}
    try:
        with located(), Assigned(tape_level, tape.level), Assigned(stored_in, containers):
            result = function(*arguments, **keywords)
    finally:
        tape.saved.is_recording = False
    parts = {id(copy): original for copy, original in zip(copies, originals, strict=True)}
    parts |= {id(part): part for part in shared.parts}
    known = parts | {id(x): leaf for x, leaf in zip(followed, given, strict=True) if tape.owns(x)}
    for number, new in changes.found().items():
        trees.refill(originals[number], _for_the_caller(tape, new, known))
    for number, new in shared.found().items():
        if any(map(tape.owns, flatten(new, lambda node: id(node) in known)[0])):
            trees.refill(shared.parts[number], _for_the_caller(tape, new, known))
    leaves, of_result = flatten(result, functools.partial(_is_opaque, of_numbers=False))
    leaves = [*map(_settled, leaves)]
    _require_no_leak([x for x in leaves if not _is_array(x)], tape)
    ends = [_Followed(tape.node_of(x), x.spec) if tape.owns(x) else x for x in leaves]
    visible = [*tape.arguments, *map(tape.primal_of, leaves)]
    pullback = _Pullback(tape, starts, structure, unflatten(of_result, ends), visible)
    result = _for_the_caller(tape, result, parts)
    for each in containers.values():
        replace_stored(each, lambda x: known.get(id(x), _exported(tape, x)) if tape.owns(x) else x)
    # What an outer tape follows is its own to replace.
    if (outer := stored_in.get()) is not None:
        outer |= containers
    tape.finish()
    return result, pullback


def _for_the_caller(tape: Tape, tree: Any, known: dict[int, Any]) -> Any:
    """`known` has the caller's own objects, by the ids of what stood for them."""
    leaves, structure = flatten(tree, lambda node: id(node) in known or _is_opaque(node, False))
    return unflatten(structure, [known.get(id(x), _exported(tape, x)) for x in leaves])


def _settled(leaf: Any) -> Any:
    """A stand-in for an array as a traced or a real one."""
    is_array = is_stand_in(leaf) and (
        type(leaf) is KnownArray or hasattr(plain_class(leaf), "__dlpack__")
    )
    return operand(leaf) if is_array else leaf


def _require_no_leak(results: Sequence[Any], tape: Tape) -> None:
    """A closure, an iterator or a view of a dict is opened this far, and the heap no further."""
    for result in results:
        level = [result]
        for _ in range(4):
            level = [x for each in level for x in _referents(each)]
            if any(map(tape.owns, level)):
                raise TracingError(
                    f"the function gives a {type(result).__name__} that holds a traced value. Give "
                    "its arrays in a tuple, list, dict, dataclass or other plain object"
                )


def _referents(value: Any) -> Sequence[Any]:
    if type(value) is FunctionType:
        return [*(value.__closure__ or ()), value.__defaults__]
    is_closed = is_stand_in(value) or isinstance(value, type | ModuleType)
    return () if is_closed else gc.get_referents(value)


def gradients_of(function: Function, arguments: Sequence[Tensor], dy: Any) -> list[Tensor | None]:
    """For a gradient rule: each may share memory with `dy`, and is None where it is zero."""
    return _vjp(function, tuple(arguments), {})[1].arrived(dy, consume=True)[0]


def pulled_at_once(function: Function, arguments: Sequence[Tensor], dy: Any) -> tuple[Any, ...]:
    """`vjp(function, *arguments)[1](dy)`, which needs no copies."""
    return _vjp(function, tuple(arguments), {})[1].pull(dy, consume=True)


@attrs.frozen
class _Followed:
    node: ValueId
    spec: Spec


def _is_opaque(node: Any, of_numbers: bool) -> bool:
    """An object that holds nothing to differentiate is passed on as it is."""
    return trees.is_record(node) and not any(
        _is_float_array(leaf)
        or isinstance(_settled(leaf), Value)
        or (of_numbers and _is_float(leaf))
        for leaf in flatten(node)[0]
    )


def _is_float_array(leaf: Any) -> bool:
    return _is_array(leaf) and is_differentiable(usable(leaf))


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, float | np.floating)


def _exported(tape: Tape, leaf: Any) -> Any:
    if type(leaf) is Deferred:
        raise leaf.refusal()
    if not tape.owns(
        leaf := leaf.as_operand()
        if type(leaf) is KnownArray and tape.owns(leaf.as_operand())
        else leaf
    ):
        return leaf
    tape.exported.append(leaf.primal)
    return as_kind(leaf.primal, leaf.kind)


def value_and_grad(
    fn: Function | str, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns the value of `fn`, which is one number, and its gradient.

    The gradient is that of the argument at `argnums`, or a tuple of them if that is a sequence.
    With `has_aux`, `fn` returns `(value, anything)`, and the result is `((value, anything), grad)`.
    """
    positions = tuple(argnums) if isinstance(argnums, Sequence) else (argnums,)
    if not all(isinstance(each, int | np.integer) and type(each) is not bool for each in positions):
        raise InvalidOption(f"argnums must be an integer or a sequence of them, got {argnums!r}")
    function = _callable(fn)
    bare = not isinstance(argnums, Sequence)
    # Unlike a closure, a partial can be pickled.
    made = functools.partial(_value_and_grad, function, positions, bare, has_aux)
    return functools.update_wrapper(made, function, updated=())


def _value_and_grad(
    fn: Function, argnums: Sequence[int], bare: bool, has_aux: bool, /, *given: Any, **keywords: Any
) -> tuple[Any, Any]:
    if is_in_dynamo():
        return outside_dynamo(_value_and_grad, (fn, argnums, bare, has_aux, *given), keywords)  # type: ignore[no-any-return]
    return in_engine(_evaluated, _followed(fn), argnums, bare, has_aux, given, keywords)


def _evaluated(
    fn: Function, argnums: Sequence[int], bare: bool, has_aux: bool, given: Any, keywords: Any
) -> tuple[Any, Any]:
    count = len(given)
    positions = [each % count for each in argnums if -count <= each < count]
    if len(set(positions)) != len(argnums):
        raise InvalidOption(
            f"argnums must name distinct arguments among the {count} given by position, "
            f"got {argnums[0] if bare else argnums}"
        )

    others = {at: each for at, each in enumerate(given) if at not in positions}
    of_chosen = functools.partial(_with_others, fn, positions, others)
    chosen = tuple(_all_floats(given[at], at) for at in positions)
    result, pullback = _vjp(of_chosen, chosen, keywords, of_numbers=True)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise InvalidType(f"with has_aux the function must return a pair, got {_kind(result)}")
    value = _settled(result[0] if has_aux else result)
    if not (_is_float_array(value) or isinstance(value, np.floating)) or np.prod(value.shape) != 1:
        raise InvalidOption(
            f"the function must return a scalar, a float array of one element, got {_kind(value)}; "
            "reduce it with a sum or a mean, or use vjp"
        )
    one = np.ones(value.shape, value.dtype)
    gradients = pullback.pull((one, None) if has_aux else one, consume=True)
    return result, gradients[0] if bare else gradients


def _with_others(
    fn: Function, positions: list[int], others: dict[int, Any], /, *chosen: Any, **keywords: Any
) -> Any:
    given = others | dict(zip(positions, chosen, strict=True))
    return fn(*(given[at] for at in sorted(given)), **keywords)


class _Pullback:
    """Takes the gradient of the result, and returns a tuple with that of each argument."""

    def __init__(
        self,
        tape: Tape,
        arguments: list[_Followed | None],
        structure: trees.Structure,
        result: Any,
        visible: list[Any],
    ) -> None:
        self._tape, self._arguments, self._structure = tape, arguments, structure
        self._result, self._visible = result, visible

    def __call__(self, dy: Any) -> tuple[Any, ...]:
        if is_in_dynamo():
            return outside_dynamo(self, (dy,), {})  # type: ignore[no-any-return]
        if dy is None:
            raise InvalidType(f"'dy' must be like the result, {_kind(self._result)}, got None")
        return in_engine(self.pull, dy, consume=False)

    def arrived(self, dy: Any, consume: bool) -> tuple[list[Tensor | None], list[Tensor]]:
        """What reaches each argument's leaf, and the arrays that others can see."""
        tape, seeds = self._tape, self._seeds("dy", self._result, dy)
        # Nothing else can see what a consumed tape saved, and holding it would keep its memory.
        taken = [seed for _, seed in seeds] + [*self._visible, *(() if consume else tape.saved)]
        found = tape.pull(seeds, consume)
        return [leaf and found.get(leaf.node) for leaf in self._arguments], taken

    def pull(self, dy: Any, consume: bool) -> tuple[Any, ...]:
        found, taken = self.arrived(dy, consume)
        gradients = [
            _zeros(leaf.spec) if leaf and gradient is None else gradient
            for leaf, gradient in zip(self._arguments, found, strict=True)
        ]
        return tuple(unflatten(self._structure, _unshared(gradients, taken)))

    def _seeds(self, name: str, result: Any, dy: Any) -> list[tuple[ValueId, Tensor]]:
        """Each followed part of the result with its part of `dy`, in which None means zero."""
        if dy is None:
            return []
        if trees.is_record(result) and not isinstance(result, dict | list):
            result, dy = (
                trees.contents(result)[0],
                trees.contents(dy)[0] if type(dy) is type(result) else dy,
            )
        if isinstance(result, dict):
            keys, fits = list(result), isinstance(dy, dict) and dy.keys() == result.keys()
        elif isinstance(result, tuple | list | deque):
            keys = list(range(len(result)))
            fits = isinstance(dy, tuple | list | deque) and len(dy) == len(result)
        else:
            is_followed = type(result) is _Followed
            seed = _checked_seed(name, result, dy) if is_followed or _is_array(result) else None
            # Integers and masks are flat, whatever they were computed from.
            return [(result.node, seed)] if is_followed and result.spec.dtype.kind in "fc" else []
        if not fits:
            raise InvalidOption(f"{name!r} must be {_kind(result)}, as the result, got {_kind(dy)}")
        return [s for key in keys for s in self._seeds(f"{name}[{key!r}]", result[key], dy[key])]


def _checked_seed(name: str, result: Tensor, dy: Any) -> Tensor:
    with citing(repr(name)):
        seed = usable(dy)
    got, wanted = described(seed), _spec(result)
    if got.shape != wanted.shape:
        raise InvalidValue(
            f"{name!r} must have the shape of the result, {wanted.shape}, got {got.shape}"
        )
    if got.dtype.kind == "c":
        raise InvalidType(f"{name!r} must have a real dtype, got {got.dtype}")
    return in_dtype(seed, wanted.dtype) if wanted.dtype.kind == "f" else seed


def _callable(fn: Function | str) -> Function:
    if isinstance(fn, str):
        return functools.partial(invoke, fn)
    if not callable(fn):
        raise InvalidType(f"'fn' must be a function or an operator's name, got {_kind(fn)}")
    return fn


def _is_array(value: object) -> bool:
    value = _settled(value)
    return isinstance(value, Value | RowSparse) or sparse.issparse(value) or is_dense_array(value)


def _spec(value: Any) -> Spec:
    return value.spec if type(value) is _Followed else described(usable(value))


def _kind(value: Any) -> str:
    if type(value) is _Followed or _is_array(value):
        return str(_spec(value))
    if isinstance(value, dict):
        return f"a dict with the keys {list(value)}"
    length = f" of {len(value)}" if isinstance(value, tuple | list) else ""
    return f"a {type(value).__name__}{length}"


def _follow(tape: Tape, leaf: Any, of_numbers: bool) -> Any:
    if of_numbers and _is_float(leaf):
        return as_kind(tape.follow(as_stored(leaf, np.dtype(float))), np.generic)
    if not _is_array(leaf):
        return leaf
    array = usable(leaf)
    if described(array).dtype.kind == "c":
        raise InvalidType(f"gradients are taken of real arrays, got the argument {_kind(array)}")
    return (
        as_kind(tape.follow(array), kind_of(_settled(leaf))) if is_differentiable(array) else leaf
    )


def _all_floats(argument: Any, position: int) -> Any:
    for leaf in flatten(argument)[0]:
        if leaf is not None and not (_is_float_array(leaf) or _is_float(leaf)):
            raise InvalidType(
                f"argument {position} is differentiated, so it must hold float arrays, alone or in "
                f"containers, got {_kind(leaf)}"
            )
    return argument


def _zeros(spec: Spec) -> Tensor:
    if spec.stype is DENSE:
        return (zeros if trace_for(()) else np.zeros)(spec.shape, spec.dtype)
    if spec.stype is CSR:
        return sparse.csr_array((spec.shape[0], spec.shape[1]), dtype=spec.dtype)
    return RowSparse(np.zeros((0, *spec.shape[1:]), spec.dtype), [], spec.shape)


def _unshared(gradients: Iterable[Tensor], taken: Iterable[Any]) -> list[Tensor]:
    """The gradients, each writable and in memory of its own, so that the caller may change them."""
    used = set[int]().union(*map(memory_owners, taken))
    results = []
    for gradient in gradients:
        owners = memory_owners(gradient)
        if isinstance(gradient, Value):
            if gradient.kind or owners & used:
                gradient = cast(gradient, dtype=gradient.dtype)
        elif (parts := buffers(gradient)) and (owners & used or not parts[0].flags.writeable):
            gradient = map_buffers(gradient, lambda part: part.copy("K"))
        used |= owners
        results.append(gradient)
    return results
