"""Specs, attribute values and a model's inputs, as they are typed on a command line."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from opswitch.runtime.errors import InvalidOption, InvalidType, nearest
from opswitch.storage import Device, Spec, StorageType
from opswitch.storage.spec import numeric_dtype

_KEYWORDS = {"true": True, "false": False, "none": None}
_QUALITIES: dict[str, tuple[str, Any]] = {
    **{each.value: ("stype", each) for each in StorageType},
    "dense": ("stype", StorageType.DEFAULT),
    "cpu": ("device", Device.CPU),
    "gpu": ("device", Device.GPU),
    "constant": ("constant", True),
}


def parse_spec(word: str, dtype: Any = "float32", takes_names: bool = False) -> Spec | None:
    """`2x3`, then any of `:dtype`, `:stype`, `:gpu` and `:constant`. `none` is an absent input."""
    shape, *qualities = (part.strip() for part in word.split(":"))
    qualities = [each.lower() for each in qualities]
    if shape.lower() == "none" and not qualities:
        return None
    # A length's name may contain an x, so x separates lengths only where there is no comma.
    separator = "," if takes_names and "," in shape else "[xX,]"
    lengths = re.split(rf"\s*{separator}\s*", shape.strip("()[], "))
    if shape.lower() in ("scalar", "()", "[]"):
        lengths = []
    if not all(re.fullmatch("[0-9]{1,30}" + r"|[A-Za-z_]\w*" * takes_names, x) for x in lengths):
        raise InvalidOption(
            f"an input is a shape with an optional dtype and storage type, such as 2x3 or "
            f"100x200:float64:csr, got {word!r}"
        )
    fields: dict[str, Any] = {}
    for quality in qualities:
        field, value = _QUALITIES.get(quality) or ("dtype", _dtype(quality, word))
        if field in fields:
            raise InvalidOption(f"the input {word!r} gives its {field} twice")
        fields[field] = value
    return Spec([int(x) if x.isdigit() else x for x in lengths], **{"dtype": dtype, **fields})


def _dtype(name: str, word: str) -> Any:
    try:
        return numeric_dtype(name)
    except (InvalidType, SyntaxError):
        raise InvalidOption(
            f"{name!r} in {word!r} must be a dtype such as float32, or one of "
            f"{', '.join(_QUALITIES)}.{nearest(name, [*_QUALITIES, 'float32', 'float64'])}"
        ) from None


def parse_value(word: str) -> Any:
    """A number, true, false, none, several of them between commas, or else the text itself."""
    if word.strip().lower() in _KEYWORDS:
        return _KEYWORDS[word.strip().lower()]
    if re.fullmatch(r"[0-9]{1,30}(x[0-9]{1,30})+", word):
        return tuple(map(int, word.split("x")))
    for parse in (ast.literal_eval, float):
        try:
            return parse(word)
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            continue
    return word


def split_named(words: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """The plain words, and those of the form `name=value`."""
    plain, named = [], {}
    for word in words:
        name, equals, value = word.partition("=")
        if not equals:
            plain.append(word)
        elif name in named:
            raise InvalidOption(f"{name!r} is given twice")
        else:
            named[name] = value
    return plain, named


def spec_data(spec: Spec) -> dict[str, Any]:
    described = {"shape": spec.shape, "dtype": spec.dtype.name, "stype": spec.stype}
    return {**described, "device": spec.device.name}
