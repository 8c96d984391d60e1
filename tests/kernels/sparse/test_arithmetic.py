"""Element-wise operators with sparse operands."""

import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from opswitch.operators.arrays.unary import TABLE
from tests.sparse_support import SPARSE, agrees_with_dense, holey
from tests.support import assert_close, normal, stored_as

D, C, R = "default", "csr", "row_sparse"
SERVED = [
    *[
        (op, *pair)
        for op in ("add", "sub")
        for s in SPARSE
        for pair in ((s, D, D), (D, s, D), (s, s, s))
    ],
    *[("mul", *pair) for s in SPARSE for pair in ((s, D, s), (D, s, s), (s, s, s))],
    *[("div", s, D, s) for s in SPARSE],
]


def operand(stype, shape, dtype=np.float32, seed=0):
    if stype == D:
        return np.asarray(np.abs(normal(*shape, seed=seed)) + 1, dtype)
    return holey(stype, *shape, dtype=dtype, seed=seed)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("stype", SPARSE)
@pytest.mark.parametrize("name", [name for name, row in TABLE.items() if row.keeps_zero])
def test_functions_that_keep_zero_run_on_the_stored_values(name, stype):
    agrees_with_dense(name, holey(stype, 6, 5), gives=stype)


@pytest.mark.mkl
@pytest.mark.parametrize("stype", SPARSE)
def test_the_stored_values_reach_mkl(stype):
    with osw.config(prefer="mkl"), osw.record() as calls:
        ops.tanh(holey(stype, 6, 5))
    assert [call.backend for call in calls] == ["sparse", "mkl"]


@pytest.mark.parametrize("stype", SPARSE)
@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize(
    ("op", "attributes", "stays_sparse"),
    [
        *[(f"_{name}_scalar", {"scalar": 0}, True) for name in ("plus", "minus", "rminus", "mul")],
        *[(f"_{name}_scalar", {"scalar": 2.5}, False) for name in ("plus", "minus", "rminus")],
        ("_plus_scalar", {"scalar": np.nan}, False),
        ("_mul_scalar", {"scalar": -3}, True),
        ("_div_scalar", {"scalar": 0.5}, True),
        ("_div_scalar", {"scalar": np.inf}, True),
        ("_maximum_scalar", {"scalar": -1}, True),
        ("_minimum_scalar", {"scalar": 0.0}, True),
        ("clip", {"a_min": 0, "a_max": np.inf}, True),
        ("clip", {"a_min": -0.5, "a_max": 0.5}, True),
    ],
)
def test_a_scalar_decides_whether_the_result_is_sparse(op, attributes, stays_sparse, dtype, stype):
    data = holey(stype, 6, 5, dtype=dtype)
    agrees_with_dense(op, data, gives=stype if stays_sparse else D, **attributes)


@pytest.mark.parametrize("stype", SPARSE)
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("_mul_scalar", {"scalar": np.inf}),
        ("_mul_scalar", {"scalar": np.nan}),
        ("_div_scalar", {"scalar": 0}),
        ("_div_scalar", {"scalar": np.nan}),
        ("_rdiv_scalar", {"scalar": 0}),
        ("_maximum_scalar", {"scalar": 1}),
        ("_minimum_scalar", {"scalar": np.nan}),
        ("clip", {"a_min": 0.5, "a_max": 1}),
        ("clip", {"a_min": -2, "a_max": -1}),
    ],
)
def test_attributes_that_move_zero_fall_back(op, attributes, stype):
    assert osw.infer_storage(op, [stype], attrs=attributes) == ("Fallback", (D,))


@pytest.mark.parametrize(("name", "left", "right", "result"), SERVED)
def test_elementwise_pairs_promote_as_numpy_does(name, left, right, result):
    for shape, dtypes in itertools.product(
        [(6, 5), (1, 1), (0, 3), (3, 0)], ["ff", "fd", "if", "bi"]
    ):
        lhs, rhs = operand(left, shape, dtypes[0], 1), operand(right, shape, dtypes[1], 2)
        agrees_with_dense(f"elemwise_{name}", lhs, rhs, gives=result)


