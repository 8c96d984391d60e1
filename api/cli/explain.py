"""Show what would run for a call, or a summary and every step of a model. Nothing is computed.

  opswitch explain dot 1000x500:csr 1000x8 transpose_a=true
  opswitch explain Convolution 1x3x224x224 64x3x7x7 stride=2,2 pad=3,3
  opswitch explain net-symbol.json net-0000.params data=1x3x224x224
  opswitch explain model.onnx input_ids=1x128 attention_mask=1x128

An input is a shape (2x3, or scalar), then any of :DTYPE (float32, or as an ONNX file says), :csr,
:row_sparse, :gpu and :constant. `none` stands for an absent one.
"""

from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from opswitch.cli import Report
from opswitch.cli._checkpoints import add_model_arguments, open_checkpoint, specs_for
from opswitch.cli._summary import as_text, summary_of
from opswitch.cli._words import parse_spec, parse_value, spec_data, split_named
from opswitch.dispatch.queries import resolve
from opswitch.graph.compile.compiled import owning
from opswitch.registry import table
from opswitch.runtime.errors import InvalidOption


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "target", metavar="OPERATOR|MODEL", help="a name, or an .onnx or -symbol.json file"
    )
    add_model_arguments(
        parser, "inputs and NAME=VALUE attributes; for a model, any .params file and its inputs"
    )


def run(arguments: Namespace) -> Report:
    target = arguments.target
    is_file = target.lower().endswith((".json", ".onnx")) or Path(target).is_file()
    if target in table.names() or not is_file:
        if arguments.node:
            raise InvalidOption(
                f"--node is for a checkpoint's .json file or an .onnx file, got {target!r}"
            )
        return _call(target, arguments.words)
    model, inputs = open_checkpoint(target, arguments.words, arguments.node, has_defaults=True)
    plan = model.plan(**specs_for(model, inputs))
    summary = summary_of(plan, getattr(owning(model)[0].fn, "fallbacks", list)())
    return Report({"summary": summary, **plan.to_dict()}, f"{as_text(summary, plan)}\n\n{plan}")


def _call(name: str, words: Sequence[str]) -> Report:
    inputs = table.find(name).schema.inputs
    plain, named = split_named(words)
    keywords = {
        key: parse_spec(word) if key in inputs else parse_value(word) for key, word in named.items()
    }
    decision = resolve(name, *map(parse_spec, plain), **keywords)
    data = {
        "op": decision.op,
        "inputs": [spec_data(spec) for spec in decision.inputs],
        "mode": decision.mode,
        "out_stypes": decision.out_stypes,
        "backend": decision.backend,
        "kernel": decision.kernel,
        "implementation": decision.implementation,
        "densified_bytes": decision.densified_bytes,
        "rejected": dict(decision.rejected),
    }
    return Report(data, str(decision))
