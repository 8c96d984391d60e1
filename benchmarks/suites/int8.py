"""ResNet-50 in int8: how often it names float32's label, and how fast it is."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from onnxruntime import quantization

import opswitch as osw
from benchmarks import engines, exports, photographs
from benchmarks.models import TorchResNet50
from benchmarks.timing import Figure, Result, against_fastest, interleave, require_agreement
from examples.resnet import ResNet50, download
from opswitch.operators.fused.int8 import largest_weight

Classifier = Callable[[np.ndarray], np.ndarray]

# Of the largest logit. Two int8 models round differently, and each is further from float32.
_TOLERANCE = 0.2


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[np.ndarray]) -> None:
        self._rest = iter(batches)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": batch} for batch in self._rest), None)


def _onnx_runtime_int8(module: torch.nn.Module, batches: Sequence[np.ndarray]) -> Classifier:
    """Unsigned activations and signed weights, as operators: its fastest format on x86."""
    with tempfile.TemporaryDirectory() as folder:
        model, small = Path(folder, "float32.onnx"), Path(folder, "int8.onnx")
        exports.export(module, {"images": batches[0]}, model)
        quantization.quant_pre_process(model, model, skip_symbolic_shape=True)
        quantization.quantize_static(
            model,
            small,
            _Batches(batches),
            quant_format=quantization.QuantFormat.QOperator,
            per_channel=True,
            activation_type=quantization.QuantType.QUInt8,
            # Its own advice for a CPU whose 16-bit sums would saturate.
            reduce_range=largest_weight() < 127,
        )
        return engines.on_images(engines.onnx_runtime(small))


def _logits(model: Classifier, crops: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([model(crop) for crop in crops])


def run() -> Iterator[Result | Figure]:
    weights, _ = download()
    calibration = photographs.crops(photographs.CALIBRATION, each=8, seed=0)
    scored = photographs.crops(photographs.SCORED, each=50, seed=2027)
    full = osw.compile(ResNet50(weights), fullgraph=True)
    small = osw.quantize(full, calibration)
    peer = _onnx_runtime_int8(TorchResNet50(weights, torch.contiguous_format), calibration)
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
    for name, goal in (("our float32", 0.75), ("ONNX Runtime int8", 0.95)):
        pair = {each: times[each] for each in ("opswitch", name)}
        yield against_fastest("ResNet-50, int8, batch 1", pair, goal)
