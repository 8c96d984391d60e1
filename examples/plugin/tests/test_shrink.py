import re
import subprocess
import sys

import numpy as np
import pytest
from acme_ops import acme_shrink
from scipy.sparse import csr_array

import opswitch as osw
from opswitch.testing import assert_dispatch, assert_no_fallback, check_op

VALUES = np.array([[-2.0, -0.25, 0.0], [0.5, 1.5, 3.0]], np.float32)
SHRUNK = np.array([[-1.5, 0.0, 0.0], [0.0, 1.0, 2.5]], np.float32)


def test_every_kernel_rule_and_gradient_agrees_with_the_body():
    check_op(acme_shrink)


@pytest.mark.parametrize("x", [[np.nan, np.inf, -np.inf, 1], np.empty((0, 3)), 2.0])
def test_special_empty_and_scalar_inputs_agree_too(x):
    check_op(acme_shrink, np.asarray(x, np.float32))


def test_the_answer_is_the_same_on_each_backend(opswitch_backend):
    np.testing.assert_array_equal(acme_shrink(VALUES), SHRUNK)


def test_float32_runs_natively_and_float64_on_numpy():
    assert_dispatch(acme_shrink, VALUES, mode="FCompute", backend="acme")
    decision = assert_dispatch(acme_shrink, osw.Spec((3,), "float64"), backend="numpy")
    assert decision.rejected["shrink_native"] == "takes float32, not float64"


def test_csr_stays_sparse_and_drops_its_new_zeros():
    with assert_no_fallback():
        result = acme_shrink(csr_array(VALUES))
    assert result.nnz == 3
    np.testing.assert_array_equal(result.toarray(), SHRUNK)


def test_row_sparse_falls_back_with_a_warning(opswitch_warnings):
    acme_shrink(osw.RowSparse(VALUES, [1, 4], (6, 3)))
    (warning,) = opswitch_warnings()
    assert "acme_shrink" in warning


def test_a_negative_level_is_refused():
    with pytest.raises(ValueError, match="'level' must be"):
        acme_shrink(VALUES, level=-1.0)


def test_two_calls_compile_to_one_step():
    twice = osw.compile(
        lambda x: acme_shrink(acme_shrink(x, level=0.125), level=0.375), fullgraph=True
    )
    (step,) = twice.plan(VALUES).steps
    assert step.ops == ("acme_shrink", "acme_shrink")
    assert step.decision.backend == "acme"
    np.testing.assert_array_equal(twice(VALUES), SHRUNK)


def test_the_operator_is_found_without_an_import():
    source = "import opswitch; print(opswitch.invoke('acme_shrink', [2.0]))"
    assert subprocess.check_output([sys.executable, "-c", source], text=True) == "[1.5]\n"


def test_the_backend_has_a_flag_a_variable_and_a_line_in_doctor(opswitch_env):
    with osw.config(acme=False):
        assert_dispatch(acme_shrink, VALUES, backend="numpy")
    opswitch_env(OPSWITCH_ACME="0")
    assert_dispatch(acme_shrink, VALUES, backend="numpy")
    report = subprocess.run([sys.executable, "-m", "opswitch", "doctor"], capture_output=True)
    assert re.search(rb"Acme +[\d.]+ \(switched off\)", report.stdout)


def test_between_two_int8_layers_it_stays_in_int8():
    rng = np.random.default_rng(0)
    weight, x = rng.standard_normal((2, 16, 16), np.float32)

    def network(x):
        return osw.ops.fully_connected(acme_shrink(osw.ops.fully_connected(x, weight)), weight)

    model = osw.quantize(network, [x])
    step = model.plan(x).steps[2]
    assert (step.ops, step.outputs[0].dtype) == (("acme_shrink",), np.int8)
    assert np.linalg.norm(model(x) - network(x)) < 0.04 * np.linalg.norm(network(x))
