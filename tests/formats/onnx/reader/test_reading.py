import logging
import pickle

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import opswitch as osw
from opswitch import Spec, Tensor, ops
from tests.formats.onnx.fallbacks import on_the_reference
from tests.formats.onnx.models import loaded, parsed, steps_of
from tests.graph.quantization.test_quantize import operators_of
from tests.support import assert_close, normal, run_python

CLASSIFIER = """
net (float[batch, 3, height, width] x) => (float[batch, 4] y) {
    c = Conv <pads = [1, 1, 1, 1]> (x, w)
    n = BatchNormalization(c, gamma, beta, mean, variance)
    r = Relu(n)
    p = GlobalAveragePool(r)
    shape = Shape(p)
    zero = Constant <value = int64 {0}> ()
    first = Gather(shape, zero)
    axes = Constant <value_ints = [0]> ()
    head = Unsqueeze(first, axes)
    rest = Constant <value_ints = [-1]> ()
    target = Concat <axis = 0> (head, rest)
    f = Reshape(p, target)
    y = MatMul(f, v)
}
"""
WEIGHTS = {"w": normal(8, 3, 3, 3), "v": normal(8, 4), "variance": np.abs(normal(8)) + 1}
WEIGHTS |= {name: normal(8, seed=at) for at, name in enumerate(["gamma", "beta", "mean"])}


def classified(x):
    statistics = (WEIGHTS[name] for name in ("gamma", "beta", "mean", "variance"))
    maps = ops.batch_norm(ops.convolution(x, WEIGHTS["w"], pad=1), *statistics, eps=1e-5)
    return np.maximum(maps, 0).mean((2, 3)) @ WEIGHTS["v"]


def test_onnx_is_imported_on_first_use():
    run_python(
        """
        import sys, opswitch as osw
        osw.load_onnx, osw.save_onnx
        assert "onnx" not in sys.modules
        """
    )


@pytest.mark.onednn
def test_layers_fuse_on_native_kernels_and_shape_arithmetic_folds_away():
    model, x = loaded(CLASSIFIER, **WEIGHTS), normal(2, 3, 9, 7)
    assert_close(model(x), classified(x))
    steps = model.plan(x).steps
    assert [step.ops for step in steps if step.decision.backend == "onednn"] == [
        ("Convolution", "BatchNorm", "Activation"),
        ("Pooling",),
        ("FullyConnected",),
    ]
    assert len(steps) == 4 and steps[0].name == "c"


def test_a_model_can_be_differentiated_quantized_tuned_and_pickled():
    model, x = loaded(CLASSIFIER, **WEIGHTS), normal(4, 3, 8, 8)
    gradients = [osw.value_and_grad(lambda x, f=f: f(x).sum())(x)[1] for f in (model, classified)]
    assert_close(*gradients)
    small = osw.quantize(model, [x])
    assert "_int8_Convolution" in operators_of(small, x)
    assert_close(small(x), model(x), 0.05)
    assert_close(osw.load_onnx(parsed(CLASSIFIER, **WEIGHTS), tune=True)(x), model(x))
    for original in (model, small):
        copy = pickle.loads(pickle.dumps(original))
        for each in (x, normal(1, 3, 5, 6)):
            np.testing.assert_array_equal(copy(each), original(each))


def test_the_given_model_proto_is_left_as_it_is():
    proto = parsed(CLASSIFIER, **WEIGHTS)
    before = proto.SerializeToString()
    osw.load_onnx(proto)
    assert proto.SerializeToString() == before


def test_outputs_end_the_model_early():
    model, x = osw.load_onnx(parsed(CLASSIFIER, **WEIGHTS), outputs=["c", "x"]), normal(1, 3, 4, 4)
    assert model.output_names == ("c", "x")
    assert_close(model(x)[0], ops.convolution(x, WEIGHTS["w"], pad=1))
    with pytest.raises(osw.OpswitchError, match="'cc'"):
        osw.load_onnx(parsed(CLASSIFIER, **WEIGHTS), outputs="cc")


def test_names_need_not_be_identifiers_nor_nodes_in_order():
    nodes = [
        helper.make_node("Neg", ["a/b:0"], ["out.1"]),
        helper.make_node("Sub", ["self", "1"], ["a/b:0"]),
    ]
    inputs = [
        helper.make_tensor_value_info(x, TensorProto.FLOAT, [-1, None]) for x in ("self", "1")
    ]
    graph = helper.make_graph(nodes, "", inputs, [helper.make_empty_tensor_value_info("out.1")])
    model = osw.load_onnx(helper.make_model(graph))
    assert (model.input_names, model.output_names) == (("self", "1"), ("out.1",))
    a, b = normal(2, 3, seed=0), normal(2, 3, seed=1)
    np.testing.assert_array_equal(model(**{"1": b, "self": a}), b - a)


