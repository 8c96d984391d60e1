"""Gradients of scatters, scans and segments, and through the values of sparse arrays."""

import tracemalloc

import numpy as np
import pytest
from scipy.sparse import coo_array, csr_array, eye_array, random_array

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, one_graph

IDS, MILLION = np.array([2, 0, 2, -1, 2, 0]), 1_000_000
WAYS = pytest.mark.parametrize("way", [lambda f: f, one_graph], ids=["eager", "compiled"])


def scattered(ufunc):
    def function(x):
        out = x[:4] * 1.5
        ufunc.at(out, IDS, x[2:8])
        return out

    return function


def slopes(function, x):
    steps = np.eye(x.size).reshape(-1, *x.shape) * 1e-6
    return np.reshape([(function(x + h) - function(x - h)) / 2e-6 for h in steps], x.shape)


@pytest.mark.sweep(one_in=3)
@WAYS
@pytest.mark.parametrize(
    "function",
    [
        *map(scattered, (np.add, np.subtract, np.maximum, np.minimum, np.multiply)),
        lambda x: x.cumsum(),
        lambda x: np.cumprod(x, 0),
        lambda x: np.maximum.accumulate(x, 0),
        lambda x: np.minimum.accumulate(x, 1),
        lambda x: np.logaddexp.accumulate(x, 0),
        lambda x: np.add.reduceat(x, [0, 3, 3, 1, 7]),
        lambda x: np.maximum.reduceat(x, [0, 1, 1], 1),
        lambda x: np.multiply.reduceat(x, [1, 4]),
        lambda x: np.bincount(np.abs(IDS), x[:6, 0], 4),
        lambda x: np.histogram(x[:, 0], 3, (-1, 1), weights=x[:, 1])[0],
        lambda x: x[x.argmax(0), np.arange(3)],
    ],
)
def test_a_gradient_and_its_gradient_match_differences(function, way):
    def total(x):
        return np.sin(function(x)).sum()

    def along_gradient(x):
        return (osw.value_and_grad(total)(x)[1] ** 2).sum()

    x = normal(8, 3, dtype="f8")
    for each in (total, along_gradient):
        assert_close(way(osw.value_and_grad(each))(x)[1], slopes(each, x), 1e-6)


@WAYS
def test_equal_candidates_share_the_gradient_of_a_scattered_maximum(way):
    def function(start, given):
        out = start.copy()
        np.maximum.at(out, [0, 0, 1, 1, 1], given)
        return out.sum()

    inputs = np.array([0.0, 2, 7]), np.array([5.0, 5, 2, 1, 2])
    to_start, to_given = way(osw.value_and_grad(function, (0, 1)))(*inputs)[1]
    assert_close(to_start, np.array([0, 1 / 3, 1]))
    assert_close(to_given, np.array([0.5, 0.5, 1 / 3, 0, 1 / 3]))


@WAYS
def test_a_running_maximum_passes_its_gradient_to_the_latest_of_equals(way):
    gradient = way(osw.value_and_grad(lambda x: np.maximum.accumulate(x).sum()))
    assert gradient(np.array([3.0, 1, 3, 2, 4]))[1].tolist() == [2, 0, 2, 0, 1]


@WAYS
def test_a_scattered_product_has_its_gradient_at_zeros(way):
    x = normal(8, 3, dtype="f8")
    x[4], x[6, 0] = 0, 0

    def total(x):
        return scattered(np.multiply)(x).sum()

    assert_close(way(osw.value_and_grad(total))(x)[1], slopes(total, x), 1e-6)


@WAYS
@pytest.mark.parametrize("side", [6, 600])
def test_in_numpy_code_the_gradient_of_an_ndarray_is_one(way, side):
    a = random_array((side, side), density=0.2, format="csr", rng=0)
    h, dense = normal(side, 9, dtype="f8"), a.toarray()
    for function, w in (
        (lambda a, w: (a @ w).sum(), h[:, 0]),
        (lambda a, w: np.tanh(a.T @ w).sum(), h),
        (lambda a, w: np.tanh(w @ a).sum(), h.T),
        (lambda a, w: np.tanh(a @ (h @ w)).sum(), normal(9, 8, dtype="f8")),
        (lambda a, w: np.tanh((a * w) @ h).sum(), h[:, 0]),
        (lambda a, w: (a * w).sum(), normal(side, side, dtype="f8")),
        (
            lambda a, w: np.tanh(np.tanh(a * w * 2).sum(1)).sum() + ((a * w) @ h[:, 0]).sum(),
            h[:, :1],
        ),
    ):
        with osw.config(fallback="error"):
            found = way(osw.value_and_grad(function, 1))(a, w)[1]
        assert type(found) is np.ndarray
        assert_close(found, osw.value_and_grad(function, 1)(dense, w)[1], 1e-9)


