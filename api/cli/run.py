"""Run an ONNX model or an MXNet checkpoint on .npy files, or on the named arrays of an .npz file.

opswitch run model.onnx input_ids=ids.npy attention_mask=mask.npy -o states.npy
opswitch run model.onnx inputs.npz --tune tuned.json -o outputs.npz
opswitch run net-symbol.json net-0000.params image.npy -o scores.npy
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

import numpy as np

from opswitch.cli import Report
from opswitch.cli._arrays import as_arrays, load_archive, load_array, save
from opswitch.cli._checkpoints import add_model_arguments, open_checkpoint
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Array

_SHOWN_IN_FULL = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx or -symbol.json file")
    add_model_arguments(
        parser,
        "any .params file, and [NAME=]PATH.npy for each input or an .npz file of them",
        "FILE",
    )
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FILE",
        help="save the result as .npy or, if there are several, under their names in .npz",
    )
    parser.add_argument("--tune", metavar="FILE", help="use the choices in this file from `tune`")


def run(arguments: Namespace) -> Report:
    path: Path | None = arguments.output
    if path is not None and path.suffix.lower() not in (".npy", ".npz"):
        raise InvalidOption(f"--output must end in .npy or .npz, got {str(path)!r}")
    archives = [word for word in arguments.words if _is_archive(word)]
    if len(archives) > 1:
        raise InvalidOption(f"one .npz file can hold the inputs, got {archives}")
    if (tune := arguments.tune) is not None and not Path(tune).expanduser().is_file():
        raise InvalidOption(f"--tune must name a file that `opswitch tune` wrote, got {tune!r}")
    arrays = load_archive(archives[0]) if archives else {}
    model, files = open_checkpoint(
        arguments.model,
        [word for word in arguments.words if word not in archives],
        arguments.node,
        tune or False,
        archived=dict.fromkeys(arrays, "".join(archives)),
    )
    inputs = {name: arrays[name] if name in arrays else load_array(files[name]) for name in files}
    try:
        result = model(**inputs)
    except IndexError as error:
        raise InvalidValue(f"the model cannot take these inputs: {error}") from None
    results = result if isinstance(result, tuple) else [result]
    names = model.output_names or [f"output{at}" for at in range(len(results))]
    outputs = as_arrays(dict(zip(names, results, strict=True)))
    described, lines = [], []
    for name, output in outputs.items():
        dtype = "str" if output.dtype.kind == "U" else output.dtype.name
        values = {"values": _listed(output)} if path is None and arguments.json else {}
        described.append({"name": name, "shape": output.shape, "dtype": dtype, **values})
        lines.append(f"{name}: {dtype}{list(output.shape)}")
        lines += [] if path else [np.array2string(output, threshold=_SHOWN_IN_FULL)]
    if path is not None:
        save(path, outputs)
        lines.append(f"saved to {path}")
    return Report({"outputs": described, "saved_to": path and str(path)}, "\n".join(lines))


def _is_archive(word: str) -> bool:
    return word.lower().endswith(".npz") and ("=" not in word or Path(word).is_file())


def _listed(output: Array) -> Any:
    # JSON has no NaN or infinity, so those are null.
    return np.ma.masked_array(output, output.dtype.kind == "f" and ~np.isfinite(output)).tolist()
