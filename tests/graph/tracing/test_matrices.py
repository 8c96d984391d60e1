"""Sparse operands, and the classes for which `*` is the matrix product."""

import numpy as np
import pytest
from scipy.sparse import csr_array, csr_matrix, issparse

import opswitch as osw
from tests.graph.tracing.promise import assert_as_plain, assert_same, cases, function_of, under_vjp
from tests.support import normal, one_graph

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")

A, X = np.triu(normal(3, 3, dtype=np.float64, seed=1)), normal(3, 3, dtype=np.float64)
KINDS = pytest.mark.parametrize("kind", [csr_array, csr_matrix, np.matrix])
SHARED = cases("""
    s * x | x * s | x[0] * s | s @ x | x @ s | s @ x[0] | s.T @ x | s + x | x - s | s * x.sum()
    (s * x) * x | x *= s; x | x += s; x
""")


@KINDS
@pytest.mark.parametrize(
    "source",
    [*SHARED, *cases("s * 2 | -s | s * s | s.sum() | s.sum(0) | s.mean(1) | s.copy() | s.T @ s")],
)
def test_an_argument_acts_as_its_class_does(source, kind):
    assert_as_plain(function_of("s, x", source), (kind(A), X))


@KINDS
@pytest.mark.parametrize("transform", [one_graph, under_vjp], ids=["compile", "vjp"])
@pytest.mark.parametrize("source", SHARED)
def test_a_closed_over_operand_acts_as_its_class_does(source, transform, kind):
    assert_as_plain(function_of("x", source, s=kind(A)), (X,), transform=transform)


@pytest.mark.parametrize("kind", [csr_array, csr_matrix])
@pytest.mark.parametrize(
    "source",
    cases("""
    s.toarray() | s.todense() | s.multiply(x) | s.power(2) | s.tocsr() | s += s; s
    s.toarray() if issparse(s) else None | issparse(x)
    """),
)
def test_the_methods_of_sparse_arrays(source, kind):
    assert_as_plain(function_of("s, x", source, issparse=issparse), (kind(A), X))


def test_the_transpose_of_a_sparse_matrix_multiplies_as_a_matrix():
    assert_as_plain(lambda s, x: (s.T * x, x * s.T, s.sum(0).A1), (csr_matrix(A), X))


def test_a_factor_of_a_sparse_array_needs_no_new_trace():
    calls = [(csr_array(A), n) for n in (2.0, 3.0)]
    assert assert_as_plain(lambda s, n: (s * n, n * s, s / n), *calls) == 1


@pytest.mark.parametrize("kind", [csr_matrix, np.matrix])
def test_the_gradient_is_that_of_the_matrix_product(kind):
    gradient = osw.value_and_grad(lambda x: (kind(A) * x).sum())(X)[1]
    assert isinstance(gradient, np.ndarray)
    assert_same(osw.to_dense(gradient), A.T @ np.ones((3, 3)))


@pytest.mark.parametrize("use", [lambda s: s[0], lambda s: s.size, lambda s: s.T + s])
def test_another_use_of_a_sparse_array_is_refused_at_its_line(use):
    with pytest.raises(osw.OpswitchError, match="at .*test_matrices.py"):
        one_graph(use)(csr_array(A))
