"""Random networks and programs at lengths that change between calls, against the plain call."""

import random
from collections import Counter

import numpy as np
import pytest

import opswitch as osw
from tests.differential.dice import COUNTS, REFERENCE, WRITABLE_FORMS, Dice, note, run_cases
from tests.differential.networks import network
from tests.differential.programs import generate, quietly
from tests.support import assert_close, one_graph
from tests.sweeps import sized

LENGTHS = 1, 2, 3, 5, 7, 8, 16, 17, 33, 40
KERNELS = Counter()


def random_network(seed):
    dice = Dice(seed)
    run, inputs = network(dice)
    compiled, form = one_graph(run), dice.choice([*WRITABLE_FORMS.values()])
    for _ in range(5):
        x, keep = inputs(dice.pick(1, 2, 2, 3), dice.choice(LENGTHS))
        note(f"{x.shape}")
        with osw.config(**REFERENCE), np.errstate(all="ignore"):
            try:
                expected = run(x, keep)
            except osw.OpswitchError as error:
                with pytest.raises(type(error)):
                    compiled(x, keep)
                continue
        with osw.config(prefer="llvm", onednn=True), np.errstate(all="ignore"):
            for result, wanted in zip(compiled(form(x), keep), expected, strict=True):
                assert result.dtype == wanted.dtype
                assert_close(result, wanted)
            KERNELS.update(step.decision.kernel for step in compiled.plan(form(x), keep).steps)
    return "compared"


def test_a_random_network_gives_what_the_plain_call_gives_at_every_length():
    run_cases(random_network, sized(0.2, 0.5))
    # About one network in eighty reaches the generated concatenation, as this one does.
    random_network(74)
    for name in ("attention", "layer_loop", "recurrent", "loop", *sized([], ["concat"])):
        assert KERNELS[f"llvm_{name}"] >= 3, KERNELS


def stretched(arguments, lengths):
    return [
        np.resize(x, [lengths.get(n, n) for n in x.shape]) if isinstance(x, np.ndarray) else x
        for x in arguments
    ]


_MISFITS = AttributeError, IndexError, OverflowError, TypeError, ValueError, ZeroDivisionError


def at_other_lengths(seed, smooth=True):
    """Most programs fit only some lengths. At the others the compiled call must not be wrong."""
    program, dice = generate(seed, smooth), Dice(seed)
    plain, compiled = program.function(), one_graph(program.function())
    own = sorted({n for x in program.arguments() for n in np.shape(x) if n > 1})
    free, outcomes = dice.sample(own, min(len(own), dice.pick(1, 1, 2))), Counter()
    for call in range(7):
        lengths = {n: dice.pick(1, 2, n - 1, n + 1, n + 2, 2 * n, 6, 12) for n in free if call}
        if 1 in lengths.values() and "ii->i" in str(program):
            continue  # NumPy's einsum reads the diagonal of a (0, 1) array from outside it.
        ours, theirs = (stretched(program.arguments(), lengths) for _ in range(2))
        try:
            expected = plain(*theirs)
        except _MISFITS:
            continue
        try:
            found = compiled(*ours)
        except osw.OpswitchError:
            outcomes["refused"] += 1
            continue
        found, expected = ([found], [expected]) if smooth else (found, expected)
        for result, wanted in zip([*found, *ours], [*expected, *theirs], strict=True):
            np.testing.assert_allclose(result, wanted, 1e-6 if smooth else 1e-3, 1e-9, strict=True)
        outcomes["compared" if lengths else "as generated"] += 1
    return outcomes


def test_a_random_program_gives_what_the_plain_call_gives_at_other_lengths(pytestconfig):
    is_long = pytestconfig.getoption("--long")
    first = random.SystemRandom().randrange(10**6, 10**12) if is_long else 0
    outcomes, count = Counter(), 5000 if is_long else sized(50, 200)
    for seed in range(first, first + count):
        try:
            with quietly():
                outcomes += at_other_lengths(seed)
        except Exception:
            pytest.fail(str(generate(seed, smooth=True)))
    COUNTS.update({f"programs at other lengths: {name}": n for name, n in outcomes.items()})
    assert outcomes["compared"] > count / 2 > 10 * outcomes["refused"], outcomes
