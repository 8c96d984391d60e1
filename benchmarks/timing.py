"""Interleaved timing, and the record of one measurement."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

import opswitch as osw

Work = Callable[[], object]


@dataclass(frozen=True)
class Result:
    """One row of the table. `ratios` holds our time over the peer's, once per round."""

    work: str
    peer: str
    ours: float
    theirs: float
    ratios: list[float]
    note: str = ""

    @property
    def ratio(self) -> float:
        return statistics.median(self.ratios)


@dataclass(frozen=True)
class Figure:
    """A measurement that is not a ratio of times, such as an amount of memory."""

    work: str
    value: str


def seconds_each(work: Work, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        work()
    return (time.perf_counter() - start) / count


def interleave(
    contenders: Mapping[str, Work], rounds: int = 15, burst: float = 0.01, rest: float = 0.0
) -> dict[str, list[float]]:
    """Seconds per call of each contender, once per round. They take turns in rotating order.

    A turn is one untimed call and then about `burst` seconds of timed ones. `rest` lets the
    previous contender's threads stop spinning first.
    """
    counts = {}
    for name, work in contenders.items():
        work()
        counts[name] = max(1, round(burst / seconds_each(work, 2)))
    names = list(contenders)
    times: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(rounds):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            time.sleep(rest)
            contenders[name]()
            times[name].append(seconds_each(contenders[name], counts[name]))
    return times


def against_fastest(work: str, times: Mapping[str, list[float]]) -> Result:
    """Compare the first contender, ours, with the fastest of the others."""
    (_, ours), *peers = times.items()
    peer, theirs = min(peers, key=lambda item: statistics.median(item[1]))
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    peer_time = statistics.median(theirs)
    others = [f"{name} {duration(statistics.median(t))}" for name, t in peers if name != peer]
    return Result(work, peer, statistics.median(ours), peer_time, ratios, ", ".join(others))


def geometric_mean(work: str, rows: Sequence[Result]) -> Result:
    """One row for several that were timed for the same number of rounds."""
    mean = statistics.geometric_mean
    peers = {row.peer for row in rows}
    # Sorted, so that the median of these is the mean of the rows' own medians.
    ratios = [mean(each) for each in zip(*(sorted(row.ratios) for row in rows), strict=True)]
    ours, theirs = mean(row.ours for row in rows), mean(row.theirs for row in rows)
    peer = peers.pop() if len(peers) == 1 else "the fastest for each"
    return Result(work, peer, ours, theirs, ratios)


def race(
    work: str,
    ours: Work,
    peers: Mapping[str, Work],
    *,
    tolerance: float | None = 1e-3,
    rounds: int = 15,
    burst: float = 0.01,
    rest: float = 0.0,
) -> Result:
    """Check that the contenders agree to `tolerance` of the largest value, then time them."""
    for name, peer in peers.items() if tolerance is not None else ():
        require_agreement(f"{work}, against {name}", ours(), peer(), tolerance)
    times = interleave({"opswitch": ours, **peers}, rounds, burst, rest)
    return against_fastest(work, times)


def require_agreement(what: str, ours: object, theirs: object, tolerance: float = 1e-3) -> None:
    if isinstance(ours, tuple | list):
        for mine, other in zip(ours, theirs, strict=True):
            require_agreement(what, np.asarray(mine), np.asarray(other), tolerance)
        return
    sparse = osw.stype(ours) == osw.stype(theirs) == "csr"
    mine, other = (ours, theirs) if sparse else (osw.to_dense(ours), osw.to_dense(theirs))
    if not sparse and np.shape(mine) == np.shape(other):
        # An infinity that both have would make the difference NaN, and any error small.
        shared = np.isinf(other) & (mine == other)
        mine, other = np.where(shared, 0, mine), np.where(shared, 0, other)
    error, largest = abs(mine - other).max(), abs(other).max()
    if np.shape(mine) != np.shape(other) or not error <= tolerance * largest:
        raise SystemExit(f"{what}: the outputs differ by {error}, and the largest is {largest}")


def duration(seconds: float) -> str:
    seconds = float(f"{seconds:.3g}")
    for unit, size in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"
