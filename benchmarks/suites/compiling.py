"""The time to a first result: in a new process, and as a compiled function's graph grows."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download

import opswitch as osw
from benchmarks import restarts
from benchmarks.timing import Figure, Result, against_fastest, duration, race
from examples import embeddings
from opswitch import ops

WIDTH = 16
Case = tuple[Callable[..., Any], tuple[Any, ...]]
FIRST_CALLS = """
import numpy as np
from opswitch import ops
x = np.ones(16, "float32")
ops.log(ops.elemwise_add(x, x))
"""
DERIVED = """
import numpy as np
import opswitch as osw
from opswitch import ops

@osw.operator(derive=True)
def swish(x: osw.Tensor) -> osw.Tensor:
    return x / (1 + np.exp(-x))

x = np.ones(1 << 20, "float32")
"""


def _weights(count: int) -> list[np.ndarray]:
    return list(np.random.default_rng(0).standard_normal((count, WIDTH, WIDTH), np.float32) / 4)


def _layers(weights: list[np.ndarray], x: osw.Tensor) -> osw.Tensor:
    for weight in weights:
        x = ops.activation(ops.fully_connected(x, weight), act_type="tanh")
    return ops.sum(x)


def training_step(nodes: int) -> Case:
    """Each layer is two calls forward, two backward and an update."""

    def step(weights: list[np.ndarray], x: osw.Tensor) -> osw.Tensor:
        loss, gradients = osw.value_and_grad(_layers)(weights, x)
        for weight, gradient in zip(weights, gradients, strict=True):
            ops.sgd_update(weight, gradient, lr=0.1)
        return loss

    return step, (_weights(nodes // 5), np.ones((8, WIDTH), np.float32))


def inference(nodes: int) -> Case:
    """Each layer has weights of its own, which are packed."""
    weights = [osw.constant(each) for each in _weights(nodes // 2)]
    return lambda x: _layers(weights, x), (np.ones((8, WIDTH), np.float32),)


def first_call(fn: Callable[..., Any], arguments: tuple[Any, ...]) -> float:
    start = time.perf_counter()
    osw.compile(fn, fullgraph=True)(*arguments)
    return time.perf_counter() - start


def new_process() -> Result:
    """Against the imports that a program with sparse arrays and special functions pays anyway."""

    def python(code: str) -> None:
        # With cached bytecode, as after an install.
        environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": ""}
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)

    work = "A new process that imports `ops` and makes two small calls"
    peers = {"importing SciPy": partial(python, "import scipy.sparse, scipy.special")}
    return race(work, partial(python, FIRST_CALLS), peers, tolerance=None, rounds=9)


def first_derived_call() -> Figure:
    calls = {"kept": "swish(x)", "compiled": "with osw.config(disk_cache=False): swish(x)"}
    kept, compiled = (float(np.median(x)) for x in restarts.seconds(DERIVED, calls).values())
    return Figure(
        "A derived operator's first large call in a new process, after the import",
        f"{duration(kept)} with kernels on disk, {duration(compiled)} without",
    )


def first_result_of_a_model() -> Result:
    path = hf_hub_download(embeddings.REPOSITORY, "onnx/model.onnx")
    start = f"""
import numpy as np
path, ids = {path!r}, np.arange(1000, 1016)[None]
feed = dict(input_ids=ids, attention_mask=np.ones_like(ids), token_type_ids=0 * ids)
"""
    ours = "import opswitch; opswitch.load_onnx(path)(**feed)"
    theirs = "import onnxruntime; onnxruntime.InferenceSession(path).run(None, feed)"
    work = "MiniLM's first result in a new process, with kernels on disk: import, load and call"
    return against_fastest(
        work, restarts.seconds(start, {"opswitch": ours, "ONNX Runtime": theirs})
    )


def run() -> Iterator[Result | Figure]:
    yield new_process()
    yield first_result_of_a_model()
    yield first_derived_call()
    for title, case in (("A training step", training_step), ("Fused layers", inference)):
        first_call(*case(10))
        for nodes in (1250, 5000, 20_000):
            seconds = float(np.median([first_call(*case(nodes)) for _ in range(3)]))
            yield Figure(f"{title} of {nodes:,} nodes, to its first result", duration(seconds))
