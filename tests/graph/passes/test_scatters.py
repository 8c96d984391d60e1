"""Scatters in generated loops, against NumPy. The arrays lie against unreadable pages."""

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import opswitch as osw
from tests.kernels.llvm.support import DTYPES, assert_identical
from tests.support import assert_close, fenced, normal, one_graph

RANDOM = np.random.default_rng(0)


def generated(function, *inputs, step):
    """Its result, and that no scatter, scan or position was left to NumPy."""
    compiled = one_graph(function)
    with osw.config(prefer="llvm"):
        plan = compiled.plan(*inputs)
        ran = {each.decision.op: each.decision.backend for each in plan.steps if step in each.ops}
        assert "llvm" in (ran.get("_loop"), ran.get("_reduceat")), str(plan)
        assert ran.keys().isdisjoint(["_write", "_accumulate", "_position"]), str(plan)
        return compiled(*inputs)


def values(shape, dtype):
    found = RANDOM.integers(-3, 4, shape).astype(dtype)
    if found.dtype.kind == "f" and found.size > 20:
        found.flat[RANDOM.integers(0, found.size, 3)] = np.nan, np.inf, -np.inf
    return found


def scattering(ufunc):
    def scattered(table, ids, given):
        out = table.copy()
        if ufunc:
            ufunc.at(out, ids, given)
        else:
            out[ids] = given
        return out

    return scattered, f"{ufunc.__name__}.at" if ufunc else "write"


@pytest.mark.sweep
@np.errstate(all="ignore")
@pytest.mark.parametrize("dtype", [np.dtype(code) for code in "?bIlfd"], ids=str)
@pytest.mark.parametrize("ufunc", [np.add, np.maximum, np.minimum, np.multiply, None])
def test_repeated_and_negative_indices_and_special_values(ufunc, dtype):
    function, step = scattering(ufunc)
    for row in ((), (19,)):
        table, ids = values((7, *row), dtype), RANDOM.integers(-7, 6, 41)
        given = values((41, *row), dtype)
        found = generated(function, *map(fenced, (table, ids, given)), step=step)
        np.testing.assert_array_equal(found, function(table, ids, given), strict=True)


@pytest.mark.parametrize("layout", ["at the start", "stepped", "reversed", "transposed"])
@pytest.mark.parametrize("row", [(), (3,), (2, 20)])
def test_a_target_of_any_layout_is_changed_in_place(layout, row):
    def add(table, ids, given):
        np.add.at(table, ids, given * 2)

    size = row[-1] if row else 30
    table, given = (values((size, *row), "i4") for _ in range(2))
    ids, expected = RANDOM.integers(0, size, size).astype("u1"), table.copy()
    generated(add, table := fenced(table, layout), ids, fenced(given, layout), step="add.at")
    add(expected, ids, given)
    assert_identical(table, expected)


