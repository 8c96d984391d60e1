"""A tuning file that the release at 11e87ab wrote. One choice was then changed to oneDNN."""

import json
from pathlib import Path

import numpy as np
import pytest

from opswitch import ops
from opswitch.graph.tuning import store, tuner
from tests.support import assert_close, normal, one_graph

WIDE, POINTWISE = normal(16, 16, 3, 3) / 8, normal(16, 16, 1, 1) / 8
DENSE, BIAS = normal(64, 64) / 8, normal(64)


def plain(x):
    y = ops.relu(ops.convolution(x, WIDE, pad=1))
    return ops.pooling(ops.relu(ops.convolution(y, POINTWISE) + x), kernel=2, stride=2)


def swish(x):
    y = ops.convolution(x, WIDE, pad=1)
    return ops.convolution(y * ops.sigmoid(y), POINTWISE)


def perceptron(x):
    return ops.softmax(np.tanh(ops.fully_connected(x, DENSE, BIAS)) @ DENSE * 2 + x)


@pytest.mark.onednn
@pytest.mark.parametrize(
    ("model", "shape", "kernels"),
    [
        (plain, (1, 16, 12, 12), ["llvm_fused_convolution"] * 2 + ["onednn_pooling"]),
        (swish, (1, 16, 12, 12), ["llvm_layer_loop", "llvm_convolution"]),
        (perceptron, (8, 64), ["llvm_fused_fully_connected", "onednn_dot", "llvm_loop"]),
    ],
)
def test_every_choice_is_used_and_nothing_is_timed(tmp_path, monkeypatch, model, shape, kernels):
    stored = json.loads(Path(__file__).with_name("version_1.json").read_text())
    stored["machines"][0]["machine"] = store.machine()
    (path := tmp_path / "tuned.json").write_text(json.dumps(stored))
    monkeypatch.setattr(tuner, "fastest", lambda *_: pytest.fail("a step was timed"))
    tuned, x = one_graph(model, tune=path), normal(*shape)
    assert_close(tuned(x), model(x))
    assert [step.decision.kernel for step in tuned.plan(x).steps] == kernels


@pytest.mark.onednn
def test_a_choice_holds_where_another_kernel_has_become_the_default(tmp_path, monkeypatch):
    stored = json.loads(Path(__file__).with_name("version_1.json").read_text())
    (entry,) = stored["machines"]
    entry["machine"] = store.machine()
    (key,) = [each for each in entry["choices"] if each.startswith("Convolution(")]
    entry["choices"][key.replace("llvm_", "onednn_")] = entry["choices"].pop(key)
    (path := tmp_path / "tuned.json").write_text(json.dumps(stored))
    monkeypatch.setattr(tuner, "fastest", lambda *_: pytest.fail("a step was timed"))
    last = one_graph(swish, tune=path).plan(normal(1, 16, 12, 12)).steps[-1]
    assert last.decision.kernel == "onednn_convolution"
