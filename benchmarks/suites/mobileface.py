"""Two published face models, against MXNet 1.9.1 with its fusion on."""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import opswitch as osw
from benchmarks.timing import Figure, Result, against_fastest, require_agreement, seconds_each

# The input's shape and largest value, and the goal.
MODELS = {"V1": ((1, 1, 100, 100), 1, 0.85), "V3": ((1, 3, 112, 112), 255, 0.7)}
PEER = Path(__file__).parents[1] / "mxnet_peer.py"
ROUNDS, CALLS, REST = 21, 50, 0.1


def _race(name: str, prefix: Path, python: str, folder: Path) -> Result:
    shape, scale, goal = MODELS[name]
    images = np.random.default_rng(0).random(shape, np.float32) * scale
    np.save(folder / "input.npy", images)
    ours = partial(osw.load_mxnet(f"{prefix}-symbol.json", f"{prefix}-0000.params"), images)
    command = [python, PEER, prefix, folder / "input.npy", folder / "output.npy"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    times: dict[str, list[float]] = {"opswitch": [], "MXNet 1.9.1, fused": []}
    # Left alone, MXNet takes half of the cores.
    environment = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), **os.environ}
    with subprocess.Popen(command, text=True, env=environment, **pipes) as peer:

        def theirs() -> float:
            print(CALLS, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        theirs()
        require_agreement(f"MobileFace {name}", ours(), np.load(folder / "output.npy"))
        for _ in range(ROUNDS):
            time.sleep(REST)
            ours()
            times["opswitch"].append(seconds_each(ours, CALLS))
            time.sleep(REST)
            times["MXNet 1.9.1, fused"].append(theirs())
    return against_fastest(f"MobileFace {name}, batch 1, compiled", times, goal)


def run() -> Iterator[Result | Figure]:
    python, checkpoints = os.environ.get("MXNET_PYTHON"), os.environ.get("MOBILEFACE")
    for name in MODELS:
        prefix = Path(checkpoints or ".", f"MobileFace_Identification_{name}")
        if python and Path(f"{prefix}-symbol.json").exists():
            with tempfile.TemporaryDirectory() as folder:
                yield _race(name, prefix, python, Path(folder))
        else:
            yield Figure(f"MobileFace {name}", "not measured: set MOBILEFACE to the model's folder")
