"""The generated kernels on CSR arrays, and the check of the indices that they share."""

import itertools

import numpy as np
import pytest
from scipy.sparse import csr_array
from threadpoolctl import threadpool_limits

import opswitch as osw
from opswitch import ops
from opswitch.kernels.llvm.sparse import routines
from opswitch.storage import csr
from opswitch.storage.tensors import buffers
from tests.sparse_support import agrees_with_dense, holey
from tests.support import assert_close, normal, one_graph, run_on, run_python

ROWS, COLUMNS = 4096, 200
EACH_TYPE = pytest.mark.parametrize(("dtype", "index"), [("f", np.int32), ("d", np.int64)])


def matrix(*shape, dtype="f", index=np.int32, seed=0):
    made = holey("csr", *shape, dtype=dtype, seed=seed)
    made.indices, made.indptr = made.indices.astype(index), made.indptr.astype(index)
    return made


@pytest.fixture(scope="module")
def large():
    made = matrix(ROWS, COLUMNS)
    assert made.nnz >= csr.MANY_VALUES
    return made


CALLS = {
    "tanh": ops.tanh,
    "scaled": lambda x: ops.mul_scalar(x, scalar=3),
    "concat": lambda x: ops.concat(x, x, dim=0),
    "total": ops.sum,
    "columns": lambda x: ops.norm(x, axis=0),
    "rows": lambda x: ops.mean(x, axis=1),
    "product": lambda x: ops.dot(x, normal(COLUMNS, 3)),
    "transposed": lambda x: ops.dot(x, normal(ROWS, 24), transpose_a=True),
    "merged": lambda x: ops.elemwise_mul(x, x),
    "dense": lambda x: ops.cast_storage(x, stype="default"),
}
EACH_CALL = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


@EACH_TYPE
@pytest.mark.parametrize("shape", [(9, 300), (300, 9), (1, 1), (0, 3), (3, 0)])
def test_each_kernel_gives_the_dense_answer(shape, dtype, index):
    x, y = (matrix(*shape, dtype=dtype, index=index, seed=seed) for seed in (1, 2))
    dense = normal(*shape, dtype=dtype)
    for op, inputs, attributes in [
        ("tanh", [x], {}),
        ("clip", [x], {"a_min": -1, "a_max": 2}),
        ("Concat", [x, matrix(4, shape[1], dtype=dtype), y], {"dim": 0}),
        *((f"elemwise_{name}", [x, y], {}) for name in ("add", "sub", "mul")),
        ("add_n", [x, y, x], {}),
        ("elemwise_add", [x, dense], {}),
        ("elemwise_add", [dense, x], {}),
        ("cast_storage", [x], {"stype": "default"}),
        *(("sum", [x], {"axis": axis}) for axis in (None, 0, 1)),
        ("norm", [x], {"axis": 1, "ord": 1, "keepdims": True}),
    ]:
        agrees_with_dense(op, *inputs, backend="llvm", **attributes)


@EACH_TYPE
@pytest.mark.parametrize("rest", [(), (0,), (2, 5), (64,), (131,)])
def test_products_take_any_width(rest, dtype, index):
    x = matrix(30, 20, dtype=dtype, index=index)
    for left, right, attributes in [
        (x, normal(20, *rest, dtype=dtype), {}),
        (x, normal(*rest, 20, dtype=dtype), {"transpose_b": True}),
        (x, holey("row_sparse", 20, *rest, dtype=dtype), {}),
        (x, normal(30, *rest, dtype=dtype), {"transpose_a": True}),
        (normal(*rest, 30, dtype=dtype), x, {"forward_stype": "default"}),
    ]:
        agrees_with_dense("dot", left, right, backend="llvm", **attributes)


def test_an_implicit_zero_stays_zero_and_a_zero_result_is_not_stored():
    x, y = csr_array([[np.nan, np.inf, 2, 0, np.nan]]), csr_array([[0, 0, -2, np.inf, 1]])
    product, total = (run_on("llvm", op, x, y) for op in ("elemwise_mul", "elemwise_add"))
    np.testing.assert_array_equal(product.toarray(), [[0, 0, -4, 0, np.nan]])
    assert total.indices.tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_norms_are_right_where_the_squares_leave_float32(axis, scale):
    x = matrix(7, 6) * np.float32(scale)
    expected = np.linalg.norm(x.toarray().astype(float), axis=axis)
    np.testing.assert_allclose(run_on("llvm", "norm", x, axis=axis), expected, 1e-6)


def test_a_factor_that_is_infinite_in_float32_still_falls_back(large):
    with osw.config(fallback="error"), pytest.raises(osw.FallbackError):
        ops.mul_scalar(large, scalar=1e300)


@EACH_CALL
def test_a_large_call_is_generated_and_the_same_on_any_number_of_threads(call, large):
    with osw.record() as calls:
        result = call(large)
    assert calls[0].backend == "llvm"
    with osw.config(llvm=False):
        assert_close(result, call(large), 1e-5)
    for count in (1, 3):
        with threadpool_limits(count):
            for part, expected in zip(buffers(call(large)), buffers(result), strict=True):
                np.testing.assert_array_equal(part, expected)
    assert_close(one_graph(call)(large), result, 1e-5)


