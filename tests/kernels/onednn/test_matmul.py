import itertools

import numpy as np
import pytest

import opswitch as osw
from tests.support import assert_close, normal, reference, run_on

pytestmark = pytest.mark.onednn


def layouts(shape):
    yield normal(*shape)
    yield np.asfortranarray(normal(*shape))
    yield normal(*shape)[..., ::-1]
    yield osw.constant(normal(*shape))
    if len(shape) > 1:
        yield normal(*shape).mT.copy().mT


def assert_matches_in_every_layout(op, left, right, **attributes):
    for lhs, rhs in itertools.product(layouts(left), layouts(right)):
        expected = reference(op, lhs, rhs, **attributes)
        assert_close(run_on("onednn", op, lhs, rhs, **attributes), expected)


@pytest.mark.parametrize(("a", "b"), list(itertools.product((False, True), repeat=2)))
@pytest.mark.parametrize(
    ("rows", "columns"),
    [((5,), (3,)), ((4,), (4,)), ((), ()), ((2, 3), ()), ((1, 5), (4, 1)), ((4, 1), (1, 4))],
)
def test_dot_matches_for_any_rank_and_layout(rows, columns, a, b):
    left, right = (4, *rows) if a else (*rows, 4), (*columns, 4) if b else (4, *columns)
    assert_matches_in_every_layout("dot", left, right, transpose_a=a, transpose_b=b)


@pytest.mark.parametrize(("a", "b"), list(itertools.product((False, True), repeat=2)))
@pytest.mark.parametrize("batch", [(1,), (2, 3)])
def test_batch_dot_matches_for_any_layout(batch, a, b):
    left, right = batch + ((4, 5) if a else (5, 4)), batch + ((3, 4) if b else (4, 3))
    assert_matches_in_every_layout("batch_dot", left, right, transpose_a=a, transpose_b=b)


@pytest.mark.filterwarnings("ignore:invalid value")
def test_nan_and_infinity_propagate():
    lhs, rhs = normal(40, 30), normal(30, 20)
    lhs[0, 0], lhs[1, 1], rhs[1, 2] = np.nan, np.inf, 0
    assert_close(run_on("onednn", "dot", lhs, rhs), lhs @ rhs)


def test_the_result_may_be_sparse():
    product = run_on("onednn", "dot", normal(4, 3), normal(3, 2), forward_stype="csr")
    assert_close(product.toarray(), normal(4, 3) @ normal(3, 2))


@pytest.mark.parametrize(
    ("lhs", "rhs", "dtype", "reason"),
    [
        ((8, 8), (8, 8), "f", "multiplications"),
        ((4096, 4096), (4096,), "f", "times a vector"),
        ((512, 512), (512, 512), "d", "float32"),
    ],
)
def test_onednn_says_why_it_declines(lhs, rhs, dtype, reason):
    decision = osw.resolve("dot", osw.Spec(lhs, dtype), osw.Spec(rhs, dtype))
    assert decision.backend == "numpy"
    assert reason in decision.rejected["onednn_dot"]


def test_onednn_takes_large_products_by_default():
    stack = osw.Spec((8, 128, 128), "f")
    assert osw.resolve("batch_dot", stack, stack).backend == "onednn"
