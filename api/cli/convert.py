"""Write an MXNet checkpoint as an ONNX file.

  opswitch convert net-symbol.json net-0000.params data=batch,3,224,224 -o net.onnx

Inputs are described as for `explain`. A name in place of a number leaves that length free.
"""

from argparse import ArgumentParser, Namespace

from opswitch.cli import Report
from opswitch.cli._checkpoints import add_model_arguments, open_checkpoint, specs_for
from opswitch.formats.onnx.entry import save_onnx
from opswitch.runtime.errors import InvalidOption


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("symbol", metavar="SYMBOL", help="the -symbol.json file")
    add_model_arguments(parser, "the .params file, and each input's shape")
    parser.add_argument("-o", "--output", metavar="FILE", help="the .onnx file; required")


def run(arguments: Namespace) -> Report:
    if arguments.symbol.lower().endswith((".onnx", ".params")):
        raise InvalidOption(
            "convert writes an MXNet checkpoint as ONNX, so it expects a -symbol.json file and "
            f"then its .params file, got {arguments.symbol!r}. run, explain and tune take an ONNX "
            "file as it is"
        )
    if not arguments.output:
        raise InvalidOption("convert needs -o FILE, the .onnx file to write")
    model, inputs = open_checkpoint(arguments.symbol, arguments.words, arguments.node)
    specs = specs_for(model, inputs, takes_names=True)
    save_onnx(model, arguments.output, **specs)
    described = {name: str(spec) for name, spec in specs.items()}
    lines = [f"{name}: {spec}" for name, spec in described.items()]
    text = "\n".join([*lines, f"saved to {arguments.output}"])
    return Report({"inputs": described, "saved_to": arguments.output}, text)
