"""Two published face models, against MXNet 1.9.1 with its fusion on."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.mxnet_race import FUSED, race_mxnet
from benchmarks.timing import Figure, Result

# The input's shape and largest value.
MODELS = {"V1": ((1, 1, 100, 100), 1), "V3": ((1, 3, 112, 112), 255)}


def run() -> Iterator[Result | Figure]:
    for name, (shape, scale) in MODELS.items():
        prefix = Path(os.environ.get("MOBILEFACE", "."), f"MobileFace_Identification_{name}")
        symbol, params = Path(f"{prefix}-symbol.json"), Path(f"{prefix}-0000.params")
        if os.environ.get("MXNET_PYTHON") and symbol.exists():
            inputs = {"data": np.random.default_rng(0).random(shape, np.float32) * scale}
            work = f"MobileFace {name}, batch 1, compiled"
            yield race_mxnet(work, symbol, params, inputs, backends=[FUSED], rounds=21, calls=50)
        else:
            yield Figure(f"MobileFace {name}", "not measured: set MOBILEFACE to the model's folder")
