"""Gradients of whole steps: with state, with sparse data, and inside `compile`."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import BACKENDS, assert_close, normal, one_graph, stored_as

wrappers = pytest.mark.parametrize("wrap", [lambda fn: fn, one_graph], ids=["eager", "compiled"])


def residual_loss(parameters, moving, x):
    def layer(x):
        x = ops.convolution(x, parameters["weight"], parameters["bias"], pad=1)
        x = ops.batch_norm(x, parameters["gamma"], parameters["beta"], *moving, training=True)
        return ops.activation(x, act_type="relu")

    x = ops.pooling(ops.concat(layer(layer(x)) + x, x), kernel=2, stride=2)
    return ops.mean(ops.square(ops.softmax(ops.flatten(x)) - 1))


def residual_arguments(dtype=np.float32):
    parameters = {"weight": normal(4, 4, 3, 3).astype(dtype)}
    for seed, name in enumerate(("bias", "gamma", "beta")):
        parameters[name] = normal(4, seed=seed).astype(dtype)
    return parameters, (np.zeros(4, dtype), np.ones(4, dtype)), normal(3, 4, 4, 4).astype(dtype)


@wrappers
@pytest.mark.parametrize("settings", BACKENDS)
def test_a_layer_used_twice_trains_as_in_float64(wrap, settings):
    step, exact_step = wrap(osw.value_and_grad(residual_loss)), osw.value_and_grad(residual_loss)
    arguments, exact_arguments = residual_arguments(), residual_arguments(np.float64)
    for _ in range(2):
        with osw.config(**settings):
            value, gradients = step(*arguments)
        exact_value, exact_gradients = exact_step(*exact_arguments)
        assert_close(value, exact_value)
        for name, gradient in gradients.items():
            assert_close(1e4 * gradient, 1e4 * exact_gradients[name], 1e-3)
        assert_close(np.array(arguments[1]), np.array(exact_arguments[1]))


def test_memory_does_not_grow_from_step_to_step_even_without_the_collector():
    parameters, moving, _ = residual_arguments()
    step, x = osw.value_and_grad(residual_loss), normal(16, 4, 32, 32)
    step(parameters, moving, x)
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(5):
            step(parameters, moving, x)
        assert tracemalloc.get_traced_memory()[0] < x.nbytes
    finally:
        tracemalloc.stop()
        gc.enable()


def test_a_compiled_function_can_be_differentiated():
    fn = one_graph(lambda x: ops.sum(x * x))
    assert_close(osw.value_and_grad(fn)(normal(3))[1], 2 * normal(3))


@wrappers
def test_the_gradient_of_a_sparse_product_stays_row_sparse_into_the_update(wrap):
    dense = normal(4, 50) * (np.arange(50) % 10 == 0)
    first, second = stored_as(dense, "csr"), stored_as(dense[::-1] * 2, "csr")

    def step(w, first, second):
        _, gradient = osw.value_and_grad(
            lambda w: ops.sum(ops.dot(first, w + w) + ops.dot(second, w))
        )(w)
        ops.sgd_update(w, gradient, lr=1.0, wd=1.0)
        return osw.stype(gradient)

    w = np.ones((50, 2), np.float32)
    with osw.config(fallback="error"):
        assert wrap(step)(w, first, second) == "row_sparse"
    assert_close(w[:, 0], np.where(dense[0], -4 * dense.sum(0), 1))


@wrappers
def test_a_dense_and_a_row_sparse_gradient_add_up(wrap):
    x = stored_as(np.eye(2, 5, dtype=np.float32), "csr")
    step = wrap(osw.value_and_grad(lambda w: ops.sum(ops.dot(x, w)) + ops.sum(ops.square(w))))
    with osw.config(fallback="error"):
        assert_close(step(normal(5, 3))[1], 2 * normal(5, 3) + x.T @ np.ones((2, 3)))


@wrappers
def test_a_promoted_input_gets_a_gradient_of_its_own_dtype(wrap):
    step = wrap(osw.value_and_grad(lambda a, b: ops.sum(a * b), argnums=(0, 1)))
    _, gradients = step(normal(3), normal(3, dtype=np.float64))
    assert [each.dtype for each in gradients] == [np.float32, np.float64]


@wrappers
def test_the_gradients_of_a_sum_can_be_changed_one_by_one(wrap):
    def step(a, b, dy):
        da, db = osw.vjp(lambda a, b: ops.reshape(a, shape=(6,)) + b, a, b)[1](dy)
        ops.negative(da, out=da)
        return da, db

    dy = normal(6)
    da, db = wrap(step)(normal(2, 3), normal(6), dy)
    assert_close(dy, normal(6))
    assert_close(da.ravel(), -dy)
    assert_close(db, dy)
    assert not np.shares_memory(db, dy)


@wrappers
@pytest.mark.parametrize("through_a_view", [False, True])
def test_an_update_before_the_pullback_is_an_error(wrap, through_a_view):
    def step(w):
        y, pullback = osw.vjp(ops.square, w)
        ops.sgd_update(ops.flatten(w) if through_a_view else w, y, lr=0.1)
        return pullback(y)

    with pytest.raises(osw.OpswitchError, match="changed in place by sgd_update"):
        wrap(step)(normal(2, 3))


def test_changing_moving_statistics_that_a_gradient_reads_is_an_error():
    x, (gamma, beta, mean, variance) = normal(5, 2), np.ones((4, 2), np.float32)
    _, pullback = osw.vjp(lambda x: ops.batch_norm(x, gamma, beta, mean, variance), x)
    ops.batch_norm(x, gamma, beta, mean, variance, training=True)
    with pytest.raises(osw.OpswitchError, match="'moving_mean' was changed in place"):
        pullback(x)


def test_an_inner_vjp_treats_the_outer_one_s_values_as_constants():
    def outer(x):
        _, pullback = osw.vjp(lambda y: x * y, x)
        return ops.sum(x * pullback(np.ones(3, np.float32))[0])

    assert_close(osw.value_and_grad(outer)(normal(3))[1], 2 * normal(3))


def test_the_tape_does_not_keep_the_arrays_that_no_gradient_reads():
    x, dy, made = normal(8, 16, 32, 32), normal(8, 16, 32, 32, seed=1), []

    def block(x):
        y = ops.batch_norm(x, *np.ones((4, 16), np.float32), use_global_stats=True)
        total = y + x
        made.extend(weakref.ref(each.primal) for each in (y, total))
        return ops.activation(total, act_type="relu")

    y, pullback = osw.vjp(block, x)
    assert [each() for each in made] == [None, None]
    assert_close(pullback(dy)[0], dy * (y > 0) * (1 + 1.001**-0.5))


@pytest.mark.onednn
def test_a_perceptrons_step_runs_no_product_on_numpys_blas():
    def loss(weights, x):
        return np.square(np.maximum(x @ weights[0], 0) @ weights[1]).mean()

    def step(weights, x):
        for weight, gradient in zip(weights, osw.value_and_grad(loss)(weights, x)[1], strict=True):
            weight -= 1e-4 * gradient

    ours, theirs = ([normal(96, 128), normal(128, 10)] for _ in range(2))
    compiled = one_graph(step)
    for x in (normal(64, 96, seed=seed) for seed in range(3)):
        compiled(ours, x), step(theirs, x)
    for found, expected in zip(ours, theirs, strict=True):
        assert_close(found, expected)
    with osw.record() as calls:
        compiled(ours, x)
    assert [call.backend for call in calls if call.op == "dot"] == ["onednn"] * 5
