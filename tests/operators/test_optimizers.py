import json
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch import cache
from tests.operators.record_updates import OPTIONS as ALL_OPTIONS
from tests.operators.record_updates import STATE_COUNTS, STEPS, WEIGHT, cases
from tests.support import assert_close, normal, one_graph, reference, run_on

OPTIONS = {"lr": 0.5, "wd": 0.2, "rescale_grad": 2.0, "clip_gradient": 3.0}


def gradient():
    return osw.RowSparse(np.float32([[1.0], [-4.0]]), [2, 0], (3, 1))


def test_the_gradient_is_rescaled_and_clipped_and_the_decay_is_not():
    weight = np.float32([[10], [10], [10]])
    assert ops.sgd_update(weight, osw.to_dense(gradient()), **OPTIONS) is None
    assert_close(weight, np.array([[10.5], [9], [8]]))


@pytest.mark.parametrize("stype", ["default", "row_sparse"])
@pytest.mark.parametrize(("lazy", "untouched"), [(True, 10), (False, 9)])
def test_a_lazy_update_leaves_other_rows_alone(lazy, untouched, stype):
    weight = ops.cast_storage(np.float32([[10], [10], [10]]), stype=stype)
    run_on("sparse", "sgd_update", weight, gradient(), lazy_update=lazy, **OPTIONS)
    assert_close(weight, np.array([[10.5], [untouched], [8]]))


def test_a_row_sparse_weight_that_lacks_a_row_is_left_unchanged():
    weight = osw.RowSparse([[1.0], [1.0]], [0, 1], (3, 1))
    with pytest.raises(ValueError, match="lacks row 2"):
        ops.sgd_update(weight, gradient(), lr=1.0, wd=0.5, lazy_update=False)
    assert weight.values.tolist() == [[1], [1]]


def test_a_strided_weight_takes_a_wider_gradient():
    block = np.zeros((3, 2), np.float32)
    ops.sgd_update(block[:, 1], osw.RowSparse([1.0, 1.0], [2, 2], (3,)), lr=1.0)
    assert block.tolist() == [[0, 0], [0, 0], [0, -2]]


def test_the_gradient_may_be_the_weight():
    weight = normal(4, 3)
    ops.sgd_update(weight, weight, lr=0.5, wd=0.5)
    assert_close(weight, 0.25 * normal(4, 3))


def test_a_new_learning_rate_makes_no_new_plan():
    weight = np.zeros((3, 1), np.float32)
    ops.sgd_update(weight, gradient(), lr=1.0)
    count = len(cache.plans)
    ops.sgd_update(weight, gradient(), lr=0.25)
    assert len(cache.plans) == count
    assert weight.ravel().tolist() == [5, 0, -1.25]


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (osw.constant(np.zeros((3, 1))), "read-only"),
        (np.zeros((3, 1), int), "'weight' must have a float dtype"),
        (np.zeros((3, 2)), "'grad' must have shape"),
    ],
)
def test_a_weight_that_cannot_be_updated_is_refused(weight, message):
    with pytest.raises(osw.OpswitchError, match=message):
        ops.sgd_update(weight, gradient(), lr=1.0)


RECORDED = json.loads(Path(__file__).with_name("updates.json").read_text())


def arrays_for(name, *shape, dtype=np.float32):
    """A weight and its states."""
    count = 1 + STATE_COUNTS.get(name, 0)
    return [abs(normal(*shape, dtype=dtype, seed=seed)) for seed in range(count)]


@pytest.mark.parametrize("generated", [False, True])
@pytest.mark.parametrize(("case", "expected"), list(zip(cases(), RECORDED, strict=True)))
def test_three_steps_give_what_mxnet_gives(case, expected, generated):
    name, stype, attributes = case
    weight, states = WEIGHT.copy(), [np.zeros_like(WEIGHT) for _ in range(STATE_COUNTS[name])]
    backend = "sparse" if stype == "row_sparse" else "numpy"
    backend = "llvm" if generated and attributes.get("lazy_update", True) else backend
    for step, (rows, values) in enumerate(STEPS, 1):
        grad = osw.RowSparse(np.float32(values), rows, WEIGHT.shape)
        grad = grad if stype == "row_sparse" else osw.to_dense(grad)
        with osw.config(fallback="error"):
            run_on(backend, name, weight, grad, *states, lr=0.2 / step, **attributes)
    assert_close(np.reshape([weight, *states], (-1, WEIGHT.size)), np.array(expected), 2e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(5000, 8), (700, 3, 25)])
@pytest.mark.parametrize("name", STATE_COUNTS)
def test_a_large_table_gets_generated_code_with_numpys_very_bits(name, shape, dtype):
    ours, theirs = (arrays_for(name, *shape, dtype=dtype) for _ in range(2))
    options = {"lr": 0.1, **ALL_OPTIONS[name][1]}
    grads = [
        osw.RowSparse(normal(count, *shape[1:], dtype=dtype), np.arange(count) * 7 % 699, shape)
        for count in (0, 1, 13, 650, 900)
    ]
    for grad in (*grads, normal(*shape, dtype=dtype)):
        with osw.record() as calls:
            osw.invoke(name, ours[0], grad, *ours[1:], **options)
        mode = "FCompute" if osw.stype(grad) == "default" else "FComputeEx"
        assert [(call.backend, call.mode) for call in calls] == [("llvm", mode)]
        reference(name, theirs[0], grad, *theirs[1:], **options)
        np.testing.assert_array_equal(ours, theirs)


