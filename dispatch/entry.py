"""The function that a call enters first, generated with the operator's own parameters.

Binding `*args` and `**kwargs` in Python costs more than a small kernel, so each operator gets
source in which a call on plain ndarrays is one dictionary lookup. All else goes to `call`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.dispatch import cache, hooks, keys, settings
from opswitch.dispatch.call import call
from opswitch.registry.records import Definition
from opswitch.runtime import dynamo
from opswitch.runtime.errors import OpswitchError, Unsupported
from opswitch.storage.constants import ConstantStore

# Helper names end in two underscores, which keeps them apart from any operator's parameters.
_SOURCE = """
def entry({parameters}, **unknown__):
    if in_dynamo__():
        {collect_inner}
        return outside_dynamo__(op__.operator, ({arguments},), unknown__)
    if (not unknown__ or only_defaults__(unknown__)) and watch__() is None and {plain}:
        try:
            plan__ = plans__[op__, scope__().flags, {key}]
            direct__ = plan__.direct
        except (KeyError, TypeError):
            direct__ = None
        if direct__ is not None:
            try:
                try:
                    result__ = direct__({inputs})
                except Unsupported__ as why__:
                    return plan__.successor(why__).execute(({arguments},))[0][0]
                return result__ if type__(result__) is ndarray__ else plan__.finish(result__)[0]
            except OpswitchError__ as error__:
                error__.blame(op__.name)
                raise
    out, req = unknown__.pop("out", None), unknown__.pop("req", "write")
    {collect}
    return call__(op__, ({arguments},), unknown__, out, req)
"""


def _only_defaults(keywords: dict[str, Any]) -> bool:
    """`out` and `req` are no parameters, as filling in their defaults would slow every call."""
    return all(
        value is None
        if name == "out"
        else name == "req" and type(value) is str and value == "write"
        for name, value in keywords.items()
    )


def set_entry(owner: Any, op: Definition) -> None:
    """Make the entry the `__call__` of the class `owner`.

    It is compiled at the first call, since a program calls few of the operators that it imports.
    """

    def first_call(*arguments: Any, **keywords: Any) -> Any:
        if dynamo.is_in_dynamo():
            return dynamo.outside_dynamo(op.operator, arguments, keywords)
        entry = _make_entry(op)
        owner.__call__ = staticmethod(entry)
        return entry(*arguments, **keywords)

    owner.__call__ = staticmethod(first_call)


def _make_entry(op: Definition) -> Callable[..., Any]:
    schema = op.schema
    rest = schema.variadic or "extra__"
    plain, key = [], ["op__.version()"] * bool(op.version)
    for name in schema.inputs:
        is_array = f"type__({name}) is ndarray__"
        parts = [f"{name}.{field}" for field in ("shape", "strides", "dtype")]
        parts.append(f"type__({name}.base) is Store__")
        optional = name in schema.optional
        plain.append(f"({name} is None or {is_array})" if optional else is_array)
        key += [f"None if {name} is None else {part}" if optional else part for part in parts]
    if schema.variadic:
        plain.append(f"ONLY_ARRAYS__(map__(type__, {rest}))")
        key.append(f"*tensor_keys__({rest})")
    else:
        plain.append(f"not {rest}")
    key += [f"... if {name} is ABSENT__ else value_key__({name})" for name in schema.attributes]
    collect = [f"if {x} is not ABSENT__: unknown__[{x!r}] = {x}" for x in schema.attributes]
    source = _SOURCE.format(
        parameters=", ".join(
            [f"{name}=None" for name in schema.inputs]
            + [f"*{rest}"]
            + [f"{name}=ABSENT__" for name in schema.attributes]
        ),
        plain="False" if schema.runtime else " and ".join(plain),
        key="".join(f"{part}, " for part in key),
        inputs=", ".join(schema.inputs + [f"*{rest}"] * bool(schema.variadic)),
        arguments=", ".join([*schema.inputs, f"*{rest}"]),
        collect="\n    ".join(collect),
        collect_inner="\n        ".join(collect),
    )
    namespace: dict[str, Any] = {
        "__name__": __name__,
        "ABSENT__": object(),
        "ONLY_ARRAYS__": frozenset([np.ndarray]).issuperset,
        "OpswitchError__": OpswitchError,
        "Store__": ConstantStore,
        "Unsupported__": Unsupported,
        "call__": call,
        "in_dynamo__": dynamo.quickest_test(),
        "map__": map,
        "ndarray__": np.ndarray,
        "only_defaults__": _only_defaults,
        "op__": op,
        "outside_dynamo__": dynamo.outside_dynamo,
        "plans__": cache.plans,
        "scope__": settings.scope.get,
        "tensor_keys__": keys.tensor_keys,
        "type__": type,
        "value_key__": keys.value_key,
        "watch__": hooks.watch.get,
    }
    exec(compile(source, f"<opswitch entry of {op.name}>", "exec"), namespace)
    entry: Callable[..., Any] = namespace["entry"]
    entry.__name__ = entry.__qualname__ = op.name
    return entry
