"""What one call costs, where the kernel has next to nothing to do."""

from collections.abc import Iterator

import numpy as np
import torch

import opswitch as osw
from benchmarks.timing import Result, race
from opswitch import ops


@osw.operator
def users_add(x: osw.Tensor, y: osw.Tensor) -> osw.Tensor:
    return x + y


@torch.library.custom_op("benchmarks::users_add", mutates_args=())
def torch_users_add(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x + y


def run() -> Iterator[Result]:
    x, y = np.random.default_rng(0).random((2, 16), np.float32)
    a, b = torch.from_numpy(x), torch.from_numpy(y)
    yield race(
        "`ops.elemwise_add` of 16 floats",
        lambda: ops.elemwise_add(x, y),
        {"`torch.add`": lambda: torch.add(a, b)},
    )
    yield race(
        "The same through a user's operator",
        lambda: users_add(x, y),
        {"`torch.library.custom_op`": lambda: torch_users_add(a, b)},
    )
