"""Timing a checkpoint against MXNet 1.9.1, which runs in processes of its own."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np

import opswitch as osw
from benchmarks.timing import Result, against_fastest, require_agreement, seconds_each

PEER = Path(__file__).with_name("mxnet_peer.py")
# MXNet's name for each way to run.
PLAIN, FUSED = "NONE", "MKLDNN"
TITLES = {PLAIN: "MXNet 1.9.1", FUSED: "MXNet 1.9.1, fused"}
REST = 0.1


def _started(stack: ExitStack, backend: str, *paths: Path) -> Callable[[int], float]:
    """A function from a number of calls to the seconds that each takes."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    # Left alone, MXNet takes half of the cores.
    environment = {"OMP_NUM_THREADS": str(len(os.sched_getaffinity(0))), **os.environ}
    environment["MXNET_SUBGRAPH_BACKEND"] = backend
    command = [os.environ["MXNET_PYTHON"], PEER, *paths]
    peer = stack.enter_context(subprocess.Popen(command, text=True, env=environment, **pipes))

    def seconds(calls: int) -> float:
        print(calls, file=peer.stdin, flush=True)
        return float(peer.stdout.readline())

    seconds(1)
    return seconds


def race_mxnet(
    work: str,
    symbol: Path,
    params: Path | None,
    inputs: Mapping[str, np.ndarray],
    *,
    backends: Sequence[str],
    rounds: int,
    calls: int,
) -> Result:
    """Without `params`, the weights are drawn. The outputs must agree with each backend's."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        given, results = Path(name, "inputs.npz"), Path(name, "outputs.npz")
        params, peers, expected = params or Path(name, "drawn.params"), {}, []
        np.savez(given, **inputs)
        for backend in backends:
            peers[TITLES[backend]] = _started(stack, backend, symbol, params, given, results)
            with np.load(results) as outputs:
                expected.append(list(outputs.values()))
        ours = partial(osw.load_mxnet(symbol, params), **inputs)
        for theirs in expected:
            require_agreement(work, ours() if len(theirs) > 1 else [ours()], theirs)

        def own_seconds(calls: int) -> float:
            ours()
            return seconds_each(ours, calls)

        contenders = {"opswitch": own_seconds, **peers}
        times: dict[str, list[float]] = {title: [] for title in contenders}
        for _ in range(rounds):
            for title, seconds in contenders.items():
                time.sleep(REST)
                times[title].append(seconds(calls))
    return against_fastest(work, times)
