"""Networks: layers with their epilogues, attention, and no Python between the steps."""

import numpy as np
import pytest
from scipy import special

import opswitch as osw
from opswitch import ops
from opswitch.kernels.onednn import costs
from tests.graph.execution.test_merging import python_calls
from tests.support import assert_close, normal, one_graph

WIDTH = 256
Q, K, V, UP = (normal(WIDTH, WIDTH, seed=seed) / 16 for seed in range(4))
BIAS, X = normal(WIDTH), normal(2, 20, WIDTH)
KEEP = np.arange(20) < np.array([[13], [0]])


def kernels(fn, *inputs):
    compiled = one_graph(fn)
    with np.errstate(all="ignore"):
        assert_close(compiled(*inputs), fn(*inputs), 1e-5)
    steps = compiled.plan(*inputs).steps
    return [step.decision.kernel for step in steps if "view" not in step.memory]


def attend(x, weigh):
    q, k, v = ((x @ w).reshape(*x.shape[:2], 4, -1).swapaxes(1, 2) for w in (Q, K, V))
    return (weigh(q @ k.mT / 8) @ v).swapaxes(1, 2).reshape(x.shape)


def block(x):
    x = x + attend(x, ops.softmax)
    x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    hidden = x @ UP + BIAS
    return x + 0.5 * hidden * (1 + special.erf(hidden / 2**0.5))


def test_a_transformer_block_in_numpy_is_three_products_attention_a_norm_and_a_layer():
    assert kernels(block, X) == [
        *["llvm_dot"] * 3,
        "llvm_attention",
        "llvm_loop",
        "llvm_layer_loop",
    ]


def test_no_python_runs_between_the_steps_of_a_network():
    def tower(depth):
        def run(x):
            for _ in range(depth):
                x = block(x)
            return x

        return one_graph(run)

    assert python_calls(tower(1), X) == python_calls(tower(4), X)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s, keep: ops.softmax(np.where(keep, s, -np.inf)),
        lambda s, keep: ops.softmax(s + (1 - keep.astype("f4")) * np.finfo("f4").min),
        lambda s, keep: np.where(np.isnan(p := ops.softmax(np.where(keep, s, -np.inf))), 0, p),
        lambda s, keep: (
            (e := np.exp(s - s.max(-1, keepdims=True)) * keep) / (e.sum(-1, keepdims=True) + 1e-9)
        ),
    ],
    ids=["NaN", "uniform", "zero", "masked after exp"],
)
def test_a_fully_masked_row_gives_what_its_own_formula_gives(weigh):
    assert "llvm_attention" in kernels(
        lambda x, keep: attend(x, lambda s: weigh(s, keep[:, None, None])), X, KEEP
    )


@pytest.mark.parametrize(
    "weigh",
    [
        lambda s: ops.softmax(s, axis=2),
        lambda s: ops.softmax(s).mT,
        lambda s: ops.softmax(s * 2) * s,
    ],
    ids=["another axis", "transposed", "two values outlive a pass"],
)
def test_what_only_looks_like_attention_stays_apart(weigh):
    assert "llvm_attention" not in kernels(lambda x: attend(x, weigh), X)


def test_a_layers_result_that_is_read_twice_or_changed_meanwhile_takes_no_epilogue():
    def twice(x):
        y = x @ Q
        return np.tanh(y) * 2 @ K @ y.mT

    def changed(x):
        x = x.copy()
        y = x @ Q @ K
        x[:, 0] = 0
        return np.tanh(y) * x

    assert kernels(twice, X).count("llvm_dot") == 2
    assert "llvm_layer_loop" not in kernels(changed, X)


def test_a_users_activation_joins_the_convolution_before_it():
    @osw.operator(derive=True)
    def snake(x: osw.Tensor) -> osw.Tensor:
        return x + np.sin(x) ** 2

    w = normal(32, 16, 3, 3) / 12
    compiled = one_graph(lambda x: snake(ops.convolution(x, w, pad=1) * 0.5))
    (step,) = compiled.plan(x := normal(1, 16, 48, 48)).steps
    assert (step.ops[0], step.ops[-1], step.decision.backend) == ("Convolution", "snake", "llvm")
    assert_close(compiled(x), snake(ops.convolution(x, w, pad=1) * 0.5))


