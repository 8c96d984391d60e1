"""Files that the release of format version 1 saved. Their notes name operators that are gone."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.formats.onnx.models import of_one_node
from tests.support import assert_close, normal

FILES = Path(__file__).with_name("version_1")


@pytest.mark.parametrize("name", ["arrays", "gradients", "int8", "own_nodes"])
def test_a_file_opens_with_the_same_values_and_int8_steps(name):
    with np.load(FILES / "answers.npz") as answers:
        inputs, expected = (
            [answers[key] for key in answers if key.startswith(f"{name} {side}")]
            for side in ("input", "output")
        )
    model = osw.load_onnx(FILES / f"{name}.onnx")
    results = model(*inputs)
    for result, wanted in zip(results if len(expected) > 1 else [results], expected, strict=True):
        assert result.dtype == wanted.dtype
        assert_close(result, wanted, 1e-5)
    ran = [step.decision.op for step in model.plan(*inputs).steps]
    in_int8 = json.loads((FILES / "int8_steps.json").read_text())[name]
    assert [each for each in ran if each.startswith("_int8")] == in_int8


@pytest.mark.parametrize(
    ("function", "reduce"),
    [("extreme", ops.min), ("prod", ops.prod), ("l1", partial(ops.norm, ord=1)), ("l2", ops.norm)],
)
def test_a_node_for_the_gradient_of_a_reduction_still_runs(function, reduce):
    x, dy = normal(3, 4), normal(3)
    y, pullback = osw.vjp(lambda x: reduce(x, axis=1), x)
    model = of_one_node("_backward_reduce", dy, x, y, function=function, axes=[1])
    model.graph.node[0].domain = "opswitch"
    model.opset_import.add(domain="opswitch", version=1)
    assert_close(osw.load_onnx(model)(dy, x, y), pullback(dy)[0])
