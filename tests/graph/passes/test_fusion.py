from functools import partial

import numpy as np
import pytest

import opswitch as osw
from opswitch import Tensor, ops
from tests.support import BACKENDS, assert_close, normal, one_graph, reference

X, W, C = normal(2, 16, 5, 5), normal(16, 16, 3, 3) / 12, normal(16)
STATISTICS = C, C[::-1], C / 2, C * C + 0.5

ACTIVATIONS = {
    **{
        kind: lambda x, kind=kind: ops.activation(x, act_type=kind)
        for kind in ("relu", "sigmoid", "tanh", "softrelu")
    },
    **{
        kind: lambda x, kind=kind: ops.leaky_relu(x, act_type=kind, slope=0.1)
        for kind in ("leaky", "elu", "selu", "gelu", "rrelu")
    },
    "prelu": lambda x: ops.leaky_relu(x, C, act_type="prelu"),
    "clip": lambda x: ops.clip(x, a_min=-0.5, a_max=1),
    "floor": lambda x: ops.maximum_scalar(x, scalar=0.25),
}


def conv(x):
    return ops.convolution(x, W, C, pad=1)


def norm(x, **attributes):
    return ops.batch_norm(x, *STATISTICS, **attributes)


def steps(fn, *inputs):
    """The plan's steps, after checking that fusing changes neither results nor inputs."""
    inputs = inputs or (X,)
    fast, copies = one_graph(fn), [x.copy() for x in inputs]
    with (
        osw.config(onednn=False, mkl=False, llvm=False, fallback="ignore"),
        np.errstate(all="ignore"),
    ):
        wanted = fn(*[x.copy() for x in inputs])
    for _ in range(2):
        with np.errstate(all="ignore"):
            got = fast(*inputs)
        for pair in zip(got, wanted, strict=True) if type(got) is tuple else [(got, wanted)]:
            assert_close(*pair)
    np.testing.assert_equal(list(inputs), copies)
    return fast.plan(*inputs).steps


@pytest.mark.onednn
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("spatial", [1, 2, 3])
def test_a_whole_chain_is_one_onednn_primitive(activation, spatial):
    x, w = normal(2, 16, *[4] * spatial), normal(16, 16, *[3] * spatial) / 12
    (step,) = steps(lambda x: ACTIVATIONS[activation](x + norm(ops.convolution(x, w, pad=1))), x)
    assert step.ops[:3] == ("Convolution", "BatchNorm", "elemwise_add") and len(step.ops) == 4
    assert step.decision.backend == "onednn"


@pytest.mark.onednn
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_fully_connected_takes_in_batch_norm_and_an_activation(activation):
    w = normal(16, 400) / 20
    (step,) = steps(lambda x: ACTIVATIONS[activation](norm(ops.fully_connected(x, w))))
    assert (len(step.ops), step.decision.backend) == (3, "onednn")


@pytest.mark.sweep(turns=3)
@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf, 1e30])
def test_special_values_come_out_of_fused_steps_as_from_the_reference(
    settings, activation, special
):
    def block(x, addend):
        y = ACTIVATIONS[activation](ops.convolution(x, W[..., :1, :1]) + addend)
        return y, ops.pooling(ACTIVATIONS[activation](conv(y)), kernel=2)

    spoilt = X.copy()
    spoilt[0, 3, 0, 0] = special
    with osw.config(**settings):
        assert len(steps(block, spoilt, X)) == len(steps(block, X, spoilt)) == 3


@pytest.mark.parametrize("settings", BACKENDS)
def test_an_overflow_deep_in_a_graph_is_not_swallowed_by_a_later_relu(settings):
    def exploding(x):
        for _ in range(12):
            x = ops.relu(ops.convolution(x, W * 1e5, pad=1))
        return x

    with osw.config(**settings), np.errstate(all="ignore"):
        assert np.isnan(one_graph(exploding)(X)).all()


def read_twice(x):
    y = conv(x)
    return ops.relu(y), ops.cos(y)


def written_between(x):
    source = x * 1
    y = conv(source)
    ops.negative(source[0], out=source[0])
    return ops.relu(y), source


@pytest.mark.parametrize(
    ("fn", "fused", "why"),
    [
        (read_twice, 1, "read more than once"),
        (lambda x: (y := norm(conv(x)), ops.relu(y)), 2, "is an output of the graph"),
        (lambda x: (y := conv(x)) + y, 1, "read more than once"),
        (lambda x: norm(ops.relu(conv(x))), 2, None),
        (lambda x: norm(conv(x) + x), 2, "it cannot follow elemwise_add"),
        (lambda x: conv(x) + X[0], 1, "the addend is float32[16, 5, 5]"),
        (lambda x: conv(x) + X.astype("f8"), 1, "into float64"),
        (lambda x: ops.batch_norm(conv(x), *[C[:5] ** 2] * 4, axis=2), 1, "layer's channels"),
        (lambda x: ops.batch_norm(conv(x), C, C, C, 0 * C, eps=0), 1, "NaN or huge"),
        (lambda x: ops.activation(conv(x), act_type="softsign"), 1, "no softsign"),
        (lambda x: ops.leaky_relu(x, conv(x), act_type="prelu"), 1, "stops before LeakyReLU"),
        (written_between, 1, "changed in place between them"),
    ],
)
def test_a_chain_stops_where_fusing_would_be_wrong_and_says_why(fn, fused, why):
    (step,) = [step for step in steps(fn) if step.ops[0] == "Convolution"]
    assert len(step.ops) == fused
    assert why in step.note if why else step.note is None


