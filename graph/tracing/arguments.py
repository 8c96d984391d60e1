"""Which of a function's values are arrays to a trace, and what the function takes."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import suppress
from enum import Enum
from typing import Any

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.tracing.lowering.matrices import kind_of
from opswitch.graph.tracing.scalars import Number
from opswitch.runtime import sparse
from opswitch.runtime.callers import package_of
from opswitch.runtime.errors import InvalidType, OpswitchError
from opswitch.storage import CSR, DENSE, Spec
from opswitch.storage.lengths import Length
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.spec import require_numbers
from opswitch.storage.tensors import as_tensor, stype

_PLAIN = frozenset([np.ndarray, int, float, bool, str, type(None), Number, Length])
PLAIN_DTYPES = frozenset(map(np.dtype, "?bBhHiIlLqQefdFD"))


class Mode(Enum):
    """How a function is traced."""

    #: What is not traced can run in Python, so a trace also stops where that is as good.
    PARTIAL = "partial"
    #: It must be one graph.
    WHOLE = "whole"
    #: It is a model: one graph with its own copies of the weights, which converts any array.
    OWNING = "owning"


def is_array(value: object) -> bool:
    kind = type(value)
    if kind in _PLAIN:
        return kind is np.ndarray
    if issubclass(kind, np.ndarray | RowSparse | Spec | hooks.Traced) or sparse.issparse(value):
        return True
    if issubclass(kind, type | np.generic):
        return False
    return hasattr(kind, "__dlpack_device__") or hasattr(kind, "__array__")


def array_class(value: Any, mode: Mode, dry: bool) -> type | None:
    """The class that its stand-in has, or None if no stand-in would behave as it does."""
    kind = type(value)
    if kind is Spec or issubclass(kind, hooks.Traced):
        if not dry:
            return None
    elif issubclass(kind, np.ndarray):
        is_plain = kind in (np.ndarray, np.memmap, np.matrix) or mode is Mode.OWNING
        is_usual = value.dtype.isnative or mode is not Mode.PARTIAL
        is_usual &= not value.dtype.metadata or mode is Mode.OWNING
        if not (is_plain and is_usual and value.dtype.kind in "biufc"):
            return None
    elif sparse.issparse(value):
        is_usual = value.format == "csr" or mode is not Mode.PARTIAL
        if (
            not (is_usual and value.ndim == 2 and value.dtype.kind != "c")
            and mode is not Mode.OWNING
        ):
            return None
    elif kind is not RowSparse and not (mode is Mode.OWNING and is_array(value)):
        return None
    storage = stype(value)
    usual = np.ndarray if storage is DENSE else sparse.csr_array if storage is CSR else RowSparse
    return usual if kind_of(value) in (None, np.generic) else kind_of(value)


class Parameters:
    """What a function takes. A loaded model says so itself, in `input_names`."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        if not callable(fn):
            raise InvalidType(f"compile takes a function, got {fn!r}")
        is_model = package_of(type(fn).__module__) == "opswitch" and hasattr(fn, "input_names")
        self._model: Any = fn if is_model else None
        self._signature: inspect.Signature | None = None
        with suppress(ValueError, TypeError):
            self._signature = inspect.signature(fn)
        listed = self._signature.parameters.values() if self._signature else ()
        positional = [each.name for each in listed if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self.names: tuple[str, ...] = tuple(getattr(self._model, "input_names", positional))

    def normalized(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The same call of a model, with as many arguments by position as can be."""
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

    def checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        """The same, for arguments that the user has not written as a call."""
        args, kwargs = self.normalized(args, kwargs)
        try:
            if self._signature:
                self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InvalidType(f"the model takes {self._signature}: {error}") from None
        return args, kwargs

    def name(self, path: Sequence[Any]) -> str:
        """For a plan: the parameter or the variable, and the keys that lead into it."""
        root, *keys = path
        if root == "args":
            keys[0] = self.names[keys[0]] if keys[0] < len(self.names) else f"argument {keys[0]}"
        elif root != "kwargs":
            keys = keys[
                max((at for at, x in enumerate(keys) if str(x)[:2] == "__"), default=-1) + 1 :
            ]
        return ".".join(map(str, keys)) or "a value from outside"


def validated(given: Sequence[Any], dry_run: bool = False) -> list[Any]:
    """An array that is passed twice is converted once, so that a write to it shows in both."""
    leaves, converted = [], dict[int, Any]()
    for position, leaf in enumerate(given):
        if type(leaf) is np.ndarray and leaf.dtype in PLAIN_DTYPES:
            leaves.append(leaf)
            continue
        try:
            if dry_run and isinstance(leaf, hooks.Traced):
                leaf = leaf.spec
            is_spec = dry_run and isinstance(leaf, Spec) and require_numbers(leaf)
            as_given = is_spec or not is_array(leaf)
            if not as_given and id(leaf) not in converted:
                converted[id(leaf)] = as_tensor(leaf)
            leaves.append(leaf if as_given else converted[id(leaf)])
        except OpswitchError as error:
            error.args = (f"array {position} among the arguments: {error}",)
            raise
    return leaves
