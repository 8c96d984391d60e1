"""Models of a few nodes on quantized values, whose weights are initializers."""

import numpy as np
from onnx import helper, numpy_helper

RANDOM = np.random.default_rng(0)


class Fed(np.ndarray):
    """An input of the model."""


def fed(array):
    return np.asarray(array).view(Fed)


def integers(dtype, *shape, largest=None):
    limits = np.iinfo(dtype)
    low, high = (
        (limits.min, limits.max) if largest is None else (max(-largest, limits.min), largest)
    )
    return RANDOM.integers(low, high + 1, shape).astype(dtype)


def scales(*shape, size=0.02):
    return np.asarray(size * RANDOM.uniform(0.5, 1.5, shape), np.float32)


def floats(*shape):
    return RANDOM.standard_normal(shape, np.float32)


class Network:
    """Calling it adds a node. An input is a name, an array, `fed(array)` or None."""

    def __init__(self):
        self.nodes, self.weights, self.feed = [], [], {}

    def _name(self, given):
        if given is None or type(given) is str:
            return given or ""
        name = f"v{len(self.weights) + len(self.feed)}"
        if type(given) is Fed:
            self.feed[name] = np.asarray(given)
        else:
            self.weights.append(numpy_helper.from_array(np.asarray(given), name))
        return name

    def __call__(self, op, *inputs, outputs=1, **attributes):
        domain, _, op_type = op.replace("ms.", "com.microsoft.").rpartition(".")
        results = [f"y{len(self.nodes)}_{at}" for at in range(outputs)]
        names = [*map(self._name, inputs)]
        self.nodes.append(helper.make_node(op_type, names, results, domain=domain, **attributes))
        return results[0] if outputs == 1 else results

    def model(self):
        inputs = [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
            )
            for name, x in self.feed.items()
        ]
        outputs = [*map(helper.make_empty_tensor_value_info, self.nodes[-1].output)]
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        graph = helper.make_graph(self.nodes, "g", inputs, outputs, self.weights)
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def of_node(op, *inputs, **attributes):
    network = Network()
    network(op, *inputs, **attributes)
    return network
