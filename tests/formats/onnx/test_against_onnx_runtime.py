"""Nodes over attributes that the standard's tests leave out, and files from real exporters."""

import itertools
import warnings

import numpy as np
import pytest

import opswitch as osw
from tests.formats.onnx.models import as_tuple, on_onnx_runtime, parsed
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
