"""Nodes over attributes that the standard's tests leave out, and files from real exporters."""

import itertools
import warnings

import numpy as np
import pytest

import opswitch as osw
from tests.formats.onnx.models import as_tuple, of_one_node, on_onnx_runtime, parsed
from tests.support import assert_close, normal

pytestmark = pytest.mark.peers


def assert_agrees(model, *inputs):
    with osw.config(fallback="error"):
        results = as_tuple(osw.load_onnx(model)(*inputs))
    for ours, theirs in zip(results, on_onnx_runtime(model, *inputs), strict=True):
        assert ours.dtype == theirs.dtype
        assert_close(ours, theirs)


def one_node(node, x, outputs="y", opset=21, **weights):
    results = ", ".join(
        f"{'int64' if x == 'places' else 'float'}[] {x}" for x in outputs.split(", ")
    )
    model = parsed(f"g (float[] x) => ({results}) {{ {outputs} = {node} }}", opset, **weights)
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.ClearField("shape")
    assert_agrees(model, x)


PADDINGS = ["pads = [0, 0, 0, 0]", "pads = [1, 1, 1, 1]", "pads = [0, 1, 2, 0]"]
PADDINGS += ['auto_pad = "SAME_UPPER"', 'auto_pad = "SAME_LOWER"']


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_windows(padding, stride):
    x, w, b = normal(2, 4, 9, 8), normal(4, 2, 3, 3), normal(4)
    window = f"kernel_shape = [3, 3], strides = [{stride}, {stride}], {padding}"
    one_node(f"Conv <{window}, group = 2> (x, w, b)", x, w=w, b=b)
    one_node(f"ConvTranspose <{window}, group = 2> (x, w, b)", x, w=w, b=b)
    for ceil, counted in itertools.product((0, 1)[: 1 + ("auto" not in padding)], (0, 1)):
        one_node(
            f"AveragePool <{window}, ceil_mode = {ceil}, count_include_pad = {counted}> (x)", x
        )
        one_node(f"MaxPool <{window}, ceil_mode = {ceil}> (x)", x, "y, places" if counted else "y")


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize(
    "mode", ['"nearest"', '"nearest", nearest_mode = "floor"', '"linear"', '"cubic"']
)
def test_resizing(mode, coordinates):
    node, x = (
        f'Resize <mode = {mode}, coordinate_transformation_mode = "{coordinates}">',
        normal(1, 2, 6, 10),
    )
    for sizes in ((14, 15), (1, 3), (12, 10), (5, 33)):
        one_node(f"{node} (x, , , sizes)", x, sizes=[1, 2, *sizes])
    for scales in ((2, 2), (0.5, 0.7), (1.7, 3)):
        one_node(f"{node} (x, , scales)", x, scales=np.float32([1, 1, *scales]))


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("cell", "options"),
    [
        ("LSTM", ""),
        ("LSTM", ", input_forget = 1"),
        ("GRU", ", clip = 0.5"),
        ("GRU", ", linear_before_reset = 1"),
        ("RNN", ""),
    ],
)
def test_recurrent_layers(cell, options, direction):
    sides, width = 1 + (direction == "bidirectional"), {"LSTM": 12, "GRU": 9, "RNN": 3}[cell]
    weights = {
        "w": normal(sides, width, 4),
        "r": normal(sides, width, 3),
        "b": normal(sides, 2 * width),
    }
    weights |= {"lengths": np.int32([5, 2]), "h": normal(sides, 2, 3), "p": normal(sides, 9)}
    inputs = "x, w, r, b, lengths, h" + ", h, p" * (cell == "LSTM")
    node = f'{cell} <hidden_size = 3, direction = "{direction}" {options}> ({inputs})'
    one_node(node, normal(5, 2, 4), "y, last" + ", memory" * (cell == "LSTM"), **weights)


def networks():
    import torch
    from torch import nn

    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
            self.lstm = nn.LSTM(8, 4, 2, batch_first=True, bidirectional=True)

        def forward(self, x):
            states = self.lstm(self.encoder(x))[0]
            return torch.topk(states, 3).values, states[states.sum(-1) > 0]

    blocks = (
        nn.Conv2d(3, 8, 3, 2),
        nn.GroupNorm(2, 8),
        nn.Hardswish(),
        nn.AvgPool2d(2, ceil_mode=True),
    )
    head = nn.Upsample(scale_factor=2.5, mode="bilinear"), nn.PixelShuffle(2), nn.PReLU(2)
    return [
        (Tagger(), [(2, 5, 8), (3, 5, 8)]),
        (nn.Sequential(*blocks, *head), [(2, 3, 12, 9), (1, 3, 12, 9)]),
    ]


@pytest.mark.parametrize("opset", [14, 20])
def test_pytorchs_exports(opset, tmp_path):
    import onnx
    import torch

    torch.manual_seed(0)
    for network, shapes in networks():
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                network.eval(), (torch.zeros(shapes[0]),), tmp_path / "net.onnx", dynamo=False,
                opset_version=opset, input_names=["x"], dynamic_axes={"x": {0: "batch"}},
            )  # fmt: skip
        for shape in shapes:
            assert_agrees(onnx.load(tmp_path / "net.onnx"), normal(*shape))


def node_agrees(op_type, *inputs, **options):
    assert_agrees(of_one_node(op_type, *inputs, **options), *inputs)


