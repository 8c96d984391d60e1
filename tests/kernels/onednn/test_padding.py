"""Padding that reaches the kernel's span stays on oneDNN."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, one_graph, reference, run_on

pytestmark = pytest.mark.onednn


@pytest.mark.parametrize("name", ["Convolution", "Deconvolution"])
@pytest.mark.parametrize(
    ("kernel", "attrs"),
    [
        ((1, 1), {"pad": 1}),
        ((3, 3), {"pad": (3, 1), "stride": 2}),
        ((2, 1), {"pad": 4, "dilate": 2, "stride": (1, 3), "num_group": 2}),
        ((1,), {"pad": 2}),
        ((1, 2, 1), {"pad": 2}),
    ],
)
def test_forward_and_backward(name, kernel, attrs):
    data = normal(2, 8, *[11] * len(kernel))
    inputs = data, normal(8, 8 // attrs.get("num_group", 1), *kernel), normal(8)
    result = run_on("onednn", name, *inputs, **attrs)
    assert_close(result, reference(name, *inputs, **attrs))
    backward = f"_backward_{name}", normal(*result.shape), *inputs
    found, wanted = run_on("onednn", *backward, **attrs), reference(*backward, **attrs)
    for each, expected in zip(found, wanted, strict=True):
        assert_close(each, expected)


@pytest.mark.parametrize("int8", [False, True])
def test_in_a_fused_step(int8):
    def block(x):
        y = ops.convolution(x, normal(16, 16, 1, 1), normal(16), pad=1)
        return ops.relu(y + ops.convolution(x, normal(16, 16, 3, 3), pad=2))

    x = np.abs(normal(2, 16, 6, 6))
    fast = osw.quantize(block, [x]) if int8 else one_graph(block)
    assert {step.decision.backend for step in fast.plan(x).steps} == {"onednn"}
    assert_close(fast(x), block(x), 0.05 if int8 else 1e-4)
