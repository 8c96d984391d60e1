"""ResNet-50 in int8: how often it names float32's label, and how fast it is."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

import opswitch as osw
from benchmarks import deployments, engines, photographs
from benchmarks.timing import Figure, Result, against_fastest, interleave, require_agreement
from examples.resnet import ResNet50, download

Classifier = Callable[[np.ndarray], np.ndarray]

# Of the largest logit. Two int8 models round differently, and each is further from float32.
_TOLERANCE = 0.2


def _logits(model: Classifier, crops: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([model(crop) for crop in crops])


def run() -> Iterator[Result | Figure]:
    weights, _ = download()
    calibration = deployments.calibration_crops()
    scored = photographs.crops(photographs.SCORED, each=50, seed=2027)
    full = osw.compile(ResNet50(weights), fullgraph=True)
    small = osw.quantize(full, calibration)
    with tempfile.TemporaryDirectory() as folder:
        peer = engines.on_images(engines.onnx_runtime(deployments.resnet_operators(Path(folder))))
    models = {"opswitch": small, "ONNX Runtime int8": peer}

    expected = _logits(full, scored)
    for name, model in models.items():
        actual = _logits(model, scored)
        share = np.mean(actual.argmax(1) == expected.argmax(1))
        work = f"ResNet-50, int8: float32's top label on {len(scored)} unseen crops, {name}"
        yield Figure(work, f"{share:.1%}")
        # Far steadier than the label, which flips wherever two classes nearly tie.
        error = np.mean((actual - expected).std(1) / expected.std(1))
        yield Figure(f"ResNet-50, int8: mean relative error of the logits, {name}", f"{error:.3f}")

    image = calibration[0]
    for name, model in models.items():
        require_agreement(f"{name} against float32", model(image), full(image), _TOLERANCE)
    models["our float32"] = full
    times = interleave(
        {name: partial(model, image) for name, model in models.items()}, burst=0.05, rest=0.01
    )
    for name in ("our float32", "ONNX Runtime int8"):
        pair = {each: times[each] for each in ("opswitch", name)}
        yield against_fastest("ResNet-50, int8, batch 1", pair)
