"""Records what MXNet 1.9.1 gives for two published graphs with drawn weights, into published.npz.

Run it with a Python that has MXNet, with MXNET_SUBGRAPH_BACKEND=NONE, and with the graphs' folder
as its argument. It keeps the shape of each weight, and some of the outputs.
"""

import sys
import zlib
from pathlib import Path

import numpy as np

_RANDOM = np.random.RandomState(0)
_POOL = np.float32(_RANDOM.randn(100_003))
INPUTS = {
    "lstm_ptb": {"data": np.float32(_RANDOM.randint(10_000, size=(10, 2)))},
    "bert_qa": {
        "data0": np.float32(_RANDOM.randint(30_000, size=(1, 384))),
        "data1": np.float32([np.arange(384) > 20]),
        "data2": np.float32([300]),
    },
}


def drawn(name, shape):
    """Drawing a hundred million numbers would take seconds, so a few are repeated."""
    scale = 0.1 if name.startswith(("embed", "lstm", "pred")) else 0.03
    pool = np.roll(_POOL, zlib.crc32(name.encode())) * np.float32(scale) + name.endswith("gamma")
    return np.resize(pool, shape)


def sample(output):
    return output.ravel()[:: 1 + output.size // 1000]


def record(path, inputs):
    import mxnet as mx

    shapes = {name: array.shape for name, array in inputs.items()}
    shapes |= {"softmax_label": shapes["data"]} if "data" in shapes else {}
    executor = mx.sym.load(str(path)).simple_bind(mx.cpu(), grad_req="null", **shapes)
    params = {name: array for name, array in executor.arg_dict.items() if name not in shapes}
    for name, array in params.items():
        array[:] = drawn(name, array.shape)
    found = {"output": sample(executor.forward(**inputs)[0].asnumpy()), "names": list(params)}
    return found | {"shapes": [(*array.shape, 0)[:2] for array in params.values()]}


if __name__ == "__main__":
    arrays = {
        f"{name}/{key}": value
        for name, inputs in INPUTS.items()
        for key, value in record(Path(sys.argv[1], f"{name}-symbol.json"), inputs).items()
    }
    np.savez_compressed(Path(__file__).with_name("published.npz"), **arrays)
