"""Single calls that similar engines have got wrong, each with its right value."""

import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, one_graph, reference

NAN, INF = math.nan, math.inf


def floats(values):
    return np.array(values, np.float32)


def test_a_convolution_result_indexes_reshapes_and_pickles_like_a_contiguous_copy(run):
    x, w = normal(2, 3, 6, 5), normal(32, 3, 3, 3)
    y, plain = run(ops.convolution, x, w), np.array(reference("Convolution", x, w), order="C")
    for use in (
        lambda array: array[1, 17, 2],
        lambda array: array[:, 3:20:2, ::-1],
        lambda array: array.reshape(2, -1),
        lambda array: pickle.loads(pickle.dumps(array)),
        lambda array: np.frombuffer(array.tobytes(), np.float32),
    ):
        assert_close(use(y), use(plain))
    assert_close(run(lambda x, w: ops.flatten(ops.convolution(x, w)), x, w), plain.reshape(2, -1))


@pytest.mark.parametrize("step", [1, -1])
def test_a_convolution_result_joins_a_plain_array_in_either_order(run, step):
    x, w, plain = normal(2, 3, 6, 5), normal(32, 3, 3, 3), normal(2, 1, 4, 3)
    joined = run(
        lambda x, w, plain: ops.concat(*[ops.convolution(x, w), plain][::step]), x, w, plain
    )
    assert_close(joined, np.concatenate([reference("Convolution", x, w), plain][::step], 1))


def test_empty_arrays_go_through(run):
    assert run(ops.softmax, normal(2, 1, 0)).shape == (2, 1, 0)
    assert_array_equal(run(ops.concat, normal(0, 4), normal(1, 4), dim=0), normal(1, 4))
    assert run(ops.convolution, normal(0, 3, 5, 5), normal(4, 3, 3, 3)).shape == (0, 4, 3, 3)


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32", "int64", "uint8"])
def test_other_dtypes_than_float32_reach_the_reference_kernel(run, dtype):
    with osw.record() as calls:
        y = run(ops.convolution, np.ones((1, 2, 3, 3), dtype), np.ones((4, 2, 2, 2), dtype))
    assert [each.backend for each in calls] == ["numpy"]
    assert_array_equal(y, np.full((1, 4, 2, 2), 8, dtype), strict=True)


def test_a_ceil_mode_average_counts_the_padding_but_not_what_hangs_over_it(run):
    window = {"kernel": 7, "stride": 3, "pad": 3, "pooling_convention": "full"}
    y = run(ops.pooling, np.ones((1, 2, 9), np.float32), pool_type="avg", **window)
    assert_allclose(y, [[[4 / 7, 1, 6 / 7, 1 / 2]] * 2], rtol=1e-6)


def test_relu_keeps_nan_and_infinity_alone_and_after_a_convolution(run):
    def layer(x):
        return ops.activation(ops.convolution(x, floats([[[1]]])), act_type="relu")

    x, right = floats([[[NAN, INF, -INF, 1]]]), [[[NAN, INF, 0, 1]]]
    assert_array_equal(run(ops.activation, x, act_type="relu"), right)
    assert_array_equal(run(ops.relu, x), right)
    assert_array_equal(run(layer, x), right)


@pytest.mark.parametrize("value", [NAN, -INF])
@pytest.mark.parametrize("window", [{"kernel": 2}, {"global_pool": True}])
def test_max_pooling_of_one_special_value_gives_that_value(run, value, window):
    y = run(ops.pooling, np.full((1, 17, 2, 2), value, np.float32), **window)
    assert_array_equal(y, np.full((1, 17, 1, 1), value))


def test_softrelu_of_100_is_100_even_where_errors_raise(run):
    with np.errstate(all="raise"):
        assert_array_equal(run(ops.activation, floats([100]), act_type="softrelu"), [100])


def test_a_grouped_deconvolution_is_two_deconvolutions_concatenated(run):
    x, w = normal(2, 8, 4, 5), normal(8, 3, 3, 3)
    halves = [reference("Deconvolution", x[:, at : at + 4], w[at : at + 4]) for at in (0, 4)]
    assert_close(run(ops.deconvolution, x, w, num_group=2), np.concatenate(halves, 1))


def test_a_dilated_deconvolution_spreads_its_weights_over_the_even_coordinates(run):
    x, w = floats([[[[0, 0, 0], [0, 1, 0], [0, 0, 0]]]]), floats(range(1, 10)).reshape(1, 1, 3, 3)
    right = np.zeros((1, 1, 5, 5))
    right[..., ::2, ::2] = w
    assert_array_equal(run(ops.deconvolution, x, w, stride=2, pad=2, dilate=2), right)


def test_the_bias_gradient_is_unchanged_when_the_weight_gradient_is_not_wanted(run):
    x, w, b, dy = normal(2, 3, 5, 5), normal(4, 3, 3, 3), normal(4), normal(2, 4, 3, 3)
    found = run(ops.backward_convolution, dy, x, w, b, req=("write", "null", "write"))
    assert_close(found[2], dy.sum((0, 2, 3)))
    (alone,) = run(lambda b, dy: osw.vjp(lambda b: ops.convolution(x, w, b), b)[1](dy), b, dy)
    assert_close(alone, dy.sum((0, 2, 3)))


@pytest.mark.parametrize("addend_is", ["the caller's", "an output", "read again"])
def test_a_fused_sum_leaves_its_addend_alone(run, addend_is):
    w = normal(16, 16, 1, 1)

    def block(x, other):
        addend = other if addend_is == "the caller's" else ops.convolution(other, w)
        total = ops.activation(ops.convolution(x, w) + addend, act_type="relu")
        y = ops.convolution(total, w)
        return (y + addend, y) if addend_is == "read again" else (y, addend)

    x, other = normal(1, 16, 4, 4), normal(1, 16, 4, 4, seed=1)
    right, fast = [each.copy() for each in block(x, other)], one_graph(block)
    for results in (run(block, x, other), fast(x, other), fast(x, other)):
        for found, wanted in zip(results, right, strict=True):
            assert_close(found, wanted)
    assert_array_equal(other, normal(1, 16, 4, 4, seed=1))


def test_with_onednn_off_nothing_claims_that_dense_inputs_were_densified(run, caplog):
    with osw.config(onednn=False, fallback="warn"), osw.record() as calls:
        run(ops.convolution, normal(1, 3, 5, 5), normal(4, 3, 3, 3))
    assert [each.densified_bytes for each in calls] == [0]
    assert "densif" not in caplog.text


def test_unsorted_and_repeated_indices_are_summed_before_a_function_and_left_alone(run):
    matrix = csr_array((floats([1, 2, 3]), [2, 0, 2], [0, 3]), shape=(1, 3))
    y = run(ops.square, matrix)
    assert (y.indices.tolist(), y.data.tolist()) == ([0, 2], [4, 16])
    assert (matrix.indices.tolist(), matrix.data.tolist()) == ([2, 0, 2], [1, 2, 3])


def test_dense_times_one_csr_column(run):
    y = run(ops.dot, np.ones((2, 2)), csr_array(np.ones((2, 1))))
    assert_array_equal(osw.to_dense(y), [[2], [2]])


def test_a_product_with_an_all_zero_operand_zeroes_out(run):
    empty, out = csr_array((2, 3), dtype=np.float32), np.full((2, 4), NAN, np.float32)
    run(lambda lhs, rhs, out: ops.dot(lhs, rhs, out=out), empty, normal(3, 4), out)
    assert_array_equal(out, np.zeros((2, 4)))