@pytest.mark.parametrize(
    "write",
    [
        lambda out, i, j, v: np.add.at(out, (i, j), v),
        lambda out, i, j, v: np.add.at(out, (i[:, None], j[:5]), v[:5]),
        lambda out, i, j, v: np.add.at(out, i, 1),
        lambda out, i, j, v: np.add.at(out, i, v[:, None]),
        lambda out, i, j, v: np.add.at(out, i.reshape(5, 10), v[:9]),
        lambda out, i, j, v: np.add.at(out[2], (i + j) // 2, v),
        lambda out, i, j, v: np.add.at(out, i, out[j]),
        lambda out, i, j, v: np.add.at(out[0], np.broadcast_to(i[0], 50), v),
        lambda out, i, j, v: np.add.at(out, i, out[j] - out[j].max(1, keepdims=True)),
        lambda out, i, j, v: [np.add.at(out[0], i, v) for _ in range(2)],
    ],
)
def test_the_forms_of_an_index_and_a_value(write):
    def function(table, i, j, v):
        write(out := table * 2, i, j, v)
        return out

    inputs = normal(9, 9, dtype="f8"), *RANDOM.integers(0, 9, (2, 50)), normal(50, dtype="f8")
    assert_close(generated(function, *inputs, step="add.at"), function(*inputs), 1e-12)


def test_an_argument_that_overlaps_the_target_is_read_first():
    def add(table, ids, given):
        np.add.at(table, ids, given)

    table, ids = np.arange(40.0), RANDOM.integers(0, 40, 40)
    add(expected := table.copy(), ids, table)
    with osw.config(prefer="llvm"):
        one_graph(add)(table, ids, table[:])
    assert_identical(table, expected)


@pytest.mark.parametrize("rows", [10, 100_000], ids=["a small table", "a large table"])
@pytest.mark.parametrize("bad", [1, -1])
def test_a_refused_scatter_has_written_nothing(rows, bad):
    def add(table, ids, given):
        np.add.at(table, ids, given + 1)

    table, ids, given = np.ones((rows, 4)), RANDOM.integers(0, rows, 60_000), np.ones((60_000, 4))
    generated(add, table.copy(), ids, given, step="add.at")
    ids[-1] = wrong = rows if bad > 0 else -rows - 1
    for function in (one_graph(add), osw.compile(add)):
        with pytest.raises(IndexError, match=f"index {wrong} is out of bounds"):
            function(table, ids, given)
        assert (table == 1).all()


@pytest.mark.parametrize("ufunc", [np.add, np.maximum])
def test_threads_give_the_same_bits_on_each_run_and_one_gives_numpys(ufunc):
    function, step = scattering(ufunc)
    inputs = normal(50, 8), RANDOM.integers(0, 50, 100_000), normal(100_000, 8)
    first, compiled = generated(function, *inputs, step=step), one_graph(function)
    assert all((compiled(*inputs) == first).all() for _ in range(20))
    assert_close(first, function(*inputs))
    with threadpool_limits(1):
        assert_identical(compiled(*inputs), function(*inputs))


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_integers_of_any_dtype_are_counted(dtype):
    def counts(x, weights):
        return np.bincount(x, minlength=9), np.bincount(x, weights, 9)

    x = RANDOM.integers(0, 8, 100).astype(dtype if dtype.kind != "f" and dtype != "L" else int)
    inputs = x, values(100, dtype)
    with np.errstate(all="ignore"):
        for found, expected in zip(
            generated(counts, *inputs, step="bincount"), counts(*inputs), strict=True
        ):
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("whole", [False, True])
def test_a_count_past_its_least_length_or_below_zero_is_numpys(whole):
    counts = osw.compile(lambda x: np.bincount(x + 1, minlength=10), fullgraph=whole)
    x = RANDOM.integers(0, 9, 300_000)
    with osw.record() as calls:
        assert_identical(counts(x), np.bincount(x + 1))
    assert {call.backend for call in calls if call.op == "_loop"} == {"llvm"}
    x[5] = 20
    assert_identical(counts(x), np.bincount(x + 1))
    x[5] = -2
    with pytest.raises(ValueError, match="negative"):
        counts(x)


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
@pytest.mark.parametrize(
    "options",
    [
        {"bins": 7, "range": (-1.1, 2.3)},
        {"bins": 100, "range": (0, 1), "density": True},
        {"bins": 3, "range": (1, 1)},
        {"bins": 13},
    ],
)
def test_a_histogram_puts_each_edge_in_numpys_bin(options, dtype):
    def histograms(x, weights):
        return *np.histogram(x, **options), np.histogram(x, weights=weights, **options)[0]

    x = (2 * normal(500)).astype(dtype)
    edges = np.histogram_bin_edges(x, options["bins"], options.get("range"))
    near = np.concatenate([edges, *(np.nextafter(edges[1:-1], end) for end in (-9, 9))])
    odd = [np.nan, np.inf, -np.inf] if "range" in options and dtype != "i4" else []
    x = np.concatenate([x, near, odd]).astype(dtype).reshape(1, -1)
    inputs = x, 1 + np.abs(normal(*x.shape, dtype="f8"))
    for found, expected in zip(
        generated(histograms, *inputs, step="histogram"), histograms(*inputs), strict=True
    ):
        np.testing.assert_allclose(found, expected, 1e-12, strict=True)


def test_large_scatters_under_an_eager_gradient_are_generated():
    table, ids = normal(100, 64), RANDOM.integers(0, 100, 5000)
    with osw.record() as calls:
        found, pullback = osw.vjp(lambda x: scattering(np.add)[0](x, ids, x[ids]), table)
        (gradient,) = pullback(np.ones_like(found))
    assert [call.backend for call in calls if call.op == "_write"] == ["llvm"] * 2
    assert_close(gradient, 1 + np.bincount(ids, minlength=100)[:, None] * np.ones(64))
    assert_close(found, table * gradient)
