"""Reverse-mode gradients: `vjp` and `value_and_grad`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.dispatch.queries import invoke
from opswitch.graph.gradients.leaves import description, is_float, is_float_array, settled
from opswitch.graph.gradients.taping import Function, taped_call
from opswitch.graph.tracing.errors import in_engine
from opswitch.graph.tracing.sandbox.following import call_traced
from opswitch.graph.tracing.trees import flatten
from opswitch.runtime.dynamo import is_in_dynamo, outside_dynamo
from opswitch.runtime.errors import InvalidOption, InvalidType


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
    return in_engine(taped_call, _followed(_callable(fn)), arguments, keywords, outlives=True)


def _followed(function: Function) -> Function:
    return functools.partial(call_traced, function)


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
    result, pullback = taped_call(of_chosen, chosen, keywords, of_numbers=True)
    if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
        raise InvalidType(
            f"with has_aux the function must return a pair, got {description(result)}"
        )
    value = settled(result[0] if has_aux else result)
    if not (is_float_array(value) or isinstance(value, np.floating)) or np.prod(value.shape) != 1:
        raise InvalidOption(
            f"the function must return a scalar, a float array of one element, got "
            f"{description(value)}; reduce it with a sum or a mean, or use vjp"
        )
    one = np.ones(value.shape, value.dtype)
    gradients = pullback.pull((one, None) if has_aux else one, consume=True)
    return result, gradients[0] if bare else gradients


def _with_others(
    fn: Function, positions: list[int], others: dict[int, Any], /, *chosen: Any, **keywords: Any
) -> Any:
    given = others | dict(zip(positions, chosen, strict=True))
    return fn(*(given[at] for at in sorted(given)), **keywords)


def _callable(fn: Function | str) -> Function:
    if isinstance(fn, str):
        return functools.partial(invoke, fn)
    if not callable(fn):
        raise InvalidType(f"'fn' must be a function or an operator's name, got {description(fn)}")
    return fn


def _all_floats(argument: Any, position: int) -> Any:
    for leaf in flatten(argument)[0]:
        if leaf is not None and not (is_float_array(leaf) or is_float(leaf)):
            raise InvalidType(
                f"argument {position} is differentiated, so it must hold float arrays, alone or in "
                f"containers, got {description(leaf)}"
            )
    return argument