@pytest.mark.parametrize(("name", "left", "right", "result"), SERVED)
def test_either_operand_may_be_the_one_that_is_broadcast(name, left, right, result):
    shapes = [(6, 5), (1, 5), (6, 1), (1, 1)]
    pairs = [*itertools.product(shapes, shapes), ((1, 1), (0, 5)), ((6, 0), (1, 1))]
    pairs += [((6, 5), other) for other in ((5,), (1,), ()) if right == D]
    pairs += [((6, 5), (2, 1, 5))] * (right == result == D)
    for (first, second), seed in itertools.product(pairs, (1, 2)):
        lhs, rhs = operand(left, first, seed=seed), operand(right, second, seed=seed + 2)
        agrees_with_dense(f"broadcast_{name}", lhs, rhs, gives=result)


@pytest.mark.parametrize("op", ["elemwise_sub", "elemwise_mul"])
@pytest.mark.parametrize("stype", SPARSE)
def test_the_dense_operand_may_have_any_strides(op, stype):
    for dense in (normal(5, 6).T, normal(12, 5)[::-2], np.broadcast_to(normal(5), (6, 5))):
        agrees_with_dense(op, dense, holey(stype, 6, 5))


@pytest.mark.parametrize("shape", [(7,), (7, 2, 3)])
@pytest.mark.parametrize("op", ["elemwise_sub", "elemwise_mul"])
def test_row_sparse_operands_may_have_any_rank(op, shape):
    agrees_with_dense(op, holey(R, *shape), holey(R, *shape, seed=1), gives=R)
    agrees_with_dense(op, holey(R, *shape), normal(*shape))


@pytest.mark.parametrize("other", [D, "same"])
@pytest.mark.parametrize("stype", SPARSE)
def test_an_implicit_zero_stays_zero_in_a_product(stype, other):
    sparse = stored_as([[0.0], [0.0], [2.0], [3.0], [np.nan]], stype)
    special = stored_as(
        [[np.inf], [np.nan], [np.inf], [2.0], [1.0]], stype if other == "same" else D
    )
    expected = np.array([[0], [0], [np.inf], [6], [np.nan]])
    assert_close(ops.elemwise_mul(sparse, special), expected)
    assert_close(ops.elemwise_mul(special, sparse), expected)


@pytest.mark.parametrize("stype", SPARSE)
def test_an_implicit_zero_stays_zero_in_a_quotient(stype):
    quotient = ops.broadcast_div(stored_as([[0.0], [4.0]], stype), np.array([[0.0], [2.0]]))
    assert_close(quotient, np.array([[0.0], [2.0]]))


def test_a_csr_product_with_a_third_axis_says_what_to_do():
    with pytest.raises(ValueError, match=r"'rhs' must have 0 to 2 dimensions.*cast_storage"):
        ops.broadcast_mul(holey(C, 6, 5), normal(2, 6, 5))


def test_new_axes_before_stored_rows_fall_back():
    rows, dense = holey(R, 6, 5), normal(2, 6, 5)
    with osw.config(fallback="ignore"), osw.record() as calls:
        assert_close(ops.broadcast_mul(rows, dense), osw.to_dense(rows) * dense)
    assert calls[0].mode == "Fallback"


@pytest.mark.parametrize("count", [1, 2, 3])
def test_add_n_takes_every_mix_and_keeps_a_common_storage_type(count):
    for stypes in itertools.product((D, C, R), repeat=count):
        if set(stypes) != {D}:
            terms = [operand(s, (6, 5), "ifd"[at], seed=at) for at, s in enumerate(stypes)]
            agrees_with_dense("add_n", *terms, gives=stypes[0] if len(set(stypes)) == 1 else D)


def test_repeated_indices_are_summed_before_a_function_sees_them():
    matrix = csr_array(([3.0, 1.0, -1.0], [2, 0, 2], [0, 3]), shape=(1, 3))
    rows = osw.RowSparse([3.0, 1.0, -1.0], [2, 0, 2], (3,))
    assert_close(ops.square(matrix), np.array([[1.0, 0, 4]]))
    assert_close(ops.square(rows), np.array([1.0, 0, 4]))
    assert matrix.indices.tolist() == rows.indices.tolist() == [2, 0, 2]


@pytest.mark.parametrize("stype", SPARSE)
def test_the_dense_operand_may_be_out(stype):
    sparse, dense = holey(stype, 6, 5), normal(6, 5)
    expected = osw.to_dense(sparse) * dense
    assert_close(ops.elemwise_mul(sparse, dense, out=dense), expected)
