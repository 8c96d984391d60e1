"""Published recurrent, transformer and detection graphs with drawn weights, against MXNet 1.9.1."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.mxnet_race import FUSED, PLAIN, race_mxnet
from benchmarks.timing import Figure, Result

_RNG = np.random.default_rng(0)


def _ids(count: int, *shape: int) -> np.ndarray:
    return _RNG.integers(count, size=shape).astype(np.float32)


_QUESTION = {"data0": _ids(30522, 1, 384), "data1": _ids(2, 1, 384), "data2": np.float32([300])}
_IMAGE = {"data": _RNG.standard_normal((1, 3, 512, 512), np.float32)}
# The title, the file's name, the inputs, and the calls in each round.
MODELS = [
    ("LSTM language model, 10 steps of 2", "lstm_ptb", {"data": _ids(10000, 10, 2)}, 50),
    ("LSTM language model, 35 steps of 20", "lstm_ptb", {"data": _ids(10000, 35, 20)}, 3),
    ("BERT for questions, 384 tokens", "bert_qa", _QUESTION, 1),
    ("SSD on VGG-16, 512 by 512", "gluoncv_ssd_vgg", _IMAGE, 1),
]


def run() -> Iterator[Result | Figure]:
    for work, name, inputs, calls in MODELS:
        symbol = Path(os.environ.get("MXNET_GRAPHS", "."), f"{name}-symbol.json")
        if os.environ.get("MXNET_PYTHON") and symbol.exists():
            backends, rounds = [PLAIN, FUSED], 15 if calls > 1 else 5
            yield race_mxnet(
                work, symbol, None, inputs, backends=backends, rounds=rounds, calls=calls
            )
        else:
            yield Figure(work, f"not measured: set MXNET_GRAPHS to the folder of {symbol.name}")
