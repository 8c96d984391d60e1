"""Symbol files: the JSON of every MXNet release, read into one form."""

import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from opswitch.formats.files import FilePath, opened
from opswitch.runtime.errors import InvalidValue, LimitError, citing

MAX_FILE_BYTES = 64 << 20
MAX_NODES = 100_000
MAX_NESTING = 64

_VARIABLE = "null"
_JSON_KINDS: dict[type, str] = {list: "a list", dict: "an object", str: "a string"}
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
# MXNet takes a file without a version for 0.8.0. Up to 0.9.4, argmax's axis=-1 meant all axes.
_UNVERSIONED, _OPTIONAL_AXIS_SINCE = 800, 905


class Output(NamedTuple):
    """One result of the node at a position."""

    node: int
    number: int


class Node(NamedTuple):
    name: str
    op: str
    attrs: Mapping[str, str]
    inputs: tuple[Output, ...]

    @property
    def is_variable(self) -> bool:
        return self.op == _VARIABLE


class Symbol(NamedTuple):
    nodes: list[Node]
    heads: tuple[Output, ...]


def variable(name: str) -> Node:
    return Node(name, _VARIABLE, {}, ())


def read_symbol(path: FilePath) -> Symbol:
    with opened(path, "symbol", MAX_FILE_BYTES) as (file, size):
        document = _parsed(file.read(size))
        if not isinstance(document, dict):
            raise InvalidValue("it must hold a JSON object with 'nodes' and 'heads'")
        entries = _field(document, "nodes", list)
        if len(entries) > MAX_NODES:
            raise LimitError(f"it has {len(entries)} nodes; the limit is {MAX_NODES}")
        version = _version(document)
        nodes = []
        for position, entry in enumerate(entries):
            name = entry.get("name") if isinstance(entry, dict) else None
            with citing(f"node {name!r}" if isinstance(name, str) else f"node {position}"):
                nodes.append(_node(entry, len(entries), version))
        heads = _outputs(document, "heads", len(nodes))
        if not heads:
            raise InvalidValue("'heads' must list at least one output, got none")
        return Symbol(nodes, heads)


def _parsed(content: bytes) -> Any:
    try:
        text = content.decode(json.detect_encoding(content))
        if (depth := _nesting(text)) <= MAX_NESTING:
            return json.loads(text)
    except ValueError as error:
        raise InvalidValue(
            f"it is truncated, or not JSON ({error}); it starts with {content[:40]!r}"
        ) from None
    raise LimitError(f"its JSON is nested {depth} deep; the limit is {MAX_NESTING}")


def _nesting(text: str) -> int:
    """The depth of the brackets, found first because the JSON parser recurses."""
    codes = np.frombuffer(_STRING.sub("", text).encode(), np.uint8)
    opens = (codes == ord("[")) | (codes == ord("{"))
    closes = (codes == ord("]")) | (codes == ord("}"))
    steps = opens.view(np.int8) - closes.view(np.int8)
    return int(steps[opens | closes].cumsum(dtype=np.int32).max(initial=0))


def _field(entry: dict[str, Any], key: str, kind: type) -> Any:
    if not isinstance(value := entry.get(key), kind):
        got = reprlib.repr(value) if key in entry else "nothing"
        raise InvalidValue(f"{key!r} must be {_JSON_KINDS[kind]}, got {got}")
    return value


def _version(document: dict[str, Any]) -> int:
    match document:
        case {"attrs": {"mxnet_version": [_, int(version)]}}:
            return version
    return _UNVERSIONED


def _node(entry: Any, node_count: int, version: int) -> Node:
    if not isinstance(entry, dict):
        raise InvalidValue(f"it must be a JSON object, got {reprlib.repr(entry)}")
    op, name = _field(entry, "op", str), _field(entry, "name", str)
    attrs: dict[str, str] = {}
    for key in ("param", "attr", "attrs"):
        if entry.get(key) is not None:
            attrs |= {each: str(value) for each, value in _field(entry, key, dict).items()}
    if op == _VARIABLE:
        return Node(name, op, attrs, ())
    if op == "Custom":
        op = attrs.pop("op_type", op)
    if op == "argmax" and version < _OPTIONAL_AXIS_SINCE and attrs.get("axis") == "-1":
        del attrs["axis"]
    return Node(name, op, attrs, _outputs(entry, "inputs", node_count))


def _outputs(entry: dict[str, Any], key: str, node_count: int) -> tuple[Output, ...]:
    found = []
    for reference in _field(entry, key, list):
        match reference:
            case [int(node), int(number)] | [int(node), int(number), int()] if (
                0 <= node < node_count and number >= 0
            ):
                found.append(Output(node, number))
            case _:
                raise InvalidValue(
                    f"each entry of {key!r} must be [node, output] or [node, output, version], "
                    f"with a node from 0 to {node_count - 1}, got {reprlib.repr(reference)}"
                )
    return tuple(found)
