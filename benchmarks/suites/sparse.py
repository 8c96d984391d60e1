"""The sparse kernels against SciPy, validation included."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

import opswitch as osw
from benchmarks.timing import Result, Work, race
from examples import logistic_regression
from opswitch import ops

SIDE, STORED, WIDTH = 20_000, 400_000, 64
# For kernels with a dense operand or result of the sparse one's shape.
SMALL_SIDE = 2_000


class Case(NamedTuple):
    work: str
    ours: Work
    peer: Work


def _csr(rng: np.random.Generator, side: int, stored: int) -> Any:
    places = rng.integers(0, side, (2, stored), np.int32)
    return sparse.csr_array((rng.random(stored, np.float32), tuple(places)), (side, side))


def _row_sparse(rng: np.random.Generator, height: int, count: int) -> osw.RowSparse:
    rows = np.sort(rng.choice(height, count, replace=False))
    return osw.RowSparse(rng.random((count, WIDTH), np.float32), rows, (height, WIDTH))


def _csr_cases(rng: np.random.Generator, stored: int) -> Iterator[Case]:
    a, b = _csr(rng, SIDE, stored), _csr(rng, SIDE, stored)
    x, row = rng.random((SIDE, WIDTH), np.float32), rng.random((1, SIDE), np.float32)
    vector, flat = row[0], rng.random((WIDTH, SIDE), np.float32)
    rows = _row_sparse(rng, SIDE, SIDE // 10)
    for work, ours, peer in [
        (f"CSR x dense, {WIDTH} columns", lambda: ops.dot(a, x), lambda: a @ x),
        ("CSR x vector", lambda: ops.dot(a, vector), lambda: a @ vector),
        ("CSRᵀ x dense to row-sparse", lambda: ops.dot(a, x, transpose_a=True), lambda: a.T @ x),
        ("Dense x CSR", lambda: ops.dot(flat, a, forward_stype="default"), lambda: flat @ a),
        ("CSR x row-sparse", lambda: ops.dot(a, rows), lambda: a[:, rows.indices] @ rows.values),
        ("`tanh` of CSR", lambda: ops.tanh(a), a.tanh),
        ("CSR times a number", lambda: ops.mul_scalar(a, scalar=2.0), lambda: a * 2.0),
        ("CSR + CSR", lambda: ops.elemwise_add(a, b), lambda: a + b),
        ("CSR times CSR", lambda: ops.elemwise_mul(a, b), lambda: a.multiply(b)),
        ("CSR times a row", lambda: ops.broadcast_mul(a, row), lambda: a.multiply(row).tocsr()),
        ("`add_n` of three CSR", lambda: ops.add_n(a, b, a), lambda: a + b + a),
        ("`Concat` of CSR", lambda: ops.concat(a, b, dim=0), lambda: sparse.vstack([a, b])),
    ]:
        yield Case(work, ours, peer)


def _mixed_cases(rng: np.random.Generator, stored: int) -> Iterator[Case]:
    a = _csr(rng, SMALL_SIDE, stored // 10)
    x, spread = rng.random(a.shape, np.float32), a.toarray()
    for work, ours, peer in [
        ("CSR + dense", lambda: ops.elemwise_add(a, x), lambda: a + x),
        ("CSR times dense", lambda: ops.elemwise_mul(a, x), lambda: a.multiply(x).tocsr()),
        ("CSR to dense", lambda: ops.cast_storage(a, stype="default"), a.toarray),
        (
            "Dense to CSR",
            lambda: ops.cast_storage(spread, stype="csr"),
            lambda: sparse.csr_array(spread),
        ),
    ]:
        yield Case(work, ours, peer)


def _row_cases(rng: np.random.Generator, stored: int) -> Iterator[Case]:
    """SciPy has no row-sparse type, so the peer holds the same values as CSR, or is NumPy."""
    height, count = stored // 4, stored // WIDTH
    r, s = _row_sparse(rng, height, count), _row_sparse(rng, height, count)
    a, b = (ops.cast_storage(each, stype="csr") for each in (r, s))
    x, weight = rng.random((32, WIDTH), np.float32), np.ones(r.shape, np.float32)
    kept = r.indices[::2].copy()
    mask = sparse.diags_array(np.isin(np.arange(height), kept).astype(np.float32), format="csr")

    def update() -> Any:
        ops.sgd_update(weight, r, lr=0.01)
        return weight

    def plain_update() -> Any:
        weight[r.indices] -= 0.01 * r.values
        return weight

    for work, ours, peer in [
        ("Row-sparse + row-sparse", lambda: ops.elemwise_add(r, s), lambda: a + b),
        ("Row-sparse times row-sparse", lambda: ops.elemwise_mul(r, s), lambda: a.multiply(b)),
        ("`_sparse_retain`", lambda: ops.sparse_retain(r, kept), lambda: mask @ a),
        (
            "`FullyConnected`, row-sparse weights",
            lambda: ops.fully_connected(x, r),
            lambda: x @ a.T,
        ),
        ("`sgd_update`, row-sparse gradient", update, plain_update),
    ]:
        yield Case(work, ours, peer)


def _cases(stored: int) -> list[Case]:
    rng = np.random.default_rng(0)
    return [case for make in (_csr_cases, _mixed_cases, _row_cases) for case in make(rng, stored)]


def _training_steps(columns: int) -> Work:
    weights = np.zeros((columns, 1), np.float32)
    data = itertools.cycle(list(logistic_regression.batches(columns, 8)))
    return lambda: logistic_regression.train(weights, [next(data)])


def run() -> Iterator[Result]:
    with osw.config(fallback="error"):
        for case in _cases(STORED):
            yield race(case.work, case.ours, {"SciPy": case.peer}, rounds=15, burst=0.005)
    yield race(
        "A step of logistic regression, ten million columns",
        _training_steps(10**7),
        {"the same with a million": _training_steps(10**6)},
        tolerance=None,
    )
