"""From which size each native unary kernel beats the reference body, through the whole call.

`python -m benchmarks.crossovers [OPERATOR ...]` prints what the `Payoff` classes in the unary table
and the limits in kernels/onednn/eltwise.py are chosen from.
"""

import argparse
import statistics
from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

import opswitch as osw
from benchmarks.timing import Work, interleave
from opswitch.operators.arrays.unary import TABLE, Unary
from opswitch.runtime.cpu import cpu_name

SIZES = [4**power for power in range(2, 11)]
# A kernel must win by this much, since a near tie goes either way on the next machine.
MARGIN = 0.9
CALLS = 4


def ordinary_values(row: Unary, size: int, dtype: DTypeLike) -> np.ndarray:
    """Random values well within the function's domain."""
    low, high = max(row.domain[0], -3) + 0.05, min(row.domain[1], 3) - 0.05
    values = np.random.default_rng(0).random(size, dtype)
    values *= high - low
    values += low
    return values


def _calls_on(backend: str, row: Unary, values: np.ndarray) -> Work:
    repeats = range(max(1, 2048 // values.size) * CALLS if values.size < 1 << 16 else 1)

    def work() -> None:
        with osw.config(prefer=backend):
            for _ in repeats:
                row.op(values)

    return work


def ratios(backend: str, row: Unary, dtype: DTypeLike) -> Iterator[float]:
    """The backend's time over the reference body's, at each of `SIZES`."""
    for size in SIZES:
        values = ordinary_values(row, size, dtype)
        contenders = {name: _calls_on(name, row, values) for name in (backend, "numpy")}
        ours, theirs = interleave(contenders, rounds=3, burst=0.0005).values()
        yield statistics.median(ours) / statistics.median(theirs)


def wins_from(measured: list[float]) -> str:
    losses = [size for size, ratio in zip(SIZES, measured, strict=True) if ratio > MARGIN]
    return next((str(size) for size in SIZES if size > max(losses, default=0)), "never")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operators", nargs="*", default=list(TABLE), metavar="OPERATOR")
    names = parser.parse_args().operators
    if unknown := set(names) - set(TABLE):
        parser.error(f"{', '.join(sorted(unknown))}: the operators are {', '.join(TABLE)}")
    print(f"{cpu_name()}: native time over NumPy's or SciPy's")
    print(f"{'':26}{'wins from':>10}", *(f"{size:>7}" for size in SIZES))
    for name in names:
        for backend, dtype in (("onednn", "float32"), ("mkl", "float32"), ("mkl", "float64")):
            with osw.config(prefer=backend):
                if osw.resolve(name, osw.Spec((SIZES[-1],), dtype)).backend != backend:
                    continue
            measured = list(ratios(backend, TABLE[name], dtype))
            columns = (f"{ratio:7.2f}" for ratio in measured)
            print(f"{name:11}{backend:7}{dtype:8}{wins_from(measured):>10}", *columns, flush=True)


if __name__ == "__main__":
    with osw.config(disk_cache=False):
        main()
