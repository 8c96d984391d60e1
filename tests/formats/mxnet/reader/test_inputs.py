"""The dtypes and the order of a checkpoint's inputs."""

import numpy as np
import pytest

import opswitch as osw
from tests.formats.mxnet.writer import Graph
from tests.support import assert_close, normal

WHOLE = np.array([7, 3, 5], np.int32)


def halved_and_doubled(graph, source):
    graph.add("_div_scalar", "half", source, scalar=2).add("_mul_scalar", "y", "half", scalar=2)
    return graph


@pytest.mark.parametrize("how", ["given", "declared", "cast"])
def test_integers_stay_integers(how, tmp_path):
    graph = Graph().add("null", "data", **({"__dtype__": 4} if how == "declared" else {}))
    graph.add("Cast", "whole", "data", dtype="int32")
    halved_and_doubled(graph, "whole" if how == "cast" else "data")
    result = osw.load_mxnet(graph.save(tmp_path))(WHOLE if how == "given" else WHOLE + 0.0)
    assert (result.dtype, result.tolist()) == (np.int32, [6, 2, 4])


def test_integers_that_reach_a_layer_are_floats_from_the_start(tmp_path):
    graph = halved_and_doubled(Graph(), "data")
    graph.add("FullyConnected", "fc", "y", "weight", num_hidden=3, no_bias=True)
    model = osw.load_mxnet(graph.save(tmp_path), {"weight": np.eye(3, dtype=np.float32)})
    assert model(WHOLE[None]).tolist() == [[7, 3, 5]]


def test_integers_beside_a_float_input_are_floats(tmp_path):
    graph = halved_and_doubled(Graph(), "a").add("elemwise_add", "sum", "y", "b")
    result = osw.load_mxnet(graph.save(tmp_path))(WHOLE, np.zeros(3, np.float32))
    assert (result.dtype, result.tolist()) == (np.float32, [7, 3, 5])


@pytest.mark.parametrize("declared", [{}, {"__dtype__": 0}])
@pytest.mark.parametrize("dtype", ["int64", "int32", "float64"])
def test_an_id_that_float32_cannot_hold_finds_its_row(dtype, declared, tmp_path):
    rows = 2**24 + 2
    table = np.zeros((rows, 1), np.float32)
    table[-1] = 1
    graph = Graph().add("null", "data", **declared).add("Flatten", "ids", "data")
    graph.add("Embedding", "rows", "ids", "weight", input_dim=rows, output_dim=1)
    model = osw.load_mxnet(graph.save(tmp_path), {"weight": table})
    assert model(np.array([[rows - 1, rows - 2]], dtype)).ravel().tolist() == [1, 0]


def test_a_range_of_integers_truncates_its_start_and_its_step(tmp_path):
    graph = Graph().add("_arange", "range", start=0.5, stop=4, step=1.5, dtype="int32")
    assert osw.load_mxnet(graph.save(tmp_path))().tolist() == [0, 1, 2]


def test_gluons_inputs_come_in_the_order_of_forward(tmp_path, caplog):
    graph = Graph().add("elemwise_sub", "a", "data10", "data0").add("_Div", "b", "a", "data2")
    symbol, (x, y, z) = graph.save(tmp_path), normal(3, 4)
    model = osw.load_mxnet(symbol)
    assert model.input_names == ("data0", "data2", "data10")
    assert_close(model(x, y, z), (z - x) / y)
    assert_close(model(data0=x, data2=y, data10=z), (z - x) / y)
    assert_close(osw.load_mxnet(symbol, inputs=["data10", "data0", "data2"])(z, x, y), (z - x) / y)
    assert not caplog.messages
