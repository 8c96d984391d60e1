"""A saved file computes NumPy's own answer, on every engine."""

import random

import numpy as np
import onnx
import pytest
from scipy import special

import opswitch as osw
from opswitch import Spec, ops
from opswitch.runtime.errors import TracingError
from tests.formats.onnx.models import on_onnx_runtime
from tests.formats.onnx.writer import sweep
from tests.support import assert_close, normal, one_graph

ON_ONNX_RUNTIME = pytest.param(on_onnx_runtime, marks=pytest.mark.peers)
on_every_engine = pytest.mark.parametrize("engine", [*sweep.ENGINES[:-1], ON_ONNX_RUNTIME])
NAN, INF = np.nan, np.inf


def of(dtype, *values):
    return np.array(values, dtype)


ROWS = {
    "median of uint8": (np.median, of("u1", 200, 210, 220), 210.0),
    "median with NaN": (np.median, of("f8", 1, 2, NAN), NAN),
    "weighted average": (lambda x: np.average(x, weights=x), of("u1", 100, 200, 200), 180.0),
    "nanmax of int64": (np.nanmax, of("i8", 2**62 + 1, 3), 2**62 + 1),
    "isclose": (lambda x: np.isclose(1, x), of("f8", INF, 1), [False, True]),
    "ndtr": (lambda x: np.log(special.ndtr(x)), of("f4", -6), of("f4", -20.736769)),
    "erfc": (special.erfc, of("f4", 4), of("f4", 1.5417258e-8)),
    "expit": (lambda x: np.log(special.expit(x)), of("f4", -20), of("f4", -20)),
    "division": (lambda x: x // 1_500_000_000, of("i4", -2 * 10**9), of("i4", -2)),
    "backward slice": (lambda x: x[-9::-1], np.ones((6, 2)), np.ones((0, 2))),
    "argmax": (np.argmax, of("f4", 1, NAN, 3), 1),
    "max": (np.max, of("f4", 1, NAN, 3), np.float32(NAN)),
}


@on_every_engine
@pytest.mark.parametrize("name", ROWS)
def test_an_awkward_value_is_numpys(name, engine, path):
    function, x, expected = ROWS[name]
    osw.save_onnx(one_graph(lambda x: function(x)), path, x)
    sweep.assert_same(sweep.quietly(engine, path, x), [np.asarray(expected)])


@pytest.mark.parametrize("engines", [sweep.ENGINES[:-1], ON_ONNX_RUNTIME], ids=["ours", "runtime"])
def test_a_sample_of_the_sweep(engines, path, subtests):
    engines, answered = engines if type(engines) is tuple else [engines], 0
    for case in random.Random(len(engines)).sample(sweep.CASES, 40):
        with subtests.test(str(case)):
            answered += case.check(path, engines)
    assert answered > 40


@on_every_engine
def test_slices_and_padding_follow_a_free_length_down_to_nothing(engine, path):
    def function(x):
        a = x.copy()
        a[:-1] += a[1:]
        return a, np.pad(x, (0, -x.shape[0] % 8)), x[-9::-1]

    osw.save_onnx(one_graph(function), path, Spec(("n",), "float32"))
    for length in (0, 1, 6, 8, 13):
        x = np.arange(length, dtype="float32")
        sweep.assert_same(engine(path, x), function(x))


@pytest.mark.sweep(turns=2)
@on_every_engine
@pytest.mark.parametrize("layer", ["dense", "sequence", "convolution"])
@pytest.mark.parametrize("scale", [1, 1e-5])
@pytest.mark.parametrize("depth", [1, 2])
def test_an_int8_layer_keeps_its_bias(layer, scale, depth, engine, path):
    shapes = {"dense": (40, 64), "sequence": (1, 40, 64), "convolution": (2, 64, 4, 4)}
    x, bias = normal(*shapes[layer]), np.full(64, 2, "float32")
    x, weight = x if depth == 1 else np.abs(x), normal(64, 64) / 8
    weight[3] *= scale

    def function(x):
        return one(x) if depth == 1 else one(ops.relu(one(x)))

    def one(x):
        if layer == "convolution":
            return ops.convolution(x, weight[..., None, None], bias)
        return ops.fully_connected(x, weight, bias, flatten=False)

    osw.save_onnx(osw.quantize(one_graph(function), [x]), path, x)
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    assert_close(engine(path, x)[0], function(x), 0.03)


def test_a_network_keeps_the_nodes_that_engines_fuse(path):
    filters, weight = normal(4, 4, 3, 3), normal(4, 4)

    def network(x):
        x = ops.relu(ops.convolution(x, filters))
        x = ops.convolution(ops.pooling(x, kernel=(2, 2), pool_type="max"), filters)
        e = np.exp(x - x.max(-1, keepdims=True))
        return (e / e.sum(-1, keepdims=True) + x * special.expit(x)) @ weight

    osw.save_onnx(one_graph(network), path, Spec(("batch", 4, 9, 9), "float32"))
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert "Sigmoid" in kinds and kinds.count("MaxPool") == 1 and "Where" not in kinds


def test_a_call_that_standard_nodes_cannot_answer_is_refused_with_its_line(path):
    with pytest.raises(TracingError, match=r"(?s)cannot be saved.*test_saved_values\.py"):
        osw.save_onnx(one_graph(lambda x: x << x), path, of("i4", 1, 2))
    assert not path.exists()


# With its notes a file runs NumPy's own float32 functions, which on some processors are inexact.
@pytest.mark.parametrize("engine", [sweep.on_reference, sweep.without_notes, ON_ONNX_RUNTIME])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("function", "inverse", "count"),
    [
        (np.log2, lambda n: 2**n, 100),
        (np.log10, lambda n: 10**n, 11),
        (np.cbrt, lambda n: n**3, 200),
    ],
    ids=["log2", "log10", "cbrt"],
)
def test_an_exact_power_gives_a_whole_number(function, inverse, count, dtype, engine, path):
    x = np.array([float(inverse(n)) for n in range(count)], dtype)
    osw.save_onnx(one_graph(lambda x: function(x)), path, x)
    np.testing.assert_array_equal(sweep.quietly(engine, path, x)[0], np.arange(count))