def test_an_initializer_listed_as_an_input_is_a_default():
    text = "g (float[2] x, float[2] w) => (float[2] y) { n = Neg(w) y = Add(x, n) }"
    model, x = loaded(text, w=np.float32([1, 2])), np.float32([10, 20])
    assert model.input_names == ("x",)
    assert model(x).tolist() == [9, 18]
    assert model(x, w=x).tolist() == [0, 0]
    assert model(x).tolist() == [9, 18]


def test_a_sparse_initializer_is_read():
    proto = parsed("g (float[2, 2] x) => (float[2, 2] y) { y = Add(x, w) }")
    parts = (
        numpy_helper.from_array(np.float32([5]), "w"),
        numpy_helper.from_array(np.array([[1, 0]])),
    )
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, [2, 2]))
    assert osw.load_onnx(proto)(np.zeros((2, 2), "f")).tolist() == [[0, 0], [5, 0]]


def test_local_functions_take_attributes_defaults_and_absent_inputs():
    model = loaded(
        """
        g (float[3] x) => (float[3] y, float[3] z) {
            y = mine.LayerNorm <slope = 0.5> (x)
            z = mine.LayerNorm(x, top)
        }
        <domain: "mine", opset_import: ["" : 21, "mine" : 1]>
        LayerNorm <slope: float = 0.25> (a, high) => (b) {
            leaked = mine.Leak <rate: float = @slope> (a)
            b = Clip(leaked, , high)
        }
        <domain: "mine", opset_import: ["" : 21]>
        Leak <rate> (a) => (b) { b = LeakyRelu <alpha: float = @rate> (a) }
        """,
        top=np.float32(1),
    )
    assert [each.tolist() for each in model([-4, 0, 4])] == [[-2, 0, 4], [-1, 0, 1]]


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (9, "Softmax", lambda x: ops.softmax(x.reshape(2, 12)).reshape(x.shape)),
        (13, "Softmax", lambda x: ops.softmax(x)),
        (7, "Clip <min = -0.5>", lambda x: x.clip(-0.5)),
        (9, "Slice <starts = [1], ends = [9], axes = [2]>", lambda x: x[..., 1:]),
        (10, "Pad <pads = [0, 0, 1, 0, 0, 0], value = 2.0>", lambda x: np.insert(x, 0, 2, 2)),
        (11, "Unsqueeze <axes = [-1]>", lambda x: x[..., None]),
        (12, "ReduceSum <axes = [1]>", lambda x: x.sum(1, keepdims=True)),
        (7, "Upsample <scales = [1.0, 1.0, 2.0]>", lambda x: x.repeat(2, 2)),
        (9, "TopK <k = 2>", lambda x: -np.sort(-x)[..., :2]),
        (10, "Dropout <ratio = 0.3>", lambda x: x),
    ],
)
def test_older_opsets_have_their_own_attributes_and_defaults(opset, node, expected):
    outputs, x = "y, places" if "TopK" in node else "y", normal(2, 3, 4)
    model = loaded(f"g (float[2, 3, 4] x) => (float[] y) {{ {outputs} = {node} (x) }}", opset)
    assert_close(model(x), expected(x), 1e-6)


def test_results_have_memory_of_their_own():
    text = """g (float[2] x) => (float[2] a, float[2] b, float[2] c, float[3, 2] d, float[2] e) {
        a = Identity(x) b = Neg(x) c = Identity(b) d = Expand(b, shape) e = Identity(w)
    }"""
    model, x = loaded(text, shape=[3, 2], w=np.float32([7, 8])), np.float32([1, 2])
    for at, result in enumerate(results := model(x)):
        result[...] = at
    assert [np.unique(each).tolist() for each in results] == [[0], [1], [2], [3], [4]]
    assert x.tolist() == [1, 2] and model(x)[4].tolist() == [7, 8]


