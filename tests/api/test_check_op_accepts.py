"""`check_op` raises no false alarm. Each test plants a fault afterwards, to show that it looked."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import DispatchMode, Tensor, ops
from opswitch.registry import table
from opswitch.testing import check_op
from tests import sweeps
from tests.support import normal, stored_as

X = normal(4, 5)
TIES = np.array([[0, 1, 1, 1, -1], [0.5, 0, 0, -0.5, 2]], np.float32)

BUILT_IN = [op.name for op in table.definitions() if op.body.__module__.startswith("opswitch.")]


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("name", BUILT_IN)
def test_every_built_in_passes_from_its_own_samples(name):
    samples = table.find(name).samples
    assert samples
    if sweeps.is_full:
        check_op(name)
    else:
        (chosen,) = sweeps.sample(samples, 1, name)
        check_op(name, *chosen.arrays(np.random.default_rng(0)), attrs=chosen.attrs)


def passes_until_broken(op, /, *inputs, **keywords):
    check_op(op, *inputs, **keywords)
    op.fcompute(lambda *_, **__: 1 / 0, name="planted")
    with pytest.raises(AssertionError, match="planted"):
        check_op(op, *inputs, **keywords)


@pytest.mark.parametrize(
    "x",
    [
        np.arange(6).reshape(2, 3),
        X > 0,
        X.astype(np.float16),
        X.astype(np.complex64),
        X.astype(">f4"),
        np.float32(2),
        np.empty((0, 3), np.float32),
        np.array([np.nan, np.inf, -np.inf, 0]),
        np.broadcast_to(X[0], (3, 5)),
        [1.0, 2.0],
        csr_array(X),
        csr_array((3, 4)),
        osw.RowSparse(X, [5, 1, 1, 0], (7, 5)),
    ],
    ids=lambda x: f"{type(x).__name__} {getattr(x, 'dtype', '')}",
)
def test_any_kind_of_input(x):
    @osw.operator
    def squared(x: Tensor) -> Tensor:
        return x * x

    if getattr(x, "dtype", None) != np.complex64:
        squared.gradient(lambda dy, y, x: (ops.elemwise_mul(dy, ops.mul_scalar(x, scalar=2)),))
    check_op(squared, x)
    squared.infer_shape(lambda x: osw.Spec((9, 9), x.dtype))
    with pytest.raises(AssertionError, match="shape rule"):
        check_op(squared, x)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        ("relu", {}),
        ("abs", {}),
        ("sign", {}),
        ("floor", {}),
        ("sqrt", {}),
        ("cbrt", {}),
        ("log", {}),
        ("reciprocal", {}),
        ("max", {"axis": 1}),
        ("clip", {"a_min": -0.5, "a_max": 1}),
    ],
)
def test_kinks_jumps_ties_and_poles(name, attributes):
    passes_until_broken(table.find(name).operator, TIES, **attributes)


def test_a_subgradient_at_a_tie_that_no_single_step_shows():
    @osw.operator
    def middle(x: Tensor) -> Tensor:
        return np.sort(x)[1]

    middle.gradient(lambda dy, y, x: (dy * (np.argsort(np.argsort(x)) == 1),))
    passes_until_broken(middle, np.ones(3))


def test_a_body_that_rounds_to_float32():
    @osw.operator
    def narrow(x: Tensor) -> Tensor:
        return np.sin(x.astype(np.float32)).astype(x.dtype)

    narrow.gradient(lambda dy, y, x: (dy * ops.cos(x),))
    passes_until_broken(narrow, X)


def test_integer_and_absent_inputs_and_a_gradient_of_none():
    @osw.operator
    def pick(x: Tensor, rows: Tensor, shift: Tensor | None = None, scale: Tensor | None = None):
        return x[rows] * scale

    def gradient(dy, y, x, rows, shift, scale):
        dx = np.zeros_like(x)
        np.add.at(dx, rows, dy * scale)
        return dx, None, None, None

    pick.gradient(gradient)
    passes_until_broken(pick, X, np.array([3, 0, 3]), scale=normal(5))


def test_updates_in_place_with_runtime_attributes():
    @osw.operator(mutates=("total",))
    def tally(x: Tensor, total: Tensor, *, rate: osw.Runtime[float]) -> Tensor:
        total += rate * x
        return x + total

    total = np.ones_like(X)
    passes_until_broken(tally, X, total, rate=0.5)
    assert (total == 1).all()


def test_a_lazy_update_that_leaves_the_rows_it_is_not_given():
    grad = stored_as(X * [[1], [0], [1], [0]], "row_sparse")
    check_op(ops.sgd_update, X, grad, lr=0.1, wd=0.5)
    ops.sgd_update.fcompute_ex(lambda *_, **__: None, name="idle", stypes=["default", "row_sparse"])
    with pytest.raises(AssertionError, match="idle"):
        check_op(ops.sgd_update, X, grad, lr=0.1, wd=0.5)


def test_an_implicit_zero_that_stays_zero():
    sparse, dense = csr_array(TIES), np.full(TIES.shape, np.inf, np.float32)
    check_op(ops.dot, sparse, dense.T)
    passes_until_broken(ops.elemwise_mul, sparse, dense)


def test_several_outputs_of_several_dtypes():
    @osw.operator(num_outputs=lambda attrs, count: count + 1)
    def ranked(*xs: Tensor):
        return *(x * 3 for x in xs), np.argsort(xs[0])

    ranked.gradient(lambda dy, y, *xs: tuple(each * 3 for each in dy[:-1]))
    passes_until_broken(ranked, *[X] * 5)


@pytest.mark.parametrize("body", [lambda x: x[x > 0], lambda x: np.linalg.inv(x)])
def test_a_body_whose_shapes_do_not_show_on_zeros(body):
    passes_until_broken(osw.operator(body, name="needs_values"), normal(4, 4))


def test_a_declared_view():
    @osw.operator(returns_view=True)
    def flip(x: Tensor) -> Tensor:
        return x[::-1]

    passes_until_broken(flip, X)


def test_no_inputs_and_attributes_whose_names_collide():
    @osw.operator
    def filled(*, tolerance: float, op: str) -> Tensor:
        return np.full(len(op), tolerance)

    passes_until_broken(filled, op="abc", attrs={"tolerance": -2.0})


def test_kernels_that_decline_and_rules_that_refuse():
    @osw.operator
    def picky(x: Tensor) -> Tensor:
        return -x

    @picky.infer_storage
    def dense_only(query):
        if not query.all_dense:
            raise ValueError("dense only")
        return DispatchMode.FCOMPUTE

    @picky.fcompute(unless=lambda x: None if x.is_contiguous() else "has gaps")
    def flat(x):
        if x.min() < 0:
            raise osw.Unsupported("negative values")
        return -np.frombuffer(x, x.dtype).reshape(x.shape)

    picky.fcompute(lambda x: 1 / 0, device=osw.Device.GPU)
    check_op(picky, np.abs(X))
    passes_until_broken(picky, X)


def test_a_sum_that_cancels():
    x = normal(1000) * 100
    passes_until_broken(ops.sum, x - x.mean())


def test_the_checks_are_not_recorded_and_spend_no_warning(caplog):
    with osw.config(fallback="error"), osw.record() as calls:
        check_op(ops.exp, csr_array(X))
    assert not calls and not caplog.records
    ops.exp(csr_array(X))
    assert len(caplog.records) == 1
