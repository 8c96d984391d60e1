"""Models as people deploy them: after ONNX Runtime's quantizers and optimizer, or from skl2onnx.

Each function writes one file into a folder, unless it is there already, and gives its path.
"""

import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx
import torch
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from skl2onnx import to_onnx
from sklearn.datasets import make_classification
from sklearn.ensemble import RandomForestClassifier

import opswitch as osw
from benchmarks import exports, photographs
from benchmarks.engines import Feed
from benchmarks.models import TorchResNet50
from examples import embeddings, resnet
from opswitch.operators.fused.int8 import largest_weight

Maker = Callable[[Path], Path]


def _kept(write: Callable[[Path], None]) -> Maker:
    @functools.wraps(write)
    def make(folder: Path) -> Path:
        if not (path := folder / f"{write.__name__}.onnx").exists():
            logging.disable(logging.WARNING)
            write(path)
            logging.disable(logging.NOTSET)
        return path

    return make


def minilm(_: Path, name: str = "model") -> Path:
    return Path(hf_hub_download(embeddings.REPOSITORY, f"onnx/{name}.onnx"))


@_kept
def minilm_optimized(path: Path) -> None:
    model = optimize_model(str(minilm(path)), "bert", num_heads=12, hidden_size=384)
    model.save_model_to_file(str(path))


def _with_four_bits(source: Path, path: Path) -> None:
    quantizer = MatMulNBitsQuantizer(onnx.load(source), block_size=32, is_symmetric=True)
    quantizer.process()
    onnx.save(quantizer.model.model, path)


@_kept
def minilm_4_bits(path: Path) -> None:
    _with_four_bits(minilm(path), path)


def smollm_token(length: int) -> Feed:
    shape = len(exports.SmolLm2.CACHE), 1, 3, length, exports.DEPTH
    past = np.random.default_rng(0).standard_normal(shape, np.float32)
    cache = dict(zip(exports.SmolLm2.CACHE, past, strict=True))
    return {"token": np.array([[464]]), "place": np.array([[length]]), **cache}


@_kept
def smollm(path: Path) -> None:
    exports.export(exports.SmolLm2(), smollm_token(4), path, exports.SmolLm2.CACHE)
    # The quantizers take only weights that are initializers, which this makes of them.
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)


@_kept
def smollm_int8(path: Path) -> None:
    quantization.quantize_dynamic(smollm(path.parent), path, per_channel=True)


@_kept
def smollm_4_bits(path: Path) -> None:
    _with_four_bits(smollm(path.parent), path)


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, batches: Sequence[np.ndarray]) -> None:
        self._rest = iter(batches)

    def get_next(self) -> Feed | None:
        return next(({"images": batch} for batch in self._rest), None)


@functools.cache
def calibration_crops() -> list[np.ndarray]:
    return photographs.crops(photographs.CALIBRATION, each=8, seed=0)


@_kept
def resnet_float32(path: Path) -> None:
    network = TorchResNet50(resnet.download()[0], torch.contiguous_format)
    exports.export(network, {"images": calibration_crops()[0]}, path)
    quantization.quant_pre_process(path, path, skip_symbolic_shape=True)


def _calibrated(path: Path, **options: object) -> None:
    # `reduce_range` is its own advice for a CPU whose 16-bit sums would saturate.
    options |= {"per_channel": True, "reduce_range": largest_weight() < 127}
    batches = _Batches(calibration_crops())
    quantization.quantize_static(resnet_float32(path.parent), path, batches, **options)


@_kept
def resnet_qdq(path: Path) -> None:
    """Signed activations, which are the quantizer's default."""
    _calibrated(path)


@_kept
def resnet_operators(path: Path) -> None:
    """Unsigned activations and signed weights, as operators: its fastest format on x86."""
    form, unsigned = quantization.QuantFormat.QOperator, quantization.QuantType.QUInt8
    _calibrated(path, quant_format=form, activation_type=unsigned)


@_kept
def resnet_ours(path: Path) -> None:
    model = osw.quantize(osw.load_onnx(resnet_float32(path.parent)), calibration_crops())
    osw.save_onnx(model, path)


def table() -> tuple[np.ndarray, np.ndarray]:
    """Rows of 30 features, in three classes."""
    rows, classes = make_classification(5000, 30, n_informative=12, n_classes=3, random_state=0)
    return rows.astype(np.float32), classes


@_kept
def forest(path: Path) -> None:
    rows, classes = table()
    model = RandomForestClassifier(100, random_state=0).fit(rows[:4000], classes[:4000])
    onnx.save(to_onnx(model, rows[:1], options={"zipmap": False}), path)
