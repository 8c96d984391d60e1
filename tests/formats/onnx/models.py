"""Small models in ONNX's text form."""

import numpy as np
import onnx
from onnx import numpy_helper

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
