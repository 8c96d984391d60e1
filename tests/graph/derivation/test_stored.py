"""Derived operators on the stored values of sparse arrays, against their bodies on dense ones."""

import tracemalloc

import numpy as np
import pytest
from scipy.sparse import csr_array, eye_array, random_array

import opswitch as osw
from opswitch import ops
from opswitch.testing import assert_dispatch, check_op
from tests.graph.derivation import irregular
from tests.support import assert_close, normal, one_graph, stored_as

MILLION = 1_000_000
# The sparse `s` and `t` are (m, n). The others are a row, a column, (m, k), (n, k) and (m, n).
SPARSE = [
    "s * row * column",
    "row * s / (np.abs(s) + np.exp(column / column.std()))",
    "s * (a @ b.T)",
    "np.tanh(s * np.exp((b @ a.T).T / 9 + row - column))",
    "np.where(s != 0, a @ b.T, 0) + t * whole",
    "s * (column * row)",
    "s / np.maximum(np.linalg.norm(s, axis=1, keepdims=True), 1e-3)",
    "s * np.abs(t).sum(0) * np.abs(s).max(1)[:, None] - s * s.mean()",
    "(s.T * row[:, None]).T * np.arange(s.shape[1])",
    "np.round(s * row, 1) + np.zeros_like(s)",
]
DENSE = [
    "(s * row).sum(1)",
    "(s * column).mean(0, keepdims=True)",
    "np.linalg.norm(s * t * row) + s.max() + t.T.min()",
    "np.concatenate([s.min(1), s.max(0) * row, t.min(0), (s.T * s.T).sum(1)])",
    "(s * row) @ b",
    "(s * row).T @ a",
    "a.T @ (s * column)",
    "b.T @ s.T + (s @ row) + (column[:, 0] @ s).sum()",
    "np.tanh(s * (a @ b.T)) @ np.ascontiguousarray(b)",
]
NAMES = "s, t, row, column, a, b, whole"


def derived(source):
    body = eval(f"lambda {NAMES}: {source}")
    return osw.operator(derive=True, name="fn", replace=True)(body), body


def inputs(m, n):
    s, t = (random_array((m, n), density=0.3, format="lil", rng=seed) for seed in (0, 1))
    s[[1, m - 1]], s[:, 2], s[0] = 0, 0, -1 - np.arange(n) / n
    shapes = (n,), (m, 1), (m, 3), (n, 3), (m, n)
    return csr_array(s), -csr_array(t), *(normal(*shape, dtype="f8") for shape in shapes)


@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(5, 7), (6, 6), (230, 270)], ids=str)
@pytest.mark.parametrize("source", [*SPARSE, *DENSE])
def test_values_and_gradients_come_from_the_stored_values(source, shape):
    (op, body), (s, t, *others) = derived(source), inputs(*shape)
    dense = s.toarray(), t.toarray()
    with osw.config(fallback="error"), osw.record() as calls:
        found = op(s, t, *others)
    assert (calls[0].mode, calls[0].backend) == ("FComputeEx", "sparse")
    assert osw.stype(found) == ("csr" if source in SPARSE else "default")
    assert_close(found, expected := body(*dense, *others), 1e-9)
    assert_close(one_graph(op)(s, t, *others), expected, 1e-9)
    dy = 2 * s if source in SPARSE else normal(*np.shape(expected), dtype="f8")
    with osw.config(fallback="error"):
        gradients = osw.vjp(lambda *x: op(s, t, *x), *others)[1](dy)
    wanted = osw.vjp(lambda *x: body(*dense, *x), *others)[1](osw.to_dense(dy))
    for each, other in zip(gradients, wanted, strict=True):
        assert type(each) is np.ndarray
        assert_close(each, other, 1e-9)


@pytest.mark.parametrize("source", ["s * row * column", "s * (a @ b.T)", "(s * row) @ b"])
def test_check_op_passes(source):
    check_op(derived(source)[0], *inputs(5, 7))


