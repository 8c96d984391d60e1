"""The tour, and then ResNet-50 on a photograph: `python -m examples.demo [PHOTO]`."""

import argparse
import statistics
import timeit
from collections import Counter
from collections.abc import Callable

import numpy as np
import skimage.data
from PIL import Image

import opswitch as osw
from examples import resnet, tour
from opswitch import ops


def classify(network: Callable[..., np.ndarray], images: np.ndarray, labels: list[str]) -> None:
    with osw.record() as calls:
        logits = network(images)
    probabilities = ops.softmax(logits)[0]
    for number in np.argsort(probabilities)[:-6:-1]:
        print(f"  {probabilities[number]:6.1%}  {labels[number]}")
    seconds = statistics.median(timeit.repeat(lambda: network(images), number=1, repeat=11))
    print(f"{seconds * 1e3:.1f} ms per image, in {len(calls)} calls:")
    for (op, backend), count in Counter((c.op, c.backend) for c in calls).most_common():
        print(f"  {count:3} {op} on {backend}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="an image file; by default scikit-image's cat")
    path = parser.parse_args().photo
    try:
        photograph = Image.open(path) if path else Image.fromarray(skimage.data.chelsea())
        images = resnet.preprocess(photograph)
    except OSError as error:
        parser.error(f"cannot read the photograph: {error}")

    tour.main()

    tour.heading(f"{resnet.MODEL} on {path or 'a photograph of a cat'}, call by call")
    try:
        weights, labels = resnet.download()
    except OSError as error:
        raise SystemExit(
            f"The tour is done, but {resnet.MODEL} could not be downloaded from Hugging Face, "
            f"so no photograph is classified. Check the network and run this again.\n({error})"
        ) from None
    network = resnet.ResNet50(weights)
    classify(network, images, labels)

    tour.heading("The same, compiled")
    classify(osw.compile(network), images, labels)


if __name__ == "__main__":
    main()
