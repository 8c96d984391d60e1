"""Random programs that fit any lengths and offsets, each called with many of them."""

import random
import sys
from collections import Counter

import numpy as np
import pytest

import opswitch as osw
from tests.differential.dice import COUNTS
from tests.differential.seeds import seeds_of
from tests.support import assert_close, fenced, normal, one_graph
from tests.sweeps import sized

TABLE, WEIGHTS = osw.constant(normal(300, 8)), osw.constant(normal(8, 8) / 3)
VALUES = """
{a} + {b}; {a} * {b}; np.tanh({a}) * 2; np.where({a} > 0, {a}, {b}); {a} - {a}.mean(); {a}.copy();
{a}.T; {a}[1:]; {a}[::-1]; {a}[..., ::2]; {a}[:, :at]; {a}[at : at + 2]; {a}[-at:]; {a}[at - 1];
{a}[..., -1]; {a}[None]; {a}[:, None]; {a}.swapaxes(0, -1); {a}[1:] - {a}[:-1]; {a} * at;
{a}.sum(0); {a}.max(-1, keepdims=True); {a}.mean(-1); {a} / len({a}); {a}.var(0); {a}.sum();
{a}.reshape(-1); {a}.reshape(len({a}), -1); {a}.reshape(-1, 2, 4); {a}.astype(float);
np.concatenate([{a}, {b}]); np.concatenate([{a}, {b} * 2], -1); np.stack([{a}, {b}], 1);
np.sort({a}, 0); np.cumsum({a}, -1); np.roll({a}, 1, 0); np.pad({a}, 1); np.repeat({a}, 2, 0);
{a} @ {b}; {a} @ {b}.T; {a} @ WEIGHTS; {a} + TABLE[: len({a})]; {a} * TABLE[at];
osw.ops.softmax({a}); osw.ops.softmax({a} @ {b}.mT) @ {b}; np.zeros({a}.shape, 'f4') + {b};
np.broadcast_to({a}, (3, *{a}.shape)).reshape(-1, {a}.shape[-1]); {a}[np.array([1, 0, -1])]
"""
WRITES = "{a}[:at] = 0.5; {a}[1:] += {a}[:-1]; {a}[...] = {b}; {a} *= 0.5; {a}[at - 1] = {b}.max()"
LOOPS = """
for i in range(1, len({a})): {a}[i] += 0.5 * {a}[i - 1];
for i in range(len({a})): {a}[i] = {a}[: i + 1].mean(0)
"""
_MISFITS = ValueError, IndexError, TypeError, AttributeError
LENGTHS = 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 33, 64, 70


def _arguments(n, m, at):
    return normal(n, m), normal(m, 8), normal(n, 8), normal(2, n, 8), at


def _function(lines, results):
    body = "\n    ".join([*lines, f"return {', '.join(results)},"])
    return f"def fn(x, y, z, w, at):\n    {body}\n"


def _run(source, *arguments, wrap=lambda fn: fn):
    exec(source, names := {"np": np, "osw": osw, "TABLE": TABLE, "WEIGHTS": WEIGHTS})
    return wrap(names["fn"])(*arguments) if arguments else wrap(names["fn"])


def generate(rng):
    """A line is kept if NumPy takes it at two unrelated sets of lengths."""
    lines, names = [], [*"xyzw"]
    for _ in range(rng.randint(4, 30)):
        kind = rng.choices([VALUES, WRITES, LOOPS], [20, 3, 0.5])[0]
        operands = {"a": rng.choice(names[-5:]), "b": rng.choice(names)}
        line = rng.choice(kind.split(";")).strip().format(**operands)
        new = [f"v{len(names)}"] if kind is VALUES else []
        line = f"{new[0]} = {line}" if new else line
        try:
            for lengths in ((11, 13, 3), (19, 6, 2)):
                (last,) = _run(_function([*lines, line], new or "x"), *_arguments(*lengths))
                assert 0 < last.size < 3000 and np.abs(last).max() < 300
        except (*_MISFITS, AssertionError, osw.OpswitchError):
            continue
        lines, names = [*lines, line], [*names, *new]
    return _function(lines, [names[-1], *rng.sample(names, 2)])


def check(seed):
    rng, counts = random.Random(seed), Counter(programs=1)
    source = generate(rng)
    plain, compiled = _run(source), _run(source, wrap=one_graph)
    for _ in range(8):
        n, m = rng.choices(LENGTHS, k=2)
        theirs = _arguments(n, m, rng.randint(1, min(n, m)))
        ours = [*(fenced(x, rng.choice(["at the end", "at the start"])) for x in theirs[:4])]
        try:
            with osw.config(prefer="numpy"):
                expected = plain(*theirs)
        except (ValueError, IndexError, RuntimeWarning, osw.OpswitchError):
            continue
        traces = compiled.trace_count
        try:
            with osw.config(prefer="llvm"):
                found = compiled(*ours, theirs[-1])
            for mine, other in zip((*found, *ours), (*expected, *theirs[:4]), strict=True):
                assert (mine.shape, mine.dtype) == (other.shape, other.dtype)
                # Adding one gives values that cancel an absolute tolerance.
                assert_close(mine + 1, other + 1, 1e-3)
        except Exception as error:
            raise AssertionError(f"seed {seed} at {n, m, theirs[-1]}: {error}\n{source}") from error
        counts.update({"calls": 1, "calls with no new trace": compiled.trace_count == traces})
    return counts


@pytest.mark.parametrize("batch", range(sized(1, 2)))
def test_each_length_gives_what_the_plain_call_gives(batch, pytestconfig):
    size = sized(8, 25)
    seeds = seeds_of(pytestconfig, batch, size, longer=10)
    counts = sum(map(check, seeds), Counter())
    COUNTS["programs of any length"] += len(seeds)
    assert counts["calls with no new trace"] > counts["calls"] / 4, counts


if __name__ == "__main__":
    total = Counter()
    for number in range(*map(int, sys.argv[1:3])):
        try:
            total += check(number)
        except AssertionError as failure:
            print(failure, flush=True)
    print(dict(total))
