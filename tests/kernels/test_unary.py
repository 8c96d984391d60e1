import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.kernels.mkl import vector_math
from opswitch.kernels.mkl.functions import VML, Baseline
from opswitch.operators.arrays.unary import TABLE
from tests.kernels.special_values import assert_same_specials, special_values
from tests.support import normal, reference, run_on

pytestmark = [pytest.mark.mkl, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

ON_MKL = list(VML)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def within_domain(name, size, dtype):
    low, high = np.clip(TABLE[name].domain, -20, 20)
    return np.random.default_rng(0).uniform(low, high, size).astype(dtype)


def on_mkl_if_it_accepts(op, data):
    with osw.config(prefer="mkl"), osw.record() as calls:
        return osw.invoke(op, data), calls[0]


@pytest.mark.parametrize("name", ON_MKL)
def test_float32_results_are_within_one_ulp(name):
    x = within_domain(name, 5000, np.float32)
    exact = reference(name, x.astype(np.float64))
    error = np.abs(run_on("mkl", name, x) - exact)
    assert (error <= np.spacing(np.abs(exact).astype(np.float32))).all()


@pytest.mark.parametrize("name", ON_MKL)
def test_float64_results_match_the_reference(name):
    x = within_domain(name, 5000, np.float64)
    np.testing.assert_allclose(run_on("mkl", name, x), reference(name, x), rtol=1e-12, atol=1e-15)


@each_dtype
@pytest.mark.parametrize("name", sorted(set(ON_MKL) - {"gammaln"}))
def test_special_values_come_out_as_from_the_reference(name, dtype):
    x = special_values(dtype)
    assert_same_specials(run_on("mkl", name, x), reference(name, x))


@each_dtype
def test_gammaln_hands_on_the_values_where_scipy_and_mkl_differ(dtype):
    for value in special_values(dtype):
        x = np.array([2.5, value], dtype)
        result, decision = on_mkl_if_it_accepts("gammaln", x)
        assert_same_specials(result, reference("gammaln", x))
        differs = value == -np.inf or 0 < abs(value) < np.finfo(dtype).smallest_normal
        assert decision.backend == ("numpy" if differs else "mkl")


@pytest.mark.parametrize(
    ("name", "value"),
    [("log", 0), ("log", -1), ("log", 1e-40), ("exp", 200), ("exp", -200), ("exp", -95)]
    + [("sin", value) for value in (np.nan, np.inf, 1e30)],
)
def test_arrays_full_of_special_values_go_to_the_next_kernel(name, value):
    x = np.full((64, 64), value, np.float32)
    result, decision = on_mkl_if_it_accepts(name, x)
    assert decision.backend == "numpy"
    assert "special values" in decision.rejected[f"mkl_{name}"]
    np.testing.assert_array_equal(result, reference(name, x))


@pytest.mark.parametrize(("name", "value"), [("log", 1), ("exp", 0), ("erf", 0), ("floor", 0.5)])
def test_ordinary_zeros_stay_on_mkl(name, value):
    x = np.full(4096, value, np.float32)
    np.testing.assert_array_equal(run_on("mkl", name, x), reference(name, x))


def test_erfinv_outside_its_domain_stays_on_mkl_as_scipy_is_slower_still():
    assert np.isnan(run_on("mkl", "erfinv", np.full(4096, 2.0))).all()


def test_a_few_special_values_in_a_large_array_stay_on_mkl():
    x = within_domain("log", 10_000, np.float32)
    x[:4] = [np.nan, 0, -1, np.inf]
    assert_same_specials(run_on("mkl", "log", x), reference("log", x))


def test_handing_on_leaves_an_input_that_is_also_the_output_intact():
    x = np.full(4096, -95, np.float32)
    expected = np.exp(x)
    with osw.config(prefer="mkl"):
        ops.exp(x, out=x)
    np.testing.assert_array_equal(x, expected)


@pytest.mark.parametrize(
    "view",
    [
        np.transpose,
        lambda x: x[::2, ::-1],
        lambda x: np.broadcast_to(x[0], x.shape),
        lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1),
        lambda x: x[0, 0, ...],
        lambda x: x[:0],
    ],
    ids=["transposed", "stepped", "broadcast", "unaligned", "0-d", "empty"],
)
def test_views_give_what_a_copy_gives(view):
    x = view(normal(90, 70))
    np.testing.assert_array_equal(run_on("mkl", "erf", x), run_on("mkl", "erf", x.copy()))


def test_mkl_declines_small_arrays_and_takes_large_ones():
    small = osw.resolve("erf", normal(16))
    assert small.backend == "numpy"
    assert "faster below" in small.rejected["mkl_erf"]
    assert osw.resolve("erf", osw.Spec((10**6,), "float32")).backend == "mkl"


def test_every_kind_of_baseline_has_thresholds_for_every_code_path():
    assert {
        baseline: len(row) for baseline, row in vector_math._WINS_FROM.items()
    } == dict.fromkeys(Baseline, len(vector_math._CODE_PATHS))


@pytest.mark.parametrize("dtype", [np.float16, np.int32])
def test_other_dtypes_run_on_the_reference(dtype):
    result, decision = on_mkl_if_it_accepts("exp", np.arange(3, dtype=dtype))
    assert decision.backend == "numpy"
    np.testing.assert_array_equal(result, np.exp(np.arange(3, dtype=dtype)))
