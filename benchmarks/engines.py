"""The dedicated inference engines, each on the same ONNX file and all the cores."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

Feed = dict[str, np.ndarray]
Engine = Callable[[Feed], Sequence[np.ndarray]]

CORES = len(os.sched_getaffinity(0))


def onnx_runtime(path: Path) -> Engine:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = CORES
    # Its threads spin during a run, as usual, but not on into the next contender's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def open_vino(path: Path) -> Engine:
    # Left alone it computes in bfloat16 where the CPU has that.
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(path, "CPU", settings).create_infer_request()
    return lambda feed: request.infer(feed, share_inputs=True).to_tuple()


def on_images(engine: Engine) -> Callable[[np.ndarray], np.ndarray]:
    return lambda images: engine({"images": images})[0]


ENGINES = {"OpenVINO": open_vino, "ONNX Runtime": onnx_runtime}
