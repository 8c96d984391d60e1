"""Pickling operators.

They travel by name. One from a script or a notebook, which the receiver may have no way to import,
also travels whole if the pickler is cloudpickle, as Dask's is.
"""

import importlib
import sys
import uuid
from collections.abc import Callable
from inspect import Signature
from typing import Any

from opswitch.registry import table
from opswitch.registry.records import Definition

# multiprocessing imports the parent's script under the second name.
_SCRIPTS = ("__main__", "__mp_main__")
_SENDER = uuid.uuid4().hex


Carrier = Callable[[], tuple[Definition, Signature]]


def carrier(definition: Definition, signature: Signature) -> Carrier:
    """A function of `__main__`: pickle sends its name, and cloudpickle all that it refers to.

    The signature goes along because the receiver lacks the names that its type hints use.
    """

    def carry() -> tuple[Definition, Signature]:
        return definition, signature

    carry.__module__, carry.__qualname__ = "__main__", f"{definition.body.__name__}._carrier"
    return carry


def reduced(op: Any) -> tuple[Any, ...]:
    in_script = op.__module__ == "__main__" and vars(sys.modules["__main__"]).get(op.__name__) is op
    if not (in_script or op._received):
        return _named, (op.name, op.__module__)
    # The definition comes second, as state, because its rules may refer to the operator.
    version = op._received or (_SENDER, table.generation)
    arguments = op.name, version, type(op).__base__
    return _known_or_blank, arguments, (op._carrier, version), None, None, _fill


def _named(name: str, module: str) -> Any:
    importlib.import_module("opswitch.ops")
    if module.startswith("opswitch.") and (built_in := table.built_in(name)):
        return built_in.operator
    if table.users_own(name) is None:
        importlib.import_module(module)
    return table.find(name).operator


def _known_or_blank(name: str, version: object, base: type) -> Any:
    importlib.import_module("opswitch.ops")
    if name in table.names():
        known = table.find(name).operator
        if known._received == version or (not known._received and known.__module__ in _SCRIPTS):
            return known
    return object.__new__(type(base.__name__, (base,), {}))


def _fill(op: Any, state: tuple[Carrier, object]) -> None:
    if not vars(op):
        carry, version = state
        op.__init__(*carry())
        op._received = version
        table.add(op._definition, replace=True)
