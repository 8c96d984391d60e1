"""Each operator of the reader against what MXNet gave for it. record_nodes.py lists the cases."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import opswitch as osw
from tests.formats.mxnet.nodes.record_nodes import CASES, attributes_of, inputs_of, key_of
from tests.formats.mxnet.writer import Graph
from tests.formats.onnx.writer.test_saving import engine  # noqa: F401 - a fixture
from tests.support import assert_close, normal

RECORDED = json.loads(Path(__file__).with_name("nodes.json").read_text())
LOSS_HEADS = {op for op, *_ in CASES if op.endswith("Output") or op == "Softmax"}


def assert_as_recorded(results, case):
    results = results if isinstance(results, tuple) else (results,)
    for result, (dtype, shape, values) in zip(results, RECORDED[key_of(*case)], strict=True):
        assert result.dtype == dtype
        assert_close(result, np.reshape(values, shape))


@pytest.mark.sweep
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1]}")
def test_a_node_gives_what_mxnet_gave(case, native, tmp_path):
    op, text, *given = case
    data, *others = inputs_of(given)
    params = {f"x{position}": array for position, array in enumerate(others)}
    heads = [("node", output) for output in range(len(RECORDED[key_of(*case)]))]
    symbol = Graph().add(op, "node", "data", *params, **attributes_of(text)).save(tmp_path, *heads)
    with osw.config(onednn=native, mkl=native, fallback="ignore"):
        if data.dtype == np.float16:
            # Beside a float32 parameter, it would be cast to float32.
            assert_as_recorded(osw.load_mxnet(symbol)(data, *others), case)
        else:
            assert_as_recorded(osw.load_mxnet(symbol, params)(data), case)


@pytest.mark.sweep(one_in=4)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]} {case[1]}")
def test_a_node_converts_to_standard_onnx(case, tmp_path, engine):  # noqa: F811
    op, text, *given = case
    inputs, names = inputs_of(given), [f"x{position}" for position in range(len(given))]
    heads = [("node", output) for output in range(len(RECORDED[key_of(*case)]))]
    symbol = Graph().add(op, "node", *names, **attributes_of(text)).save(tmp_path, *heads)
    model = osw.load_mxnet(symbol, inputs=names[:1] if op in LOSS_HEADS else names)
    inputs = inputs[: len(model.input_names)]
    osw.save_onnx(model, path := tmp_path / "node.onnx", *inputs)
    assert not any(node.domain for node in onnx.load(path).graph.node)
    assert_as_recorded(tuple(engine(path, *inputs)), case)


@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case[0] in ("SoftmaxActivation", "SoftmaxOutput", "UpSampling")],
    ids=lambda case: f"{case[0]} {case[1]}",
)
def test_operators_that_the_reader_translates_also_agree_when_called_by_name(case):
    op, text, *given = case
    attrs = {
        name: value if value.islower() else json.loads(value.lower())
        for name, value in attributes_of(text).items()
    }
    assert_as_recorded(osw.invoke(op, *inputs_of(given), **attrs), case)


def test_a_channels_last_convolution_takes_channels_last_weights(tmp_path):
    data, weight = normal(1, 3, 5, 6), normal(4, 3, 2, 3)
    attrs = {"kernel": (2, 3), "num_filter": 4, "no_bias": True}
    symbol = Graph().add("Convolution", "c", "data", "w", layout="NHWC", **attrs).save(tmp_path)
    result = osw.load_mxnet(symbol, {"w": np.moveaxis(weight, 1, 3)})(np.moveaxis(data, 1, 3))
    assert_close(np.moveaxis(result, 3, 1), osw.ops.convolution(data, weight))
