"""Files from other tools' quantizers, optimizers and converters, beside ONNX Runtime."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np

import opswitch as osw
from benchmarks import deployments, photographs
from benchmarks.engines import PEER, TURNS, Feed, of_model, onnx_runtime, peak_memory, tokens
from benchmarks.timing import Figure, Result, race, require_agreement

RANDOM = np.random.default_rng(0)


def _beside(title: str, path: Path, feed: Feed, tolerance: float = 1e-3) -> Result:
    ours = partial(of_model(osw.load_onnx(path)), feed)
    require_agreement(title, ours(), onnx_runtime(path, is_exact=True)(feed), tolerance)
    return race(title, ours, {PEER: partial(onnx_runtime(path), feed)}, tolerance=None, **TURNS)


def _minilm(folder: Path) -> Iterator[Result | Figure]:
    files = {
        "dynamic int8": deployments.minilm(folder, "model_quantized"),
        "after the optimizer": deployments.minilm_optimized(folder),
        "4-bit weights": deployments.minilm_4_bits(folder),
    }
    feeds = {n: tokens(RANDOM.integers(1000, 20_000, (1, n))) for n in (16, 128)}
    for name, path in files.items():
        # One value that rounds the other way grows from layer to layer.
        tolerance = 0.1 if "int8" in name else 1e-3
        yield from (
            _beside(f"MiniLM, {name}, {n} tokens", path, x, tolerance) for n, x in feeds.items()
        )
    yield peak_memory("MiniLM, dynamic int8", files["dynamic int8"], [feeds[128]])


def _resnet(folder: Path) -> Iterator[Result | Figure]:
    feed, crops = (
        {"images": deployments.calibration_crops()[0]},
        photographs.crops(photographs.SCORED, each=12, seed=2027),
    )
    qdq, operators = deployments.resnet_qdq(folder), deployments.resnet_operators(folder)
    yield _beside("ResNet-50, QDQ", qdq, feed, 0.1)
    yield _beside("ResNet-50, QOperator", operators, feed, 0.1)
    yield peak_memory("ResNet-50, QDQ", qdq, [feed])
    engines = of_model(osw.load_onnx(qdq)), onnx_runtime(qdq)
    labels = [[engine({"images": x})[0].argmax() for x in crops] for engine in engines]
    work = f"ResNet-50, QDQ: {PEER}'s label on {len(crops)} crops"
    yield Figure(work, f"{np.mean(np.equal(*labels)):.1%}")
    ours, theirs = (
        partial(onnx_runtime(path), feed) for path in (deployments.resnet_ours(folder), operators)
    )
    work = f"Our int8 ResNet-50 file, run on {PEER}"
    yield race(work, ours, {"its own int8 file": theirs}, tolerance=None, **TURNS)


def run() -> Iterator[Result | Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder, token = Path(name), deployments.smollm_token(30)
        yield from _minilm(folder)
        yield from _resnet(folder)
        yield _beside("SmolLM2, dynamic int8, a token", deployments.smollm_int8(folder), token, 0.1)
        yield _beside("SmolLM2, 4-bit weights, a token", deployments.smollm_4_bits(folder), token)
        for count in (1000, 1):
            feed = {"X": deployments.table()[0][-count:]}
            work = f"A forest of 100 trees, {count:,} row{'s' * (count > 1)}"
            yield _beside(work, deployments.forest(folder), feed)
