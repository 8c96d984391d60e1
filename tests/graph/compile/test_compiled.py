import gc
import json
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import Spec, Tensor, ops
from opswitch.graph.tracing.function import MAX_SIGNATURES
from opswitch.graph.tracing.tracer import labelled
from tests.support import BACKENDS, assert_close, normal, one_graph

W = osw.constant(normal(16, 16, 3, 3) / 12)
X = normal(2, 16, 6, 6)


def residual(x):
    for _ in range(4):
        y = ops.relu(ops.convolution(x, W, pad=1))
        x = ops.relu(ops.convolution(y, W, pad=1) + x)
    return ops.flatten(x)


def test_it_traces_once_per_signature_whatever_the_layout_or_settings():
    fast = one_graph(residual)
    for x in (X, X + 1, np.asfortranarray(X), X[:, ::-1], X.astype(">f4")):
        assert_close(fast(x), residual(x))
    with osw.config(conv_opt=False, llvm=False):
        assert len(fast.plan(X).steps) == 21
    assert len(fast.plan(Spec(X.shape, "float32")).steps) == 9
    assert fast.trace_count == 1
    fast(X[:1])
    assert fast.trace_count == 2


def test_the_signatures_kept_are_bounded():
    fast = one_graph(lambda x: x + np.arange(len(x)))
    for length in (*range(MAX_SIGNATURES + 1), 0):
        fast(np.ones(length))
    assert fast.trace_count == MAX_SIGNATURES + 2


@pytest.mark.onednn
def test_a_change_of_settings_or_kernels_takes_effect_on_the_next_call():
    fast = one_graph(lambda x: ops.convolution(x, W))

    def backend():
        with osw.record() as calls:
            fast(X)
        assert calls == [step.decision for step in fast.plan(X).steps]
        return calls[0].backend

    assert backend() == "onednn"
    osw.set_config(onednn=False)
    assert backend() == "numpy"
    ops.convolution.fcompute(lambda *_, **__: np.zeros((2, 16, 4, 4), "f4"), backend="mine")
    assert backend() == "mine"


def test_a_config_block_inside_the_function_covers_its_calls_alone():
    def partly_plain(x):
        with osw.config(prefer="numpy"):
            y = ops.convolution(x, W)
        return ops.convolution(y, W)

    inside, outside = one_graph(partly_plain).plan(X).steps
    assert inside.decision.backend == "numpy"
    assert outside.decision.backend == osw.resolve("Convolution", X, W).backend


def test_constants_are_folded_and_dead_nodes_dropped():
    def wasteful(x):
        ops.exp(x)
        return x * ops.sqrt(ops.abs(fixed))

    fixed, fast = osw.constant(X), one_graph(wasteful)
    assert [step.ops for step in fast.plan(X).steps] == [("elemwise_mul",)]
    assert_close(fast(X), X * np.sqrt(abs(X)))


def test_a_buffer_that_the_function_refills_is_copied_each_time():
    def refilling(x):
        buffer = np.zeros(2)
        for value in (1, 10):
            buffer[:] = value
            x = x + buffer
        return x

    assert one_graph(refilling)(np.zeros(2)).tolist() == [11, 11]


def test_pythons_operators_work_on_traced_values():
    matrix, row, sparse = normal(3, 3), normal(3), csr_array(np.eye(3, dtype="f4"))

    def arithmetic(x):
        y = (2 * x + 1 - row) / 3 - (1 - x) * x + row / (x * x + 1) + 2 / (x * x + 2)
        return -(matrix @ y @ matrix), sparse @ x @ sparse, row @ (x @ row), x * np.float32(2)

    for got, wanted in zip(one_graph(arithmetic)(matrix), arithmetic(matrix), strict=True):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted)


def test_no_traced_value_escapes():
    kept = []
    with osw.config(prefer="numpy"):
        osw.compile(lambda x: kept.append(-x) or -x)(X)
    assert type(kept[0]) is np.ndarray


@pytest.mark.parametrize("settings", BACKENDS)
def test_results_are_never_overwritten_by_a_later_call(settings):
    osw.operator(lambda x: x, name="undeclared_view")

    def several(x):
        y = ops.convolution(x, W)
        view = ops.transpose(ops.convolution(y, W), axes=(0, 2, 3, 1))
        return y, view, ops.undeclared_view(ops.tanh(y)), ops.exp(W)

    fast = one_graph(several)
    with osw.config(**settings):
        first = fast(X)
        for result in fast(X + 1):
            result[...] = 0
        for got, wanted in zip((*first, *fast(X)), several(X) * 2, strict=True):
            assert_close(got, wanted)


@pytest.mark.onednn
def test_intermediates_share_memory():
    plan = one_graph(residual).plan(X)
    assert plan.arena_bytes == plan.live_bytes == 2 * X.nbytes


def test_one_function_serves_several_threads():
    fast, batches = one_graph(residual), [X * scale for scale in range(24)]
    with ThreadPoolExecutor(6) as pool:
        for got, x in zip(pool.map(fast, batches), batches, strict=True):
            np.testing.assert_array_equal(got, fast(x))