@pytest.mark.onednn
def test_a_float16_model_computes_in_float32_and_rounds_where_it_casts():
    text = """g (float16[n, 64] x) => (float16[n, 8] y, float[n, 8] z) {
        p = MatMul(x, w) y = Relu(p) wide = Cast <to = 1> (y) z = Add(wide, wide)
    }"""
    w, x = normal(64, 8).astype("e"), normal(5, 64).astype("e")
    model, exact = loaded(text, w=w), np.maximum(x.astype(float) @ w.astype(float), 0)
    assert [each.dtype for each in model(x)] == [np.float16, np.float32]
    assert_close(model(x)[0], exact, 1e-3)
    assert (("FullyConnected", "Activation"), "onednn") in [x[::2] for x in steps_of(model.plan(x))]
    text = "g (float[1] x) => (float[1] y) { h = Cast <to = 10> (x) y = Cast <to = 1> (h) }"
    assert loaded(text)([2049.0]).tolist() == [2048]


def test_weights_in_narrow_types_are_widened():
    proto = parsed("g (float[4] x) => (float[4] y) { w = DequantizeLinear(q, s) y = Add(x, w) }")
    proto.graph.initializer.append(helper.make_tensor("q", TensorProto.INT4, [4], [-8, 7, 0, 1]))
    proto.graph.initializer.append(helper.make_tensor("s", TensorProto.FLOAT, [], [0.5]))
    assert osw.load_onnx(proto)(np.zeros(4, "f")).tolist() == [-4, 3.5, 0, 0.5]


def test_random_nodes_draw_anew_and_a_seed_repeats_the_sequence():
    text = "g (float[500] x) => (float[500] y) { y = RandomNormalLike <mean = 3.0 %s> (x) }"
    x, (first, second) = normal(500), (loaded(text % ", seed = 1.0") for _ in range(2))
    draws = [first(x), first(x)]
    assert not np.array_equal(*draws) and abs(draws[0].mean() - 3) < 0.3
    np.testing.assert_array_equal([second(x), second(x)], draws)
    assert not np.array_equal(loaded(text % "")(x), loaded(text % "")(x))


class TestInputs:
    TEXT = """g (float[batch, 2] x, int32[batch] ids, float scale)
        => (float[batch, 2] y, int32[batch] z) {
        y = Mul(x, scale) z = Neg(ids)
    }"""
    X, IDS = np.float32([[1, 2]]), np.int32([3])

    @pytest.mark.parametrize(
        "arguments",
        [
            (X, IDS, np.float32(2)),
            ([[1, 2]], [3], 2),
            (X.astype(float), IDS.astype(np.int64), np.array(2.0)),
            (X.astype(">f4"), IDS.astype(np.uint8), 2.0),
        ],
    )
    def test_values_as_users_give_them_have_the_same_result(self, arguments):
        y, z = loaded(self.TEXT)(*arguments)
        assert (y.dtype, y.tolist(), z.dtype, z.tolist()) == (np.float32, [[2, 4]], np.int32, [-3])

    @pytest.mark.parametrize(
        ("arguments", "keywords", "clue"),
        [
            ((X, IDS), {}, r"did not get 'scale'"),
            ((X, IDS, 2, 2), {}, r"got 4 by position"),
            ((X, IDS), {"scael": 2}, r"Did you mean 'scale'"),
            ((X, IDS, 2), {"x": X}, r"got 'x' twice"),
            ((X[0], IDS, 2), {}, r"'x' must be float32\[batch, 2\], got float32\[2\]"),
            ((X[:, :1], IDS, 2), {}, r"'x' must be float32\[batch, 2\], got float32\[1, 1\]"),
            ((X.astype(np.uint8), IDS, 2), {}, r"'x' must be float32\[batch, 2\], got uint8"),
            ((X, X[0], 2), {}, r"'ids' must be int32\[batch\], got float32"),
            ((X, [2**40], 2), {}, r"'ids' must be int32\[batch\], which cannot hold"),
            ((X, "3", 2), {}, r"'ids' must be int32\[batch\]: expected an array"),
            ((X, None, 2), {}, r"'ids' must be int32"),
        ],
    )
    def test_a_wrong_input_is_named_with_what_was_expected(self, arguments, keywords, clue):
        with pytest.raises(osw.OpswitchError, match=clue):
            loaded(self.TEXT)(*arguments, **keywords)

    def test_lengths_that_do_not_fit_name_the_node(self):
        model = loaded("g (float[n] a, float[m] b) => (float[n] y) { y = Add(a, b) }")
        with pytest.raises(osw.OpswitchError, match=r"node 'y' \(Add\).*\(2,\) and \(3,\)"):
            model(normal(2), normal(3))

    def test_a_plan_takes_specs_but_no_named_length(self):
        model = loaded(CLASSIFIER, **WEIGHTS)
        assert model.plan(Spec((5, 3, 4, 4), "float32")).steps[-1].outputs[0].shape == (5, 4)
        with pytest.raises(osw.OpswitchError, match="only save_onnx takes a name"):
            model.plan(Spec(("batch", 3, 4, 4), "float32"))


