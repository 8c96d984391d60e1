"""Crops of photographs that come with well-known packages."""

from collections.abc import Iterable
from importlib.resources import files

import numpy as np
from PIL import Image

from examples.resnet import preprocess

CALIBRATION = (
    "skimage/data/astronaut.png",
    "sklearn/datasets/images/china.jpg",
    "skimage/data/coins.png",
    "skimage/data/motorcycle_left.png",
)
#: Held out: the score on these says nothing once quantization has been tuned against them.
SCORED = (
    "matplotlib/mpl-data/sample_data/grace_hopper.jpg",
    "skimage/data/grass.png",
    "skimage/data/moon.png",
    "skimage/data/text.png",
    "pywt/data/ascent.npz",
    "pywt/data/aero.npz",
)


def crops(paths: Iterable[str], each: int, seed: int) -> list[np.ndarray]:
    """Random squares of half to all of the shorter side, as ResNet-50's batches of one."""
    rng, batches = np.random.default_rng(seed), []
    for photograph in map(_read, paths):
        for _ in range(each):
            side = round(min(photograph.size) * rng.uniform(0.5, 1))
            left, top = (int(rng.integers(length - side + 1)) for length in photograph.size)
            batches.append(preprocess(photograph.crop((left, top, left + side, top + side))))
    return batches


def _read(path: str) -> Image.Image:
    package, inside = path.split("/", 1)
    with (files(package) / inside).open("rb") as file:
        if path.endswith(".npz"):
            return Image.fromarray(np.load(file)["data"])
        return Image.open(file).copy()
