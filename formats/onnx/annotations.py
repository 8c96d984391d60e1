"""What `save_onnx` notes beside the standard nodes, which are complete without it.

The last of the nodes that stand for one call says which call that was, so that loading the file
gives the same plan. The notes count only while the nodes are as they were written.
"""

import dis
import json
import pickle
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from hashlib import sha256
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, helper

from opswitch.graph.ir import Node
from opswitch.graph.syntax.source import cells_of, codes_in
from opswitch.registry.records import Call, Definition
from opswitch.runtime import special
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import StorageType

VERSION = 1
#: The domain of the nodes that the standard lacks.
DOMAIN = "opswitch"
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


def note_of(node: NodeProto) -> str | None:
    return _metadata(node).get(_CALL)


def annotate(last: NodeProto, node: Node, call: Call, names: Any) -> None:
    """`names` are those of the inputs and outputs. A call that JSON cannot hold gets no note."""
    with suppress(TypeError):
        note = {"op": call.op.name, "inputs": names[0], "outputs": names[1]}
        note |= {"attrs": {name: _encoded(value) for name, value in call.attrs.items()}}
        # How a plan shows a primitive depends on the lengths.
        members = () if call.op.primitive else node.members
        note |= {"name": node.name, "members": members, "note": node.note}
        note |= {} if call.op.built_in else {"body": call.op.derived and body_digest(call.op)}
        last.metadata_props.add(key=_CALL, value=json.dumps(note, separators=(",", ":")))


def names_read_by(node: NodeProto) -> list[str]:
    """Those of its and its subgraphs' inputs, and of the inputs of the call in its note."""
    inputs = [name for each in with_inner_nodes(node) for name in each.input]
    return [*inputs, *json.loads(note_of(node) or "{}").get("inputs", ())]


def with_inner_nodes(node: NodeProto) -> list[NodeProto]:
    inner = (each for attribute in node.attribute for each in attribute.g.node)
    return [node, *(x for each in inner for x in with_inner_nodes(each))]


def named_function(name: str) -> Any:
    """The element-wise function of NumPy's, or else of SciPy's, that has this name."""
    if type(found := getattr(np, name, None)) is np.ufunc or name in ("where", "clip"):
        return found
    return found if type(found := getattr(special, name, None)) is np.ufunc else None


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
    if value is ... or named_function(getattr(value, "__name__", "")) is value:
        return {"named": getattr(value, "__name__", "...")}
    raise TypeError


def body_digest(op: Definition) -> str:
    """It changes with the body's code, and with the values that the code names."""
    parts = sorted(map(_described, _reached_by(op.body)))
    return sha256(b"".join(parts)).hexdigest()


def _reached_by(body: Any) -> Iterator[Any]:
    """What it and its module's helpers name. Saved files hold digests of exactly this."""
    pending, seen = [body], set[int]()
    while pending:
        yield (each := pending.pop())
        if id(each) in seen:
            continue
        seen.add(id(each))
        if type(each) is FunctionType and each.__module__ == body.__module__:
            pending += _named_by(each)
        elif type(each) is MethodType:
            pending += [each.__func__, *getattr(each.__self__, "__dict__", {}).values()]
        elif type(each) is partial:
            pending += [each.func, *each.args, *each.keywords.values()]


def _named_by(fn: FunctionType) -> list[Any]:
    steps = [step for code in codes_in(fn.__code__) for step in dis.get_instructions(code)]
    used = {each.argval for each in steps if each.opname == "LOAD_GLOBAL"}
    values = {name: fn.__globals__[name] for name in used & fn.__globals__.keys()}
    for name, cell in cells_of(fn).items():
        values[name] = None if cell == CellType() else cell.cell_contents
    draws = any(x.opname in ("LOAD_ATTR", "LOAD_METHOD") and x.argval == "random" for x in steps)
    return [*values.values(), *[np.random] * draws]


def _described(value: Any) -> bytes:
    if type(code := getattr(value, "__code__", value)) is CodeType:
        inner = [*code.co_consts, *code.co_names]
        defaults = value.__kwdefaults__ if type(value) is FunctionType else None
        return code.co_code + b"".join(map(_described, [*inner, defaults]))
    with suppress(Exception):
        return pickle.dumps(value)
    return str(getattr(value, "__name__", id(value))).encode()