def test_a_table_that_is_not_in_c_order_is_updated_by_numpy():
    ours, theirs = (arrays_for("adam_update", 5000, 8) for _ in range(2))
    ours[1], grad = np.asfortranarray(ours[1]), osw.RowSparse(normal(2, 8), [3, 7], (5000, 8))
    with osw.record() as calls:
        for weight, *states in (ours, theirs):
            ops.adam_update(weight, grad, *states, lr=0.1)
    assert [call.backend for call in calls] == ["sparse", "llvm"]
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("name", ["sgd_update", *STATE_COUNTS])
def test_a_compiled_update_is_traced_once_for_all_learning_rates(name):
    ours, theirs = arrays_for(name, 6, 3), arrays_for(name, 6, 3)

    def step(arrays, grad, lr):
        osw.invoke(name, arrays[0], grad, *arrays[1:], lr=lr)

    compiled = one_graph(step)
    for count in range(1, 5):
        grad = osw.RowSparse(normal(count, 3), np.arange(count), (6, 3))
        compiled(ours, grad, 0.1 / count), step(theirs, grad, 0.1 / count)
    assert compiled.trace_count == 1
    np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(
    ("stypes", "mode"),
    [("DDDD", "FCompute"), ("DCDD", "Fallback"), ("DRRR", "Fallback"), ("RDRR", "Fallback")]
    + [(each, "FComputeEx") for each in ("DRDD", "RRDD", "RRRR")],
)
def test_adam_has_mxnets_dispatch_modes(stypes, mode):
    names = [{"D": "default", "R": "row_sparse", "C": "csr"}[letter] for letter in stypes]
    assert osw.infer_storage("adam_update", names)[0] == mode


def test_row_sparse_states_are_updated_where_they_store_the_rows():
    dense = arrays_for("adam_update", 3, 1)
    sparse = [osw.RowSparse(each[::2].copy(), [0, 2], (3, 1)) for each in dense]
    for weight, *states in (dense, sparse):
        run_on("sparse", "adam_update", weight, gradient(), *states, lr=0.1)
    np.testing.assert_array_equal([each.values for each in sparse], np.array(dense)[:, ::2])


def test_float16_weights_do_not_divide_zero_by_zero():
    weight, mean, var = np.ones(2, np.float16), np.zeros(2, np.float16), np.zeros(2, np.float32)
    ops.adam_update(weight, np.float16([0, 1e-3]), mean, var, lr=0.01)
    assert_close(weight, np.array([1, 1 - 0.01 * 0.1 / 0.001**0.5]), 1e-3)


def test_an_update_of_every_row_allocates_nothing_of_the_tables_size():
    weight, mean, var = arrays_for("adam_update", 100_000, 16)
    grad, before = osw.RowSparse(normal(1, 16), [5], weight.shape), weight.copy()
    tracemalloc.start()
    ops.adam_update(weight, grad, mean, var, lr=0.1, lazy_update=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < weight.nbytes / 3 and (weight != before).any(1).all()


def _read_only(array):
    array.flags.writeable = False
    return array


def _lacking_a_row(array):
    return osw.RowSparse(array[:2], [0, 1], array.shape)


@pytest.mark.parametrize("backend", ["sparse", "llvm"])
@pytest.mark.parametrize(
    ("spoil", "lr", "message"),
    [
        (lambda w, g, m, v: (w, g, m, m), 0.1, "'mean' and 'var' .* share memory"),
        (lambda w, g, m, v: (w, osw.to_dense(g), w, v), 0.1, "'weight' and 'mean' .* share"),
        (lambda w, g, m, v: (w, g, m, _read_only(v)), 0.1, "'var'.*read-only"),
        (lambda w, g, m, v: (w, g, m, v[:2]), 0.1, "'var' must have shape"),
        (lambda w, g, m, v: (w, g, m, v.astype(int)), 0.1, "'var' must have a float dtype"),
        (lambda w, g, m, v: (w, g, m, v), np.nan, "'lr' must be a number .finite."),
        (lambda w, g, m, v: (setattr(g, "indices", g.indices + 1) or w, g, m, v), 0.1, "must lie"),
        (
            lambda w, g, m, v: (
                osw.RowSparse(w, [0, 1, 2], w.shape),
                g,
                *map(_lacking_a_row, (m, v)),
            ),
            0.1,
            "'mean' .* lacks row 2",
        ),
    ],
)
def test_a_refused_update_has_changed_nothing(spoil, lr, message, backend):
    weight, mean, var = arrays = arrays_for("adam_update", 3, 1)
    with osw.config(prefer=backend), pytest.raises(osw.OpswitchError, match=message):
        ops.adam_update(*spoil(weight, gradient(), mean, var), lr=lr)
    np.testing.assert_array_equal(arrays, arrays_for("adam_update", 3, 1))


def test_an_update_of_every_row_needs_the_same_rows_stored_throughout():
    weight = osw.RowSparse(np.ones((2, 1), np.float32), [0, 2], (3, 1))
    with pytest.raises(ValueError, match="'mom' must store the same rows as 'weight'"):
        ops.sgd_mom_update(weight, gradient(), np.ones((3, 1)), lr=1.0, lazy_update=False)
    assert weight.values.tolist() == [[1], [1]]


def test_adagrad_refuses_weight_decay_as_mxnet_does():
    with pytest.raises(osw.OpswitchError, match="AdaGrad has no weight decay"):
        ops.adagrad_update(np.ones(2), np.ones(2), np.ones(2), lr=0.1, wd=0.1)
