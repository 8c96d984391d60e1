import gc
import pickle
import queue
import weakref

import numpy as np
import pytest
from scipy.sparse import coo_array

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, stored_as


def test_a_value_used_twice_sums_its_gradients():
    x, dy = normal(3, 4), normal(3, 4, seed=1)
    y, pullback = osw.vjp(lambda x: (ops.sin(x), ops.exp(x), x), x)
    assert_close(y[0], np.sin(x))
    assert_close(pullback((dy, dy, dy))[0], dy * (np.cos(x) + np.exp(x) + 1))


def test_a_pullback_can_be_called_again():
    x = normal(5)
    _, pullback = osw.vjp(ops.square, x)
    for scale in (1, 3):
        assert_close(pullback(np.full(5, scale, np.float32))[0], 2 * scale * x)


def test_an_unused_argument_gets_zeros_of_its_own_storage_type():
    unused = [stored_as(normal(3, 2), stype) for stype in ("default", "csr", "row_sparse")]
    _, pullback = osw.vjp(lambda x, *rest: ops.exp(x), normal(2), *unused)
    for gradient, argument in zip(pullback(normal(2))[1:], unused, strict=True):
        assert (osw.stype(gradient), gradient.dtype) == (osw.stype(argument), np.float32)
        assert_close(gradient, np.zeros((3, 2)))


def test_integer_arrays_and_other_objects_pass_through_and_get_none():
    labels = np.arange(3)

    def fn(x, given, name, *, scale):
        assert (given is labels, name, scale) == (True, "exp", 2)
        return osw.invoke(name, x)

    _, pullback = osw.vjp(fn, normal(3), labels, "exp", scale=2)
    assert pullback(normal(3))[1:] == (None, None)


def test_nested_arguments_and_results_keep_their_structure():
    a, b = normal(2), normal(3)
    y, pullback = osw.vjp(lambda p: {"u": ops.exp(p["a"]), "v": [p["b"][0]]}, {"a": a, "b": (b,)})
    assert y["v"][0] is b
    (gradient,) = pullback({"v": [None], "u": np.ones(2)})
    assert_close(gradient["a"], np.exp(a))
    assert gradient["a"].dtype == np.float32
    assert_close(gradient["b"][0], np.zeros(3))


@pytest.mark.parametrize(
    ("dy", "message"),
    [
        ((np.ones(4), None), r"'dy\[0\]' must have the shape of the result, \(3,\), got \(4,\)"),
        (np.ones(3), "must be a tuple of 2"),
        (None, "got None"),
        (("a", None), "expected an array"),
        ((np.ones(3, complex), None), "real dtype"),
    ],
)
def test_a_dy_that_is_unlike_the_result_is_refused(dy, message):
    _, pullback = osw.vjp(lambda x: (ops.exp(x), x), normal(3))
    with pytest.raises(osw.OpswitchError, match=message):
        pullback(dy)


def test_an_operator_without_a_gradient_is_named_with_the_way_to_add_one():
    @osw.operator
    def shrink(x: osw.Tensor, *, level: float = 0.5) -> osw.Tensor:
        return x - level

    _, pullback = osw.vjp(lambda x: (ops.exp(x), shrink(x)), normal(3))
    assert_close(pullback((np.ones(3), None))[0], np.exp(normal(3)))
    with pytest.raises(osw.OpswitchError, match=r"(?s)shrink: .*@shrink.gradient.*x, \*, level"):
        pullback((None, np.ones(3)))


def test_a_gradient_gets_defaults_zeros_for_unused_outputs_and_what_is_wanted():
    seen = {}

    @osw.operator(num_outputs=2)
    def both(a: osw.Tensor, b: osw.Tensor, c: osw.Tensor | None = None, *, k: int = 2):
        return a * k, b * k

    @both.gradient
    def both_gradient(dy, y, a, b, c, *, k, wanted):
        seen.update(dy=dy, c=c, k=k, wanted=wanted)
        return dy[0] * k, None, None

    _, pullback = osw.vjp(lambda a: both(a, [1.0, 2.0])[0], normal(2))
    assert_close(pullback(np.ones(2))[0], np.full(2, 2.0))
    assert not seen.pop("dy")[1].any()
    assert seen == {"c": None, "k": 2, "wanted": (True, False, False)}


@pytest.mark.parametrize(
    ("results", "message"), [((np.ones(2),), "must have its shape"), ((), "a tuple of 1")]
)
def test_a_faulty_gradient_is_blamed(results, message):
    @osw.operator
    def faulty(x: osw.Tensor) -> osw.Tensor:
        return x + 1

    faulty.gradient(lambda dy, y, x: results)
    with pytest.raises(osw.OpswitchError, match=f"faulty: .*{message}"):
        osw.vjp(faulty, normal(3))[1](normal(3))


@pytest.mark.parametrize("changed", ["input", "view", "result"])
def test_a_change_in_place_before_the_pullback_is_an_error(changed):
    x = normal(4)
    y, pullback = osw.vjp(ops.exp, x)
    target = {"input": x, "view": x[1:3], "result": y}[changed]
    ops.negative(target, out=target)
    with pytest.raises(osw.OpswitchError, match="exp: .* changed in place by negative"):
        pullback(normal(4))


