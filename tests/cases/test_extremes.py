"""Huge, infinite and subnormal values at which a library's order of steps once showed."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, reference


def full(shape, value):
    return np.full(shape, value, np.float32)


@pytest.mark.parametrize("size", [1e7, 1e11, 1e16])
def test_lrn_and_its_gradient_take_values_whose_divisor_cannot_be_cubed(run, size):
    x, dy, window = normal(1, 64, 3, 3) * size, normal(1, 64, 3, 3), {"nsize": 5, "alpha": 0.5}
    for op, inputs in ((ops.lrn, [x]), (ops.backward_lrn, [dy, x])):
        right = reference(op, *inputs, **window)
        assert_close(run(op, *inputs, **window) / right.max(), right / right.max())


def test_the_average_of_a_whole_image_of_huge_values_is_finite(run):
    y = run(ops.pooling, full((1, 16, 4, 4), 3e38), pool_type="avg", global_pool=True)
    assert_close(y, full((1, 16, 1, 1), 3e38))


@pytest.mark.parametrize("channels", [1, 4, 8, 12, 16, 17])
def test_batch_norm_scales_a_huge_value_down_without_overflowing(run, channels):
    gamma, zeros, variance = (full(channels, each) for each in (0.1, 0, 0.25))
    y = run(ops.batch_norm, full((2, channels, 3), 3e38), gamma, zeros, zeros, variance, eps=0.0)
    assert_close(y, full((2, channels, 3), 6e37))


@pytest.mark.parametrize("channels", [1, 4, 8, 12, 16, 17])
def test_batch_norm_scales_a_huge_mean_down_without_overflowing(run, channels):
    gamma, beta, mean, variance = (full(channels, each) for each in (0.1, 0, -3e38, 0.25))
    y = run(ops.batch_norm, full((2, channels, 3), 1), gamma, beta, mean, variance, eps=0.0)
    assert_close(y, full((2, channels, 3), 6e37))


def test_the_gradient_of_batch_norm_takes_a_huge_gamma_without_overflowing(run):
    dy, x, channel = full((3, 4), 2), normal(3, 4), [full(4, each) for each in (3e38, 0, 16)]
    assert_close(run(ops.backward_batch_norm, dy, x, *channel, eps=0.0)[0], full((3, 4), 1.5e38))


def test_batch_norm_without_eps_trains_on_values_whose_squares_underflow(run):
    x, channel = normal(7, 16), [full(16, 1) for _ in range(4)]
    right = reference("BatchNorm", x, *channel, eps=0.0, training=True)
    assert_close(run(ops.batch_norm, x * 1e-30, *channel, eps=0.0, training=True), right)


def test_a_batch_norm_does_not_overflow_the_huge_weights_before_it(run):
    w, one, zero = full((1, 1, 1), 3e38), full(1, 1), full(1, 0)

    def block(x):
        return ops.batch_norm(ops.convolution(x, w), 4 * one, zero, zero, one, eps=0.0)

    assert_close(run(block, np.array([[[0, 1e-38]]], np.float32)), np.array([[[0, 12]]]))


@pytest.mark.parametrize("kind", ["sigmoid", "tanh", "softrelu"])
def test_nan_survives_the_activation_after_an_unusual_convolution(run, kind):
    w = normal(68, 1, 1, 2)

    def block(x):
        return ops.activation(ops.convolution(x, w, num_group=17, dilate=(3, 1)), act_type=kind)

    assert np.isnan(run(block, full((1, 17, 1, 11), np.nan))).all()


@pytest.mark.parametrize("held", [np.copy, osw.constant])
def test_subnormal_weights_add_at_most_their_own_size(run, held):
    x, w = normal(2, 16, 5, 5), held(full((16, 16, 3, 3), 1e-40))
    assert np.abs(run(ops.convolution, x, w)).max() < 1e-37
