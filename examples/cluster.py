"""Run a compiled checkpoint and a user's operator over a Dask array, on a cluster of processes.

python -m examples.cluster
python -m examples.cluster --checkpoint net-symbol.json net-0000.params --shape 3 224 224
"""

import argparse
import json
import struct
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_limits

import opswitch as osw


@osw.operator
def whiten(images: osw.Tensor, *, epsilon: float = 1e-5) -> osw.Tensor:
    """Give each image a mean of zero and a variance of one."""
    axes = tuple(range(1, images.ndim))
    centred = images - images.mean(axes, keepdims=True)
    return centred / np.sqrt(centred.var(axes, keepdims=True) + epsilon)


def predict(images: np.ndarray, model: osw.Compiled) -> np.ndarray:
    # A limit holds for the thread that sets it, so it is set here, where the work is done.
    with threadpool_limits(1):
        return model(whiten(images)).reshape(len(images), -1)


def write_checkpoint(folder: Path, channels: int) -> tuple[Path, Path]:
    """A convolution with random weights, a ReLU and a global average, in MXNet's two files."""
    weight = np.random.default_rng(0).standard_normal((16, channels, 3, 3), np.float32)
    layers = [
        ("null", "data", [], {}),
        ("null", "weight", [], {}),
        ("Convolution", "conv", [0, 1], {"kernel": "(3, 3)", "num_filter": "16", "no_bias": "1"}),
        ("Activation", "relu", [2], {"act_type": "relu"}),
        ("Pooling", "pool", [3], {"global_pool": "1", "pool_type": "avg", "kernel": "(1, 1)"}),
    ]
    nodes = [
        {"op": op, "name": name, "inputs": [[each, 0] for each in inputs], "attrs": attrs}
        for op, name, inputs, attrs in layers
    ]
    symbol, params = folder / "net-symbol.json", folder / "net-0000.params"
    symbol.write_text(json.dumps({"nodes": nodes, "heads": [[len(nodes) - 1, 0]]}))
    one_array = struct.pack("<QQQ", 0x112, 0, 1)
    dense_float32 = struct.pack("<Iii4qiii", 0xF993FAC9, 0, 4, *weight.shape, 1, 0, 0)
    one_name = struct.pack("<QQ10s", 1, 10, b"arg:weight")
    params.write_bytes(one_array + dense_float32 + weight.tobytes() + one_name)
    return symbol, params


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--checkpoint", nargs=2, type=Path, metavar=("SYMBOL", "PARAMS"))
    parser.add_argument("--shape", nargs="+", type=int, default=[3, 32, 32], help="of one input")
    parser.add_argument("--count", type=int, default=256, help="of random inputs")
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        files = options.checkpoint or write_checkpoint(Path(folder), options.shape[0])
        model = osw.load_mxnet(*files)
    shape, chunks = (options.count, *options.shape), (16, *options.shape)
    images = da.random.default_rng(0).random(shape, dtype=np.float32, chunks=chunks)
    first = predict(images.blocks[0].compute(scheduler="sync"), model)

    local = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with LocalCluster(n_workers=options.workers, **local) as cluster, Client(cluster) as client:
        # Sent once, the model is compiled once on each worker, and not once for each block.
        shared = client.scatter(model, broadcast=True)
        scores = images.map_blocks(
            predict,
            shared,
            drop_axis=range(2, images.ndim),
            chunks=(images.chunks[0], first.shape[1]),
            meta=first,
        ).compute()

    np.testing.assert_allclose(scores[: len(first)], first, rtol=1e-3, atol=1e-4)
    print(f"{options.workers} workers gave scores of shape {scores.shape}, as this process does")


if __name__ == "__main__":
    main()