def test_a_change_to_a_neighbouring_column_is_no_error():
    matrix = normal(4, 2)
    y, pullback = osw.vjp(ops.exp, matrix[:, 0])
    ops.negative(matrix[:, 1], out=matrix[:, 1])
    assert_close(pullback(np.ones(4))[0], y)


def test_writing_a_differentiated_value_in_place_is_refused():
    out = np.zeros(3, np.float32)
    with pytest.raises(osw.OpswitchError, match="out="):
        osw.vjp(lambda x: ops.exp(x, out=out), normal(3))
    assert not out.any()


def test_a_value_that_escapes_the_function_is_real_or_refused():
    kept, hidden = [], queue.SimpleQueue()
    osw.vjp(lambda x: kept.append(x) or hidden.put(-x), x := normal(3))
    assert kept[0] is x
    with pytest.raises(osw.OpswitchError, match="after the function"):
        ops.exp(hidden.get())


def test_gradients_share_memory_with_neither_dy_nor_each_other():
    dy = normal(2, 3)
    first, second = osw.vjp(lambda a, b: (a, b), normal(2, 3), normal(2, 3))[1]((dy, dy))
    first += 1
    second += 2
    assert_close(dy, normal(2, 3))
    assert_close(second - first, np.ones((2, 3)))


def test_dropping_the_pullback_frees_the_tape_without_the_collector():
    made = []

    @osw.operator
    def noted(x: osw.Tensor) -> osw.Tensor:
        made.append(weakref.ref(result := x + 1))
        return result

    noted.infer_shape(lambda x: x)
    noted.gradient(lambda dy, y, x: (dy,))
    gc.disable()
    try:
        _, pullback = osw.vjp(lambda x: ops.exp(noted(x)), normal(3))
        pullback(normal(3))
        assert made[0]() is not None
        del pullback
        assert made[0]() is None
    finally:
        gc.enable()


def two_terms(a, b, c=None):
    return ops.exp(a if c is None else b)


def test_value_and_grad_picks_arguments_as_jax_does():
    a, b = np.array(0.5), np.array(2.0)
    assert osw.value_and_grad(two_terms)(a, b) == pytest.approx((np.exp(0.5), np.exp(0.5)))
    value, gradients = osw.value_and_grad(two_terms, argnums=(-1, 0))(0.5, b, c="b")
    assert gradients == (value, 0)


def test_value_and_grad_returns_auxiliary_results_as_plain_arrays():
    fn = osw.value_and_grad(lambda x: (ops.square(x), {"half": ops.sqrt(x)}), has_aux=True)
    (value, aux), gradient = fn(np.array(4.0))
    assert (value, aux, gradient) == (16, {"half": 2}, 8)


def test_value_and_grad_can_be_pickled():
    fn = pickle.loads(pickle.dumps(osw.value_and_grad(two_terms)))
    assert fn(0.0, None) == (1, 1)


@pytest.mark.parametrize(
    ("argnums", "argument", "message"),
    [
        (0, np.ones(3), r"must return a scalar.*float64\[3\]"),
        (0, np.array(1), "must hold float arrays"),
        (1, np.array(1.0), "argnums must name distinct arguments among the 1"),
        ((0, -1), np.array(1.0), "distinct"),
        (0.5, np.array(1.0), "must be an integer"),
    ],
)
def test_value_and_grad_refuses_what_it_cannot_differentiate(argnums, argument, message):
    with pytest.raises(osw.OpswitchError, match=message):
        osw.value_and_grad(ops.exp, argnums)(argument)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "dia"])
def test_sparse_integers_of_any_format_can_be_an_argument(form):
    indices = coo_array([[2, 0], [2, 1]]).asformat(form)
    y, pullback = osw.vjp(ops.take, normal(3), indices)
    da, dindices = pullback(np.ones_like(y))
    assert (da.tolist(), dindices) == ([1, 1, 2], None)


def test_a_csr_exponent_broadcasts_over_any_rank():
    x, exponent = np.abs(normal(2, 3, 4)) + 1, np.float32([[2], [0], [3]])
    with osw.config(fallback="ignore"):
        y, pullback = osw.vjp(ops.broadcast_power, x, stored_as(exponent, "csr"))
        assert_close(pullback(np.ones_like(y))[0], exponent * x ** (exponent - 1))


def test_a_differentiated_value_is_refused_as_an_attribute():
    with pytest.raises(osw.OpswitchError, match="attribute 'scalar' must not be a value"):
        osw.vjp(lambda s: ops.mul_scalar(normal(3), scalar=s), np.array(2.0))


def test_a_float16_operand_beside_a_csr_one_gets_its_gradient():
    rows, matrix = stored_as(np.ones((2, 2), np.float16), "row_sparse"), stored_as(np.eye(2), "csr")
    with osw.config(fallback="ignore"):
        gradient, _ = osw.vjp(ops.elemwise_mul, rows, matrix)[1](np.ones((2, 2)))
    assert gradient.dtype == np.float16
    assert_close(gradient, np.eye(2))
