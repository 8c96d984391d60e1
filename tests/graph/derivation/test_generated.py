"""The generated kernel of an eager call of a derived operator."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.sparse import random_array

import opswitch as osw
from benchmarks.formulas import FORMULAS
from opswitch.testing import check_op
from tests.differential.dice import DENSE_FORMS
from tests.support import assert_close, normal, one_graph, run_on, run_python

X = normal(128, 256)


@pytest.fixture
def swish():
    @osw.operator(derive=True)
    def swish(x: osw.Tensor, *, beta: float = 1.0) -> osw.Tensor:
        return x / (1 + np.exp(-beta * x))

    return swish


def expected(x, beta=1.0):
    return x / (1 + np.exp(-beta * x))


@pytest.mark.parametrize("name", ["huber", "rms_norm", "logsumexp", "rotary_embedding"])
def test_a_large_call_runs_on_llvm_and_so_does_its_gradient(name):
    op = osw.operator(lambda *arrays: FORMULAS[name](np, *arrays), name="formula", derive=True)
    others = {"huber": [X + 1], "rms_norm": [X[0]], "rotary_embedding": [X[:, :128]] * 2}
    inputs = [X, *others.get(name, [])]
    with osw.record() as calls:
        y, pullback = osw.vjp(op, *inputs)
        found = pullback(y)
    assert calls[0].backend == "llvm" and "llvm" in {call.backend for call in calls[1:]}
    assert_close(y, FORMULAS[name](np, *inputs), 1e-5)
    with osw.config(llvm=False):
        for ours, theirs in zip(found, pullback(y), strict=True):
            assert_close(ours, theirs, 1e-5)


def test_the_decision_shows_the_code_or_says_why_there_is_none(swish):
    code = osw.resolve(swish, X).code
    assert "define" in code.ir() and "ret" in code.assembly()
    assert "too small" in osw.resolve(swish, X[0]).rejected["llvm_swish"]
    assert "no part of the body" in osw.resolve(swish, X.astype("f2")).rejected["llvm_swish"]
    with osw.config(llvm=False):
        assert "switched off" in osw.resolve(swish, X).rejected["llvm_swish"]


def test_a_small_call_does_not_load_the_compiler():
    run_python("""
        import sys
        import numpy as np
        import opswitch as osw

        op = osw.operator(lambda x: np.tanh(x) * x, name="small", derive=True)
        osw.value_and_grad(lambda x: op(x).sum())(np.ones(1000))
        assert "llvmlite" not in sys.modules
    """)


@pytest.mark.parametrize("form", DENSE_FORMS)
def test_any_layout_gives_what_a_contiguous_copy_gives(swish, form):
    assert_close(run_on("llvm", swish, DENSE_FORMS[form](X)), expected(X), 1e-5)


def test_special_values_are_numpys(swish):
    x = np.float32([np.nan, np.inf, -np.inf, 0, -0.0, 1e-42, 200, -200])
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run_on("llvm", swish, x), expected(x), 1e-6)


def test_out_may_be_the_input_or_be_added_to(swish):
    x, total = X.copy(), np.zeros_like(X)
    for _ in range(3):
        run_on("llvm", swish, X, out=total, req="add")
    run_on("llvm", swish, x, out=x)
    assert_close(x, expected(X), 1e-5)
    assert_close(total, 3 * x, 1e-5)


def test_new_attributes_and_lengths_share_the_kernel(swish):
    codes = set()
    for rows, beta in ((128, 0.5), (100, 1.5), (77, -2.0)):
        assert_close(run_on("llvm", swish, X[:rows], beta=beta), expected(X[:rows], beta), 1e-5)
        codes.add(osw.resolve(swish, X[:rows], beta=beta).code.ir())
    assert len(codes) == 1


def test_a_runtime_attribute_and_an_input_that_is_changed():
    @osw.operator(derive=True, mutates=["mean"], num_outputs=0)
    def track(mean, x, *, rate: osw.Runtime[float]):
        mean += rate * 0.5 * (x - mean)

    mean = np.zeros_like(X)
    for rate in (1.0, 0.5):
        run_on("llvm", track, mean, X, rate=rate)
    assert_close(mean, 0.625 * X, 1e-6)


def test_a_body_that_branches_on_a_runtime_attribute_runs_as_it_is_written():
    @osw.operator(derive=True)
    def signed(x, *, sign: osw.Runtime[float]):
        return x * x + 1 if sign > 0 else -x * x - 1

    assert "Runtime" in osw.resolve(signed, X, sign=1.0).rejected["llvm_signed"]
    assert_close(signed(X, sign=-1.0), -signed(X, sign=1.0))


def test_the_stored_values_of_a_sparse_input_go_to_the_kernel(swish):
    matrix = random_array((1000, 1000), density=0.05, format="csr", dtype="f4", rng=0)
    with osw.record() as calls:
        result = swish(matrix, beta=2.0)
    ran = [(call.op, call.backend) for call in calls]
    # `beta` becomes an array without axes, so that one kernel serves all of its values.
    assert ran == [("swish", "sparse"), ("_number", "numpy"), ("_loop", "llvm")]
    assert_close(result.data, expected(matrix.data, 2.0), 1e-5)


def test_a_body_that_uses_the_shape_sees_that_of_the_sparse_input():
    share = osw.operator(lambda x: np.tanh(x) / len(x), name="share", derive=True)
    matrix = random_array((1000, 1000), density=0.05, format="csr", rng=0)
    assert_close(share(matrix).data * 1000, np.tanh(matrix.data), 1e-9)


def test_threads_share_a_plan():
    op = osw.operator(lambda x: (t := x * x + 1)[1:] / t[:-1], name="ratios", derive=True)
    inputs = [X + shift for shift in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for found, x in zip(pool.map(op, inputs), inputs, strict=True):
            np.testing.assert_array_equal(found, run_on("llvm", op, x))


def test_check_op_tries_the_kernel():
    op = osw.operator(
        lambda x: (np.exp(x) / x.sum(1, keepdims=True), x.max(0)), name="two", derive=True
    )
    check_op(op, np.abs(normal(5, 7)) + 1)
    assert run_on("llvm", op, X)[1].shape == (256,)


@pytest.mark.parametrize("change", ["contents", "array", "number"])
def test_a_change_to_what_the_body_closes_over_is_seen_on_every_backend(change):
    weight, gain = np.ones(256, np.float32), 2.0

    def scaled(x):
        return np.tanh(x) * gain

    op = osw.operator(lambda x: scaled(x) * (weight + 1), name="weighted", derive=True)
    assert_close(run_on("llvm", "weighted", X), 4 * np.tanh(X), 1e-6)
    if change == "contents":
        weight[:] = 3
    elif change == "array":
        weight = weight * 3
    else:
        gain = 4.0
    assert_close(run_on("llvm", "weighted", X), 8 * np.tanh(X), 1e-6)
    assert_close(run_on("llvm", "weighted", X[1:]), 8 * np.tanh(X[1:]), 1e-6)
    assert_close(one_graph(lambda x: op(x))(X), 8 * np.tanh(X), 1e-6)
    slope = osw.value_and_grad(lambda x: op(x).sum())(X)[1]
    assert_close(slope, 8 / np.cosh(X) ** 2, 1e-5)


def test_a_body_that_counts_its_calls_counts_every_one():
    count = 0

    @osw.operator(derive=True)
    def counted(x):
        nonlocal count
        count += 1
        return np.tanh(x) * 2

    for _ in range(2):
        counted(X[0, :2])
        with osw.config(prefer="llvm"), osw.record() as calls:
            assert_close(counted(X), 2 * np.tanh(X), 1e-6)
        assert "changes something outside" in calls[0].rejected["llvm_counted"]
    assert count == 4


def test_calls_with_other_attributes_in_one_loop_keep_their_own():
    @osw.operator(derive=True)
    def scaled(x: osw.Tensor, *, gain: float = 1.0) -> osw.Tensor:
        return np.tanh(gain * x)

    def twice(x):
        return scaled(scaled(x, gain=3.0), gain=0.5)

    x = normal(100_000)
    (step,) = one_graph(twice).plan(x).steps
    assert step.decision.backend == "llvm"
    assert_close(one_graph(twice)(x), np.tanh(0.5 * np.tanh(3 * x)), 1e-6)
