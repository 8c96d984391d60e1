"""Nodes with the batches, dtypes, opsets and empty inputs that the standard's tests leave out."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import opswitch as osw
from tests.formats.onnx.fallbacks import on_the_reference
from tests.formats.onnx.models import loaded, of_one_node, parsed, run_node
from tests.support import assert_close, normal

ONES = np.ones(2, np.float32)


class TestFunctionBodies:
    def test_an_affine_grid_of_one_image(self):
        theta = np.float32([[[1, 0, 0], [0, 2, 1]]])
        grid = run_node("AffineGrid", theta, np.array([1, 1, 2, 3]), align_corners=1)
        assert grid.tolist() == [[[[x, y] for x in (-1, 0, 1)] for y in (-1, 3)]]

    @pytest.mark.parametrize(
        ("op_type", "options", "epsilon"),
        [
            ("GroupNormalization", {"num_groups": 2, "opset": 18}, 1e-5),
            ("GroupNormalization", {"num_groups": 2}, 1e-5),
            ("MeanVarianceNormalization", {}, 0),
        ],
    )
    def test_a_large_mean_does_not_drown_the_variance(self, op_type, options, epsilon):
        x = np.float32(30.1) + np.float32(0.001) * normal(1, 2, 4, 4)
        centred = x - x.mean((2, 3), np.float64, keepdims=True)
        wanted = centred / np.sqrt(centred.var((2, 3), keepdims=True) + epsilon)
        result = run_node(op_type, x, *([ONES, 0 * ONES] if options else []), **options)
        # A float32 mean near 30 is off by a few times 2e-6, and the deviation is 1e-3.
        np.testing.assert_allclose(result, wanted, atol=0.02)

    def test_other_dtypes_and_ranks(self):
        assert run_node("Shrink", np.uint8([0, 1, 5]), lambd=1.5, bias=1.5).tolist() == [0, 0, 3]
        assert run_node("Celu", np.array(2, np.float32)).tolist() == 2
        cropped = run_node("CenterCropPad", np.arange(5)[None], np.int32([2, 2]))
        assert cropped.tolist() == [[1, 2], [0, 0]]

    def test_a_users_operator_still_takes_the_nodes_place(self):
        osw.operator(lambda x: x + 1, name="Shrink")
        assert run_node("Shrink", ONES).tolist() == [2, 2]


class TestFeatures:
    def test_integers_are_scaled_as_floats(self):
        result = run_node("Scaler", np.array([1, 3, 9]), offset=[2.0], scale=[0.25])
        assert (result.dtype, result.tolist()) == (np.float32, [-0.25, 0.25, 1.75])

    def test_coefficients_are_not_rounded_and_intercepts_are_optional(self):
        result = run_node("LinearRegressor", np.array([[1, 3]]), coefficients=[0.5, 0.25])
        assert (result.dtype, result.tolist()) == (np.float32, [[1.25]])

    def test_labels_may_be_strings(self):
        options = {"coefficients": [1.0, -1.0], "classlabels_strings": ["up", "down"]}
        labels, scores = run_node("LinearClassifier", np.float32([[-2], [3]]), outputs=2, **options)
        assert (labels.tolist(), scores.tolist()) == (["down", "up"], [[-2, 2], [3, -3]])

    def test_numbers_are_encoded_as_strings(self):
        options = {"keys_int64s": [2, 1], "values_strings": ["two", "one"], "default_string": "?"}
        assert run_node("LabelEncoder", np.arange(3), **options).tolist() == ["?", "one", "two"]

    @pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
    def test_a_forest_is_transformed_and_a_target_without_a_score_is_zero(self, dtype):
        def tensor(*values, dtype=dtype):
            return onnx.numpy_helper.from_array(np.array(values, dtype))

        # One tree asks whether x <= 0, and the other whether x is 1, 2 or missing.
        forest = {
            "n_targets": 2, "tree_roots": [0, 1], "nodes_modes": tensor(0, 6, dtype="uint8"),
            "nodes_featureids": [0, 0], "nodes_splits": tensor(0, 0),
            "membership_values": tensor(1, 2, np.nan), "nodes_missing_value_tracks_true": [0, 1],
            "nodes_truenodeids": [0, 2], "nodes_trueleafs": [1, 1],
            "nodes_falsenodeids": [1, 3], "nodes_falseleafs": [1, 1],
            "leaf_targetids": [0, 1, 0, 1], "leaf_weights": tensor(1, 2, 3, 4),
        }  # fmt: skip
        x = np.array([[0], [2], [3], [np.nan]], dtype)
        least = run_node("TreeEnsemble", x, aggregate_function=2, **forest)
        assert (least.dtype, least.tolist()) == (dtype, [[1, 4], [3, 2], [0, 2], [3, 2]])
        sums = np.array([[1, 4], [3, 2], [0, 6], [3, 2]])
        chances = run_node("TreeEnsemble", x, post_transform=2, **forest)
        assert_close(chances, (1 / (1 + np.exp(-sums))).astype(dtype))
        assert run_node("TreeEnsemble", x[:0], **forest).shape == (0, 2)

    def test_a_tree_with_a_cycle_is_refused(self):
        branch = {
            f"nodes_{x}ids": [0] for x in ("tree", "node", "feature", "truenode", "falsenode")
        }
        leaf = {f"target_{x}ids": [0] for x in ("tree", "node", "")}
        with pytest.raises(osw.OpswitchError, match="cycle"):
            run_node(
                "TreeEnsembleRegressor", ONES, n_targets=1, nodes_modes=["BRANCH_LT"],
                nodes_values=[0.0], target_weights=[1.0], **branch, **leaf,
            )  # fmt: skip


@pytest.mark.parametrize(
    ("nodes", "wanted"),
    [
        ("y = ReduceProd <noop_with_empty_axes = 1> (s)", lambda s: s),
        ("y = ReduceProd <keepdims = 0> (s)", np.prod),
        ("y = Max(s)", lambda s: s),
        ("d = Neg(s) y = Cast <to = 12> (d)", lambda s: (-s).astype(np.uint32)),
    ],
)
def test_shape_arithmetic_is_the_same_at_every_length(nodes, wanted):
    model = loaded(f"g (float[a, b] x) => (int64[] y) {{ s = Shape(x) {nodes} }}")
    for shape in ((2, 3), (4, 5), (7, 2)):
        assert model(normal(*shape)).tolist() == wanted(np.array(shape)).tolist()


class TestOlderOpsets:
    def test_the_nearest_pixel_is_chosen_for_each_axis(self):
        x = np.arange(10, dtype=np.float32).reshape(2, 5)
        result = run_node("Resize", x, np.float32([2, 0.7]), opset=10)
        assert_close(result, x[[0, 0, 1, 1]][:, [0, 2, 3]])

    def test_an_axis_that_keeps_its_length_is_not_shifted(self):
        x, mode = np.float32([[0, 2], [4, 6]]), "tf_half_pixel_for_nn"
        result = run_node(
            "Resize", x, ONES[:0], np.float32([1, 2]), opset=11, mode="linear",
            coordinate_transformation_mode=mode,
        )  # fmt: skip
        assert result.tolist() == [[0.5, 1.5, 2, 2], [4.5, 5.5, 6, 6]]

    def test_batch_normalization_gives_the_batchs_statistics(self):
        x = normal(5, 2)
        results = run_node("BatchNormalization", x, *[ONES] * 4, opset=9, outputs=5)
        assert_close(results[3], x.mean(0))
        assert_close(results[4], 1 / np.sqrt(x.var(0) + 1e-5))

    def test_activations_are_named_in_any_case(self):
        x, weight = normal(1, 1, 2), normal(1, 2, 2)
        result = run_node("RNN", x, weight, weight, hidden_size=2, activations=["softsign"])
        sums = x @ weight.mT
        assert_close(result[0], sums / (1 + np.abs(sums)))

    @pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (10, bool)])
    def test_the_dtype_of_a_dropouts_mask(self, opset, dtype):
        assert run_node("Dropout", ONES, opset=opset, outputs=2)[1].dtype == dtype


class TestMixedFloats:
    HALVES = ONES.astype(np.float16)

    def test_each_output_has_the_dtype_of_its_own_inputs(self):
        x, depth = normal(3, 2), np.array(3)
        for data, rest in ((x.astype(np.float16), ONES), (x, self.HALVES)):
            results = run_node("BatchNormalization", data, *[rest] * 4, outputs=3, training_mode=1)
            assert [each.dtype for each in results] == [data.dtype, rest.dtype, rest.dtype]
            assert run_node("OneHot", data, depth, rest).dtype == rest.dtype
            assert run_node("RMSNormalization", data, rest, opset=23).dtype == rest.dtype

    def test_a_sequence_keeps_its_dtype(self):
        text = """g (float16[2] x) => (float16[] y) {
            s = SplitToSequence(x) first = Constant <value_int = 0> () t = SequenceAt(s, first)
            u = SequenceInsert(s, t) y = ConcatFromSequence <axis = 0> (u)
        }"""
        result = loaded(text)(self.HALVES)
        assert (result.dtype, result.tolist()) == (np.float16, [1, 1, 1])

    def test_operands_of_one_type_must_agree(self):
        with pytest.raises(osw.OpswitchError, match="one dtype"):
            run_node("Add", self.HALVES, ONES)


class TestEmpty:
    @pytest.mark.parametrize("rows", ["4", "n"])
    @pytest.mark.parametrize("declared", ["[k]", "[]"])
    def test_a_loop_of_no_trips_has_the_lengths_of_a_trip(self, declared, rows):
        model = loaded(f"""g (float[{rows}, m] x, int64 trips, bool go) => (float[] y) {{
            y = Loop (trips, go) <body = b (int64 i, bool c) => (bool d, float{declared} r) {{
                d = Identity(c) r = Gather(x, i)
            }}>
        }}""")
        for trips, go, width in ((0, True, 3), (2, False, 5), (2, True, 5), (10**6, False, 2)):
            x = normal(4, width)
            assert_close(model(x, trips, go), x[: trips * go])

    def test_so_has_a_scan(self):
        model = loaded("""g (float[n, m] x) => (float[] y) {
            y = Scan <num_scan_inputs = 1, body = b (float[k] a) => (float[k] r) { r = Neg(a) }> (x)
        }""")
        assert model(normal(0, 3)).shape == (0, 3)

    def test_a_function_body_takes_an_empty_batch(self):
        x, angles = normal(0, 3, 8), normal(0, 3, 2)
        result = run_node("RotaryEmbedding", x, angles, angles, num_heads=2, opset=23)
        assert result.shape == x.shape

    def test_an_empty_array_is_quantized(self):
        values, scale, zero = run_node("DynamicQuantizeLinear", ONES[:0], outputs=3)
        assert (values.shape, scale, zero) == ((0,), 1, 0)


@pytest.mark.parametrize("length", [None, "0"])
def test_external_data_needs_no_length(length, tmp_path):
    nibbles = np.array([1, -2, 3], onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4))
    text = (
        "g (float[3] x) => (float[3] y) { d = DequantizeLinear(q, s) e = Add(d, w) y = Mul(e, x) }"
    )
    model, path = parsed(text, w=np.float32([1, 2, 3]), q=nibbles, s=ONES[0]), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    for tensor in model.graph.initializer:
        assert tensor.external_data.pop().key == "length"
        if length:
            tensor.external_data.add(key="length", value=length)
    path.write_bytes(model.SerializeToString())
    assert osw.load_onnx(path)([1, 1, 1]).tolist() == [2, 0, 6]


def test_the_reference_is_imported_only_for_a_node_that_needs_it(tmp_path):
    for op_type in ("Relu", "Selu", "Normalizer"):
        onnx.save(of_one_node(op_type, ONES), tmp_path / op_type)
    onnx.save(on_the_reference(), tmp_path / "Momentum")
    script = """if True:
        import sys, opswitch
        for name in ("Relu", "Selu", "Normalizer", "Momentum"):
            opswitch.load_onnx(f"{sys.argv[1]}/{name}")([1, 2])
            print("onnx.reference" in sys.modules)
    """
    found = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert found.split() == ["False", "False", "False", "True"]


def test_n_grams_that_start_outside_their_pool_are_refused():
    lengths = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0}
    pool = {"ngram_counts": [0, 2**31], "ngram_indexes": [0, 1], "pool_int64s": [4, 5, 6]}
    with pytest.raises(osw.OpswitchError, match="'ngram_counts' must be places in the pool"):
        run_node("TfIdfVectorizer", np.array([4, 5]), mode="TF", **lengths, **pool)
