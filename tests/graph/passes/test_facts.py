"""Users' operators take part in bounds and in int8 through the rules that the built-in ones use."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.graph.execution import frames
from tests.graph.quantization.test_quantize import assert_near, notes_of, operators_of
from tests.support import assert_close, normal, one_graph

X, W = normal(2, 16, 8, 8), normal(16, 16, 3, 3) / 12


@pytest.fixture
def mirror():
    op = osw.operator(lambda x: x[..., ::-1].copy(), name="mirror")
    op.infer_shape(lambda x: x)
    return op


def between_layers(op):
    return lambda x: ops.relu(ops.convolution(op(ops.relu(ops.convolution(x, W))), W))


@pytest.mark.onednn
def test_a_bound_rule_saves_the_scan_after_its_operator(mirror, monkeypatch):
    scanned, scan = [], frames.magnitude
    monkeypatch.setattr(frames, "magnitude", lambda array: scanned.append(1) or scan(array))
    fast = one_graph(network := between_layers(mirror))
    assert_close(fast(X), network(X))
    assert len(scanned) == 2
    mirror.infer_bound(lambda x: x)
    assert_close(fast(X), network(X))
    assert len(scanned) == 3
    assert np.isnan(fast(X * np.nan)).all()


def test_an_int8_form_keeps_the_values_between_two_layers_in_8_bits(mirror):
    model = osw.quantize(network := between_layers(mirror), [X])
    assert "it has no int8 form" in notes_of(model, X)
    mirror.int8_form(lambda steps, x: osw.Int8(mirror(x.values), x.steps))
    model = osw.quantize(network, [X])
    assert operators_of(model, X)[1:] == ["_int8_Convolution", "mirror", "_int8_Convolution"]
    assert model.plan(X).steps[2].outputs[0].dtype == np.uint8
    assert_near(model(X), network(X))


def test_a_form_may_decline_and_must_keep_its_contract(mirror):
    @mirror.int8_form
    def declining(steps, x):
        raise osw.Unsupported("not today")

    assert "stays float32: not today" in notes_of(osw.quantize(between_layers(mirror), [X]), X)
    mirror.int8_form(lambda steps, x: x.values, replace=True)
    with pytest.raises(osw.OpswitchError, match="mirror: its int8 form must return an Int8"):
        osw.quantize(between_layers(mirror), [X])
