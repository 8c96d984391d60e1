"""Running a function on a tape, and giving its results and its stores back to the caller."""

import functools
import gc
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from opswitch.dispatch.hooks import described, tape_level
from opswitch.graph.gradients.backward import usable
from opswitch.graph.gradients.leaves import (
    Followed,
    description,
    is_array,
    is_float,
    is_float_array,
    settled,
)
from opswitch.graph.gradients.pullback import Pullback
from opswitch.graph.gradients.tape import Tape, is_differentiable
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.errors import located
from opswitch.graph.tracing.known import KnownArray
from opswitch.graph.tracing.lowering.matrices import kind_of
from opswitch.graph.tracing.lowering.subscripts import as_stored
from opswitch.graph.tracing.lowering.table import as_kind
from opswitch.graph.tracing.lowering.unlowered import Deferred
from opswitch.graph.tracing.sandbox.live import replace_stored, stored_in
from opswitch.graph.tracing.stand_ins import is_stand_in
from opswitch.graph.tracing.trees import flatten, unflatten
from opswitch.graph.tracing.values import Value
from opswitch.runtime.errors import InvalidType, TracingError
from opswitch.runtime.scoping import Assigned
from opswitch.storage import Tensor

Function = Callable[..., Any]

_CALLS = (MethodType, functools.partial)


def taped_call(
    function: Function,
    arguments: tuple[Any, ...],
    keywords: dict[str, Any],
    *,
    of_numbers: bool = False,
    outlives: bool = False,
) -> tuple[Any, Pullback]:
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
    starts = [Followed(leaf.node, leaf.spec) if tape.owns(leaf) else None for leaf in followed]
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
    leaves = [*map(settled, leaves)]
    _require_no_leak([x for x in leaves if not is_array(x)], tape)
    ends = [Followed(tape.node_of(x), x.spec) if tape.owns(x) else x for x in leaves]
    visible = [*tape.arguments, *map(tape.primal_of, leaves)]
    pullback = Pullback(tape, starts, structure, unflatten(of_result, ends), visible)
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


def _is_opaque(node: Any, of_numbers: bool) -> bool:
    """An object that holds nothing to differentiate is passed on as it is."""
    return trees.is_record(node) and not any(
        is_float_array(leaf) or isinstance(settled(leaf), Value) or (of_numbers and is_float(leaf))
        for leaf in flatten(node)[0]
    )


def _exported(tape: Tape, leaf: Any) -> Any:
    if type(leaf) is Deferred:
        raise leaf.refusal()
    value = leaf.as_operand() if type(leaf) is KnownArray else leaf
    if not tape.owns(value):
        return leaf
    tape.exported.append(value.primal)
    return as_kind(value.primal, value.kind)


def _follow(tape: Tape, leaf: Any, of_numbers: bool) -> Any:
    if of_numbers and is_float(leaf):
        return as_kind(tape.follow(as_stored(leaf, np.dtype(float))), np.generic)
    if not is_array(leaf):
        return leaf
    array = usable(leaf)
    if described(array).dtype.kind == "c":
        raise InvalidType(
            f"gradients are taken of real arrays, got the argument {description(array)}"
        )
    return as_kind(tape.follow(array), kind_of(settled(leaf))) if is_differentiable(array) else leaf


def gradients_of(
    function: Function, arguments: Sequence[Any], wanted: Sequence[bool], dy: Any
) -> list[Tensor | None]:
    """For a gradient rule: the wanted ones may share memory with `dy`, and are None if zero."""
    return _pullback_of(function, arguments, wanted).arrived(dy, consume=True)[0]


def pulled_at_once(
    function: Function, arguments: Sequence[Any], wanted: Sequence[bool], dy: Any
) -> tuple[Any, ...]:
    """The wanted ones of `vjp(function, *arguments)[1](dy)`, which needs no copies."""
    return _pullback_of(function, arguments, wanted).pull(dy, consume=True)


def _pullback_of(function: Function, arguments: Sequence[Any], wanted: Sequence[bool]) -> Pullback:
    positions = [at for at, is_wanted in enumerate(wanted) if is_wanted]

    def of_wanted(*followed: Tensor) -> Any:
        given = dict(enumerate(arguments)) | dict(zip(positions, followed, strict=True))
        return function(*given.values())

    return taped_call(of_wanted, tuple([arguments[at] for at in positions]), {})[1]
