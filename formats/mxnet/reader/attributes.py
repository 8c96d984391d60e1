"""Attribute strings, parsed into the values that a signature asks for. Nothing is evaluated."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from opswitch.registry.schema import Attribute, Schema
from opswitch.runtime.errors import InvalidOption, LimitError

MAX_LENGTH = 1 << 16

_INTEGER = re.compile(r"[+-]?[0-9]{1,19}L?")
_WORDS = {"none": None, "true": True, "false": False}
# NumPy 2 prints its scalars like this, and MXNet stores whatever `str` gives.
_NUMPY_SCALAR = re.compile(r"np\.\w{1,10}\(([^()]{1,40})\)")

# These tune speed, placement or training, and never change a result at inference.
_HINTS = frozenset(
    {"workspace", "cudnn_tune", "cudnn_off", "cudnn_algo_verbose", "is_int", "sparse_grad", "ctx"}
    | {"min_calib_range", "max_calib_range", "momentum", "ndev", "key", "deterministic"}
)
_ANNOTATION = re.compile(
    r"__.*__|.*(ctx_group|lr_mult|wd_mult|force_mirroring|mirror_stage|profiler_scope)"
)


def parse_attributes(schema: Schema, texts: Mapping[str, str]) -> dict[str, Any]:
    """Every attribute of the schema, checked, with its default where the node gives none."""
    given: dict[str, Any] = {}
    for name, text in texts.items():
        if name in schema.attributes:
            given[name] = _value(schema.attributes[name], text)
        # MXNet does not look at the attributes of an operator that takes none.
        elif schema.attributes and name not in _HINTS and not _ANNOTATION.fullmatch(name):
            given[name] = text
    return schema.static_attributes(given) | schema.runtime_attributes(given)


def literal(text: str) -> Any:
    """A number, a truth value, None or a flat tuple of them; otherwise the text itself."""
    if len(text) > MAX_LENGTH:
        raise LimitError(f"an attribute has {len(text)} characters; the limit is {MAX_LENGTH}")
    bare = _NUMPY_SCALAR.sub(r"\1", text).strip()
    if bare[:1] + bare[-1:] not in ("()", "[]"):
        return _scalar(bare)
    items = bare[1:-1].strip().removesuffix(",")
    return tuple(_scalar(item.strip()) for item in items.split(",")) if items else ()


def _scalar(text: str) -> Any:
    if _INTEGER.fullmatch(text):
        return int(text.removesuffix("L"))
    try:
        return float(text)
    except ValueError:
        return _WORDS.get(text.lower(), text)


def _readings(text: str, value: Any) -> Iterator[Any]:
    """What the text may mean, likeliest first. The attribute's type decides."""
    yield value
    if isinstance(value, float) and value.is_integer():
        yield int(value)
    if isinstance(value, int | float):
        yield (value,)
        if value in (0, 1):
            yield bool(value)
    if isinstance(value, tuple) and len(value) == 1:
        yield value[0]
    yield text


def _value(attribute: Attribute, text: str) -> Any:
    value = literal(text)
    for reading in _readings(text, value):
        try:
            return attribute.check(reading)
        except InvalidOption:
            continue
    if value is None and not attribute.required:
        return attribute.default
    return attribute.check(value)