@WAYS
def test_a_large_sparse_argument_still_has_the_gradient_of_its_dense_form(way):
    a, h = random_array((600, 600), density=0.01, format="csr", rng=0), normal(600, 8, dtype="f8")
    gradient = osw.value_and_grad(lambda a, w: np.tanh((a * w) @ h).sum(), (0, 1))
    with osw.config(fallback="ignore"):
        found = way(gradient)(a, h[:, 0])[1]
    for each, expected in zip(found, gradient(a.toarray(), h[:, 0])[1], strict=True):
        assert_close(each, expected, 1e-9)


@WAYS
@pytest.mark.parametrize("side", [5, 700])
@pytest.mark.parametrize("form", ["csr", "coo", "unsorted"])
def test_traced_values_go_into_a_known_structure(form, side, way):
    a = random_array((side, side), density=0.4 if side < 10 else 0.01, format="csr", rng=0)
    (rows, columns), h = a.tocoo().coords, normal(side, 8, dtype="f8")
    columns = columns // 2 if form == "unsorted" else columns
    columns = columns[::-1].copy() if form == "unsorted" else columns

    def by_matrix(w):
        values = np.exp(a.data * w)
        if form == "coo":
            return np.tanh(coo_array((values, (rows, columns)), shape=a.shape) @ h).sum()
        return np.tanh(csr_array((values, columns, a.indptr), shape=a.shape) @ h).sum()

    def by_scatter(w):
        out = np.zeros_like(h)
        np.add.at(out, rows, np.exp(a.data * w)[:, None] * h[columns])
        return np.tanh(out).sum()

    w = normal(a.nnz, dtype="f8")
    with osw.config(fallback="error"):
        found = way(osw.value_and_grad(by_matrix))(w)
    for each, expected in zip(found, osw.value_and_grad(by_scatter)(w), strict=True):
        assert_close(np.asarray(each), np.asarray(expected), 1e-9)


def test_the_parts_of_a_sparse_argument_are_read_as_they_are_now():
    total = one_graph(lambda a, w: (a.data * w[a.indices]).sum() / a.nnz + a.indptr[-1])
    for seed in range(4):
        a = random_array((30, 30), density=0.1 * (seed + 1), format="csr", rng=seed)
        w = normal(30, dtype="f8")
        assert np.isclose(total(a, w), (a @ w).sum() / a.nnz + a.nnz)
    gradient = osw.value_and_grad(lambda a: (a.data**2).sum())(a)[1]
    assert osw.stype(gradient) == "csr"
    assert_close(gradient, 2 * a)


def test_a_write_to_the_values_of_a_sparse_argument_is_left_to_python():
    def doubled(a, x):
        a.data[:] *= 2
        return a @ x

    a, x = csr_array(([1.0, 2, 3], [1, 1, 0], [0, 3, 3]), (2, 2)), np.ones((2, 8))
    with osw.config(prefer="llvm"):
        assert osw.compile(doubled)(a, x)[:, 0].tolist() == [12, 0]


@pytest.mark.full
@WAYS
def test_memory_follows_the_stored_values(way):
    a, h = eye_array(MILLION, dtype="f4", format="csr"), normal(MILLION, 2)
    weigh = osw.operator(derive=True, name="weigh")(lambda a, w: a * w)
    for function in (
        lambda w: ((a * w) @ h).sum(),
        lambda w: (weigh(a, w) @ h).sum(),
        lambda w: (csr_array((w, a.indices, a.indptr), shape=a.shape) @ h).sum(),
        lambda w: (ops.sum(weigh(a, w), axis=1) * h.sum(1)).sum(),
    ):
        tracemalloc.start()
        with osw.config(fallback="error"):
            gradient = way(osw.value_and_grad(function))(np.ones(MILLION, "f4"))[1]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 300 * MILLION
        assert_close(gradient, h.sum(1))
