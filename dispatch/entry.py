"""The function that a call enters first, generated with the operator's own parameters.

Binding `*args` and `**kwargs` in Python costs more than a small kernel, so each operator gets
source in which a call on plain ndarrays is one dictionary lookup. All else goes to `call`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.dispatch import cache, hooks, settings
from opswitch.dispatch.call import call
from opswitch.registry.records import Definition
from opswitch.storage.constants import ConstantStore
from opswitch.storage.errors import OpswitchError

# Helper names end in two underscores, which keeps them apart from any operator's parameters.
_SOURCE = """
def entry({parameters}, out=None, req=WRITE__, **unknown__):
    if out is None and req is WRITE__ and not unknown__ and watch__() is None and {plain}:
        try:
            direct__ = plans__[op__, scope__().flags, {key}].direct
        except (KeyError, TypeError, OpswitchError__):
            direct__ = None
        if direct__ is not None:
            try:
                return direct__({inputs})
            except OpswitchError__ as error__:
                error__.blame(op__.name)
                raise
    {collect}
    return call__(op__, ({arguments},), unknown__, out, req)
"""


def make_entry(op: Definition) -> Callable[..., Any]:
    schema = op.schema
    rest = schema.variadic or "extra__"
    plain, key = [], []
    for name in schema.inputs:
        is_array = f"type__({name}) is ndarray__"
        described = f"({name}.shape, {name}.strides, {name}.dtype, type__({name}.base) is Store__)"
        optional = name in schema.optional
        plain.append(f"({name} is None or {is_array})" if optional else is_array)
        key.append(f"None if {name} is None else {described}" if optional else described)
    if schema.variadic:
        plain.append(f"ONLY_ARRAYS__(map__(type__, {rest}))")
        key.append(f"*map__(tensor_key__, {rest})")
    else:
        plain.append(f"not {rest}")
    key += [f"... if {name} is ABSENT__ else value_key__({name})" for name in schema.attributes]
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
        collect="\n    ".join(
            f"if {name} is not ABSENT__: unknown__[{name!r}] = {name}" for name in schema.attributes
        ),
    )
    namespace: dict[str, Any] = {
        "__name__": __name__,
        "ABSENT__": object(),
        "ONLY_ARRAYS__": frozenset([np.ndarray]).issuperset,
        "OpswitchError__": OpswitchError,
        "Store__": ConstantStore,
        "WRITE__": "write",
        "call__": call,
        "map__": map,
        "ndarray__": np.ndarray,
        "op__": op,
        "plans__": cache.plans,
        "scope__": settings.scope.get,
        "tensor_key__": cache.tensor_key,
        "type__": type,
        "value_key__": cache.value_key,
        "watch__": hooks.watch.get,
    }
    exec(compile(source, f"<opswitch entry of {op.name}>", "exec"), namespace)
    entry: Callable[..., Any] = namespace["entry"]
    entry.__name__ = entry.__qualname__ = op.name
    return entry
