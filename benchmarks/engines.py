"""The dedicated inference engines, each on the same ONNX file and all the cores."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import openvino

import opswitch as osw
from benchmarks.timing import Figure

Feed = dict[str, np.ndarray]
Engine = Callable[[Feed], Sequence[np.ndarray]]

PEER = "ONNX Runtime"
TURNS = {"rounds": 21, "burst": 0.08, "rest": 0.03}
CORES = len(os.sched_getaffinity(0))


def of_model(model: osw.Compiled) -> Engine:
    def run(feed: Feed) -> Sequence[np.ndarray]:
        results = model(**feed)
        return results if type(results) is tuple else [results]

    return run


def tokens(ids: np.ndarray) -> Feed:
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}


def peak_memory(title: str, path: Path, feeds: Sequence[Feed]) -> Figure:
    command, given = [sys.executable, "-m", "benchmarks.peak_memory"], pickle.dumps(feeds)
    with tempfile.TemporaryDirectory() as kernels:
        environment = {**os.environ, "OPSWITCH_CACHE_DIR": kernels, "OPSWITCH_DISK_CACHE": "1"}
        first, ours, theirs = (
            int(subprocess.check_output([*command, name, path], input=given, env=environment)) >> 10
            for name in ("opswitch", "opswitch", "onnxruntime")
        )
    value = f"{ours} MiB, {ours / theirs:.2f} of {PEER}'s {theirs}; {first} when it compiles"
    return Figure(f"{title}: peak memory", value)


def onnx_runtime(path: Path, is_exact: bool = False) -> Engine:
    """Without VNNI its sums of 8-bit products may saturate, unless it is asked to be exact."""
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", str(int(is_exact)))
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
