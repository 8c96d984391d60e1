"""`microsoft/resnet-50` from Hugging Face, written as opswitch calls."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import opswitch as osw
from opswitch import Tensor, ops

MODEL = "microsoft/resnet-50"
BLOCKS_PER_STAGE = (3, 4, 6, 3)

_MEAN, _DEVIATION = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])


def download() -> tuple[dict[str, np.ndarray], list[str]]:
    """The model's weights by name, and its 1,000 labels."""
    labels = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_bytes())["id2label"]
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    return weights, [labels[str(number)] for number in range(len(labels))]


def preprocess(photograph: Image.Image) -> np.ndarray:
    """The middle of a photograph as a batch of one, of shape (1, 3, 224, 224)."""
    upright = ImageOps.exif_transpose(photograph).convert("RGB")
    middle = ImageOps.fit(upright, (256, 256), Image.Resampling.BICUBIC).crop((16, 16, 240, 240))
    pixels = (np.asarray(middle, np.float32) / 255 - _MEAN) / _DEVIATION
    return np.ascontiguousarray(pixels.transpose(2, 0, 1)[None])


class ResNet50:
    def __init__(self, weights: Mapping[str, np.ndarray]) -> None:
        # A constant is packed into oneDNN's layout once, and no call has to check it.
        self.weights = {name: osw.constant(array) for name, array in weights.items()}

    def __call__(self, images: Tensor) -> Tensor:
        x = relu(self._layer("resnet.embedder.embedder", images, stride=2))
        x = ops.pooling(x, kernel=3, stride=2, pad=1)
        for stage, count in enumerate(BLOCKS_PER_STAGE):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                x = self._block(f"resnet.encoder.stages.{stage}.layers.{block}", x, stride)
        x = ops.pooling(x, pool_type="avg", global_pool=True)
        return ops.fully_connected(
            x, self.weights["classifier.1.weight"], self.weights["classifier.1.bias"]
        )

    def _block(self, name: str, x: Tensor, stride: int) -> Tensor:
        y = relu(self._layer(f"{name}.layer.0", x))
        y = relu(self._layer(f"{name}.layer.1", y, stride))
        y = self._layer(f"{name}.layer.2", y)
        if f"{name}.shortcut.convolution.weight" in self.weights:
            x = self._layer(f"{name}.shortcut", x, stride)
        return relu(ops.elemwise_add(y, x))

    def _layer(self, name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight = self.weights[f"{name}.convolution.weight"]
        statistics = [
            self.weights[f"{name}.normalization.{part}"]
            for part in ("weight", "bias", "running_mean", "running_var")
        ]
        x = ops.convolution(x, weight, stride=stride, pad=weight.shape[-1] // 2)
        return ops.batch_norm(x, *statistics, eps=1e-5)


def relu(x: Tensor) -> Tensor:
    return ops.activation(x, act_type="relu")
