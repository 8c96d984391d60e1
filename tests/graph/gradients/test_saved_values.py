"""What a gradient reads is kept from plain NumPy writes, which nothing announces."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, one_graph


def fresh():
    rng = np.random.default_rng(0)
    x, other = rng.uniform(1, 2, (2, 3, 3))
    return x, other, sparse.csr_array(np.triu(other)), np.array([2, 0, 0])


FUNCTIONS = {
    "square": lambda x, *_: x * x,
    "result": lambda x, *_: np.exp(x),
    "view of the result": lambda x, *_: ops.exp(x).T[1:],
    "view of the argument": lambda x, *_: np.sin(np.broadcast_to(x.T[0], (2, 3))),
    "step": lambda x, *_: np.linalg.inv(x) * np.sort(x),
    "operand": lambda x, other, *_: ops.dot(other, x),
    "sparse operand": lambda x, _, matrix, ids: matrix @ x,
    "indices": lambda x, _, matrix, ids: ops.take(x, ids) * x[ids],
}


@pytest.mark.parametrize("closed_over", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_everything_may_be_refilled_before_the_pullback(name, closed_over):
    def gradients(refill):
        x, other, matrix, ids = given = fresh()
        with osw.config(fallback="ignore"):
            if closed_over:
                y, pullback = osw.vjp(lambda x: FUNCTIONS[name](x, *given[1:]), x)
            else:
                y, pullback = osw.vjp(FUNCTIONS[name], *given)
            for array in (x, other, matrix.data, matrix.indices, ids, y) if refill else ():
                array[...] = 1
            return [osw.to_dense(x) for x in pullback(np.ones(y.shape)) if x is not None]

    for found, expected in zip(gradients(True), gradients(False), strict=True):
        assert_close(found, expected)


def test_a_value_that_the_function_stored_may_be_refilled():
    state = {}

    def fn(x, state):
        state["hidden"] = np.exp(x)
        return state["hidden"].sum()

    _, pullback = osw.vjp(fn, np.zeros(2), state)
    state["hidden"][:] = 7
    assert pullback(1.0)[0].tolist() == [1, 1]


def over_batches(w):
    buffer, total = np.empty(2), 0
    for batch in (1, 10):
        buffer[:] = batch
        total = total + ops.elemwise_mul(buffer, w).sum()
    return total


def test_a_buffer_that_the_function_refills_for_an_operator():
    assert osw.vjp(over_batches, np.ones(2))[1](1.0)[0].tolist() == [11, 11]
    assert one_graph(osw.value_and_grad(over_batches))(np.ones(2))[1].tolist() == [11, 11]
    with pytest.raises(osw.OpswitchError, match="'lhs' was changed in place by NumPy"):
        osw.value_and_grad(over_batches)(np.ones(2))


def test_a_refill_of_one_element_of_a_large_buffer_is_noticed():
    def picked(w):
        one_hot, total = np.zeros(100_000), 0
        for at in (7, 11):
            one_hot[:], one_hot[at] = 0, 1
            total = total + ops.elemwise_mul(one_hot, w).sum()
        return total

    assert osw.vjp(picked, np.ones(100_000))[1](1.0)[0].nonzero()[0].tolist() == [7, 11]
    with pytest.raises(osw.OpswitchError, match="'lhs' was changed in place by NumPy"):
        osw.value_and_grad(picked)(np.ones(100_000))


def peak_bytes(work):
    work()
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_value_and_grad_copies_nothing_and_vjp_each_array_once():
    data, w = np.ones((300, 300)), np.ones((300, 1))

    def loss(w):
        return sum(ops.dot(data, w).sum() for _ in range(4))

    with osw.config(prefer="numpy"):
        assert peak_bytes(lambda: osw.value_and_grad(loss)(w)) < data.nbytes / 2
        assert peak_bytes(lambda: osw.vjp(loss, w)) < 1.5 * data.nbytes


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_copy_is_read_in_the_memory_order_of_its_original(overwrites):
    @osw.operator(derive=True)
    def flat_squares(x: osw.Tensor):
        return x.ravel("A") ** 2

    def fn(x):
        squares = flat_squares(x)
        if overwrites:
            x[...] = 0
        return squares

    # Its columns are apart, so "A" reads it by rows.
    x = np.ones((4, 3), order="F")[:2]
    assert osw.vjp(fn, x)[1](np.arange(6.0))[0].tolist() == [[0, 2, 4], [6, 8, 10]]
