"""The unary operators against NumPy and SciPy: at their best, at their worst, on special values."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from scipy import special

from benchmarks.crossovers import ordinary_values
from benchmarks.timing import Result, is_intel, race
from opswitch.operators.unary import TABLE

MILLION = 10**6
SIZES = (16, 256, 4096, 65_536, MILLION, 10 * MILLION)
SPECIAL_VALUES = (0, -1, 200, -200, np.nan, np.inf, 1e-40)
# How many times faster than the peer each must be at a million elements, on Intel and on AMD.
SPEEDUPS = {"log": (2.67, None), "exp": (3, 3), "erf": (10, 5), "square": (1.3, 1.3)}
# A quick pass over a thousand cases always has outliers, so its worst are timed again, properly.
RETIMED = 8

OTHER_PEERS = {
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": special.expit,
}

Case = Callable[..., Result]


def _race(name: str, what: str, make: Callable[[], np.ndarray], **options: float) -> Result:
    peer = OTHER_PEERS.get(name) or getattr(np, name, None) or getattr(special, name)
    library = "SciPy" if peer is getattr(special, peer.__name__, None) else "NumPy"
    x = make()
    ours = partial(TABLE[name].op, x)
    return race(f"`{name}` of {what}", ours, {library: partial(peer, x)}, **options)


def _ordinary(name: str, size: int, dtype: str = "float32", **options: float) -> Case:
    def make() -> np.ndarray:
        return np.resize(ordinary_values(TABLE[name], min(size, 1 << 16), dtype), size)

    return partial(_race, name, f"{size:,} {dtype}", make, **options)


def _worst(title: str, cases: list[Case]) -> Result:
    def excess(result: Result) -> float:
        return result.ratio / result.goal

    quick = {"tolerance": None, "rounds": 1, "burst": 2e-4}
    suspects = sorted(cases, key=lambda case: excess(case(**quick)))[-RETIMED:]
    worst = max((case(tolerance=None, rounds=9, burst=0.003) for case in suspects), key=excess)
    return Result(**{**vars(worst), "work": f"{title}, worst case: {worst.work}"})


def run() -> Iterator[Result]:
    for name, (on_intel, on_amd) in SPEEDUPS.items():
        speedup = on_intel if is_intel() else on_amd
        yield _ordinary(name, MILLION, goal=speedup and 1 / speedup)(rounds=31)
    every_size = [
        _ordinary(name, size, dtype, goal=1.15, allowance=2e-6)
        for name in TABLE
        for size in SIZES
        for dtype in ("float32", "float64")[: 1 if size > MILLION else 2]
    ]
    yield _worst("Any unary operator, 16 to 10M elements", every_size)
    full_of_one_value = [
        partial(_race, name, f"{value:g}", partial(np.full, 1 << 19, value, np.float32), goal=3)
        for name in TABLE
        for value in SPECIAL_VALUES
    ]
    with np.errstate(all="ignore"):
        worst = _worst("Arrays full of a special value", full_of_one_value)
    yield worst
