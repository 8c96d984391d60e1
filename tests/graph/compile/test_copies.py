"""A pickle or a copy of a model gives the sender's answers."""

import copy
import pickle
import sys
from functools import partial

import cloudpickle
import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.graph.ir import Graph
from opswitch.graph.tracing.replay import replay
from tests.robustness.processes import ROOT
from tests.support import assert_close, normal, one_graph, run_python

X, OTHER = normal(2, 4, 6, 6), normal(3, 4, 8, 6)
MODULE = """
import numpy as np
import opswitch as osw
from opswitch import ops

FIRST, SECOND = np.zeros((2, 4, 4, 3, 3), np.float32)
LAST = np.zeros((4, 4, 1, 1), np.float32)

def network(x):
    x = ops.relu(ops.convolution(x, FIRST, pad=1))
    # These two are made anew in each trace, and where the weights are zeros they are equal.
    return ops.convolution(ops.convolution(ops.convolution(x, SECOND), 2 * LAST), -LAST)

@osw.compile
def decorated(x):
    return network(x)
"""
BROKEN = """
import opswitch as osw
import settings_module

OFFSET = 0

def shifted(x, by=1):
    return x + OFFSET + by

@osw.compile
def model(x):
    return float(shifted(x * settings_module.GAIN).sum())
"""
MAKERS = {
    "compiled": lambda module: one_graph(module.network),
    "decorated": lambda module: module.decorated,
    "quantized": lambda module: osw.quantize(module.network, [X]),
    "quantized from decorated": lambda module: osw.quantize(module.decorated, [X]),
}


