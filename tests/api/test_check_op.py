"""Each fault that `check_op` catches, planted in an operator of its own."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import DispatchMode, Spec, StorageType, Tensor, ops
from opswitch.testing import Sample, check_op
from tests.support import normal

X = normal(4, 5)


@pytest.fixture
def double():
    @osw.operator
    def double(x: Tensor) -> Tensor:
        return x * 2

    return double


def keep_sparse(op):
    op.infer_storage(
        lambda query: (
            (
                DispatchMode.FCOMPUTE
                if query.all_dense
                else (DispatchMode.FCOMPUTE_EX, query.stypes[0])
            )
            if query.stypes[0] != "row_sparse"
            else DispatchMode.FALLBACK
        )
    )


def failure(op, *inputs, **keywords):
    with pytest.raises(AssertionError) as caught:
        check_op(op, *inputs, **keywords)
    return str(caught.value)


def test_a_wrong_kernel_is_named_even_if_it_is_outranked_and_slower(double):
    double.fcompute(lambda x: x + x, name="sound", priority=5)
    double.fcompute(lambda x: x * 2.002, name="sloppy", backend="mine", slower=lambda x: "slow")
    message = failure(double, X)
    assert "kernel 'sloppy' of backend 'mine' disagrees" in message and "sound" not in message
    assert "in double(float32[4, 5])" in message


def test_tolerance_admits_an_approximate_kernel(double):
    double.fcompute(lambda x: x * 2.002, name="sloppy")
    check_op(double, X, tolerance=1e-2)
    assert "sloppy" in failure(double, X, tolerance=1e-5)


def test_tiny_values_are_held_to_their_own_size(double):
    double.fcompute(np.zeros_like, name="lazy")
    assert "lazy" in failure(double, X * 1e-12)


def test_a_kernel_of_a_built_in_operator_is_checked():
    ops.log.fcompute(np.log2, name="binary")
    assert "binary" in failure("log", np.abs(X))


@pytest.mark.parametrize(
    ("kernel", "clue"),
    [
        (lambda x: (x * 2).astype(np.float64), "has dtype float64, not float32"),
        (lambda x: (x * 2).ravel(), "has shape (20,), not (4, 5)"),
        (lambda x: 1 / 0, "raised ZeroDivisionError"),
        (lambda x: (x.ravel("K") * 2).reshape(x.shape), "with transposed inputs"),
        (lambda x: x * (2 if x.flags.forc else 3), "with stepped inputs"),
        (lambda x: x * (2 if min(x.strides) > 0 else 3), "with reversed inputs"),
        (lambda x: np.add(x, 0, out=x) * 2, "with read-only inputs"),
        (lambda x: np.multiply(x, 2, out=x).copy(), "changed input 'x'"),
        (lambda x, kept=X + 0: np.multiply(x, 2, out=kept), "same memory twice"),
    ],
)
def test_a_faulty_kernel_is_named_with_what_exposed_it(double, kernel, clue):
    double.fcompute(kernel, name="faulty")
    given = X.copy()
    message = failure(double, given)
    assert "'faulty'" in message and clue in message
    np.testing.assert_array_equal(given, X)


def test_a_kernel_that_assumes_one_layout_for_all_inputs_is_caught():
    @osw.operator
    def plus(a: Tensor, b: Tensor) -> Tensor:
        return a + b

    plus.fcompute(lambda a, b: a + b * (a.strides == b.strides), name="alike")
    assert "with input 'a' transposed" in failure(plus, X, X)


def test_a_kernel_that_drops_nan_is_caught(double):
    double.fcompute(lambda x: np.nan_to_num(x * 2), name="tidy")
    assert "it is 0.0, not nan" in failure(double, np.array([1, np.nan]))


def test_a_kernel_that_reads_its_output_is_caught(double):
    @double.fcompute(prepared=True)
    def careless(x):
        return lambda array, out: np.copyto(out, np.where(np.isnan(out), out, array * 2))

    assert "careless" in failure(double, X)


def test_a_kernel_that_keeps_what_it_derived_from_an_input_is_caught(double):
    @double.fcompute(prepared=True)
    def stale(x):
        kept = {}
        return lambda array, out: np.copyto(out, kept.setdefault("packed", array * 2))

    assert "'stale' of backend 'custom' remembers earlier values" in failure(double, X)


def test_a_false_claim_to_work_in_place_is_caught(double):
    def run(array, out):
        out[...] = array
        out *= 3
        out -= array

    double.fcompute(lambda x: osw.Prepared(run, overwrites=0), prepared=True, name="bold")
    assert "overwrites=" in failure(double, X)


def test_a_body_that_changes_its_input_is_caught():
    @osw.operator
    def bump(x: Tensor) -> Tensor:
        x += 1
        return x.copy()

    assert "the reference body changed input 'x'" in failure(bump, X)


def test_an_undeclared_view_is_caught():
    @osw.operator
    def flip(x: Tensor) -> Tensor:
        return x[::-1]

    assert "a view of input 'x'" in failure(flip, X)


def test_a_view_of_another_input_than_the_first_is_caught():
    @osw.operator(returns_view=True)
    def second(a: Tensor, b: Tensor) -> Tensor:
        return b

    assert "a view of input 'b'" in failure(second, X, X)


@pytest.mark.parametrize(
    ("kernel", "clue"),
    [
        (lambda x: x.toarray() * 2, "the storage rule promised csr"),
        (lambda x: x * 3, "disagrees"),
        (lambda x: csr_array((x.data * 2, x.indices, x.indptr), shape=x.shape), "a view"),
        (lambda x: x * (2 if x.indices.dtype == np.int32 else 0), "64-bit indices"),
    ],
)
def test_a_faulty_sparse_kernel_is_caught_from_a_dense_input(double, kernel, clue):
    keep_sparse(double)
    double.fcompute_ex(kernel, name="faulty", stypes=["csr"])
    message = failure(double, X)
    assert "'faulty'" in message and clue in message


def test_a_sparse_kernel_of_a_function_that_moves_zero_is_caught():
    @osw.operator
    def cosine(x: Tensor) -> Tensor:
        return np.cos(x)

    keep_sparse(cosine)

    @cosine.fcompute_ex(stypes=["csr"])
    def stored_only(x):
        return csr_array((np.cos(x.data), x.indices, x.indptr), shape=x.shape, copy=True)

    assert "stored_only" in failure(cosine, X)


def test_a_promise_of_fcompute_ex_without_a_kernel_is_caught(double):
    keep_sparse(double)
    double.fcompute_ex(lambda x: x, stypes=["row_sparse"])
    assert "the storage rule promises FComputeEx for (csr)" in failure(double, X)


def test_a_storage_rule_that_forgets_a_case_is_caught(double):
    double.infer_storage(lambda query: DispatchMode.FCOMPUTE if query.all_dense else None)
    assert "the storage rule raised DispatchError" in failure(double, X)


@pytest.mark.parametrize("spec", [Spec((5, 4), "float32"), Spec((4, 5), "float64")])
def test_a_wrong_shape_rule_is_caught(double, spec):
    double.infer_shape(lambda x: spec)
    assert "the shape rule gives" in failure(double, X)


def test_a_wrong_update_in_place_is_caught():
    @osw.operator(mutates=("weight",), num_outputs=0)
    def step(weight: Tensor, grad: Tensor, *, lr: osw.Runtime[float]) -> None:
        weight -= lr * grad

    step.fcompute(lambda weight, grad, *, lr: np.add(weight, lr * grad, out=weight), name="uphill")
    message = failure(step, X, X, lr=0.5)
    assert "uphill" in message and "input 'weight' differs" in message


def test_the_wrong_one_of_several_outputs_is_named():
    @osw.operator(num_outputs=2)
    def both(x: Tensor):
        return np.sin(x), np.cos(x)

    both.fcompute(lambda x: (np.sin(x), np.sin(x)), name="twice")
    assert "output 1 differs" in failure(both, X)


@pytest.mark.parametrize("x", [X, X * 1e-3, normal(30, 40), csr_array(X), np.float32(1.5)])
@pytest.mark.parametrize("factor", [2.01, 0.0, np.nan])
def test_a_wrong_gradient_is_caught(double, x, factor):
    double.gradient(lambda dy, y, x: (dy * factor,))
    assert "the gradient of input 'x' is wrong" in failure(double, x)


def test_a_gradient_that_is_wrong_in_one_element_of_many_is_caught(double):
    factors = np.full((30, 40), 2.0)
    factors[17, 23] = 3
    double.gradient(lambda dy, y, x: (dy * factors,))
    assert "the gradient" in failure(double, normal(30, 40))


def test_a_gradient_that_ignores_dy_is_caught(double):
    double.gradient(lambda dy, y, x: (np.full(x.shape, 2.0),))
    assert "the gradient" in failure(double, X)


def test_a_gradient_that_is_wrong_when_alone_is_caught():
    @osw.operator
    def plus(a: Tensor, b: Tensor) -> Tensor:
        return a + b

    plus.gradient(lambda dy, y, a, b, *, wanted: (dy, dy * wanted[0]))
    assert "input 'b', when no other is wanted" in failure(plus, X, X)


def test_a_compiled_result_that_differs_is_caught(double):
    def run(array, out):
        np.multiply(array, 2, out=out)

    def bind(array, out):
        return lambda: np.multiply(array, 3, out=out)

    double.fcompute(lambda x: osw.Prepared(run, bind=bind), prepared=True)
    assert "the compiled call" in failure(double, X)


def test_samples_are_run_in_float64_too(double):
    double.fcompute(lambda x: x.astype(np.float32) * 2, name="narrow")
    double.add_samples(Sample((3, 4)))
    assert "in double(float64[3, 4])" in failure(double)


def test_an_operator_without_inputs_or_samples_is_an_error_and_no_pass(double):
    with pytest.raises(osw.OpswitchError, match="no samples.*double.add_samples"):
        check_op(double)


def test_an_invalid_call_raises_the_operators_own_error():
    with pytest.raises(ValueError, match="cast_storage: .*stype.* must be"):
        check_op(ops.cast_storage, X, stype="coo")
    with pytest.raises(ValueError, match="elemwise_add: 'rhs' must have shape"):
        check_op(ops.elemwise_add, X, X.T)
    with pytest.raises(ValueError, match="tolerance must be"):
        check_op(ops.cast_storage, X, stype=StorageType.CSR, tolerance=-1)


def test_a_gradient_that_cannot_be_traced(double):
    double.gradient(lambda dy, y, x: (2 * np.asarray(dy),))
    check_op(double, X)
    double.gradient(lambda dy, y, x: (2 * dy + 0 * float(dy.sum()),), replace=True)
    message = failure(double, X)
    assert "the gradient, inside opswitch.compile," in message and "test_check_op.py" in message


def test_a_rule_written_by_hand_for_a_derived_operator():
    cube = osw.operator(lambda x: x**3, name="cube", derive=True)
    check_op(cube, X)
    cube.gradient(lambda dy, y, x: (dy * x**2,))
    assert "the gradient of input 'x' is wrong" in failure(cube, X)
