"""What the verbs that take an ONNX model or an MXNet checkpoint share."""

from argparse import ArgumentParser
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from opswitch.cli._words import parse_spec, split_named
from opswitch.formats.mxnet.reader.model import load_mxnet
from opswitch.formats.onnx.entry import load_onnx
from opswitch.graph.compile.compiled import Compiled, owning
from opswitch.runtime.errors import InvalidOption, nearest


def add_model_arguments(parser: ArgumentParser, words_help: str, word: str = "ARGUMENT") -> None:
    """Those that follow the model's own file."""
    parser.add_argument("words", nargs="*", default=[], metavar=word, help=words_help)
    parser.add_argument(
        "--node",
        action="append",
        metavar="NAME",
        help="compute this node, or ONNX value, in place of the outputs; may be repeated",
    )


def open_checkpoint(
    path: str,
    words: Sequence[str],
    nodes: Sequence[str] | None,
    tune: str | bool = False,
    has_defaults: bool = False,
    archived: Mapping[str, str] = {},
) -> tuple[Compiled, dict[str, str]]:
    """The model, from `path` and the .params files among the words, and its inputs by name.

    With `has_defaults`, an ONNX model's input may be left out if the file gives its whole shape.
    `archived` are further inputs, each with the file that holds it.
    """
    is_onnx = path.lower().endswith(".onnx")
    params = [word for word in words if word.lower().endswith(".params") and not is_onnx]
    if is_onnx:
        model = load_onnx(path, outputs=nodes, tune=tune)
    else:
        model = load_mxnet(path, params or None, outputs=nodes, tune=tune)
    inputs = [word for word in words if word not in params]
    # A path may hold an equals sign too.
    plain = [word for word in inputs if "=" not in word or Path(word).is_file()]
    _, named = split_named([word for word in inputs if word not in plain])
    if twice := sorted(named.keys() & archived.keys()):
        raise InvalidOption(f"{twice[0]!r} is given twice: {archived[twice[0]]} holds it too")
    names, named = model.input_names, {**named, **archived}
    listed = ", ".join(map(repr, names))
    for name in named:
        if name not in names:
            raise InvalidOption(
                f"the model has no input {name!r}; its inputs are {listed}.{nearest(name, names)}"
            )
    declared = _declared(model)
    if has_defaults:
        # No plan depends on strings or dicts.
        named |= {name: "none" for name, each in declared.items() if each.is_opaque}
    unnamed = [name for name in names if name not in named]
    if is_onnx and has_defaults and not plain and all(declared[x].spec({}) for x in unnamed):
        plain = [str(list(declared[name].shape)) for name in unnamed]
    if len(plain) != len(unnamed):
        listed = ", ".join(f"{name!r} ({declared[name]})" for name in names) if is_onnx else listed
        given = [*inputs, *archived]
        hint = "" if is_onnx else ". The name of a parameter file must end in .params"
        raise InvalidOption(f"the model takes the inputs {listed}, got {len(given)}: {given}{hint}")
    named.update(zip(unnamed, plain, strict=True))
    return model, {name: named[name] for name in names}


def _declared(model: Compiled) -> dict[str, Any]:
    """What an ONNX file says of each input."""
    return {name: each[0] for name, each in getattr(owning(model)[0].fn, "inputs", {}).items()}


def specs_for(model: Compiled, words: dict[str, str], takes_names: bool = False) -> dict[str, Any]:
    """An ONNX model's input has the dtype that the file declares, unless the word gives one."""
    dtypes = {name: each.dtype for name, each in _declared(model).items() if name in words}
    return {k: parse_spec(word, dtypes.get(k, "float32"), takes_names) for k, word in words.items()}
