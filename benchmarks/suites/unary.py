"""The unary operators against NumPy and SciPy: at their best, at their worst, on special values."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from timeit import timeit
from typing import NamedTuple

import numpy as np
from scipy import special

import opswitch as osw
from benchmarks.crossovers import ordinary_values
from benchmarks.timing import Result, Work, race
from opswitch.operators.arrays.unary import TABLE

MILLION = 10**6
SIZES = (16, 256, 4096, 65_536, MILLION, 10 * MILLION)
SPECIAL_VALUES = (0, -1, 200, -200, np.nan, np.inf, 1e-40)
FEATURED = "log", "exp", "tanh", "square", "erf"
# What any call costs beyond its kernel. It is left out when the worst case is sought.
CALL_SECONDS = 2e-6
# One quick pass over every operator has outliers, so its worst few are timed again, properly.
RETIMED = 2

OTHER_PEERS = {
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": special.expit,
}


class Case(NamedTuple):
    """An operator on ordinary values, or on an array full of `value`."""

    name: str
    size: int
    dtype: str = "float32"
    value: float | None = None

    def contenders(self) -> tuple[Work, str, Work]:
        name, row = self.name, TABLE[self.name]
        if self.value is None:
            x = np.resize(ordinary_values(row, min(self.size, 1 << 16), self.dtype), self.size)
        else:
            x = np.full(self.size, self.value, self.dtype)
        peer = OTHER_PEERS.get(name) or getattr(np, name, None) or getattr(special, name)
        library = "SciPy" if peer is getattr(special, peer.__name__, None) else "NumPy"
        return partial(row.op, x), library, partial(peer, x)

    def is_native(self) -> bool:
        return osw.resolve(self.name, osw.Spec((self.size,), self.dtype)).backend != "numpy"

    def rough_ratio(self) -> float:
        ours, _, theirs = self.contenders()
        ours()
        count = max(1, 20_000 // (self.size + 200))
        return timeit(ours, number=count) / (timeit(theirs, number=count) + CALL_SECONDS * count)

    def timed(self, rounds: int = 7) -> Result:
        ours, library, theirs = self.contenders()
        ordinary = self.value is None
        work = f"`{self.name}` of {self.size:,} {self.dtype}"
        return race(
            work if ordinary else f"{work}, all {self.value:g}",
            ours,
            {library: theirs},
            tolerance=1e-5 if ordinary else None,
            rounds=rounds,
            burst=0.004,
        )


def _worst(title: str, groups: Iterable[list[Case]]) -> Result:
    results = []
    for group in groups:
        # On a large array, the reference body is the peer's own loop and cannot lose to it.
        cases = [case for case in group if case.size < MILLION or case.is_native()]
        for case in sorted(cases, key=Case.rough_ratio)[-RETIMED:]:
            results.append(case.timed(rounds=3 if case.size > MILLION else 9))
    worst = max(results, key=lambda result: result.ratio / (1 + CALL_SECONDS / result.theirs))
    return replace(worst, work=f"{title}, worst case: {worst.work}")


def run() -> Iterator[Result]:
    for name in FEATURED:
        yield Case(name, MILLION).timed(rounds=31)
    by_size = (
        [Case(name, size, dtype) for name in TABLE]
        for size in SIZES
        for dtype in (["float32"] if size > MILLION else ["float32", "float64"])
    )
    yield _worst("Any unary operator, 16 to 10M elements", by_size)
    # Each at the first size that runs natively, where checking the values weighs the most.
    sizes = [1 << power for power in range(10, 22)]
    native = [next(filter(Case.is_native, map(partial(Case, n), sizes)), None) for n in TABLE]
    by_value = ([case._replace(value=each) for case in native if case] for each in SPECIAL_VALUES)
    with np.errstate(all="ignore"):
        worst = _worst("Arrays full of a special value", by_value)
    yield worst
