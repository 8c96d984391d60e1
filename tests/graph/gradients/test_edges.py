"""Gradients at kinks, behind `where`, and through writes."""

import numpy as np
import pytest

import opswitch as osw
from tests.graph.tracing.promise import function_of
from tests.support import one_graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

KINKS = {
    "np.abs(x)": [-1, 0, 1],
    "np.maximum(x, 0)": [0, 0.5, 1],
    "np.clip(x, 0, 1)": [0, 0.5, 0.5],
    "np.max(x * x)": [-1, 0, 1],
    "np.sign(x)": [0, 0, 0],
    "x**0": [0, 0, 0],
    "np.prod(x)": [0, -1, 0],
    "np.hypot(x, 0)": [-1, 0, 1],
}
UNUSED_NAN = {
    "np.where(x > 0, np.sqrt(x), 0)": [0, 0, 0.5],
    "np.where(x > 0, x * np.log(x), 0)": [0, 0, 1],
    "np.where(x == 0, 1, 1 / x)": [-1, 0, -1],
    "np.where(x > 0, x, np.nan)[2]": [0, 0, 1],
    "np.log(x)[x > 0]": [0, 0, 1],
    "np.log(x, where=x > 0, out=np.zeros_like(x))": [0, 0, 1],
}
WRITES = {
    "y = x * 2; y[0] = 5; y": [0, 2, 2],
    "y = x * 1; z = y * y; y[:] = 7; z": [-2, 0, 2],
    "y = x * 1; v = y[1:].view(); v *= 3; y": [1, 3, 3],
    "y = x * 1; y[1:] += y[:-1]; y": [2, 2, 1],
    "y = x * 1; y[y < 0] = 0; y": [0, 1, 1],
    "y = np.zeros_like(x); y[[0, 0, 1]] = x; y": [0, 1, 1],
    "y = np.zeros_like(x); np.add.at(y, [0, 0, 1], x); y": [1, 1, 1],
    "x *= 3; x": [3, 3, 3],
}
STEPS = {
    "np.bincount([0, 0, 1], x) * [2, 3]": [2, 2, 3],
    "np.block([[x, 2 * x], [x, x]])": [5, 5, 5],
    "np.linalg.multi_dot([x[None], np.eye(3), x[:, None]])": [-2, 0, 2],
    "np.stack([x, x], dtype='f4')": [2, 2, 2],
    "np.outer(x, x).trace()": [-2, 0, 2],
}
EXPECTED = KINKS | UNUSED_NAN | WRITES | STEPS


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("source", EXPECTED)
def test_the_gradient_of_the_sum_at_minus_one_zero_and_one(source, compiled):
    fn = function_of("x", source)
    differentiated = osw.value_and_grad(lambda x: fn(x).sum())
    gradient = (one_graph(differentiated) if compiled else differentiated)(np.arange(-1.0, 2))[1]
    assert gradient.tolist() == EXPECTED[source]


def test_a_function_without_a_gradient_is_refused_at_its_line():
    with pytest.raises(osw.OpswitchError, match="(?s)no gradient is known.*svdvals.*test_edges.py"):
        osw.value_and_grad(lambda x: np.linalg.svdvals(x).sum())(np.eye(2))


@pytest.mark.parametrize("wrap", [lambda fn: fn, one_graph], ids=["eager", "compiled"])
def test_outputs_of_a_derived_body_that_pass_no_gradient(wrap):
    @osw.operator(derive=True)
    def lowest(x: osw.Tensor):
        return x.min(), x.argmin(), np.isclose(x, 1), np.quantile(x, 0.3)

    gradient = wrap(osw.value_and_grad(lambda x: lowest(x)[0]))(np.array([3.0, 1, 2]))[1]
    assert gradient.tolist() == [0, 1, 0]


def test_the_gradient_given_for_an_integer_result_is_ignored():
    (value, at), pullback = osw.vjp(lambda x: (x.max(), np.argsort(x)), np.array([3.0, 1, 2]))
    assert pullback((np.ones_like(value), np.ones_like(at)))[0].tolist() == [1, 0, 0]
