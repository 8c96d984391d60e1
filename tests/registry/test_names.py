"""A user's operator may take any built-in's name. The engine goes on using its own."""

import pickle

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.cli import main
from opswitch.registry import table
from tests.formats.mxnet.writer import Graph
from tests.formats.onnx.models import run_node
from tests.support import one_graph


def test_a_user_may_take_any_name_once(subtests):
    for name in filter(table.built_in, table.names()):
        with subtests.test(name), table.scratch():
            built_in = getattr(ops, name)
            mine = osw.operator(lambda x: x + 1, name=name)
            assert getattr(ops, name) is mine and osw.invoke(name, np.ones(1)) == 2
            assert [pickle.loads(pickle.dumps(op)) for op in (mine, built_in)] == [mine, built_in]
            with pytest.raises(osw.OpswitchError, match="pass replace=True"):
                osw.operator(lambda x: x, name=name)


def test_a_name_that_was_looked_up_follows_a_later_registration():
    built_in = ops.relu
    with table.scratch():
        mine = osw.operator(lambda x: x, name="relu")
        assert ops.relu is mine
    assert ops.relu is built_in


@pytest.mark.parametrize("replace", [False, True])
def test_the_engine_and_the_readers_still_use_the_built_in(tmp_path, replace):
    stack, power = ops.stack, ops.broadcast_power
    for name in ("tile", "expand_dims", "log", "relu", "Concat", "elemwise_mul", "Relu"):
        osw.operator(lambda x: x * np.nan, name=name, replace=replace)
    x = np.ones(2, np.float32)
    assert stack(x, x).tolist() == [[1, 1]] * 2
    assert [each.tolist() for each in osw.vjp(power, x, x)[1](x)] == [[1, 1], [0, 0]]
    assert one_graph(lambda x: np.log(x * x))(x).tolist() == [0, 0]
    graph = Graph().add("relu", "positive", "data").add("tile", "twice", "positive", reps=2)
    assert osw.load_mxnet(graph.save(tmp_path))(x).tolist() == [1] * 4
    assert run_node("Relu", x).tolist() == [1, 1]


def test_a_saved_file_tells_the_built_in_from_the_users(tmp_path):
    built_in = ops.gamma

    @osw.operator
    def gamma(x: osw.Tensor) -> osw.Tensor:
        return np.asarray(x) + 100

    x, path = np.float32([3, 4]), tmp_path / "both.onnx"
    osw.save_onnx(one_graph(lambda x: (built_in(x), gamma(x))), path, x)
    assert [each.tolist() for each in osw.load_onnx(path)(x)] == [[2, 6], [103, 104]]


def test_doctor_lists_the_names_that_are_taken(capsys):
    osw.operator(lambda x: x, name="softmax")
    main(["doctor"])
    (line,) = [each for each in capsys.readouterr().out.splitlines() if "softmax" in each]
    assert __file__ in line


def test_a_star_import_gives_the_operators_that_are_for_calling():
    names = {}
    exec("from opswitch.ops import *", names)
    assert names["fully_connected"] is ops.fully_connected and "tile" in names
    assert not {"numpy_elementwise", "fused_convolution"} & names.keys()
