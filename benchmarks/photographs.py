"""Crops of the photographs that come with scikit-image and scikit-learn."""

from collections.abc import Iterable
from importlib.resources import files

import numpy as np
from PIL import Image

from examples.resnet import preprocess

CALIBRATION = ("astronaut.png", "china.jpg", "coins.png", "motorcycle_left.png")
SCORED = ("camera.png", "chelsea.png", "coffee.png", "flower.jpg", "rocket.jpg")


def crops(names: Iterable[str], each: int) -> list[np.ndarray]:
    """Random squares of half to all of the shorter side, as ResNet-50's batches of one."""
    rng, batches = np.random.default_rng(0), []
    for name in names:
        in_sklearn = name in ("china.jpg", "flower.jpg")
        with Image.open(
            files("sklearn.datasets.images" if in_sklearn else "skimage.data") / name
        ) as photograph:
            for _ in range(each):
                side = round(min(photograph.size) * rng.uniform(0.5, 1))
                left, top = (int(rng.integers(length - side + 1)) for length in photograph.size)
                batches.append(preprocess(photograph.crop((left, top, left + side, top + side))))
    return batches
