"""The node tests that ship with `onnx`."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import opswitch as osw

# Some cases allow no absolute error, though no float32 evaluation of their nodes can meet that:
# they take the logarithm of 1 + 3e-8. ONNX Runtime is counted with this bound too.
ATOL = 1e-5


@cache
def cases():
    with warnings.catch_warnings(action="ignore"):
        return {case.name: case for case in load_model_tests(kind="node")}


def is_plain(case):
    """Whether its inputs and outputs are all tensors of NumPy's own numbers."""
    values = [*case.model.graph.input, *case.model.graph.output]
    plain = {1, 2, 3, 4, 5, 6, 7, 9, 10, 11, 12, 13, 14, 15}
    return all(each.type.tensor_type.elem_type in plain for each in values)


def as_arrays(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    if isinstance(value, list):
        return [as_arrays(each) for each in value]
    return value if value is None else np.asarray(value)


def assert_same(got, wanted, rtol, atol):
    if wanted is None or isinstance(wanted, list):
        assert type(got) is type(wanted) and len(got or ()) == len(wanted or ())
        for pair in zip(got or (), wanted or (), strict=True):
            assert_same(*pair, rtol, atol)
        return
    assert type(got) is np.ndarray
    assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
    if wanted.dtype.kind in "fc":
        np.testing.assert_allclose(got, wanted, rtol, atol)
    else:
        np.testing.assert_array_equal(got, wanted)


def run(case):
    """Raises an OpswitchError if the case is refused, and an AssertionError if it is wrong."""
    model = osw.load_onnx(case.model)
    for inputs, outputs in case.data_sets:
        results = model(*map(as_arrays, inputs))
        results = results if len(outputs) > 1 else [results]
        for got, wanted in zip(results, outputs, strict=True):
            assert_same(got, as_arrays(wanted), case.rtol, max(case.atol, ATOL))
