"""The node tests of `onnx` at batch 1, in other dtypes and in older opsets, beside ONNX Runtime."""

import re

import numpy as np
import onnx
import pytest

import opswitch as osw
from opswitch.formats.onnx.nodes.table import rule_for
from tests.formats.onnx.models import as_tuple, of_one_node, on_onnx_runtime
from tests.formats.onnx.standard import as_arrays, assert_same, cases, is_plain

pytestmark = pytest.mark.peers
# Draws differ between engines. ONNX Runtime ignores a scatter's "mean", which is new to it.
INCOMPARABLE = re.compile("bernoulli|dropout|random|multinomial|scatter.*mean")


def first_cases():
    """The first case of each node that leaves out no input."""
    found = {}
    for name, case in sorted(cases().items()):
        node, *others = case.model.graph.node
        is_usable = is_plain(case) and all(node.input) and not INCOMPARABLE.search(name)
        if is_usable and node.input and not others and not node.domain:
            found.setdefault(node.op_type, (node, [*map(as_arrays, case.data_sets[0][0])]))
    return found.values()


def is_compared(node, inputs, opset):
    """False if ONNX Runtime refuses the variation."""
    attributes = {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}
    model = of_one_node(node.op_type, *inputs, opset=opset, outputs=len(node.output), **attributes)
    try:
        wanted = on_onnx_runtime(model, *inputs)
    except Exception:
        return False
    with osw.config(fallback="error"):
        results = as_tuple(osw.load_onnx(model)(*inputs))
    for got, each in zip(results, wanted, strict=True):
        tolerance = 2e-2 if each.dtype == np.float16 else 2e-5
        # The rounding errors of a sum grow with its largest term.
        largest = np.abs(each[np.isfinite(each)], dtype=float).max(initial=1)
        assert_same(got, each, tolerance, tolerance * largest)
    return True


def test_nodes_with_function_bodies_at_batch_one_and_in_other_floats():
    compared = 0
    for node, inputs in first_cases():
        rule, first = rule_for(node.op_type, 24), inputs[0]
        if (rule is None or rule.gives_way) and first.ndim and first.dtype == np.float32:
            one = [x[:1] if x.shape[:1] == first.shape[:1] else x for x in inputs]
            if node.op_type == "AffineGrid":
                one[1] = np.array([1, *inputs[1][1:]])
            for dtype in (np.float16, np.float32, np.float64):
                given = [x.astype(dtype) if x.dtype == first.dtype else x for x in one]
                compared += is_compared(node, given, 24)
    assert compared > 20


def test_nodes_in_each_older_form():
    forms = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        forms.setdefault(schema.name, set()).add(max(schema.since_version, 7))
    compared = sum(
        is_compared(node, inputs, opset)
        for node, inputs in first_cases()
        for opset in sorted(forms[node.op_type])[:-1]
    )
    assert compared > 150
