import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch.operator import definition_of
from tests.support import BACKENDS, assert_close, normal, reference, stored_as

NAMES = """activation add batch_norm concat convolution deconvolution fully_connected leaky_relu
log_softmax lrn pooling softmax"""
SAMPLES = [
    pytest.param(op, sample, id=f"{op.name}-{number}")
    for op in (getattr(ops, f"backward_{name}") for name in NAMES.split())
    for number, sample in enumerate(definition_of(op).samples)
]
NAN, INF = np.nan, np.inf


@pytest.fixture(params=BACKENDS)
def on_each_backend(request):
    with osw.config(**request.param):
        yield


pytestmark = pytest.mark.usefixtures("on_each_backend")


def gradient_of(op, x, dy=None, **attrs):
    y, pullback = osw.vjp(op, np.float32(x), **attrs)
    return pullback(np.ones(y.shape) if dy is None else dy)[0]


@pytest.mark.parametrize(("op", "sample"), SAMPLES)
def test_adding_three_times_gives_three_times_the_gradient(op, sample):
    inputs = sample.arrays(np.random.default_rng(0))
    expected = reference(op, *inputs, **sample.attrs)
    several = isinstance(expected, tuple)
    expected = expected if several else (expected,)
    out = tuple(np.zeros(each.shape, each.dtype) for each in expected)
    for _ in range(3):
        op(*inputs, **sample.attrs, out=out if several else out[0], req="add")
    for total, once in zip(out, expected, strict=True):
        assert_close(total, 3 * osw.to_dense(once))


@pytest.mark.parametrize(
    ("op", "sample"), [each for each in SAMPLES if definition_of(each.values[0]).returns_tuple]
)
def test_a_gradient_is_the_same_when_the_others_are_not_wanted(op, sample):
    inputs = sample.arrays(np.random.default_rng(0))
    definition = definition_of(op)
    expected = definition.body(*inputs, **definition.schema.static_attributes(sample.attrs))
    for only in range(len(expected)):
        req = ["write" if at == only else "null" for at in range(len(expected))]
        found = list(op(*inputs, **sample.attrs, req=req))
        assert_close(found.pop(only), expected[only])
        assert found == [None] * len(found)


@pytest.mark.parametrize(
    ("op", "sample"), [each for each in SAMPLES if each.values[0] is not ops.backward_add]
)
def test_an_out_grad_of_another_shape_is_refused(op, sample):
    out_grad, *others = sample.arrays(np.random.default_rng(0))
    with pytest.raises(osw.OpswitchError, match=f"{op.name}: 'out_grad' must have shape"):
        op(out_grad[..., 1:], *others, **sample.attrs)


def test_an_unwanted_gradient_is_not_computed():
    # The data's gradient would overflow, and so raise.
    x, w = np.zeros((1, 1, 3), np.float64), np.full((1, 1, 1), 1e308)
    with np.errstate(all="raise"):
        _, pullback = osw.vjp(lambda w: ops.convolution(x, w), w)
        assert pullback(np.full((1, 1, 3), 1e10))[0] == 0


def test_no_bias_false_stands_in_for_the_bias():
    dy = normal(3, 5)
    *_, d_bias = ops.backward_fully_connected(dy, normal(3, 8), normal(5, 8), no_bias=False)
    assert_close(d_bias, dy.sum(0))


def test_relu_passes_the_gradient_at_nan_and_stops_it_at_zero():
    found = gradient_of(ops.activation, [NAN, INF, -INF, 0, -0.0, 1e-30] * 8, act_type="relu")
    np.testing.assert_array_equal(found, [1, 1, 0, 0, 0, 1] * 8)


@pytest.mark.parametrize(
    ("window", "expected"),
    [
        ([1, 1, 1, 1], [1, 0, 0, 0]),
        ([0, 2, 2, 1], [0, 1, 0, 0]),
        ([1, NAN, 2, NAN], [0, 1, 0, 0]),
        ([-INF] * 4, [1, 0, 0, 0]),
        ([0, 1, INF, INF], [0, 0, 1, 0]),
    ],
)
@pytest.mark.parametrize("attrs", [{"kernel": 2}, {"kernel": 3, "pad": 1, "stride": 2}])
def test_max_pooling_gives_the_gradient_to_the_first_maximum(window, expected, attrs):
    found = gradient_of(ops.pooling, np.reshape(window, (1, 1, 2, 2)), **attrs)
    np.testing.assert_array_equal(found.ravel(), expected)