@pytest.mark.parametrize("aligned", [0, 1])
@pytest.mark.parametrize("image", [(3, 4), (1, 4), (2, 1, 3)])
def test_affine_grids(image, aligned):
    for batch in (1, 2):
        theta, size = normal(batch, len(image), len(image) + 1), np.array([batch, 1, *image])
        node_agrees("AffineGrid", theta, size, align_corners=aligned)


@pytest.mark.parametrize("scales", [(2, 0.5), (0.6, 1.7), (0.5, 0.7)])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_first_form_of_resize(mode, scales):
    node_agrees("Resize", normal(1, 2, 5, 6), np.float32([1, 1, *scales]), opset=10, mode=mode)


def numbers(count):
    return normal(count).tolist()


def forest(kind, columns):
    """Two trees, whose leaves score each of `columns`."""
    leaves = [(0, 2), (0, 3), (0, 4), (1, 1), (1, 2)]
    trees, nodes, ids = zip(*[(*leaf, at) for leaf in leaves for at in columns], strict=True)
    return {
        "nodes_treeids": [0, 0, 0, 0, 0, 1, 1, 1],
        "nodes_nodeids": [0, 1, 2, 3, 4, 0, 1, 2],
        "nodes_featureids": [0, 1, 0, 0, 0, 2, 0, 0],
        "nodes_values": [0.0, 1.0, 0.0, 0.0, 0.0, -0.5, 0.0, 0.0],
        "nodes_modes": ["BRANCH_LEQ", "BRANCH_GT", *["LEAF"] * 3, "BRANCH_LT", "LEAF", "LEAF"],
        "nodes_truenodeids": [1, 3, 0, 0, 0, 1, 0, 0],
        "nodes_falsenodeids": [2, 4, 0, 0, 0, 2, 0, 0],
        "nodes_missing_value_tracks_true": [1, 0, 0, 0, 0, 0, 0, 0],
        f"{kind}_treeids": trees,
        f"{kind}_nodeids": nodes,
        f"{kind}_ids": ids,
        f"{kind}_weights": np.cos(np.arange(len(ids))).tolist(),
    }


def machine(classes, kernel, calibrated):
    pairs = classes * (classes - 1) // 2
    return {
        "classlabels_ints": [5, 7, 9][:classes],
        "vectors_per_class": [2] * classes,
        "support_vectors": numbers(6 * classes),
        "coefficients": numbers(4 * pairs),
        "rho": numbers(pairs),
        "kernel_type": kernel,
        "kernel_params": [0.3, 0.5, 2.0],
    } | ({"prob_a": [-1.0] * pairs, "prob_b": [0.1] * pairs} if calibrated else {})


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [("float32", (6, 3)), ("float32", (3,)), ("float64", (1, 3)), ("int64", (6, 3))],
)
def test_classical_models(dtype, shape):
    x = (2 * normal(*shape)).astype(dtype)
    node_agrees("Scaler", x, offset=numbers(3), scale=numbers(3))
    node_agrees("FeatureVectorizer", x, x, inputdimensions=[2, 4])
    node_agrees("OneHotEncoder", x, cats_int64s=[0, 1, -1])
    for norm in ("MAX", "L1", "L2"):
        node_agrees("Normalizer", x, norm=norm)
    for count, transform in ((1, "NONE"), (1, "LOGISTIC"), (3, "SOFTMAX")):
        labels, given = [5, 7, 9][: max(count, 2)], {"outputs": 2, "post_transform": transform}
        line = {"coefficients": numbers(3 * count), "intercepts": numbers(count)}
        node_agrees("LinearClassifier", x, classlabels_ints=labels, **line, **given)
        given |= forest("class", range(count))
        node_agrees("TreeEnsembleClassifier", np.atleast_2d(x), classlabels_int64s=labels, **given)
    for kind in ((2, "RBF", False), (2, "POLY", True), (3, "SIGMOID", False), (3, "LINEAR", True)):
        node_agrees("SVMClassifier", x, outputs=2, **machine(*kind))


def test_classical_regressors_and_missing_values():
    x = normal(8, 3)
    given = {"support_vectors": numbers(6), "coefficients": numbers(2), "rho": [0.1]}
    node_agrees(
        "SVMRegressor", x, n_supports=2, kernel_params=[0.3, 0, 0], kernel_type="RBF", **given
    )
    node_agrees("LinearRegressor", x, targets=2, coefficients=numbers(6), post_transform="LOGISTIC")
    x[::3, :2] = np.nan
    node_agrees("Imputer", x, imputed_value_floats=numbers(3), replaced_value_float=np.nan)
    node_agrees("LabelEncoder", x.round(), keys_floats=[1, np.nan, 0], values_int64s=[4, 5, 6])
    for aggregate in ("SUM", "AVERAGE", "MIN", "MAX"):
        given = {"aggregate_function": aggregate, "base_values": [0.5, 2.0, 1.0]}
        node_agrees("TreeEnsembleRegressor", x, n_targets=3, **given, **forest("target", range(3)))


@pytest.mark.parametrize("weights", [{}, {"weights": [0.5, 2.0, 3.0, 4.0]}])
@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_counting_grams(mode, weights):
    given = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 1, **weights}
    given |= {"ngram_counts": [0, 2], "ngram_indexes": [3, 1, 0, 2]}
    tokens = np.int32([[1, 2, 3, 2, 1, 1], [3, 3, 1, 2, 2, 2]])
    for x in (tokens, tokens[:1], tokens[1]):
        node_agrees("TfIdfVectorizer", x, mode=mode, pool_int64s=[1, 2, 1, 2, 3, 1], **given)
