"""Time each step's candidates for a model, and show the plan with the fastest.

  opswitch tune net-symbol.json net-0000.params 1x3x224x224 -o tuned.json
  opswitch tune model.onnx input_ids=1x128 attention_mask=1x128 -o tuned.json

Inputs are described as for `explain`. A program uses the saved choices with
load_onnx(..., tune="tuned.json"), or the same for load_mxnet.
"""

from argparse import ArgumentParser, Namespace

from opswitch.cli import Report
from opswitch.cli._checkpoints import add_model_arguments, open_checkpoint, specs_for


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="an .onnx or -symbol.json file")
    add_model_arguments(parser, "any .params file, and each input's shape")
    parser.add_argument("-o", "--output", metavar="FILE", help="save the choices in this JSON file")


def run(arguments: Namespace) -> Report:
    tune = arguments.output or True
    model, inputs = open_checkpoint(arguments.model, arguments.words, arguments.node, tune, True)
    plan = model.plan(**specs_for(model, inputs))
    return Report(plan.to_dict(), str(plan))