def test_a_float_argument_feeds_a_runtime_attribute_without_a_new_trace():
    def step(weight, gradient, lr):
        before = weight * 1
        ops.sgd_update(weight, gradient, lr=lr)
        return before, weight * 1

    fast, weight = one_graph(step), np.ones(2)
    seen = [[part[0] for part in fast(weight, np.ones(2), lr)] for lr in (0.25, 0.5)]
    assert seen == [[1, 0.75], [0.75, 0.25]]
    assert (fast.trace_count, weight[0]) == (1, 0.25)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, s: x * s,
        lambda x, s: x + np.exp(s),
        lambda x, s: ops.clip(x, a_min=-s, a_max=s),
        lambda x, s: x * 2 if s > 0.3 else x * 3,
    ],
)
def test_any_other_use_of_a_float_argument_traces_again(use):
    fast = one_graph(use)
    for scalar in (0.25, 0.5, 0.25):
        assert_close(fast(X, scalar), use(X, scalar))


def test_nested_arguments_keywords_and_results_keep_their_structure():
    fast = one_graph(lambda p, x, *, n=1: {"y": [p["a"] + x * n], "n": n, "x": x})
    result = fast({"a": X}, x=X, n=2)
    assert (list(result), result["n"], result["x"] is X) == (["y", "n", "x"], 2, True)
    assert_close(result["y"][0], 3 * X)
    with pytest.raises(TypeError, match="missing 1 required positional argument: 'x'"):
        fast({"a": X})


def test_users_operators_sparse_inputs_and_out_work_inside():
    @osw.operator(num_outputs=2)
    def halves(x: Tensor):
        return x[::2].copy(), x[1::2].T.copy().T

    def mixed(sparse, total):
        top, bottom = halves(ops.dot(ops.square(sparse), normal(4, 3)))
        ops.elemwise_mul(top, bottom, out=total, req="add")
        return ops.sqrt(sparse)

    sparse, totals = csr_array(np.eye(4, dtype="f4") * 4), np.ones((2, 2, 3), "f4")
    with osw.config(fallback="error"):
        root = one_graph(mixed)(sparse, totals[0])
    assert osw.stype(root) == "csr"
    assert_close(root, mixed(sparse, totals[1]))
    assert_close(*totals)


def test_a_shape_that_depends_on_values_is_an_error_and_not_a_wrong_answer():
    positives = osw.operator(lambda x: x[x > 0], name="positives")
    with pytest.raises(osw.OpswitchError, match="must follow from the inputs' shapes"):
        one_graph(lambda x: ops.exp(positives(x)))(np.ones(3))


def test_a_body_that_fails_on_zeros_is_told_to_add_a_shape_rule():
    @osw.operator
    def inverse(x: Tensor) -> Tensor:
        return np.linalg.inv(x)

    with pytest.raises(np.linalg.LinAlgError, match="@inverse.infer_shape"):
        one_graph(inverse)(np.eye(2))
    inverse.infer_shape(lambda x: x)
    assert_close(one_graph(inverse)(2 * np.eye(2)), np.eye(2) / 2)


def test_a_compiled_function_inlines_into_another_and_pickles():
    inner = pickle.loads(pickle.dumps(one_graph(residual)))
    outer = one_graph(lambda x: -inner(x))
    assert len(outer.plan(X).steps) == 10
    assert_close(outer(X), -residual(X))


def test_a_graph_thousands_of_nodes_deep_runs():
    def deep(x):
        for _ in range(5000):
            x = x + 1
        return x

    assert one_graph(deep)(np.zeros(1)).item() == 5000


def test_dropping_a_function_frees_its_copies_without_the_collector():
    weight = normal(16, 16, 3, 3)
    fast = one_graph(lambda x: ops.relu(ops.convolution(x, weight)))
    fast(X)
    (built,) = fast._runner.programs.built.values()
    (copy,) = map(weakref.ref, built.program.schedule.graph.constants.values())
    gc.disable()
    try:
        del fast, built
        assert copy() is None
    finally:
        gc.enable()


HOSTILE = '<b>"a" &amp; \\N\n}'


@pytest.fixture
def hostile_plan():
    def named(x):
        with labelled(name=HOSTILE):
            y = ops.convolution(x, W)
        return y, ops.relu(y)

    return one_graph(named).plan(X)


def test_a_plan_shows_each_decision_and_why_a_chain_stopped(hostile_plan):
    heading, *rows, summary = str(hostile_plan).splitlines()
    assert heading.split() == ["#", "operators", "mode", "backend", "output", "source"]
    first, second = " ".join(" ".join(rows[:-2]).split()), rows[-2]
    for part in ("Convolution", "float32[2, 16, 4, 4]", "2.0 KiB", "is an output of the graph"):
        assert part in first
    assert "relu" in second and summary.startswith("2 steps")


def test_names_stay_text_in_html_dot_and_json(hostile_plan):
    assert "<b>" not in hostile_plan._repr_html_()
    assert json.loads(json.dumps(hostile_plan.to_dict()))["steps"][0]["name"] == HOSTILE
    dot = hostile_plan.to_dot()
    assert r'label="<b>\"a\" &amp;amp; \\N\\n}\nConvolution' in dot
    assert "argument0 -> step0" in dot and "step0 -> step1" in dot