@pytest.fixture
def module(tmp_path, monkeypatch):
    (tmp_path / "weights_module.py").write_text(MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    import weights_module

    for seed, name in enumerate(("FIRST", "SECOND", "LAST")):
        weight = getattr(weights_module, name)
        weight[...] = normal(*weight.shape, seed=seed)
    yield weights_module
    del sys.modules["weights_module"]


def through(pickler):
    return lambda model: pickler.loads(pickler.dumps(model))


@pytest.mark.sweep
@pytest.mark.parametrize(
    "duplicate", [through(pickle), through(cloudpickle), copy.copy, copy.deepcopy]
)
@pytest.mark.parametrize("kind", MAKERS)
def test_whatever_has_happened_to_the_weights(module, kind, duplicate):
    model = MAKERS[kind](module)
    before = model(X)
    module.FIRST *= 5
    module.SECOND = module.SECOND[::-1].copy()
    module.LAST += 1
    twin, wanted = duplicate(duplicate(model)), (model(X), model(OTHER))
    assert np.array_equal(before, wanted[0]) == kind.startswith("quantized")
    module.SECOND = module.SECOND * 2
    assert_close(twin(X), wanted[0], 1e-6)
    assert_close(twin(OTHER), wanted[1], 1e-6)
    assert twin.input_names == ("x",) and repr(twin) == repr(model)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("kind", MAKERS)
def test_in_a_process_where_the_weights_are_zeros(module, kind, tmp_path):
    model = MAKERS[kind](module)
    wanted = model(X)
    sent = pickle.dumps(model)
    (tmp_path / "sent").write_bytes(pickle.dumps((sent, X, wanted, OTHER, model(OTHER))))
    script = f"""
        import pickle, numpy as np, opswitch as osw
        sent, x, wanted, other, for_other = pickle.load(open({str(tmp_path / "sent")!r}, "rb"))
        model = pickle.loads(sent)
        np.testing.assert_array_equal(model(x), wanted)
        np.testing.assert_array_equal(model(other), for_other)
        np.testing.assert_array_equal(osw.compile(lambda x: model(x))(x), wanted)
        print(np.abs(wanted).max() > 1)
    """
    assert run_python(script, PYTHONPATH=str(tmp_path)).stdout == "True\n"


def test_on_a_dask_worker_and_from_a_script():
    script = """
        import pickle, numpy as np, opswitch as osw
        from distributed import Client, LocalCluster

        weight = np.full(3, 2.0)

        @osw.compile
        def model(x):
            return x * weight

        model(np.ones(3))
        weight[:] = 7
        print(pickle.loads(pickle.dumps(model))(np.ones(3)).sum())
        local = {"host": "127.0.0.1", "dashboard_address": None}
        with LocalCluster(n_workers=1, **local) as cluster, Client(cluster) as client:
            for shape in (3, (2, 3)):
                print(client.submit(model, np.ones(shape)).result().sum())
    """
    assert run_python(script, PYTHONPATH=str(ROOT)).stdout.split() == ["21.0", "21.0", "42.0"]


def test_a_function_that_was_never_called_or_that_has_breaks(tmp_path, monkeypatch):
    (tmp_path / "settings_module.py").write_text("GAIN = 1")
    (tmp_path / "broken_module.py").write_text(BROKEN)
    monkeypatch.syspath_prepend(tmp_path)
    import broken_module

    broken_module.settings_module.GAIN, broken_module.OFFSET = 3, np.full(2, 10.0)
    broken_module.shifted.__defaults__ = (100,)
    (tmp_path / "sent").write_bytes(pickle.dumps(broken_module.model))
    del sys.modules["broken_module"], sys.modules["settings_module"]
    script = f"""
        import pickle, numpy as np, broken_module
        model = pickle.load(open({str(tmp_path / "sent")!r}, "rb"))
        print(model(np.ones(2)), broken_module.model(np.ones(2)))
    """
    assert run_python(script, PYTHONPATH=str(tmp_path)).stdout == "226.0 4.0\n"


def test_a_graph_is_a_value_that_pickles_and_can_be_an_attribute():
    fixed = osw.constant(X)
    model = one_graph(lambda x: ops.relu(x + fixed))
    model(X)
    [graph] = [each.graph for each in model._function.recordings.values()]
    with pytest.raises(TypeError):
        graph.constants[graph.outputs[0]] = X
    assert [node.source.rpartition(":")[0] for node in graph.nodes] == [__file__] * 2

    @osw.operator
    def repeated(x, *, body: Graph, times: int):
        for _ in range(times):
            [x] = replay(body, [x])
        return x

    received = through(pickle)(graph)
    looping = one_graph(lambda x: repeated(x, body=received, times=2))
    assert_close(looping(X), model(model(X)))


CLASSES = """
import numpy as np

SHIFT = 0

class Layer:
    gain = 1

    def __call__(self, x):
        return x * self.gain + SHIFT

class Doubled(Layer):
    def __call__(self, x):
        return 2 * super().__call__(x)

class Stack:
    def __init__(self):
        self.layers = [Layer(), Doubled()]

    def forward(self, x):
        for layer in self.layers:
            assert isinstance(layer, Layer)
            x = layer(x)
        return x
"""


def test_the_classes_of_its_objects_have_the_senders_attributes_and_globals(tmp_path, monkeypatch):
    (tmp_path / "layers_module.py").write_text(CLASSES)
    monkeypatch.syspath_prepend(tmp_path)
    import layers_module

    model = one_graph(layers_module.Stack().forward)
    layers_module.Layer.gain, layers_module.SHIFT = 3, 1
    sent, wanted = pickle.dumps(model), model(np.ones(1))
    layers_module.Layer.gain, layers_module.SHIFT = 1, 0
    twin = pickle.loads(sent)
    assert wanted == twin(np.ones(1)) == through(pickle)(twin)(np.ones(1)) == 26
    assert model(np.ones(1)) == 2
    del sys.modules["layers_module"]


HELPERS = """
import numpy as np

SIGN = 0.0

def signed(x):
    return np.copysign(x, SIGN)

def through_helper(x, helper):
    return helper(x)

def through_default(x, helper=signed):
    return helper(x)

STEPS = {"all": [signed]}

def through_table(x):
    return STEPS["all"][0](x)
"""


@pytest.mark.parametrize("name", ["signed", "through_helper", "through_default", "through_table"])
def test_each_pickle_has_the_very_number_that_was_sent(tmp_path, monkeypatch, name):
    (tmp_path / "signs_module.py").write_text(HELPERS)
    monkeypatch.syspath_prepend(tmp_path)
    import signs_module

    function = getattr(signs_module, name)
    is_keyword = name == "through_helper"
    model = osw.compile(partial(function, helper=signs_module.signed) if is_keyword else function)
    positive = pickle.dumps(model)
    signs_module.SIGN = -0.0
    negative = pickle.dumps(model)
    found = [pickle.loads(each)(np.ones(1))[0] for each in (positive, negative)]
    del sys.modules["signs_module"]
    assert found == [1, -1]
