"""The benchmarked networks in PyTorch, from which the other peers get them through ONNX."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch.nn import functional

import opswitch as osw
from examples.resnet import BLOCKS_PER_STAGE
from opswitch import Tensor, ops

Layer = Callable[[Tensor], Tensor]


class TorchResNet50(torch.nn.Module):
    def __init__(self, weights: Mapping[str, np.ndarray], layout: torch.memory_format) -> None:
        super().__init__()
        self.weights = {name: torch.tensor(array) for name, array in weights.items()}
        for name, tensor in self.weights.items():
            if tensor.ndim == 4:
                self.weights[name] = tensor.contiguous(memory_format=layout)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = functional.max_pool2d(self._layer("embedder.embedder", images, 2).relu_(), 3, 2, 1)
        for stage, count in enumerate(BLOCKS_PER_STAGE):
            for block in range(count):
                name = f"encoder.stages.{stage}.layers.{block}"
                stride = 2 if stage > 0 and block == 0 else 1
                y = self._layer(f"{name}.layer.0", x).relu_()
                y = self._layer(
                    f"{name}.layer.2", self._layer(f"{name}.layer.1", y, stride).relu_()
                )
                y += self._layer(f"{name}.shortcut", x, stride) if block == 0 else x
                x = y.relu_()
        classifier = self.weights["classifier.1.weight"], self.weights["classifier.1.bias"]
        return functional.linear(functional.adaptive_avg_pool2d(x, 1).flatten(1), *classifier)

    def _layer(self, name: str, x: torch.Tensor, stride: int = 1) -> torch.Tensor:
        weight = self.weights[f"resnet.{name}.convolution.weight"]
        statistics = [
            self.weights[f"resnet.{name}.normalization.{part}"]
            for part in ("running_mean", "running_var", "weight", "bias")
        ]
        x = functional.conv2d(x, weight, None, stride, int(weight.shape[-1]) // 2)
        return functional.batch_norm(x, *statistics)


# Expansion, output channels, repeats and first stride of each group of blocks.
_MOBILENET_GROUPS = (
    *((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2)),
    *((6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)),
)


class MobileNetV2(torch.nn.Module):
    """With random weights, which take the same time as trained ones."""

    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.blocks = torch.nn.ModuleList([_layer(3, 32, kernel=3, stride=2)])
        self.residual = [False]
        channels = 32
        for expansion, outputs, repeats, first_stride in _MOBILENET_GROUPS:
            for stride in [first_stride] + [1] * (repeats - 1):
                wide = channels * expansion
                expand = _layer(channels, wide) if expansion > 1 else []
                depthwise = _layer(wide, wide, kernel=3, stride=stride, groups=wide)
                self.blocks.append(
                    torch.nn.Sequential(*expand, *depthwise, *_layer(wide, outputs)[:2])
                )
                self.residual.append(stride == 1 and channels == outputs)
                channels = outputs
        self.blocks.append(_layer(channels, 1280))
        self.residual.append(False)
        self.classifier = torch.nn.Linear(1280, 1000)
        self.eval().requires_grad_(False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for block, residual in zip(self.blocks, self.residual, strict=True):
            x = block(x) + x if residual else block(x)
        return self.classifier(functional.adaptive_avg_pool2d(x, 1).flatten(1))

    def in_opswitch(self) -> Layer:
        blocks = [[_translated(module) for module in block] for block in self.blocks]
        residuals = self.residual
        classifier = _constants(self.classifier.weight, self.classifier.bias)

        def network(x: Tensor) -> Tensor:
            for block, residual in zip(blocks, residuals, strict=True):
                y = x
                for layer in block:
                    y = layer(y)
                x = y + x if residual else y
            x = ops.pooling(x, pool_type="avg", global_pool=True)
            return ops.fully_connected(x, *classifier)

        return network


def _layer(
    inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1
) -> torch.nn.Sequential:
    convolution = torch.nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, False)
    torch.nn.init.kaiming_normal_(convolution.weight)
    norm = torch.nn.BatchNorm2d(outputs)
    torch.nn.init.uniform_(norm.bias, -0.2, 0.2)
    return torch.nn.Sequential(convolution, norm, torch.nn.ReLU6())


def _constants(*tensors: torch.Tensor) -> list[np.ndarray]:
    return [osw.constant(each.numpy()) for each in tensors]


def _translated(module: torch.nn.Module) -> Layer:
    if isinstance(module, torch.nn.Conv2d):
        (weight,) = _constants(module.weight)
        options = {"stride": module.stride, "pad": module.padding, "num_group": module.groups}
        return lambda x: ops.convolution(x, weight, **options)
    if isinstance(module, torch.nn.BatchNorm2d):
        statistics = _constants(module.weight, module.bias, module.running_mean, module.running_var)
        eps = module.eps
        return lambda x: ops.batch_norm(x, *statistics, eps=eps)
    return lambda x: ops.clip(x, a_min=0, a_max=6)
