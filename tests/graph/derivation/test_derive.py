"""The rules that follow from the body of a `derive=True` operator."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import DispatchMode, Runtime, Spec, ops
from opswitch.testing import check_op
from tests.graph.tracing.promise import assert_same, cases, function_of
from tests.support import assert_close, normal, one_graph, run_python, stored_as

X = normal(4, 4) * (normal(4, 4, seed=1) > 0) * np.array([[1], [0], [1], [1]], np.float32)
CSR, OTHER = csr_array(X), csr_array(X.T)


def derived(source, parameters="x"):
    body = function_of(parameters, source, ops=ops, Runtime=Runtime)
    return osw.operator(body, derive=True), body


def gradient_of(fn):
    return lambda x: osw.value_and_grad(lambda x: fn(x).sum())(x)[1]


@pytest.mark.parametrize("stype", ["csr", "row_sparse"])
@pytest.mark.parametrize(
    "source",
    cases("""
    x / (1 + np.exp(-x)) | np.where(x > 0, x, 0.1 * x) | x > 0 | ops.relu(x) * 2 | x / x.shape[0]
    y = x * 2; y[y < 0] = 0; y | np.round(x, 1) | np.nan_to_num(x) * np.sinc(x)
    """),
)
def test_a_body_that_keeps_zero_works_on_the_stored_values(source, stype):
    (op, body), x = derived(source), stored_as(X, stype)
    assert osw.resolve(op, x).mode is DispatchMode.FCOMPUTE_EX
    with osw.config(fallback="error"):
        result = op(x)
    assert type(result) is type(x)
    assert_same(osw.to_dense(result), body(X))


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("np.cos(x)", "does not keep zero at zero"),
        ("np.full_like(x, -np.inf)", "does not keep zero at zero"),
        ("np.where(x > 0, x, np.full_like(x, np.nan))", "does not keep zero at zero"),
        ("x >= 0", "does not keep zero at zero"),
        ("x - x.mean()", "does not keep zero at zero"),
        ("x + np.arange(4.0)", "does not keep zero at zero"),
        ("np.exp(x).sum(1)", "does not keep zero at zero"),
        ("np.maximum(np.full_like(x, -np.inf), x) @ x", "needs all the elements"),
        ("np.concatenate([x[1:], x])", "needs all the elements"),
        ("x.astype(np.float16)", "float16"),
    ],
)
def test_any_other_body_falls_back_and_says_why(source, reason):
    op, body = derived(source)
    decision = osw.resolve(op, CSR)
    assert decision.mode is DispatchMode.FALLBACK and reason in str(decision)
    assert_same(op(CSR), body(X))


def test_the_storage_rule_depends_on_the_attributes():
    op, _ = derived("x + c", "x, *, c: float = 1.0")
    modes = [osw.resolve(op, CSR, c=c).mode.value for c in (0.0, 1.0, 0.0)]
    assert modes == ["FComputeEx", "Fallback", "FComputeEx"]


@pytest.mark.parametrize(
    "source", cases("x + c | x / (1 - c) * (1 / (1 - c)) | x * c if c < 1 else x - x.mean()")
)
def test_a_runtime_attribute_gives_the_answer_for_each_value(source):
    op, body = derived(source, "x, *, c: Runtime[float]")
    for c in (0.0, 0.5, 2.0):
        assert_close(op(CSR, c=c), body(X, c=c))
        assert_close(gradient_of(lambda x, c=c: op(x, c=c))(X), osw.vjp(body, X, c=c)[1](X**0)[0])


@pytest.mark.sweep
@pytest.mark.parametrize("other", [OTHER, X.T], ids=["csr", "dense"])
@pytest.mark.parametrize(
    "source", ["x * y, x - y", "x / (y + 9), x * np.exp(y)", "x @ y, y.sum(0)"]
)
def test_several_inputs_and_outputs(source, other):
    op, body = derived(source, "x, y")
    check_op(op, X, X.T.copy())
    assert_same(tuple(map(osw.to_dense, op(CSR, other))), body(X, X.T))


def test_the_number_of_outputs_may_depend_on_an_attribute():
    op, body = derived("tuple(np.split(x * 2, parts))", "x, *, parts: int")
    fast = one_graph(lambda x, parts: op(x, parts=parts))
    for parts in (2, 4, 1, 2):
        assert_same([op(X, parts=parts), fast(X, parts)], [body(X, parts=parts)] * 2)


def test_a_body_that_returns_a_tuple_only_sometimes_is_refused():
    op, _ = derived("(x * 2, x * 3) if both else x * 2", "x, *, both: bool")
    assert len(op(X, both=True)) == 2
    with pytest.raises(osw.OpswitchError, match="a tuple for every call"):
        op(X, both=False)


def test_the_shapes_follow_without_running_the_body():
    op, _ = derived("x.sum(0)[::2].astype('f8')")
    plan = one_graph(lambda x: op(x)).plan(Spec((10**6, 10**6), "float32"))
    assert str(plan.steps[-1].outputs[0]) == "float64[500000]"


def test_gradients_to_the_third_order():
    third = gradient_of(gradient_of(gradient_of(derived("x**4")[0])))
    assert_same([third(X), one_graph(third)(X)], [24 * X] * 2)


def test_the_gradient_reads_the_arrays_that_the_body_reads_now():
    weight = np.ones(4, np.float32)
    slope = gradient_of(osw.operator(lambda x: x * weight, name="weighted", derive=True))
    slope(X)
    weight[:] = 3
    assert_same(slope(X), np.full_like(X, 3))


def test_what_is_written_by_hand_wins():
    op, _ = derived("x * 2")
    op(X), op(CSR), gradient_of(op)(X)
    op.gradient(lambda dy, y, x: (dy * 7,))
    op.fcompute(lambda x: x * 3)
    op.fcompute_ex(lambda x: x * 5, stypes=["csr"])
    assert_same([op(X), one_graph(lambda x: op(x))(X), op(CSR)], [X * 3, X * 3, CSR * 5])
    assert_same(one_graph(gradient_of(op))(X), np.full_like(X, 7))
    op.infer_storage(lambda query: DispatchMode.FCOMPUTE)
    assert osw.resolve(op, CSR).mode is DispatchMode.FALLBACK


def test_a_shape_rule_written_by_hand_may_give_several_outputs():
    op, body = derived("x * 2, x * 3")
    op.infer_shape(lambda x: (x, x))
    assert_same(op(X), body(X))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: x if x.sum() > 0 else x[1:], "branches on a traced value"),
        (lambda x: x[x > 0], "depends on values"),
        (lambda x: x.__iadd__(1), "mutates="),
        (lambda x: x * np.random.rand(), "it calls rand"),
        (lambda x: {"y": -x}, "must return arrays"),
    ],
)
def test_a_body_that_cannot_be_traced_is_refused_at_its_line(body, message):
    op, line = osw.operator(body, name="odd", derive=True), body.__code__.co_firstlineno
    with pytest.raises(osw.OpswitchError, match=f"(?s)^odd: .*{message}.*test_derive.py:{line}: "):
        op(X.copy())


def test_an_operator_from_a_script_takes_its_rules_to_another_process(tmp_path):
    path = str(tmp_path / "operator")
    run_python(f"""
        import cloudpickle, numpy as np, opswitch as osw
        @osw.operator(derive=True)
        def pair(x, *, gain: float = 2.0):
            return x * gain, np.tanh(x)
        pair(np.ones(2))
        with open({path!r}, "wb") as file:
            cloudpickle.dump(pair, file)
    """)
    received = run_python(f"""
        import pickle, numpy as np, opswitch as osw, scipy.sparse
        with open({path!r}, "rb") as file:
            pair = pickle.load(file)
        x = np.zeros((1, 1))
        print(osw.resolve(pair, scipy.sparse.csr_array(x)).mode.value)
        print(osw.vjp(pair, x)[1]((x + 1, x + 1))[0].item())
    """)
    assert received.stdout.split() == ["FComputeEx", "3.0"]


def test_a_body_sees_the_real_type_of_an_attribute():
    op, _ = derived("x * (2 if type(n) is int else 3)", "x, *, n")
    assert_same(one_graph(lambda x: [op(x, n=1), op(x, n=1.0)])(X), [2 * X, 3 * X])
    assert_same(gradient_of(lambda x: op(x, n=1))(X), np.full_like(X, 2))
