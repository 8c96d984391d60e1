"""The dedicated inference engines, each on the same ONNX file and all the cores."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnxruntime
import openvino
import torch

Engine = Callable[[np.ndarray], np.ndarray]

CORES = len(os.sched_getaffinity(0))


def export(module: torch.nn.Module, images: np.ndarray, path: Path) -> Path:
    with warnings.catch_warnings(action="ignore"):
        example = (torch.from_numpy(images),)
        torch.onnx.export(module.eval(), example, path, input_names=["images"], dynamo=False)
    return path


def onnx_runtime(path: Path) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    # Its threads spin during a run, as usual, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda images: session.run(None, {"images": images})[0]


def open_vino(path: Path) -> Engine:
    # Left alone it computes in bfloat16 where the CPU has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda images: request.infer([images], share_inputs=True)[0]


ENGINES = {"OpenVINO": open_vino, "ONNX Runtime": onnx_runtime}
