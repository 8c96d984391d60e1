"""The built-in operators on generated kernels, and the backend's flag."""

import tracemalloc

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch.settings import current_flags
from opswitch.registry import table
from tests.kernels.special_values import assert_same_specials, special_values
from tests.support import normal, reference, run_on

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

LARGE = osw.Spec((1 << 20,), "float32")


@pytest.mark.parametrize("name", ["log", "exp", "tanh", "square", "sigmoid", "relu", "rsqrt"])
def test_unary_operators_agree_with_the_reference(name):
    x, special = normal(30, 7).T, special_values(np.float32)
    np.testing.assert_allclose(run_on("llvm", name, x), reference(name, x), 1e-6, strict=True)
    assert_same_specials(run_on("llvm", name, special), reference(name, special))


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize(
    "options", [{}, {"axis": 0}, {"axis": 1, "exclude": True, "keepdims": True}]
)
def test_reductions_agree_with_the_reference(name, options):
    x = normal(20, 30, 40).transpose(2, 0, 1)
    actual, expected = run_on("llvm", name, x, **options), reference(name, x, **options)
    np.testing.assert_allclose(actual, expected, 1e-5, 1e-5, strict=True)


def test_large_calls_that_no_library_does_well_are_generated():
    assert osw.resolve("tanh", LARGE).backend == "llvm"
    assert osw.resolve("sum", osw.Spec((64, 256, 256), "float32"), axis=0).backend == "llvm"
    with osw.config(mkl=False):
        assert osw.resolve("log", LARGE).backend == "llvm"


def test_small_calls_do_not_wait_for_the_compiler():
    decision = osw.resolve("tanh", osw.Spec((1000,), "float32"))
    assert decision.backend == "numpy" and "compiling" in decision.rejected["llvm_tanh"]


@pytest.mark.mkl
@pytest.mark.onednn
def test_prefer_reaches_the_libraries():
    for backend in ("mkl", "onednn"):
        with osw.config(prefer=backend):
            assert osw.resolve("exp", LARGE).backend == backend


def test_generated_kernels_leave_the_mode_as_it_is():
    served = [op for op in table.definitions() if any(k.backend == "llvm" for k in op.kernels)]
    for op, sample in [(each, x) for each in served for x in each.samples]:
        inputs = sample.arrays(np.random.default_rng(0))
        with osw.config(llvm=False):
            before = osw.resolve(op.operator, *inputs, **sample.attrs).mode
        with osw.config(prefer="llvm"):
            assert osw.resolve(op.operator, *inputs, **sample.attrs).mode is before


def test_the_flag_is_independent_of_the_two_libraries():
    def is_on(**changes):
        with osw.config(**changes):
            assert current_flags().llvm == (osw.resolve("tanh", LARGE).backend == "llvm")
            return current_flags().llvm

    assert is_on() and is_on(onednn=False) and is_on(mkl=False) and is_on(onednn=False, mkl=False)
    assert not is_on(llvm=False)


def test_a_large_interpolation_is_generated_and_an_impossible_one_is_refused_at_once():
    x = np.arange(64 * 64, dtype="float32").reshape(1, 1, 64, 64)
    with osw.record() as ran:
        found = ops.bilinear_resize(x, height=379, width=379)
    assert "llvm" in [each.backend for each in ran if each.op == "_resize"]
    np.testing.assert_allclose(found[..., ::6, ::6], x, rtol=1e-5)
    tracemalloc.start()
    try:
        with pytest.raises(osw.OpswitchError, match="the limit is"):
            osw.invoke("_resize", x, sizes=(1 << 27, 1, 512, 512), mode="linear")
        assert tracemalloc.get_traced_memory()[1] < 1 << 24
    finally:
        tracemalloc.stop()
