import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import Tensor, ops
from tests.support import BACKENDS, assert_close, normal, one_graph, stored_as

X = np.float32([[0, 1, 0], [0, 0, 0], [2, 0, 3]])


@pytest.mark.parametrize("settings", BACKENDS)
def test_write_add_and_null(settings):
    x, out = normal(4, 8), np.full((4, 8), 7, np.float32)
    with osw.config(**settings):
        assert ops.exp(x, out=out, req="null") is out
        assert (out == 7).all()
        assert ops.exp(x, out=out) is out
        for _ in range(2):
            ops.exp(x, out=out, req="add")
    assert_close(out, 3 * np.exp(x))


@pytest.mark.parametrize("settings", BACKENDS)
def test_out_may_be_an_input_overlap_one_or_be_any_view(settings):
    with osw.config(**settings):
        for view in (np.s_[:64], np.s_[1:65], np.s_[63::-1], np.s_[::2]):
            memory = normal(128)
            expected = np.tanh(memory[:64])
            ops.tanh(memory[:64], out=memory[view])
            assert_close(memory[view], expected)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"out": np.zeros((3, 4), "f4")}, "'out' must have shape \\(3, 3\\), got \\(3, 4\\)"),
        ({"out": np.zeros((3, 3), "f8")}, "'out' must have dtype float32, got float64"),
        ({"out": read_only(np.zeros((3, 3), "f4"))}, "'out' is read-only"),
        ({"out": [[0] * 3] * 3}, "'out' must be an ndarray"),
        ({"out": csr_array((3, 3), dtype="f4")}, "'out' must have storage type default"),
        ({"out": np.zeros((3, 3), "f4"), "req": "append"}, "'req' must be 'write', 'add' or"),
        ({"req": "add"}, "needs an array in 'out'"),
    ],
)
@pytest.mark.parametrize("name", ["exp", "without_shape_rule"])
def test_a_wrong_request_is_refused_and_nothing_is_written(name, keywords, message):
    osw.operator(lambda x: x + 1, name="without_shape_rule")
    with pytest.raises(osw.OpswitchError, match=f"{name}: .*{message}"):
        osw.invoke(name, X, **keywords)
    assert not osw.to_dense(keywords.get("out", 0)).any()


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_a_sparse_result_goes_into_dense_and_sparse_outs(stype):
    x = stored_as(X, stype)
    dense = np.full((3, 3), -0.0, np.float32)
    ops.square(x, out=dense, req="add")
    assert np.signbit(dense[1]).all(), "entries that are not stored are not touched"
    dense[...] = 5
    assert_close(ops.square(x, out=dense), X * X)

    sparse = stored_as(X.T[::-1], stype)
    assert ops.square(x, out=sparse, req="add") is sparse
    assert_close(sparse, X.T[::-1] + X * X)
    assert_close(ops.square(x, out=sparse), X * X)
    assert_close(x, X)


def test_several_outputs_take_tuples_and_may_swap_their_inputs():
    @osw.operator(num_outputs=2)
    def swapped(a: Tensor, b: Tensor):
        return b, a

    a, b = np.zeros(2), np.ones(2)
    swapped(a, b, out=(a, b))
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])
    first, second = swapped(a, a, out=(None, b), req=("null", "add"))
    assert first is None and second is b and b.tolist() == [1, 1]
    with pytest.raises(osw.OpswitchError, match="tuple of 2 arrays"):
        swapped(a, b, out=a)
    with pytest.raises(osw.OpswitchError, match="overlap"):
        swapped(a, b, out=(b, b))


def test_a_mutated_input_is_changed_in_place_and_never_copied():
    @osw.operator(mutates=("total",), num_outputs=0)
    def accumulate(total: Tensor, step: Tensor) -> None:
        for position in range(len(total)):
            total[position] += step[position]

    memory = np.ones(4)
    for _ in range(2):
        assert accumulate(memory[::2], np.ones(2)) is None
    assert memory.tolist() == [3, 1, 3, 1]
    accumulate(memory[1:], memory[:-1])
    assert memory.tolist() == [3, 4, 4, 4], "an overlapping input is read as it was before"

    for unfit, message in (
        (osw.constant(memory), "read-only"),
        (memory.astype(">f8"), "byte order"),
        (memory.tolist(), "must be an ndarray"),
        (stored_as(memory, "row_sparse"), "cannot be densified"),
    ):
        with pytest.raises(osw.OpswitchError, match=message):
            accumulate(unfit, np.ones(4))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("req", ["write", "add"])
@pytest.mark.parametrize("wrong", [lambda x: x[:1], lambda x: x.sum(), lambda x: x * 1j])
def test_a_result_that_breaks_the_shape_rule_is_not_written(wrong, req, compiled):
    @osw.operator
    def careless(x):
        return wrong(x)

    careless.infer_shape(lambda x: x)

    def call(x, out):
        return careless(x, out=out, req=req)

    out = np.zeros((2, 3), np.float32)
    with pytest.raises(osw.OpswitchError, match=r"careless: .*shape rule says float32\[2, 3\]"):
        (one_graph(call) if compiled else call)(np.ones((2, 3), np.float32), out)
    assert not out.any()
