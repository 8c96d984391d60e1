import numpy as np
import pytest

import opswitch as osw
from tests.kernels.special_values import assert_same_specials, special_values
from tests.support import assert_close, normal, reference, run_on

pytestmark = [pytest.mark.onednn, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

CALLS = {
    **{name: (name, {}) for name in ("exp", "square", "tanh")},
    **{kind: ("Activation", {"act_type": kind}) for kind in ("relu", "sigmoid", "softrelu")},
    **{kind: ("LeakyReLU", {"act_type": kind}) for kind in ("leaky", "elu", "selu", "gelu")},
    "tanh-activation": ("Activation", {"act_type": "tanh"}),
}
# oneDNN's error in these is absolute. In the others it is relative, down to the subnormals.
ABSOLUTE = {"sigmoid": 2e-38, "softrelu": 1e-5, "elu": 1e-7, "selu": 3e-7, "gelu": 2e-6}


def preferring_onednn(kind, x):
    op, attributes = CALLS[kind]
    with osw.config(prefer="onednn"), osw.record() as calls:
        result = osw.invoke(op, x, **attributes)
    return result, calls[0].backend, reference(op, x, **attributes)


@pytest.mark.parametrize("kind", CALLS)
def test_results_are_accurate_over_the_whole_range(kind):
    op, attributes = CALLS[kind]
    sizes = np.geomspace(1e-18, 88, 10_000, dtype=np.float32)
    x = np.concatenate([sizes, -sizes])
    exact = reference(op, x.astype(np.float64), **attributes)
    result = run_on("onednn", op, x, **attributes)
    np.testing.assert_allclose(result, exact, rtol=1e-6, atol=ABSOLUTE.get(kind, 3e-45))


@pytest.mark.parametrize("kind", CALLS)
def test_special_values_come_out_as_from_the_reference(kind):
    # Repeating them puts each in the vector loop and in its tail.
    result, backend, expected = preferring_onednn(kind, np.tile(special_values(np.float32), 7))
    assert backend == ("numpy" if kind == "gelu" else "onednn")
    assert_same_specials(result, expected, ABSOLUTE.get(kind, 0))


@pytest.mark.parametrize("kind", CALLS)
def test_an_array_of_one_special_value_comes_out_as_from_the_reference(kind):
    for value in special_values(np.float32):
        result, _, expected = preferring_onednn(kind, np.full(19, value))
        assert_same_specials(result, expected)


@pytest.mark.parametrize(
    ("kind", "centre", "spread"),
    [("elu", 0, 1e-6), ("selu", 0, 1e-6), ("gelu", -6, 0.1), ("softrelu", -20, 1)],
)
def test_results_below_the_rounding_error_of_onednn_come_from_the_reference(kind, centre, spread):
    result, backend, expected = preferring_onednn(kind, centre + spread * normal(500))
    assert backend == "numpy"
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("kind", CALLS)
def test_the_result_keeps_the_layout_of_a_transposed_input(kind):
    x = normal(4, 5, 6).transpose(2, 0, 1)
    result, backend, expected = preferring_onednn(kind, x)
    assert (backend, result.strides) == ("onednn", x.strides)
    assert_close(result, expected)


@pytest.mark.parametrize("op", ["exp", "square", "tanh"])
def test_the_input_may_be_the_output(op):
    x = np.append(normal(100), np.float32("nan"))
    expected = reference(op, x)
    assert_same_specials(run_on("onednn", op, x, out=x), expected)


@pytest.mark.parametrize("op", ["exp", "square", "tanh"])
def test_only_large_arrays_go_to_onednn_by_default(op):
    assert osw.resolve(op, osw.Spec((1000,), "float32")).backend == "numpy"
    assert osw.resolve(op, osw.Spec((1 << 18,), "float32")).backend != "llvm"
    # The generated exp and tanh are faster still.
    with osw.config(llvm=op == "square"):
        assert osw.resolve(op, osw.Spec((10**6,), "float32")).backend == "onednn"
