"""Whole networks in float32, against eager PyTorch and the dedicated inference engines."""

import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image

import opswitch as osw
from benchmarks import engines, exports, models
from benchmarks.timing import (
    Figure,
    Result,
    against_fastest,
    duration,
    interleave,
    race,
    require_agreement,
)
from examples import resnet
from opswitch.graph.execution.report import GraphPlan
from opswitch.runtime.memory import format_bytes

Network = Callable[[np.ndarray], np.ndarray]

# Long enough for the last contender's threads to stop spinning.
REST = 0.03


def _call_by_call(weights: dict[str, np.ndarray], images: np.ndarray) -> Result:
    layouts = {"channels-last": torch.channels_last, "contiguous": torch.contiguous_format}
    peers = {
        f"eager PyTorch, {name}": partial(
            models.TorchResNet50(weights, layout),
            torch.from_numpy(images).contiguous(memory_format=layout),
        )
        for name, layout in layouts.items()
    }
    ours = partial(resnet.ResNet50(weights), images)
    with torch.inference_mode():
        return race("ResNet-50, batch 1, call by call", ours, peers, rounds=21, burst=0.1)


def _first_call(load: Callable[[], Network], images: np.ndarray) -> tuple[Network, float]:
    start = time.perf_counter()
    network = load()
    network(images)
    return network, time.perf_counter() - start


def _compiled(
    title: str,
    network: Network,
    module: torch.nn.Module,
    images: np.ndarray,
) -> Iterator[Result | Figure]:
    with tempfile.TemporaryDirectory() as folder:
        path = exports.export(module, {"images": images}, Path(folder, "network.onnx"))
        loaders = {
            "compiled": partial(osw.compile, network, fullgraph=True),
            "tuned": partial(osw.compile, network, fullgraph=True, tune=True),
            **{
                name: lambda load=load: engines.on_images(load(path))
                for name, load in engines.ENGINES.items()
            },
        }
        loaded = {name: _first_call(load, images) for name, load in loaders.items()}
    works = {name: partial(ready, images) for name, (ready, _) in loaded.items()}
    for name, work in works.items():
        require_agreement(f"{title}, {name}", work(), works["ONNX Runtime"](), 1e-4)
    times = interleave(works, rounds=41 if len(images) == 1 else 9, burst=0.08, rest=REST)
    peers = {name: times[name] for name in engines.ENGINES}
    for name in ("compiled", "tuned"):
        yield against_fastest(f"{title}, {name}", {name: times[name], **peers})

    first_calls = (f"{name} {duration(seconds)}" for name, (_, seconds) in loaded.items())
    yield Figure(f"{title}: loading and first call", ", ".join(first_calls))
    plan = loaded["compiled"][0].plan(images)
    yield Figure(
        f"{title}: memory for intermediates",
        f"{format_bytes(plan.arena_bytes)}; the largest set live at once is "
        f"{format_bytes(plan.live_bytes)}",
    )
    rate = _operations(plan) / np.median(times["compiled"]) / 1e9
    yield Figure(f"{title}: arithmetic, compiled", f"{rate:.0f} GFLOP/s; the peak is {_peak():.0f}")


def _operations(plan: GraphPlan) -> int:
    linear = [step for step in plan.steps if step.ops[0] in ("Convolution", "FullyConnected")]
    weights = [step.decision.inputs[1] for step in linear]
    return sum(
        2 * step.outputs[0].size * weight.size // weight.shape[0]
        for step, weight in zip(linear, weights, strict=True)
    )


def _peak() -> float:
    """GFLOP/s of a large layer whose data stay in cache, in the best of many short turns."""
    weight = osw.constant(np.ones((128, 128, 3, 3), np.float32))
    images = np.ones((2, 30, 30, 128), np.float32).transpose(0, 3, 1, 2)
    layer = osw.compile(lambda x: osw.ops.convolution(x, weight), fullgraph=True)
    seconds = min(interleave({"layer": partial(layer, images)}, rounds=100, burst=0.02)["layer"])
    return _operations(layer.plan(images)) / seconds / 1e9


def run() -> Iterator[Result | Figure]:
    weights, _ = resnet.download()
    photograph = resnet.preprocess(Image.fromarray(skimage.data.chelsea()))
    yield _call_by_call(weights, photograph)

    network = resnet.ResNet50(weights)
    module = models.TorchResNet50(weights, torch.contiguous_format)
    yield from _compiled("ResNet-50, batch 1", network, module, photograph)
    batch = np.concatenate([np.roll(photograph, 7 * shift, axis=-1) for shift in range(16)])
    yield from _compiled("ResNet-50, batch 16", network, module, batch)
    mobile = models.MobileNetV2()
    yield from _compiled("MobileNetV2, batch 1", mobile.in_opswitch(), mobile, photograph)