class TestCustomNodes:
    TEXT = """g (float[n] x) => (float[n] y) {
        a = Exp(x)
        b = mine.Shrunk <level = 0.1, soft = 1, bounds = [-2, 2], kind = "plain"> (a)
        y = Mul(b, x)
    }"""

    @staticmethod
    def register(**options):
        @osw.operator(name="Shrunk", **options)
        def shrunk(x: Tensor, *, level: float, soft: bool, bounds: tuple[int, int], kind: str):
            assert (level, soft, bounds, kind) == (0.1, True, (-2, 2), "plain")
            return np.clip(np.sign(x) * np.maximum(np.abs(x) - level, 0), *bounds)

    @pytest.mark.parametrize("derive", [False, True])
    def test_a_node_runs_the_operator_of_its_name_with_attributes_as_typed(self, derive):
        self.register(derive=derive)
        x = normal(50)
        assert_close(loaded(self.TEXT)(x), np.clip(np.maximum(np.exp(x) - 0.1, 0), -2, 2) * x)

    def test_a_derived_one_is_fused_with_its_neighbours(self):
        self.register(derive=True)
        (step,) = loaded(self.TEXT).plan(normal(100_000)).steps
        assert (step.decision.backend, step.ops) == ("llvm", ("exp", "Shrunk", "elemwise_mul"))

    def test_one_whose_shapes_depend_on_values_runs_when_they_are_known(self):
        osw.operator(lambda x: np.unique(x), name="Distinct")
        model = loaded("g (float[n] x) => (float[m] y) { d = mine.Distinct(x) y = Neg(d) }")
        assert [model(x).tolist() for x in ([1, 1, 2], [3, 3, 3])] == [[-1, -2], [-3]]

    def test_an_operator_takes_the_place_of_a_local_function_or_of_a_node_of_ai_onnx_ml(self):
        text = """g (float[1] x) => (float[1] y) { a = mine.Twice(x) y = ai.onnx.ml.Binarizer(a) }
        <domain: "mine", opset_import: ["" : 21]> Twice (a) => (b) { b = Add(a, a) }"""
        osw.operator(lambda x: 3 * x, name="Twice")
        osw.operator(lambda x: x + 1, name="Binarizer")
        with osw.config(fallback="error"):
            assert loaded(text)([1]).tolist() == [4]

    def test_unknown_operators_are_listed_in_one_error_that_shows_the_cure(self):
        text = """g (float[1] x, bool c) => (float[1] y) {
            a = mine.First <gain = 2.0> (x, x)
            y = If (c) <then_branch = t () => (float[1] r) { r = Second(a) },
                        else_branch = e () => (float[1] s) { s = mine.First(a) }>
        }"""
        with pytest.raises(osw.OpswitchError) as caught:
            loaded(text)
        for clue in ("'First' (first at node 'a')", "'Second'", "def first(x0, x1, *, gain):"):
            assert clue in str(caught.value)
        assert "@opswitch.operator(name='First', derive=True)" in str(caught.value)


class TestFallback:
    def test_it_shows_in_the_plan_and_warns_once(self, caplog):
        model = osw.load_onnx(on_the_reference())
        assert model.plan(normal(2)).steps[0].decision.mode == "Fallback"
        with caplog.at_level(logging.WARNING):
            assert [model(x).tolist() for x in ([0, 2], [6, 2, 0])] == [[0, -1], [-3, -1, 0]]
        (message,) = caplog.messages
        assert "Momentum" in message and "onnx.reference" in message
        assert pickle.loads(pickle.dumps(model))([0, 2]).tolist() == [0, -1]

    def test_fallback_error_refuses_it_also_after_it_has_run(self):
        model = osw.load_onnx(on_the_reference())
        model([0, 2])
        with osw.config(fallback="error"), pytest.raises(osw.FallbackError, match="Momentum"):
            model([0, 2])

    def test_a_function_body_is_no_fallback(self):
        model, x = loaded("g (float[n] x) => (float[n] y) { y = Mish(x) }"), normal(9)
        with osw.config(fallback="error"):
            assert_close(model(x), x * np.tanh(np.log1p(np.exp(x))))


def test_the_checker_accepts_the_models_of_these_tests():
    onnx.checker.check_model(parsed(CLASSIFIER, **WEIGHTS), full_check=True)
