"""Training steps against PyTorch and JAX: a factorization, perceptrons and ResNet-18."""

import multiprocessing
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks import training_steps
from benchmarks.resnet18 import CONTENDERS, Step, our_step, torch_step
from benchmarks.timing import Figure, Result, against_fastest, interleave, require_agreement
from opswitch.runtime.memory import available_memory, format_bytes

ROWS = 1_000_000
# The lengths of the layers, and the size of the batch.
PERCEPTRONS = ((784, 256, 10), 64), ((784, 512, 512, 10), 128), ((1024, 1024, 1024, 10), 256)
WORK = "ResNet-18, forward and backward, batch 16"
MEMORY_STEPS, CHECKED_STEPS = 5, 20


def _joined(arrays: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in arrays])


def _after_the_same_steps(work: str, steps: Mapping[str, Step]) -> Result:
    """The weights must agree after some steps, before any is timed."""
    ours, *others = ([step() for _ in range(CHECKED_STEPS)][-1] for step in steps.values())
    for theirs in others:
        require_agreement(work, _joined(ours), _joined(theirs), 1e-4)
    return against_fastest(work, interleave(steps, rounds=9, burst=0.2, rest=0.05))


def _factorizations() -> Iterator[Result | Figure]:
    work = "Matrix factorization, tables of 1M x 64, batch 4,096, lazy Adam"
    ours = training_steps.our_factorization(ROWS)
    peer = {"PyTorch with `SparseAdam`": training_steps.torch_factorization(ROWS)}
    yield _after_the_same_steps(work, {"opswitch": ours, **peer})
    del peer
    work = "Lazy Adam's step at ten times the rows"
    needed = 6 * 10 * ROWS * training_steps.FACTORS * 4
    if available_memory() < 1.1 * needed:
        yield Figure(work, f"not run, as it needs {format_bytes(needed)}")
        return
    steps = {"opswitch": training_steps.our_factorization(10 * ROWS), "1M rows": ours}
    yield against_fastest(work, interleave(steps, rounds=9, burst=0.2))


def _perceptrons() -> Iterator[Result]:
    for layers, batch in PERCEPTRONS:
        steps = {
            "opswitch": training_steps.our_perceptron(layers, batch),
            "`jax.jit`": training_steps.jax_perceptron(layers, batch),
            "PyTorch": training_steps.torch_perceptron(layers, batch),
        }
        work = f"A step of an MLP in NumPy, {'-'.join(map(str, layers))}, batch {batch}"
        yield _after_the_same_steps(work, steps)


def _status_bytes(field: str) -> int:
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) << 10


def _peaks(name: str) -> list[int]:
    """The most memory used so far after each step, beyond the libraries and the parameters."""
    step, peaks = CONTENDERS[name](), []
    before = _status_bytes("VmRSS")
    for _ in range(MEMORY_STEPS):
        step()
        peaks.append(_status_bytes("VmHWM") - before)
    return peaks


def _gradients(step: Step) -> np.ndarray:
    return _joined(step())


def _agreement(steps: Mapping[str, Step]) -> Figure:
    """Require 1e-3 without kinks, and with them about what PyTorch's layouts reach with each other.

    Rounding flips a few of the millions of ReLUs, and each flip moves the gradients.
    """
    smooth = our_step(smooth=True), torch_step(channels_last=True, smooth=True)
    require_agreement(f"{WORK}, with softrelu", *map(_gradients, smooth))
    ours, compiled, theirs, their_other = map(_gradients, steps.values())
    apart, own = (abs(each - theirs).max() / abs(theirs).max() for each in (ours, their_other))
    require_agreement(WORK, (ours, compiled), (theirs, theirs), max(1e-3, 2 * own))
    return Figure(
        "ResNet-18's gradients against PyTorch's, as a share of the largest",
        f"within 1e-3 with softrelu and average pooling; {apart:.1e} with ReLU, "
        f"where PyTorch's own two layouts differ by {own:.1e}",
    )


def _resnet18() -> Iterator[Result | Figure]:
    steps = {name: make() for name, make in CONTENDERS.items()}
    yield _agreement(steps)
    eager, compiled, *peers = interleave(steps, rounds=5).items()
    yield against_fastest(WORK, dict([eager, *peers]))
    yield against_fastest(f"{WORK}, compiled", dict([compiled, *peers]))
    for name in list(CONTENDERS)[:3]:
        # A process of its own, because a peak is never reset.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peaks = pool.submit(_peaks, name).result()
        yield Figure(
            f"Peak memory of ResNet-18's step, {name}",
            f"{format_bytes(peaks[1])} after 2 steps, {format_bytes(peaks[-1])} after {len(peaks)}",
        )


def run() -> Iterator[Result | Figure]:
    for rows in (_factorizations, _perceptrons, _resnet18):
        yield from rows()
