"""NumPy's functions and methods on traced values, and what else is done with such a function."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

import opswitch as osw
from opswitch import ops
from tests.graph.tracing.promise import assert_as_plain, assert_same, cases, function_of, under_vjp
from tests.support import assert_close, normal, one_graph

X, V, INDICES = normal(3, 4), normal(4), np.array([2, 0, 1])
M = X @ X.T + np.eye(3, dtype=np.float32)

ARRAY_API = """
np.acos(x / 9) | np.atan2(x, v) | np.bitwise_left_shift(i, 1) | np.pow(x, 2) | np.signbit(x)
np.concat([x, x]) | np.permute_dims(x, (1, 0)) | np.astype(x, 'f8') | np.broadcast_arrays(x, v)
np.result_type(x, i) | np.linspace(v[0], v[1], 5) | np.meshgrid(v, v) | np.tril(x) | np.flip(x)
np.take(x, i, axis=1) | np.take_along_axis(x, i[:, None], 1) | np.tensordot(x, x, (0, 0))
np.vecdot(x, v) | np.repeat(x, 2) | np.roll(x, (1, 1), (0, 1)) | np.tile(x, 2) | x.mT
np.argmax(x, 1, keepdims=True) | np.count_nonzero(x, axis=0) | np.searchsorted(np.sort(v), x)
np.argsort(x, stable=True) | np.std(x, correction=1) | np.any(x > 1, 0) | np.diff(x) | np.imag(x)
np.isin(i, i[:1]) | np.unique_values(i).sum() | np.unique_inverse(x).inverse_indices
x.to_device('cpu') | x.__array_namespace__().sum(x) | np.linalg.cholesky(m) | np.linalg.eigh(m)
np.linalg.det(m) | np.linalg.pinv(x) | np.linalg.qr(x) | np.linalg.solve(m, x) | np.linalg.svd(x)
np.linalg.vector_norm(x, axis=1, ord=3) | np.fft.irfft(np.fft.rfft(x) * 2) | np.fft.fftshift(x)
"""
OTHERS = """
(x != x) * 1.0 | x.trace() | x[1:].view() | np.einsum('ij,j', x, v) | np.block([[m, m]])
np.linalg.lstsq(x.T, v)[0] | np.histogram(x, 5) | np.pad(x, 1, 'edge') | np.percentile(x, 30)
np.stack([x, x], dtype='f8') | np.add.reduceat(v, [0, 2]) | np.minimum.outer(v, v)
special.erf(x) | special.sici(x * x) | x[x > 0].mean() | x[x > 0] *= 2; x | x.flat[::2] = 0; x
"""
WRITES = """
np.add(x, 1, out=x, where=x > 0) | np.sum(x, 0, None, v) | np.dot(m, m, m.copy()) | x.real = 0; x
np.clip(x, 0, 1, x) | x.clip(0, 1, x) | np.modf(x * 3, out=(x, None)) | x.sort()
np.divmod(x, 2, out=(x.copy(), x)) | np.nan_to_num(x, copy=False) | np.cumsum(v, out=v)
"""


@pytest.mark.parametrize("transform", [one_graph, under_vjp], ids=["compile", "vjp"])
@pytest.mark.parametrize("source", [*cases(ARRAY_API), *cases(OTHERS), *cases(WRITES)])
def test_a_function_gives_what_it_gives_for_arrays(source, transform):
    fn = function_of("x, v, i, m", source, special=special)
    assert_as_plain(fn, (X, V, INDICES, M), transform=transform)


def scaled_in_place(x, factor):
    x *= factor
    return np.sort(x) * V


@pytest.mark.parametrize("transform", [one_graph, under_vjp], ids=["compile", "vjp"])
@pytest.mark.parametrize("called_before", [False, True])
def test_a_compiled_function_writes_inside_another_trace(called_before, transform):
    inner = one_graph(scaled_in_place)
    if called_before:
        inner(X.copy(), 1.0)
    assert_as_plain(lambda x, n: inner(x, n + 1) + x, (X, 2.0), (X, 3.0), transform=transform)


def test_a_compiled_function_pickles():
    fast = one_graph(scaled_in_place)
    fast(X.copy(), 2.0)
    received = pickle.loads(pickle.dumps(fast))
    for x in (X, X[:2]):
        assert_same(received(x.copy(), 3.0), scaled_in_place(x.copy(), 3.0))


def test_threads_trace_and_differentiate_at_once():
    fast = one_graph(scaled_in_place)

    def work(job):
        x = normal(1 + job % 3, 4)
        assert_same(fast(x.copy(), float(job)), scaled_in_place(x.copy(), job))
        assert_same(
            osw.value_and_grad(lambda x: (x * job).__iadd__(x).sum())(x)[1], x * 0 + job + 1
        )

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))


@pytest.mark.onednn
def test_numpy_code_around_a_layer_is_quantized():
    weight, x = normal(16, 32), normal(64, 32)

    def model(x):
        return {"best": ops.fully_connected(np.tanh(x)[::2], weight).max(1)}

    quantized = osw.quantize(model, [x])
    assert any("_int8_quantize" in step.ops for step in quantized.plan(x).steps)
    assert_close(quantized(x)["best"], model(x)["best"], 0.03)


def test_a_plan_shows_each_line_and_marks_a_step_on_numpy_in_100_columns():
    def spread(x):
        ranked = np.sort(x)
        return np.linalg.svd(ranked.reshape(1, 1, 1, 1, 1, 1, 1, 1, 3, 4))

    plan, first = one_graph(spread).plan(X), spread.__code__.co_firstlineno
    assert plan.steps[0].source == f"{__file__}:{first + 1}"
    assert plan.steps[0].note == plan.steps[-1].note == "runs on NumPy as one step"
    assert f"test_numpy.py:{first + 2}" in str(plan)
    assert max(map(len, str(plan).splitlines())) <= 100


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("columns", [1, 2, 3])
def test_roll_keeps_the_layout_on_which_a_write_through_a_reshape_depends(columns, order):
    fn = function_of("x", "y = np.roll(x, 1, axis=1); y.reshape(-1)[-1] = 9; y")
    assert_as_plain(fn, (normal(4, columns).copy(order),))


def test_take_gives_c_order_whatever_the_layout_of_its_array():
    fn = function_of("x", "y = np.take(x, [1, 0], axis=0); y.reshape(-1)[1] = 9; y")
    assert_as_plain(fn, (normal(2, 3, 4).copy("F"),))


def test_a_read_only_result_of_numpy_is_not_written_over():
    assert_as_plain(lambda x: np.imag(x) * 2 + x, (X,))
