"""Run an ONNX model or an MXNet checkpoint on .npy files.

opswitch run model.onnx input_ids=ids.npy attention_mask=mask.npy -o states.npy
opswitch run net-symbol.json net-0000.params image.npy -o scores.npy
opswitch run net-symbol.json net-0000.params data=image.npy mask=mask.npy -o outputs.npz
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from opswitch.cli import Report
from opswitch.cli._checkpoints import add_checkpoint_options, open_checkpoint
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array
from opswitch.storage.casts import to_dense

_SHOWN_IN_FULL = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx or -symbol.json file")
    parser.add_argument(
        "files",
        nargs="*",
        default=[],
        metavar="FILE",
        help="any .params file, and [NAME=]PATH for each input",
    )
    add_checkpoint_options(parser)
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="save the result as .npy or, if there are several, as output0, output1... in .npz",
    )


def run(arguments: Namespace) -> Report:
    path: Path | None = arguments.output
    if path is not None and path.suffix.lower() not in (".npy", ".npz"):
        raise InvalidOption(f"--output must end in .npy or .npz, got {str(path)!r}")
    model, files = open_checkpoint(arguments.model, arguments.files, arguments.node)
    result = model(**{name: _load(file) for name, file in files.items()})
    outputs = [to_dense(each) for each in (result if isinstance(result, tuple) else [result])]
    described: list[dict[str, Any]] = [
        {"shape": each.shape, "dtype": each.dtype.name} for each in outputs
    ]
    lines = [f"output{at}: {each.dtype}{list(each.shape)}" for at, each in enumerate(outputs)]
    for at, name in enumerate(model.output_names):
        described[at]["name"], lines[at] = name, f"{lines[at]} {name!r}"
    if path is not None:
        _save(path, outputs)
        lines.append(f"saved to {path}")
    else:
        for at, output in enumerate(outputs):
            lines[at] += f"\n{np.array2string(output, threshold=_SHOWN_IN_FULL)}"
            if arguments.json:
                described[at]["values"] = _listed(output)
    return Report({"outputs": described, "saved_to": path and str(path)}, "\n".join(lines))


def _listed(output: Array) -> Any:
    # JSON has no NaN or infinity, so those are null.
    return np.ma.masked_array(output, ~np.isfinite(output)).tolist()


def _load(file: str) -> Array:
    try:
        # Mapped, so that a header that lies about the size allocates nothing.
        return np.array(np.lib.format.open_memmap(Path(file).expanduser(), mode="r"))
    except (ValueError, OverflowError, SyntaxError, TokenError) as error:
        raise InvalidValue(
            f"{file} must be one whole array of numbers, as numpy.save writes it: {error}"
        ) from None


def _save(path: Path, outputs: Sequence[Array]) -> None:
    as_archive = path.suffix.lower() == ".npz"
    if len(outputs) != 1 and not as_archive:
        raise InvalidOption(f"the model has {len(outputs)} outputs, so --output must end in .npz")
    with path.expanduser().open("wb") as file:
        if as_archive:
            named: dict[str, Any] = {f"output{at}": each for at, each in enumerate(outputs)}
            np.savez(file, **named)
        else:
            np.save(file, outputs[0])