@pytest.mark.parametrize("source", [*SPARSE, *DENSE])
def test_a_matrix_that_stores_nothing(source):
    (op, body), (s, _, *others) = derived(source), inputs(5, 7)
    with osw.config(fallback="error"):
        found = op(*[csr_array(s.shape)] * 2, *others)
    assert_close(found, body(*[np.zeros(s.shape)] * 2, *others))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("s + a @ b.T", "does not keep zero at zero"),
        ("s + column * row", "does not keep zero at zero"),
        ("np.exp(s) @ b", "does not keep zero at zero"),
        ("s @ t.T", "needs all the elements"),
        ("np.sort(s)", "needs all the elements"),
        ("s * (a @ b.T - (a @ b.T).max())", "makes a dense array"),
        ("s * np.sort(a @ b.T)", "makes a dense array"),
    ],
)
def test_work_that_is_really_dense_falls_back_and_says_why(source, reason):
    (op, body), (s, t, *others) = derived(source), inputs(50, 70)
    decision = osw.resolve(op, s, t, *others)
    assert decision.mode == "Fallback" and reason in str(decision)
    with osw.config(fallback="ignore"):
        assert_close(op(s, t, *others), body(s.toarray(), t.toarray(), *others))


@np.errstate(all="ignore")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("at", [0, 1])
def test_a_dense_input_that_fills_the_zeros_makes_the_call_fall_back(at, bad):
    (op, body), (s, t, *others) = derived("s * row * column"), inputs(5, 7)
    others[at][3] = bad
    with osw.config(fallback="ignore"), osw.record() as calls:
        assert_close(op(s, t, *others), body(s.toarray(), t.toarray(), *others))
    assert calls[0].mode == "Fallback"


def test_an_empty_row_stays_empty_when_it_is_divided_by_its_norm():
    op, _ = derived("s / np.sqrt((s * s).sum(1, keepdims=True))")
    with osw.config(fallback="error"):
        found = op(*inputs(5, 7))
    assert_close((found * found).sum(1), np.array([1.0, 0, 1, 1, 0]))


def test_a_row_sparse_input_takes_rows_and_columns():
    op = osw.operator(derive=True, name="fn")(lambda x, row, column: np.tanh(x * row) * column)
    x, row, column = normal(6, 4) * (np.arange(6) % 2)[:, None], normal(4), normal(6, 1)
    with osw.config(fallback="error"):
        found = op(stored_as(x, "row_sparse"), row, column)
    assert found.indices.tolist() == [1, 3, 5]
    assert_close(found, np.tanh(x * row) * column)


def test_long_rows_and_columns_do_not_drift():
    op = osw.operator(derive=True, name="fn")(lambda s, h: ((s * 2).sum(1), s.T.sum(1), s @ h))
    tenths = np.full((2, MILLION), 0.1, "f4")
    for s in (csr_array(tenths), csr_array(tenths.T)):
        rows, columns, product = op(s, np.ones((s.shape[1], 2), "f4"))
        assert np.allclose([rows / 2, *product.T], 0.1 * s.shape[1], 1e-6)
        assert np.allclose(columns, 0.1 * s.shape[0], 1e-6)


def test_other_counts_of_stored_values_share_a_trace():
    op, (_, _, *others) = derived("s * row / (1 + (s * s).sum(0))")[0], inputs(300, 300)
    for seed in range(6):
        s = random_array((300, 300), density=0.3 + seed / 20, format="csr", rng=seed)
        with osw.record() as calls:
            found = op(s, s, *others)
        assert "llvm" in {call.backend for call in calls}
        assert_close(found, s.toarray() * others[0] / (1 + (s * s).sum(0)))


@pytest.mark.full
def test_memory_follows_the_stored_values_on_a_million_by_a_million():
    s, a = eye_array(MILLION, dtype="f4", format="csr") * 2, normal(MILLION, 2)
    row, column = 1 + np.abs(normal(1, MILLION)), 1 + np.abs(normal(MILLION, 1))
    lengths = 0.25 + 0.75 * column[:, 0] / column.mean()
    for body, others, diagonal in (
        (lambda x, left, right: x * left * right, (column, row), 2 * column[:, 0] * row[0]),
        (lambda x, w: np.nan_to_num(np.round(x * w)), (row,), np.round(2 * row[0])),
        (irregular.sampled_product, (a, a), 2 * (a * a).sum(1)),
        (irregular.unit_rows, (), np.ones(MILLION)),
        (irregular.bm25, (row, column), 5 * row[0] / (2 + 1.5 * lengths)),
    ):
        op = osw.operator(derive=True, name="fn", replace=True)(body)
        tracemalloc.start()
        with osw.config(fallback="error"):
            found = op(s, *others)
            osw.value_and_grad(lambda x, op=op: ops.sum(op(s, *x)))(others) if others else None
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 300 * MILLION
        assert_close(found.diagonal(), diagonal)
        assert_dispatch(op, s, *others, mode="FComputeEx")
