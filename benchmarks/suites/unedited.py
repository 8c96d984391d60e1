"""Code that was written with no thought for a compiler, against its own plain call."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np
from scipy import special

import opswitch as osw
from benchmarks.timing import (
    Figure,
    Result,
    Work,
    against_fastest,
    geometric_mean,
    interleave,
    race,
    require_agreement,
)
from opswitch import Tensor, ops
from opswitch.runtime.memory import format_bytes
from tests.graph.compile.fields.catalog import PROGRAMS

SOLVER = "poisson_jacobi"
# OpenBLAS's threads spin for a tenth of a second after a product.
BRIEF = {"rounds": 5, "burst": 0.02, "rest": 0.12}
# A function takes a few calls to find its breaks, and to settle on what it leaves to Python.
WARM_CALLS = 10
# The inner width and the number of blocks of each of ResNet-50's stages.
STAGES = (64, 3), (128, 4), (256, 6), (512, 3)


def _against_plain(work: str, ours: Work, plain: Work) -> Result:
    for _ in range(WARM_CALLS):
        ours()
        plain()
    times = interleave({"opswitch": ours, "the plain call": plain}, **BRIEF)
    return against_fastest(work, times)


def _checked(work: str, function: Callable[..., Any], arguments: Sequence) -> Result:
    ours, plain = partial(osw.compile(function), *arguments), partial(function, *arguments)
    require_agreement(work, ours(), plain())
    return _against_plain(work, ours, plain)


def _program(name: str) -> Result:
    """Each contender has its own state. The tests compare their results and their writes."""
    (function, arguments), (plain, its_arguments) = PROGRAMS[name](), PROGRAMS[name]()
    ours = partial(osw.compile(function), *arguments)
    return _against_plain(f"`{name}`", ours, partial(plain, *its_arguments))


def programs() -> Iterator[Result]:
    rows = [_program(name) for name in PROGRAMS]
    title = f"{len(rows)} programs in the style of their fields"
    yield geometric_mean(f"{title}, geometric mean", rows)
    worst = max(rows, key=lambda row: row.ratio)
    yield replace(worst, work=f"The worst of them, {worst.work}")


def _window_energy(signal: np.ndarray, start: int) -> float:
    window = signal[start : start + 160_000]
    return np.sqrt(np.mean((window - window.mean()) ** 2 * np.exp(-np.abs(window))))


def changing_offset() -> Result:
    signal = np.random.default_rng(0).standard_normal(260_000, np.float32)

    def sliding(function: Callable[..., float]) -> Work:
        starts = cycle(range(100_000))
        return lambda: function(signal, next(starts))

    work = "A window of 160,000 samples, at another offset on every call"
    ours, plain = sliding(osw.compile(_window_energy)), sliding(_window_energy)
    require_agreement(work, ours(), plain())
    return _against_plain(work, ours, plain)


def _network(keep: Callable[[np.ndarray], np.ndarray]) -> Callable[[Tensor], Tensor]:
    """ResNet-50's layers, with random weights that have been through `keep`."""
    rng = np.random.default_rng(0)

    def weights(*shape: int) -> np.ndarray:
        return keep(rng.standard_normal(shape, np.float32) / math.sqrt(math.prod(shape[1:])))

    def layer(inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> Callable[..., Tensor]:
        weight = weights(outputs, inputs, kernel, kernel)
        statistics = [keep(np.full(outputs, value, np.float32)) for value in (1, 0, 0, 1)]
        return lambda x: ops.batch_norm(
            ops.convolution(x, weight, stride=stride, pad=kernel // 2), *statistics
        )

    stem, blocks, channels = layer(3, 64, 7, 2), [], 64
    for stage, (width, count) in enumerate(STAGES):
        for block in range(count):
            stride = 2 if stage > 0 and block == 0 else 1
            path = layer(channels, width), layer(width, width, 3, stride), layer(width, 4 * width)
            blocks.append((*path, layer(channels, 4 * width, 1, stride) if block == 0 else None))
            channels = 4 * width
    classifier = weights(1000, channels)

    def network(images: Tensor) -> Tensor:
        x = ops.pooling(ops.relu(stem(images)), kernel=3, stride=2, pad=1)
        for narrow, middle, widen, shortcut in blocks:
            y = widen(ops.relu(middle(ops.relu(narrow(x)))))
            x = ops.relu(y + (shortcut(x) if shortcut else x))
        return ops.fully_connected(ops.pooling(x, pool_type="avg", global_pool=True), classifier)

    return network


def checking_weights() -> Iterator[Result | Figure]:
    images = np.random.default_rng(1).standard_normal((1, 3, 224, 224), np.float32)
    live, constant = (osw.compile(_network(x), fullgraph=True) for x in (np.asarray, osw.constant))
    work = "ResNet-50's layers, batch 1, with ordinary arrays as weights"
    peers = {"with `osw.constant`": partial(constant, images)}
    yield race(work, partial(live, images), peers, burst=0.1, rest=0.03)
    ordinary, owned = (format_bytes(x.plan(images).checked_bytes) for x in (live, constant))
    yield Figure(
        "What each call of that network reads to check its weights",
        f"{ordinary}, and {owned} with `osw.constant`",
    )


def run() -> Iterator[Result | Figure]:
    yield from programs()
    yield _checked(f"`{SOLVER}`, a `while` solver on 400 x 400", *PROGRAMS[SOLVER]())
    scores = np.random.default_rng(0).standard_normal((512, 512))
    for function in (special.logsumexp, special.softmax):
        work = f"`scipy.special.{function.__name__}` of 512 x 512, by rows"
        yield _checked(work, partial(function, axis=-1), [scores])
    yield changing_offset()
    yield from checking_weights()
