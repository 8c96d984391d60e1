import tracemalloc

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import BACKENDS, assert_close, normal, one_graph, run_on

IDS = np.array([[4, 1], [4, 0], [1, 4]])
COMPILED_OR_NOT = pytest.mark.parametrize("wrap", [lambda f: f, one_graph], ids=["", "compiled"])


def scattered(ids, rows, count):
    total = np.zeros((count, rows.shape[-1]))
    np.add.at(total, ids, rows)
    return total


@pytest.mark.parametrize("dtype", ["int64", "uint8", "float32"])
def test_each_id_gives_its_row(dtype):
    table = normal(6, 3)
    np.testing.assert_array_equal(
        run_on("numpy", "Embedding", IDS.astype(dtype), table), table[IDS]
    )


def test_a_row_that_a_row_sparse_table_does_not_store_is_zero():
    table = osw.RowSparse(normal(2, 3), [1, 4], (6, 3))
    assert_close(run_on("sparse", "Embedding", IDS, table), osw.to_dense(table)[IDS], 0)


@COMPILED_OR_NOT
@pytest.mark.parametrize("sparse_grad", [False, True])
@pytest.mark.parametrize("bad", [6, -1, -0.5, np.nan, np.inf, np.uint64(2**63)])
def test_an_id_without_a_row_is_an_error_that_names_it(bad, sparse_grad, wrap):
    ids = IDS.astype(np.asarray(bad).dtype)
    ids[2, 1] = bad
    with pytest.raises(ValueError, match=rf"Embedding: .* from 0 to 5, got {bad} at \[2, 1\]"):
        wrap(lambda i, w: ops.embedding(i, w, sparse_grad=sparse_grad))(ids, normal(6, 3))


def test_the_table_and_the_ids_in_the_wrong_order_are_refused():
    with pytest.raises(ValueError, match="the ids come first"):
        ops.embedding(normal(6, 3), IDS[0])


@COMPILED_OR_NOT
@pytest.mark.parametrize("settings", [*BACKENDS, {"prefer": "numpy"}])
def test_a_table_used_twice_with_repeated_ids_has_one_row_sparse_gradient(settings, wrap):
    first, second, others = normal(3, 2, 3), normal(2, 3), np.array([5, 4])
    second[0] = 0

    def loss(table, ids):
        found = [ops.embedding(each, table, sparse_grad=True) for each in (ids, others)]
        return (found[0] * first).sum() + (found[1] * second).sum()

    with osw.config(fallback="error", **settings):
        _, gradient = wrap(osw.value_and_grad(loss))(normal(9, 3), IDS)
    assert gradient.indices.tolist() == [0, 1, 4, 5]
    assert_close(gradient, scattered(IDS, first, 9) + scattered(others, second, 9), 1e-6)


@pytest.mark.parametrize(
    ("sparse_grad", "expected"),
    [(False, ("FCompute", "numpy", "default")), (True, ("FComputeEx", "sparse", "row_sparse"))],
)
@pytest.mark.parametrize("ids", [IDS, np.array(3), np.zeros(0, int)])
def test_the_gradient_has_mxnets_mode_and_storage_type(ids, sparse_grad, expected):
    dy = normal(*ids.shape, 3)
    pullback = osw.vjp(lambda w: ops.embedding(ids, w, sparse_grad=sparse_grad), normal(6, 3))[1]
    with osw.record() as calls:
        (gradient,) = pullback(dy)
    assert (calls[0].mode, calls[0].backend, osw.stype(gradient)) == expected
    assert_close(gradient, scattered(ids, dy, 6), 1e-6)


def test_a_table_that_is_also_used_whole_has_a_dense_gradient():
    def loss(table):
        return ops.embedding(IDS, table, sparse_grad=True).sum() + table.sum()

    gradient = osw.value_and_grad(loss)(normal(6, 3))[1]
    np.testing.assert_array_equal(gradient, scattered(IDS, np.ones((3, 2, 3)), 6) + 1)


def test_the_sum_for_an_id_that_repeats_very_often_does_not_drift():
    ids = np.append(np.zeros(200_000, int), [2, 2, 1])
    dy = np.full((len(ids), 8), 0.1, np.float32)
    found = osw.invoke("_backward_Embedding", dy, ids, input_dim=2**61, sparse_grad=True)
    np.testing.assert_allclose(found.values, scattered(ids, dy, 3), rtol=1e-5)


def training_step(tables, states, users, items, lr):
    def loss(tables):
        left = ops.embedding(users, tables[0], sparse_grad=True)
        return np.mean(((left * ops.embedding(items, tables[1], sparse_grad=True)).sum(1) - 1) ** 2)

    value, gradients = osw.value_and_grad(loss)(tables)
    for table, gradient, state in zip(tables, gradients, states, strict=True):
        ops.adam_update(table, gradient, *state, lr=lr)
    return value


def problem(rows):
    tables = [normal(rows, 16, seed=seed) for seed in range(2)]
    return tables, [[np.zeros_like(table), np.zeros_like(table)] for table in tables]


@COMPILED_OR_NOT
def test_a_step_allocates_nothing_of_the_tables_size(wrap):
    (tables, states), step = problem(200_000), wrap(training_step)
    users, items = np.random.default_rng(0).integers(200_000, size=(2, 256))
    training_step(*problem(4096), users % 4096, items % 4096, 0.1)  # Loads the compiler.
    tracemalloc.start()
    with osw.config(fallback="error"), osw.record() as calls:
        losses = [step(tables, states, users, items, 0.02 / count) for count in (1, 2, 3)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < tables[0].nbytes / 4 and losses[0] > losses[1] > losses[2]
    assert {call.backend for call in calls if call.op == "adam_update"} == {"llvm"}
    assert np.flatnonzero(states[0][1].any(1)).tolist() == np.unique(users).tolist()


@COMPILED_OR_NOT
def test_a_step_with_a_bad_id_changes_no_table(wrap):
    tables, states = problem(5)
    with pytest.raises(ValueError, match="got 5 at"):
        wrap(training_step)(tables, states, np.array([0, 1]), np.array([1, 5]), 0.1)
    np.testing.assert_equal((tables, states), problem(5))


def test_batches_of_any_size_give_the_same_weights_compiled_or_not():
    ours, theirs, compiled = problem(50), problem(50), one_graph(training_step)
    rng = np.random.default_rng(0)
    for size in (64, 7, 300, 1, 64, 90):
        batch = rng.integers(50, size=(2, size))
        assert_close(compiled(*ours, *batch, 1 / size), training_step(*theirs, *batch, 1 / size))
    assert_close(np.array(ours[0]), np.array(theirs[0]))
