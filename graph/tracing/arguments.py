"""The arguments of a compiled function's call, as a flat list of leaves and their structure."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.lowering.matrices import kind_of
from opswitch.graph.tracing.scalars import Number
from opswitch.runtime import sparse
from opswitch.runtime.errors import InvalidType, OpswitchError
from opswitch.storage import Spec
from opswitch.storage.lengths import Length
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.spec import require_numbers
from opswitch.storage.tensors import as_tensor

_PLAIN = frozenset([np.ndarray, int, float, bool, str, type(None)])
_USUAL_DTYPES = frozenset(map(np.dtype, "fdq?"))


def is_array(value: object) -> bool:
    if type(value) in _PLAIN or type(value) in (Number, Length):
        return type(value) is np.ndarray
    if isinstance(value, np.ndarray | RowSparse | Spec | hooks.Traced) or sparse.issparse(value):
        return True
    if isinstance(value, type | np.generic):
        return False
    return hasattr(value, "__dlpack_device__") or hasattr(value, "__array__")


class Form(NamedTuple):
    """How the leaves of a call are arranged, and which arrays have a `Traced.kind`."""

    structure: trees.Structure
    kinds: tuple[tuple[int, type], ...] = ()


class Parameters:
    """What a function takes. A loaded model says so itself, in `input_names`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise InvalidType(f"compile takes a function, got {fn!r}")
        self._model: Any = fn if hasattr(fn, "input_names") else None
        self.signature: inspect.Signature | None = None
        with suppress(ValueError):
            self.signature = inspect.signature(fn)
        listed = self.signature.parameters.values() if self.signature else ()
        positional = [each.name for each in listed if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.names: tuple[str, ...] = tuple(getattr(fn, "input_names", None) or positional)

    def normalized(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The same call, with as many arguments by position as can be."""
        if hasattr(self._model, "arguments"):
            return self._model.arguments(args, kwargs)  # type: ignore[no-any-return]
        names, rest = self.names, dict(kwargs)
        while rest and len(args) < len(names) and names[len(args)] in rest:
            args = (*args, rest.pop(names[len(args)]))
        if self._model is not None and (rest or len(args) != len(names)):
            raise InvalidType(
                f"the model takes the inputs {', '.join(map(repr, names))}, each once, "
                f"got {len(args)} of them{f' and {list(rest)}' if rest else ''}"
            )
        return args, rest

    def flatten(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Any]:
        return flattened(*self.normalized(args, kwargs))

    def name(self, position: int, form: Any) -> str:
        is_named = isinstance(form, int) and position < len(self.names)
        return self.names[position] if is_named else f"argument {position}"


def flattened(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Sequence[Any], Form | int]:
    """The leaves of a call and their form, which is their count if they are the arguments."""
    if not kwargs and _PLAIN.issuperset(map(type, args)):
        return args, len(args)
    leaves, structure = trees.flatten((args, kwargs))
    odd = [(at, leaf) for at, leaf in enumerate(leaves) if type(leaf) not in _PLAIN]
    form = Form(structure, tuple([(at, kind) for at, leaf in odd if (kind := kind_of(leaf))]))
    return leaves, len(leaves) if len(args) == len(leaves) and form == as_form(len(args)) else form


@lru_cache(maxsize=64)
def _by_position(count: int) -> Form:
    return Form(trees.flatten(((None,) * count, {}))[1])


def as_form(form: Form | int) -> Form:
    return _by_position(form) if isinstance(form, int) else form


def validated(given: Sequence[Any], dry_run: bool = False) -> list[Any]:
    """An array that is passed twice is converted once, so that a write to it shows in both."""
    leaves, converted = [], dict[int, Any]()
    for position, leaf in enumerate(given):
        if type(leaf) is np.ndarray and leaf.dtype in _USUAL_DTYPES:
            leaves.append(leaf)
            continue
        try:
            is_spec = dry_run and isinstance(leaf, Spec) and require_numbers(leaf)
            as_given = is_spec or not is_array(leaf)
            if not as_given and id(leaf) not in converted:
                converted[id(leaf)] = as_tensor(leaf)
            leaves.append(leaf if as_given else converted[id(leaf)])
        except OpswitchError as error:
            error.args = (f"array {position} among the arguments: {error}",)
            raise
    return leaves
