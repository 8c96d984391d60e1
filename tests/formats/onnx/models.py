"""Small models in ONNX's text form."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

import opswitch as osw


def parsed(text, opset=21, **weights):
    header = f'<ir_version: 10, opset_import: ["" : {opset}, "ai.onnx.ml" : 3, "mine" : 1]>\n'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    return model


def loaded(text, opset=21, **weights):
    return osw.load_onnx(parsed(text, opset, **weights))


def as_tuple(results):
    return results if type(results) is tuple else (results,)


def steps_of(plan):
    return [(step.ops, step.decision.op, step.decision.backend) for step in plan.steps]


def on_onnx_runtime(model, *inputs):
    import onnxruntime

    model = onnx.load(model, load_external_data=False) if not hasattr(model, "graph") else model
    weights = {each.name for each in model.graph.initializer}
    names = [each.name for each in model.graph.input if each.name not in weights]
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return tuple(session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True))))


def of_one_node(op_type, *inputs, opset=21, outputs=1, **attributes):
    """Its inputs have the dtypes and ranks of these, and free lengths."""
    names = [f"x{at}" for at in range(len(inputs))]
    results = [f"y{at}" for at in range(outputs)]
    domain = "" if onnx.defs.has(op_type) else "ai.onnx.ml"
    graph = helper.make_graph(
        [helper.make_node(op_type, names, results, domain=domain, **attributes)],
        "g",
        [
            helper.make_tensor_value_info(
                name, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim
            )
            for name, x in zip(names, inputs, strict=True)
        ],
        [*map(helper.make_empty_tensor_value_info, results)],
    )
    ml_opset = 5 if op_type == "TreeEnsemble" else 4
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", ml_opset)]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets)


def run_node(op_type, *inputs, **options):
    with osw.config(fallback="error"):
        return osw.load_onnx(of_one_node(op_type, *inputs, **options))(*inputs)