def test_the_norm_of_a_window_of_zeros_has_a_gradient_of_zero():
    found = gradient_of(
        ops.pooling, [[[0, 0, 3, -4]]], kernel=2, stride=2, pool_type="lp", p_value=2
    )
    assert_close(found.ravel(), [0, 0, 0.6, -0.8])


@pytest.mark.parametrize(
    ("op", "shapes", "attrs"),
    [
        ("Convolution", [(0, 2, 4, 4), (3, 2, 3, 3), (3,)], {}),
        ("Deconvolution", [(0, 2, 4), (2, 3, 3), (3,)], {}),
        ("FullyConnected", [(0, 4), (3, 4), (3,)], {}),
        ("BatchNorm", [(0, 2), *[(2,)] * 4], {}),
        ("Concat", [(0, 4), (0, 2)], {}),
        ("Pooling", [(0, 2, 4)], {"kernel": 2}),
        ("Pooling", [(0, 2, 4)], {"global_pool": True}),
        ("LRN", [(0, 2, 3, 3)], {"nsize": 3}),
        ("softmax", [(2, 1, 0)], {}),
        ("log_softmax", [(2, 1, 0)], {}),
        ("LeakyReLU", [(0, 2), (2,)], {"act_type": "prelu"}),
    ],
)
def test_an_empty_batch_gives_gradients_of_zero(op, shapes, attrs):
    y, pullback = osw.vjp(op, *(np.ones(shape, np.float32) for shape in shapes), **attrs)
    for gradient, shape in zip(pullback(y), shapes, strict=True):
        np.testing.assert_array_equal(gradient, np.zeros(shape, np.float32), strict=True)


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
def test_backward_add_keeps_a_gradient_sparse(stype):
    with osw.config(fallback="error"):
        found = ops.backward_add(stored_as(np.eye(3), stype))
    assert [osw.stype(each) for each in found] == [stype, stype]


def standardised(x, eps):
    x = x.astype(np.float64)
    return (x - x.mean(0)) / np.sqrt(x.var(0) + eps)


@pytest.mark.parametrize(("rows", "mean"), [(50, 1e5), (70_001, 1e4), (300_000, 5)])
def test_batch_norm_trains_accurately_on_many_rows_and_large_means(rows, mean):
    x, dy = normal(rows, 3) + np.float32(mean), normal(rows, 3, seed=1)
    x[: rows // 2, 0] = mean + 0.3
    gamma, beta, moving_mean, moving_var = np.float32([[1], [0], [0], [0]]).repeat(3, 1)
    attrs = {"training": True, "momentum": 0.0, "eps": 1e-5}
    y, pullback = osw.vjp(ops.batch_norm, x, gamma, beta, moving_mean, moving_var, **attrs)
    assert_close(y, standardised(x, 1e-5), 3e-5)
    assert_close(moving_mean, x.mean(0, float), 1e-5)
    assert_close(moving_var, x.var(0, float))
    exact = ops.backward_batch_norm(*(each.astype(float) for each in (dy, x, gamma)), **attrs)
    for found, expected in zip(pullback(dy), exact, strict=False):
        assert_close(found, expected)


@pytest.mark.parametrize("special", [NAN, INF, 1e30])
def test_a_special_value_in_training_stays_in_its_channel(special):
    x = normal(6, 2)
    x[3, 0] = special
    parameters = np.float32([[1], [0], [0], [1]]).repeat(2, 1)
    with np.errstate(all="ignore"):
        y = ops.batch_norm(x, *parameters, training=True)
        assert_close(y, standardised(x, 1e-3))
    assert_close(parameters[2, 1], 0.1 * x[:, 1].mean())
