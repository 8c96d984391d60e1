import copy
from functools import partial

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import normal

FIRST = normal(16, 2, 1, 1)
INNER = [normal(16, 16, 3, 3, seed=seed) / 9 for seed in range(12)]
IMAGES = normal(8, 2, 16, 16)


def body(x):
    for weight in INNER:
        x = ops.relu(ops.convolution(x, weight, pad=1))
    return x


def on_a_pedestal(x, height=100, first=FIRST):
    """Its input is faint beside the offset that the first layer takes away."""
    return body(ops.relu(ops.convolution(x, first, -height * first.sum((1, 2, 3)))))


def relative_error(model, exact, x):
    return np.linalg.norm(model(x) - exact(x)) / np.linalg.norm(exact(x))


def float_layers(model, x):
    steps = model.plan(x).steps
    return {step.name: step.note for step in steps if "stays float32" in (step.note or "")}


def test_a_cheap_layer_whose_input_causes_most_of_the_error_stays_float32():
    x = IMAGES + 100
    model = copy.copy(osw.quantize(on_a_pedestal, [x]))  # A copy goes the way of a pickle.
    ((name, note),) = float_layers(model, x).items()
    assert name == "convolution0"
    assert "rounding its input alone moved the model's result by" in note
    assert relative_error(model, on_a_pedestal, x) < 0.06
    np.testing.assert_array_equal(x, IMAGES + 100)


def test_evenly_spread_error_keeps_every_layer_in_int8():
    assert float_layers(osw.quantize(partial(on_a_pedestal, height=0), [IMAGES]), IMAGES) == {}


def test_a_layer_with_much_of_the_work_stays_int8_however_fragile_its_input():
    x = normal(2, 64, 22, 22) + 100
    model = osw.quantize(partial(on_a_pedestal, first=normal(16, 64, 5, 5) / 40), [x])
    assert float_layers(model, x) == {}


@pytest.mark.parametrize(("offset", "dtype"), [(0, "int8"), (200, "float32")])
def test_a_fragile_addend_is_made_in_float32_by_an_int8_layer(offset, dtype):
    bias = np.full(16, offset, np.float32)

    def exact(x):
        main = ops.convolution(x, FIRST[::-1], -bias)
        return body(ops.relu(main + ops.convolution(x, FIRST, bias)))

    model = osw.quantize(exact, [IMAGES])
    shortcut = next(step for step in model.plan(IMAGES).steps if step.ops == ("Convolution",))
    assert (shortcut.decision.op, shortcut.outputs[0].dtype) == ("_int8_Convolution", dtype)
    assert relative_error(model, exact, IMAGES) < 0.06
