import numpy as np
import pytest

import opswitch as osw
from tests.support import normal

IMAGES, FILTERS, THREE = normal(1, 3, 5, 5), normal(4, 3, 3, 3), normal(3)

CASES = [
    ("Convolution", [normal(5, 5), FILTERS], {}, ValueError, "'data' must have 3 to 5 dim"),
    ("Convolution", [IMAGES, normal(4, 3, 3)], {}, ValueError, "'weight' must have 4 dim"),
    ("Convolution", [IMAGES, normal(4, 2, 3, 3)], {}, ValueError, "'data' must have 2 channels"),
    ("Convolution", [IMAGES, FILTERS, THREE], {}, ValueError, "'bias' must have shape \\(4,\\)"),
    (
        "Convolution",
        [IMAGES, FILTERS.astype("f8")],
        {},
        TypeError,
        "'weight' .*float32, got float64",
    ),
    ("Convolution", [IMAGES, FILTERS], {"stride": (0, 1)}, ValueError, "'stride' must be"),
    ("Convolution", [IMAGES, FILTERS], {"pad": (1, 1, 1)}, ValueError, "'pad' must have 2 entries"),
    ("Convolution", [IMAGES, FILTERS], {"dilate": 3}, ValueError, "as large as the kernel"),
    ("Convolution", [IMAGES, FILTERS], {"num_group": 3}, ValueError, "'num_group' must divide"),
    ("Convolution", [IMAGES, FILTERS], {"num_filter": 5}, ValueError, "'num_filter' must be 4"),
    (
        "Convolution",
        [IMAGES, FILTERS],
        {"kernel": (3, 2)},
        ValueError,
        "'kernel' must be \\(3, 3\\)",
    ),
    ("Convolution", [IMAGES, FILTERS], {"no_bias": False}, ValueError, "'no_bias' must be True"),
    ("Convolution", [IMAGES, FILTERS], {"pad": 2**20}, MemoryError, "the limit is"),
    ("Convolution", [IMAGES], {}, TypeError, "'weight' is required"),
    ("Convolution", [IMAGES, FILTERS, None, (2, 2)], {}, TypeError, "at most 3 inputs"),
    ("Deconvolution", [IMAGES, FILTERS], {}, ValueError, "'data' must have 4 channels"),
    ("Deconvolution", [IMAGES, normal(3, 2, 3, 3)], {"adj": 1}, ValueError, "less than the stride"),
    ("Deconvolution", [IMAGES, normal(3, 2, 3, 3)], {"pad": 4}, ValueError, "at least 1 along"),
    ("FullyConnected", [IMAGES, normal(2, 74)], {}, ValueError, "'weight' .*\\(2, 75\\)"),
    ("BatchNorm", [IMAGES, THREE, THREE, normal(4), THREE], {}, ValueError, "'moving_mean' must"),
    ("BatchNorm", [IMAGES, *[THREE] * 4], {"axis": 4}, ValueError, "'axis' must be from -4 to 3"),
    ("Pooling", [IMAGES], {}, ValueError, "'kernel' must have 2 entries"),
    ("Pooling", [IMAGES], {"kernel": 6}, ValueError, "as large as the kernel"),
    ("Pooling", [IMAGES], {"kernel": 2, "pool_type": "mean"}, ValueError, "one of 'max', 'avg'"),
    ("LRN", [IMAGES], {"nsize": 4}, ValueError, "'nsize' must be .*odd"),
    ("Activation", [IMAGES], {}, TypeError, "'act_type' is required"),
    ("LeakyReLU", [IMAGES], {"act_type": "prelu"}, TypeError, "'gamma' must be given"),
    ("LeakyReLU", [IMAGES, normal(2)], {"act_type": "prelu"}, ValueError, "one slope per channel"),
    ("softmax", [THREE], {"axis": 1}, ValueError, "'axis' must be from -1 to 0"),
    ("softmax", [THREE.astype("c8")], {}, TypeError, "'data' .*got complex64"),
    ("Concat", [IMAGES, FILTERS], {}, ValueError, "'data\\[1\\]' must have shape"),
    ("Concat", [[THREE, THREE]], {"dim": 0}, TypeError, "a list of arrays; unpack it"),
    ("Concat", [], {}, TypeError, "at least one array"),
    ("elemwise_add", [THREE, normal(1)], {}, ValueError, "'rhs' must have shape \\(3,\\)"),
    ("Reshape", [IMAGES], {"shape": (-1, 7)}, ValueError, "'shape' must describe the 75"),
    ("clip", [THREE], {"a_min": 1, "a_max": 0}, ValueError, "'a_min' must be at most"),
    ("log", [np.array(["a"])], {}, TypeError, "'data': dtype must be"),
    ("log", [[[1], [1, 2]]], {}, TypeError, "'data': this list is not a usable array"),
    ("log", [np.ma.array([1.0], mask=True)], {}, TypeError, "would lose its mask"),
    ("log", [osw.Spec((3,), "f4")], {}, TypeError, "expected an array of numbers, got Spec"),
]


@pytest.mark.parametrize(("op", "inputs", "attributes", "kind", "message"), CASES)
def test_bad_input_names_the_operator_the_argument_and_what_is_accepted(
    op, inputs, attributes, kind, message
):
    with pytest.raises(kind, match=f"^{op}: .*{message}") as refusal:
        osw.invoke(op, *inputs, **attributes)
    assert isinstance(refusal.value, osw.OpswitchError)
