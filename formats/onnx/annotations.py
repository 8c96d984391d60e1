"""What `save_onnx` notes beside the standard nodes, which are complete without it.

The last of the nodes that stand for one call says which call that was, so that loading the file
gives the same plan. The notes count only while the nodes are as they were written.
"""

import json
import pickle
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from hashlib import sha256
from inspect import unwrap
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper
from scipy import special

from opswitch.formats.onnx import custom
from opswitch.formats.onnx.steps import Step
from opswitch.graph.ir import Node
from opswitch.graph.tracing.closures import reached_by
from opswitch.registry import table
from opswitch.registry.records import Definition
from opswitch.runtime.errors import InvalidValue, OpswitchError
from opswitch.storage import StorageType

VERSION = 1
_VERSION, _DIGEST, _CALL = "opswitch.format_version", "opswitch.digest", "opswitch.call"


def _metadata(part: ModelProto | NodeProto) -> dict[str, str]:
    return {each.key: each.value for each in part.metadata_props}


def _digest(model: ModelProto) -> str:
    """Of the nodes and functions. The initializers may change."""
    parts: list[Any] = [*model.graph.node, *model.functions]
    return sha256(
        b"".join(each.SerializeToString(deterministic=True) for each in parts)
    ).hexdigest()


def stamp(model: ModelProto, has_notes: bool) -> None:
    added = {_VERSION: str(VERSION)} | ({_DIGEST: _digest(model)} if has_notes else {})
    helper.set_model_props(model, _metadata(model) | added)


def check_version(model: ModelProto) -> None:
    if (version := _metadata(model).get(_VERSION, str(VERSION))) != str(VERSION):
        raise InvalidValue(
            f"it has opswitch's format version {version!s:.20}, and this opswitch reads {VERSION}; "
            "upgrade opswitch"
        )


def is_annotated(model: ModelProto) -> bool:
    return _DIGEST in _metadata(model)


def forget_if_edited(model: ModelProto) -> None:
    if is_annotated(model) and _metadata(model)[_DIGEST] != _digest(model):
        del model.metadata_props[:]


def annotate(last: NodeProto, call: Node, attrs: Mapping[str, Any], names: Any) -> None:
    """`names` are those of the inputs and outputs. A call that JSON cannot hold gets no note."""
    with suppress(TypeError):
        note = {"op": call.op.name, "inputs": names[0], "outputs": names[1]}
        note |= {"attrs": {name: _encoded(value) for name, value in attrs.items()}}
        # How a plan shows a primitive depends on the lengths.
        members = () if call.op.primitive else call.members
        note |= {"name": call.name, "members": members, "note": call.note}
        note |= {} if call.op.built_in else {"body": call.op.derived and _body_digest(call.op)}
        last.metadata_props.add(key=_CALL, value=json.dumps(note, separators=(",", ":")))


def names_read_by(node: NodeProto) -> list[str]:
    """Those of its inputs, and of the inputs of the call that it has a note of."""
    return [*node.input, *json.loads(_metadata(node).get(_CALL, "{}")).get("inputs", ())]


def steps_in(node: NodeProto, find: Callable[[str], int | None]) -> Iterator[Step]:
    """The call that the node's note names, if that operator is here and takes the attributes."""
    try:
        note = json.loads(_metadata(node)[_CALL], object_hook=_decoded)
        is_users = "body" in note
        op = table.find(note["op"]) if is_users else table.built_ins[note["op"]]
        attrs = {name: _as_tuples(value) for name, value in note["attrs"].items()}
        if op.mutated_positions(op.schema.static_attributes(attrs)):
            return
        if is_users and (op.built_in or (note["body"] and note["body"] != _body_digest(op))):
            return
        inputs, outputs = ([*map(find, note[side])] for side in ("inputs", "outputs"))
        labels = {"name": str(note["name"]), "members": tuple(map(str, note["members"]))}
        labels |= {"note": str(note["note"] or "")}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError, OpswitchError):
        return
    rule, reads = custom.calling(op.name, False, not is_users), [x for x in inputs if x is not None]
    yield Step(op.name, rule, attrs, inputs, outputs, reads, {k: x for k, x in labels.items() if x})


def _functions() -> dict[str, Any]:
    # SciPy may wrap its ufuncs in plain functions.
    found = [unwrap(x) for module in (special, np) for x in vars(module).values() if callable(x)]
    ufuncs: Any = [each for each in found if type(each) is np.ufunc]
    return {each.__name__: each for each in (*ufuncs, np.where, np.clip)}


_FUNCTIONS = _functions()


def _encoded(value: Any) -> Any:
    if type(value) in (tuple, list):
        return [*map(_encoded, value)]
    if type(value) in (bool, int, str, type(None)) or (type(value) is float and np.isfinite(value)):
        return value
    if isinstance(value, StorageType):
        return value.value
    if type(value) is float:
        return {"number": repr(value), "as": ""}
    if isinstance(value, np.floating | np.integer | np.bool_):
        return {"number": repr(value.item()), "as": value.dtype.name}
    if isinstance(value, np.dtype):
        return {"as": value.name}
    if value is ... or _FUNCTIONS.get(getattr(value, "__name__", "")) is value:
        return {"named": getattr(value, "__name__", "...")}
    raise TypeError


def _decoded(item: dict[str, Any]) -> Any:
    if item.keys() == {"named"}:
        return ... if item["named"] == "..." else _FUNCTIONS[item["named"]]
    if item.keys() == {"as"}:
        return np.dtype(item["as"])
    if item.keys() == {"number", "as"}:
        text = item["number"]
        kind = np.dtype(item["as"]).type if item["as"] else float
        return kind(text == "True") if kind is np.bool_ else kind(text)
    return item


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if type(value) is list else value


def _body_digest(op: Definition) -> str:
    """It changes with the body's code, and with the values that the code names."""
    parts = sorted(_described(variable.value) for variable in reached_by(op.body))
    return sha256(b"".join(parts)).hexdigest()


def _described(value: Any) -> bytes:
    if type(code := getattr(value, "__code__", value)) is CodeType:
        inner = [*code.co_consts, *code.co_names]
        defaults = value.__kwdefaults__ if type(value) is FunctionType else None
        return code.co_code + b"".join(map(_described, [*inner, defaults]))
    with suppress(Exception):
        return pickle.dumps(value)
    return str(getattr(value, "__name__", id(value))).encode()