@pytest.mark.parametrize(
    ("switch", "length"),
    [("fuse_conv_bn", 1), ("fuse_conv_sum", 2), ("fuse_conv_act", 3), ("conv_opt", 1)],
)
def test_each_switch_stops_the_chain_and_is_named(switch, length):
    with osw.config(**{switch: False}):
        step = steps(lambda x: ops.relu(norm(conv(x)) + x))[0]
    assert len(step.ops) == length and switch in step.note


@pytest.mark.onednn
def test_an_addend_is_overwritten_only_when_nothing_needs_it_again():
    def block(x, later):
        addend = conv(x)
        view = ops.transpose(addend, axes=(0, 1, 3, 2))
        total = conv(addend if later == "input" else x) + addend
        return ops.cos(total) + {"again": addend, "view": view}.get(later, x)

    for later, in_place in (("never", True), ("again", False), ("view", False), ("input", False)):
        (step,) = [s for s in steps(lambda x, later=later: block(x, later)) if len(s.ops) == 2]
        assert ("over step" in step.memory) == in_place


def test_weights_that_are_arguments_are_folded_on_each_call():
    statistics = [*map(osw.constant, STATISTICS)]
    fast = one_graph(lambda x, w: ops.relu(ops.batch_norm(ops.convolution(x, w), *statistics)))
    assert fast.plan(X, W).steps[-1].ops == ("Convolution", "BatchNorm", "relu")
    for w in (W, -W):
        wanted = np.maximum(norm(reference("Convolution", X, w)), 0)
        assert_close(fast(X, w), wanted)


@pytest.mark.parametrize("layer", [conv, partial(ops.fully_connected, weight=normal(16, 400))])
@pytest.mark.parametrize(("position", "value"), [(0, np.inf), (3, -0.25)])
def test_a_scale_that_is_an_argument_may_be_infinite(layer, position, value):
    def block(x, given):
        statistics = [given if at == position else each for at, each in enumerate(STATISTICS)]
        return ops.batch_norm(layer(x), *statistics, eps=0.25)

    given = STATISTICS[position].copy()
    given[0] = value
    assert "its scale is not a constant" in steps(block, X, given)[0].note


def test_a_fixed_gamma_need_not_be_a_constant():
    def block(x, gamma):
        return ops.batch_norm(conv(x), gamma, *STATISTICS[1:], fix_gamma=True)

    assert steps(block, X, C * np.inf)[-1].ops == ("Convolution", "BatchNorm")


def test_a_floor_and_a_ceiling_join_a_layer_as_one_clip():
    (step,) = steps(lambda x: ops.minimum_scalar(ops.maximum_scalar(conv(x), scalar=0), scalar=1))
    assert step.ops == ("Convolution", "_maximum_scalar", "_minimum_scalar")


def test_an_extension_registers_a_pattern_that_may_decline():
    @osw.operator
    def scaled_exp(x: Tensor, *, factor: float, negate: bool) -> Tensor:
        return np.exp(x * factor) * (-1 if negate else 1)

    @osw.fusion(
        osw.Link("_mul_scalar", unless=lambda call: "zero" * (call.attrs["scalar"] == 0)),
        ops.exp,
        osw.Link(ops.negative, optional=True),
    )
    def rewrite(scale, exp, negate):
        if negate and scale.attrs["scalar"] < 0:
            raise osw.Unsupported("two minus signs")
        return scaled_exp(scale.inputs[0], factor=scale.attrs["scalar"], negate=bool(negate))

    assert [step.decision.op for step in steps(lambda x: -ops.exp(x * 2))] == ["scaled_exp"]
    assert [len(step.ops) for step in steps(lambda x: ops.exp(x * 0))] == [1, 1]
    assert len(steps(lambda x: -(x * 2))) == 2
    first, _ = steps(lambda x: -ops.exp(x * -2))
    assert first.note == "stops before negative: two minus signs"


def test_a_rewrite_that_changes_the_shape_is_named():
    osw.fusion(ops.sin, ops.cos)(lambda sin, cos: ops.flatten(sin.inputs[0]))
    with pytest.raises(osw.OpswitchError, match=f"{__file__}.*must be float32\\[2, 16, 5, 5\\]"):
        one_graph(lambda x: ops.cos(ops.sin(x)))(X)


def test_calls_whose_errstate_raises_are_not_fused():
    weight = osw.constant(np.ones((64, 64), np.float32))
    bias = osw.constant(np.full(64, 3e38, np.float32))

    def layer(x):
        with np.errstate(over="raise"):
            return ops.relu(ops.fully_connected(x, weight) + bias)

    for function in (layer, osw.compile(layer, fullgraph=True)):
        with pytest.raises(FloatingPointError):
            function(np.full((64, 64), 4e36, np.float32))