@EACH_CALL
@pytest.mark.parametrize(
    ("part", "at", "value", "message"),
    [
        ("indices", 0, -1, "must lie in"),
        ("indices", 150_000, 2**31 - 1, "must lie in"),
        ("indices", -1, COLUMNS, "must lie in"),
        ("indptr", 0, 1, "start at 0"),
        ("indptr", 1000, 2**31 - 1, "never fall"),
        ("indptr", 2048, -(2**31), "never fall"),
        ("indptr", -1, 2**30, "end within"),
    ],
)
def test_an_array_that_breaks_after_good_calls_is_refused(call, large, part, at, value, message):
    x = large.copy()
    call(x), call(x)
    getattr(x, part)[at] = value
    with pytest.raises(osw.OpswitchError, match=f"input '.*': sparse {part} .*{message}"):
        call(x)


def test_a_refused_call_leaves_out_as_it_was(large):
    x, out = large.copy(), np.zeros((ROWS, 3), np.float32)
    before = ops.dot(x, normal(COLUMNS, 3), out=out).copy()
    x.indices[-1] = COLUMNS
    with pytest.raises(osw.OpswitchError, match="must lie in"):
        ops.dot(x, 2 * normal(COLUMNS, 3), out=out)
    np.testing.assert_array_equal(out, before)


@EACH_CALL
def test_an_index_that_repeats_after_good_calls_is_summed_in_a_copy(call, large):
    x = large.copy()
    call(x), call(x)
    start = x.indptr[np.diff(x.indptr).argmax()]
    x.indices[start + 1] = x.indices[start]
    assert_close(call(x), call(csr_array(x.toarray())), 1e-5)
    assert x.indices[start + 1] == x.indices[start]


@pytest.mark.parametrize("index", [np.int32, np.int64])
def test_the_check_vouches_for_exactly_the_canonical_arrays(index, monkeypatch):
    monkeypatch.setattr(routines, "TASK", 20)
    rng, (check,), verdicts = np.random.default_rng(0), csr.quick_checks, set()
    for seed in range(600):
        x = matrix(*rng.integers(2, 50, 2), index=index, seed=seed)
        part = x.indices if seed % 2 and x.nnz else x.indptr[1:-1]
        at = rng.integers(len(part))
        part[at] = rng.choice([*(part[at] + np.arange(-2, 3)), *np.iinfo(index).max * np.r_[-1, 1]])
        rows = [*itertools.pairwise(x.indptr.tolist())]
        expected = all(0 <= start <= stop <= x.nnz for start, stop in rows) and all(
            first < second
            for start, stop in rows
            for first, second in itertools.pairwise([-1, *x.indices[start:stop], x.shape[1]])
        )
        with osw.config(prefer="llvm"):
            assert check(x) == expected, seed
        verdicts.add(expected)
    assert verdicts == {False, True}


@pytest.mark.parametrize("prefer", ["numpy", "sparse"])
def test_another_preference_keeps_the_scipy_kernels(large, prefer):
    with osw.config(prefer=prefer):
        assert osw.resolve("tanh", large).backend == osw.resolve("sum", large).backend == "sparse"


def test_resolve_and_a_plan_see_how_much_an_array_stores(large):
    few, chain = (
        csr_array(large.shape, dtype=large.dtype),
        one_graph(lambda x: ops.sum(ops.tanh(x))),
    )
    few_spec, large_spec = (osw.Spec(large.shape, "f", "csr", many_values=x) for x in (False, True))
    for backend, *cases in (("sparse", few, few_spec), ("llvm", large, large_spec)):
        for given in cases:
            assert osw.resolve("tanh", given).backend == backend
            assert [step.decision.backend for step in chain.plan(given).steps] == [backend] * 2


def test_an_extensions_kernel_still_gets_the_stored_values(large):
    ops.sqrt.fcompute(lambda data: np.full_like(data, 7))
    assert (ops.sqrt(large).data == 7).all()


def test_llvmlite_loads_only_for_many_values_and_scipy_runs_if_that_fails():
    run_python("""
        import sys, scipy.sparse, opswitch as osw
        def total(rows):
            with osw.record() as calls:
                assert osw.ops.sum(scipy.sparse.eye_array(rows, format="csr")) == rows
            assert calls[0].backend == "sparse"
            return calls[0].rejected["llvm_sum_csr"]
        assert "stored values" in total(10_000)
        assert "llvmlite" not in sys.modules
        sys.modules["llvmlite"] = None
        assert "llvmlite does not work" in total(1 << 18)
    """)


def test_the_oldest_instruction_set_gives_the_same_results():
    source = """
        from tests.kernels.llvm.sparse import test_sparse
        test_sparse.test_each_kernel_gives_the_dense_answer((9, 300), "f", "int32")
    """
    run_python(source, OPSWITCH_LLVM_MAX_ISA="generic")
