"""Checkpoints that MXNet itself wrote."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

import opswitch as osw
from opswitch.cli import main
from tests.conformance.rows import DATA, read_rows
from tests.formats.mxnet.reader.record_published import INPUTS, drawn, sample
from tests.formats.mxnet.writer import SHARED, needs_shared, save_params
from tests.support import assert_close, normal


@pytest.mark.parametrize("row", read_rows("graphs.jsonl"), ids=lambda row: row["name"])
def test_a_conformance_graph_gives_the_recorded_outputs(row):
    folder = DATA / "graphs"
    params = [folder / name for name in row["params"]]
    model = osw.load_mxnet(folder / f"{row['name']}-symbol.json", params)
    assert sorted(model.input_names) == sorted(row["inputs"])
    with np.load(folder / f"{row['name']}.npz") as recorded:
        results = model(**{name: recorded[name] for name in row["inputs"]})
        results = results if len(row["outputs"]) > 1 else [results]
        for result, key in zip(results, row["outputs"], strict=True):
            assert_close(result, recorded[key])


@needs_shared
@pytest.mark.parametrize("position", [0, 1])
def test_mobileface_gives_the_recorded_embeddings(position):
    row = json.loads((SHARED / "checkpoints.json").read_text())[position]
    images = (np.random.RandomState(0).rand(*row["shape"]) * row["scale"]).astype("float32")
    model = osw.load_mxnet(SHARED / row["symbol"], SHARED / row["params"])
    with np.load(SHARED / "checkpoints.npz") as recorded:
        assert_close(model(images), recorded[f"{row['name']}/0"])


def random_weights(symbol, data):
    """Parameters of the right shapes, found by following the channels through the graph."""
    nodes = json.loads(symbol.read_text())["nodes"]
    channels, params = {}, {}
    for position, node in enumerate(nodes):
        attrs = {**node.get("param", {}), **node.get("attr", {})}
        reads = [each[0] for each in node["inputs"]]
        names = [nodes[each]["name"] for each in reads[1:]]
        count = before = channels[reads[0]] if reads else data.shape[1]
        if node["op"] == "Concat":
            count = sum(channels[each] for each in reads)
        elif node["op"] == "BatchNorm":
            names += [f"{node['name']}_moving_{each}" for each in ("mean", "var")]
            params |= dict.fromkeys(names, np.full(count, 0.5, np.float32))
        elif node["op"] in ("Convolution", "FullyConnected"):
            count = int(attrs.get("num_filter") or attrs["num_hidden"])
            if node["op"] == "Convolution":
                kernel = map(int, re.findall(r"\d+", attrs["kernel"]))
                shape = before // int(attrs.get("num_group", 1)), *kernel
            else:
                features = osw.load_mxnet(symbol, params, outputs=nodes[reads[0]]["name"])
                shape = (features(data)[0].size,)
            weight = normal(count, *shape) / np.float32(np.sqrt(np.prod(shape)))
            params |= dict(zip(names, (weight, normal(count)), strict=False))
        channels[position] = count
    return params


@needs_shared
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("Inception-BN-symbol.json", (1, 3, 224, 224)),
        ("RN101-5k500-symbol.json", (1, 3, 64, 64)),
        ("caffenet-symbol.json", (1, 3, 67, 67)),
        ("squeezenet_v1.1-symbol.json", (1, 3, 64, 64)),
        ("save_000800.json", (2, 20)),
    ],
)
def test_a_published_graph_classifies_with_random_weights(name, shape):
    data = normal(*shape)
    model = osw.load_mxnet(SHARED / name, random_weights(SHARED / name, data))
    assert model.input_names == ("data",)
    assert_close(model(data).sum(axis=1), np.ones(len(data)))


def with_drawn_weights(name):
    """The graph's path, its parameters, and a sample of what MXNet gave for INPUTS."""
    with np.load(Path(__file__).with_name("published.npz")) as recorded:
        pairs = zip(recorded[f"{name}/names"].tolist(), recorded[f"{name}/shapes"], strict=True)
        params = {key: drawn(key, shape[shape > 0]) for key, shape in pairs}
        return SHARED / f"{name}-symbol.json", params, recorded[f"{name}/output"]


def assert_as_sampled(output, expected):
    np.testing.assert_allclose(sample(output), expected, 1e-4, 1e-5 * np.abs(expected).max())


@needs_shared
@pytest.mark.parametrize("name", INPUTS)
def test_a_published_sequence_model_gives_what_mxnet_gave(name):
    symbol, params, expected = with_drawn_weights(name)
    assert_as_sampled(osw.load_mxnet(symbol, params)(**INPUTS[name]), expected)


@needs_shared
@pytest.mark.peers
@pytest.mark.parametrize(
    ("name", "shapes"),
    [
        ("lstm_ptb", "data=steps,batch"),
        pytest.param("bert_qa", "data0=N,384 data1=N,384 data2=N", marks=pytest.mark.slow),
    ],
)
def test_a_published_sequence_model_converts_for_onnx_runtime(name, shapes, tmp_path):
    import onnxruntime

    (symbol, params, expected), path = with_drawn_weights(name), tmp_path / "net.onnx"
    words = "convert", symbol, save_params(tmp_path, params), *shapes.split(), "-o", path
    assert main(list(map(str, words))) == 0
    assert_as_sampled(*onnxruntime.InferenceSession(path).run(None, INPUTS[name]), expected)


@needs_shared
def test_the_oldest_encoding_is_read():
    arrays = osw.load_params(SHARED / "legacy_ndarray.v0")
    assert list(arrays) == list("012345")
    np.testing.assert_array_equal(list(arrays.values()), [np.arange(128)] * 6)
