"""One forward and backward pass of ResNet-18 on a batch of 16, for opswitch and eager PyTorch."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import opswitch as osw
from opswitch import Tensor, ops

BATCH, CLASSES, WIDTHS = 16, 1000, (64, 128, 256, 512)

Arrays = Mapping[str, Any]
# Runs one pass, and returns the gradient of each parameter.
Step = Callable[[], list[Any]]


def _blocks() -> Iterator[tuple[str, int, int, int]]:
    """The name, input and output channels and stride of each residual block."""
    for before, width in zip((WIDTHS[0], *WIDTHS), WIDTHS, strict=False):
        yield f"{width}a", before, width, width // before
        yield f"{width}b", width, width, 1


def _problem() -> tuple[Arrays, Arrays, np.ndarray, np.ndarray]:
    """Random parameters, moving statistics, images and labels."""
    rng = np.random.default_rng(0)
    filters = {"stem": (WIDTHS[0], 3, 7, 7)}
    for name, inputs, outputs, stride in _blocks():
        filters |= {f"{name}.1": (outputs, inputs, 3, 3), f"{name}.2": (outputs, outputs, 3, 3)}
        filters |= {f"{name}.shortcut": (outputs, inputs, 1, 1)} if stride > 1 else {}
    parameters, moving = {"bias": np.zeros(CLASSES, np.float32)}, {}
    for name, shape in {**filters, "classifier": (CLASSES, WIDTHS[-1])}.items():
        parameters[name] = rng.standard_normal(shape, np.float32)
        parameters[name] *= np.sqrt(2 / np.prod(shape[1:]))
    for name, (channels, *_) in filters.items():
        parameters[f"{name}.gamma"] = np.ones(channels, np.float32)
        parameters[f"{name}.beta"] = np.zeros(channels, np.float32)
        moving[name] = np.zeros(channels, np.float32), np.ones(channels, np.float32)
    images = rng.standard_normal((BATCH, 3, 224, 224), np.float32)
    return parameters, moving, images, rng.integers(CLASSES, size=BATCH)


def _loss(
    parameters: Arrays, moving: Arrays, images: Tensor, labels: Tensor, smooth: bool
) -> Tensor:
    def layer(name: str, x: Tensor, stride: int = 1) -> Tensor:
        weight, gamma, beta = (parameters[name + part] for part in ("", ".gamma", ".beta"))
        x = ops.convolution(x, weight, stride=stride, pad=weight.shape[-1] // 2)
        return ops.batch_norm(x, gamma, beta, *moving[name], eps=1e-5, training=True)

    relu = partial(ops.activation, act_type="softrelu" if smooth else "relu")
    x = ops.pooling(
        relu(layer("stem", images, 2)),
        kernel=3,
        stride=2,
        pad=1,
        pool_type="avg" if smooth else "max",
    )
    for name, _, _, stride in _blocks():
        y = layer(f"{name}.2", relu(layer(f"{name}.1", x, stride)))
        x = relu(y + (layer(f"{name}.shortcut", x, stride) if stride > 1 else x))
    x = ops.pooling(x, pool_type="avg", global_pool=True)
    scores = ops.fully_connected(x, parameters["classifier"], parameters["bias"])
    return ops.softmax_cross_entropy(scores, labels) / BATCH


def _torch_loss(
    parameters: Arrays, moving: Arrays, images: Any, labels: Any, smooth: bool
) -> torch.Tensor:
    def layer(name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        weight, gamma, beta = (parameters[name + part] for part in ("", ".gamma", ".beta"))
        x = functional.conv2d(x, weight, None, stride, weight.shape[-1] // 2)
        return functional.batch_norm(x, *moving[name], gamma, beta, training=True)

    relu = functional.softplus if smooth else torch.relu_
    pool = functional.avg_pool2d if smooth else functional.max_pool2d
    x = pool(relu(layer("stem", images, 2)), 3, 2, 1)
    for name, _, _, stride in _blocks():
        y = layer(f"{name}.2", relu(layer(f"{name}.1", x, stride)))
        y += layer(f"{name}.shortcut", x, stride) if stride > 1 else x
        x = relu(y)
    x = functional.adaptive_avg_pool2d(x, 1).flatten(1)
    scores = functional.linear(x, parameters["classifier"], parameters["bias"])
    return functional.cross_entropy(scores, labels)


def our_step(smooth: bool = False, compiled: bool = False) -> Step:
    parameters, moving, images, labels = _problem()
    step = osw.value_and_grad(_loss)
    step = osw.compile(step, fullgraph=True) if compiled else step
    return lambda: list(step(parameters, moving, images, labels, smooth)[1].values())


def torch_step(channels_last: bool, smooth: bool = False) -> Step:
    def tensor(array: np.ndarray) -> torch.Tensor:
        layout = torch.channels_last if channels_last and array.ndim == 4 else None
        return torch.from_numpy(array).to(memory_format=layout or torch.contiguous_format)

    arrays, statistics, images, labels = _problem()
    parameters = {name: tensor(array).requires_grad_() for name, array in arrays.items()}
    moving = {name: tuple(map(tensor, pair)) for name, pair in statistics.items()}
    loss = partial(_torch_loss, parameters, moving, tensor(images), tensor(labels), smooth)
    return lambda: list(torch.autograd.grad(loss(), list(parameters.values())))


CONTENDERS: dict[str, Callable[[], Step]] = {
    "opswitch": our_step,
    "opswitch, compiled": partial(our_step, compiled=True),
    "PyTorch, channels-last": partial(torch_step, channels_last=True),
    "PyTorch, contiguous": partial(torch_step, channels_last=False),
}