@pytest.mark.onednn
def test_a_plain_convolutional_network_stays_on_onednn_until_its_shape_changes():
    w = normal(32, 32, 3, 3) / 17
    compiled = one_graph(lambda x: ops.relu(ops.convolution(x, w, pad=1)))
    plans = [compiled.plan(osw.Spec((1, 32, n, n), "f4")) for n in (40, 48, 56)]
    assert [plan.steps[0].decision.backend for plan in plans] == ["onednn", "llvm", "llvm"]
    assert {plan.steps[0].decision.mode for plan in plans} == {osw.DispatchMode.FCOMPUTE_EX}


@pytest.mark.onednn
def test_only_the_heavy_layers_of_a_large_convolutional_network_are_generated():
    first, heavy = normal(1024, 4, 1, 1), normal(1024, 1024, 3, 3) / 96

    def network(x):
        return ops.convolution(ops.convolution(x, first), heavy, pad=1)

    def backends(side):
        steps = one_graph(network).plan(osw.Spec((1, 4, side, side), "f4")).steps
        return [step.decision.backend for step in steps]

    assert (backends(7), backends(28)) == (["onednn", "llvm"], ["onednn", "onednn"])


@pytest.mark.onednn
@pytest.mark.parametrize(("largest", "backend"), [(63, "llvm"), (127, "onednn")])
def test_a_large_int8_network_is_generated_only_without_vnni(monkeypatch, largest, backend):
    monkeypatch.setattr(costs, "largest_weight", lambda: largest)
    weight, ones = np.ones((1024, 1024, 3, 3), "i1"), np.ones(1024, "f4")
    layer = one_graph(lambda x: osw.invoke("_int8_Convolution", x, weight, ones, ones, pad=1))
    (step,) = layer.plan(osw.Spec((1, 1024, 7, 7), "u1")).steps
    assert step.decision.backend == backend


def test_results_and_arguments_that_pass_through_the_arena_stay_the_callers_own():
    compiled, x = one_graph(lambda x: (block(x), x[0])), X.copy()
    first, row = compiled(x)
    kept = first.copy()
    compiled(-x)
    np.testing.assert_array_equal(first, kept)
    np.testing.assert_array_equal(x, X)
    assert np.shares_memory(row, x)


def test_a_watched_call_reports_each_step_and_gives_the_same_bits():
    compiled = one_graph(block)
    with osw.record() as calls:
        watched = compiled(X)
    np.testing.assert_array_equal(watched, compiled(X))
    assert [x.kernel for x in calls] == [x.decision.kernel for x in compiled.plan(X).steps]


def test_an_id_out_of_range_is_named():
    compiled = one_graph(lambda ids: block(np.take(osw.ops.relu(Q), ids, 0)))
    with pytest.raises(IndexError, match="index 300 is out of bounds"):
        compiled(np.array([[1, 300, 2]]))


def outlying(seed):
    x = normal(2, 20, WIDTH, seed=seed)
    x[..., 7] *= 100
    return x


def layers(x):
    hidden = np.tanh(
        ops.fully_connected(x, Q / np.abs(outlying(0)).max((0, 1)), flatten=False) + BIAS
    )
    return ops.fully_connected(ops.fully_connected(hidden, K, flatten=False) * 2, V, flatten=False)


def test_int8_gives_each_feature_of_a_sequence_its_own_scale():
    quantized = osw.quantize(layers, map(outlying, range(8)))
    for x in (outlying(9), outlying(10)[:, :11], outlying(11)[:, :5]):
        assert np.linalg.norm(quantized(x) - layers(x)) < 0.08 * np.linalg.norm(layers(x))
    steps = quantized.plan(x).steps
    assert [step.decision.op for step in steps] == ["_loop", "_int8_FullyConnected"] * 3


def test_nan_in_a_generated_quantization_sends_the_call_to_float32():
    quantized, x = osw.quantize(layers, map(outlying, range(2))), outlying(5)
    x[0, 3, 4] = np.nan
    assert_close(quantized(x), layers(x))


@pytest.mark.parametrize(
    ("widths", "value", "weight", "steps"),
    [
        ((1, 1, 2, 2), 0, 1, 1),
        ((0, 1, 0, 1), 0, 1, 2),
        ((1, 1, 1, 1), 3, 1, 2),
        ((1, 1, 1, 1), 0, np.inf, 2),
    ],
)
def test_even_margins_of_zeros_become_the_convolutions_own(widths, value, weight, steps):
    w = normal(4, 3, 3, 3)
    w[0, 0, 0, 0] = weight

    def padded(x):
        x = ops.pad(x, mode="constant", pad_width=(0, 0, 0, 0, *widths), constant_value=value)
        return ops.convolution(x, w, pad=(1, 0))

    assert len(kernels(padded, normal(1, 3, 6, 6))) == steps
