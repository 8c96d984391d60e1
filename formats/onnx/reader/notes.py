"""Reading the notes that `save_onnx` leaves, which turn standard nodes back into calls."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from onnx import NodeProto

from opswitch.formats.onnx.annotations import body_digest, named_function, note_of
from opswitch.formats.onnx.reader import custom
from opswitch.formats.onnx.reader.body import Operation
from opswitch.registry import table
from opswitch.runtime.errors import OpswitchError


def operations_in(node: NodeProto, find: Callable[[str], int | None]) -> Iterator[Operation]:
    """The call that the node's note names, if that operator is here and takes the attributes."""
    try:
        note = json.loads(note_of(node) or "{}", object_hook=_decoded)
        is_users = "body" in note
        op = (table.users_own if is_users else table.built_in)(note["op"])
        attrs = {name: _as_tuples(value) for name, value in note["attrs"].items()}
        if op is None or op.mutated_positions(op.schema.static_attributes(attrs)):
            return
        if is_users and note["body"] and note["body"] != body_digest(op):
            return
        inputs, outputs = ([*map(find, note[side])] for side in ("inputs", "outputs"))
        labels = {"name": str(note["name"]), "members": tuple(map(str, note["members"]))}
        labels |= {"note": str(note["note"] or "")}
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError, OpswitchError):
        return
    rule, reads = custom.calling(op.name, False, not is_users), [x for x in inputs if x is not None]
    yield Operation(
        op.name, rule, attrs, inputs, outputs, reads, {k: x for k, x in labels.items() if x}
    )


def _decoded(item: dict[str, Any]) -> Any:
    if item.keys() == {"named"}:
        if (found := ... if item["named"] == "..." else named_function(item["named"])) is None:
            raise KeyError
        return found
    if item.keys() == {"as"}:
        return np.dtype(item["as"])
    if item.keys() == {"number", "as"}:
        text = item["number"]
        kind = np.dtype(item["as"]).type if item["as"] else float
        return kind(text == "True") if kind is np.bool_ else kind(text)
    return item


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if type(value) is list else value
