"""Train a small convolutional network on scikit-learn's digits: `python -m examples.digits`."""

import argparse
import math

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import tqdm

import opswitch as osw
from opswitch import Tensor, ops

CHANNELS, CLASSES = (1, 16, 32), 10
EPOCHS, BATCH, LEARNING_RATE = 8, 32, 0.1

Arrays = dict[str, np.ndarray]


def initial_state(rng: np.random.Generator) -> tuple[Arrays, Arrays]:
    """The parameters, which are learned, and BatchNorm's moving statistics, which are measured."""
    parameters, moving = {}, {}
    for layer in (1, 2):
        inputs, outputs = CHANNELS[layer - 1 : layer + 1]
        weight = rng.standard_normal((outputs, inputs, 3, 3), np.float32)
        parameters[f"weight{layer}"] = weight * math.sqrt(2 / (9 * inputs))
        parameters[f"gamma{layer}"], moving[f"var{layer}"] = np.ones((2, outputs), np.float32)
        parameters[f"beta{layer}"], moving[f"mean{layer}"] = np.zeros((2, outputs), np.float32)
    parameters["classifier"] = np.zeros((CLASSES, CHANNELS[-1] * 4 * 4), np.float32)
    parameters["bias"] = np.zeros(CLASSES, np.float32)
    return parameters, moving


def scores(parameters: Arrays, moving: Arrays, images: Tensor, training: bool) -> Tensor:
    x = images
    for layer in (1, 2):
        x = ops.convolution(x, parameters[f"weight{layer}"], pad=1)
        learned = parameters[f"gamma{layer}"], parameters[f"beta{layer}"]
        measured = moving[f"mean{layer}"], moving[f"var{layer}"]
        x = ops.batch_norm(x, *learned, *measured, training=training)
        x = ops.activation(x, act_type="relu")
    x = ops.pooling(x, kernel=2, stride=2)
    return ops.fully_connected(x, parameters["classifier"], parameters["bias"])


def loss(parameters: Arrays, moving: Arrays, images: Tensor, one_hot: Tensor) -> Tensor:
    log_probabilities = ops.log_softmax(scores(parameters, moving, images, training=True))
    return -ops.sum(log_probabilities * one_hot) / images.shape[0]


def train(images: np.ndarray, labels: np.ndarray, seed: int) -> tuple[Arrays, Arrays]:
    rng = np.random.default_rng(seed)
    parameters, moving = initial_state(rng)
    one_hot = np.eye(CLASSES, dtype=np.float32)[labels]
    batches = [
        batch
        for _ in range(EPOCHS)
        for batch in np.array_split(rng.permutation(len(images)), len(images) // BATCH)
    ]
    loss_and_gradients = osw.value_and_grad(loss)
    with tqdm(batches, desc="training", unit="batch") as progress:
        for step, batch in enumerate(progress):
            value, gradients = loss_and_gradients(parameters, moving, images[batch], one_hot[batch])
            rate = LEARNING_RATE * (1 - step / len(batches))
            for name, gradient in gradients.items():
                ops.sgd_update(parameters[name], gradient, lr=rate, wd=1e-3)
            progress.set_postfix(loss=f"{value:.3f}", refresh=False)
    return parameters, moving


def held_out_accuracy(seed: int = 0) -> float:
    """Train on three quarters of the images, and score the rest."""
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype(np.float32)
    seen, unseen, seen_labels, unseen_labels = train_test_split(
        images, digits.target, test_size=0.25, random_state=seed, stratify=digits.target
    )
    predicted = scores(*train(seen, seen_labels, seed), unseen, training=False).argmax(axis=1)
    return float(np.mean(predicted == unseen_labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-onednn", action="store_true", help="run on NumPy alone")
    with osw.config(**{"onednn": False} if parser.parse_args().no_onednn else {}):
        print(f"accuracy on held-out images: {held_out_accuracy():.1%}")


if __name__ == "__main__":
    main()
