"""Random NumPy programs, compiled and differentiated, against the plain call.

To run one seed, or those from FIRST up to STOP:

    python -m tests.differential.test_programs FIRST [STOP] [--gradients] [--show]
"""

import argparse
import sys
import traceback
from collections import Counter

import numpy as np
import pytest

import opswitch as osw
from tests.differential.dice import COUNTS
from tests.differential.programs import generate, quietly
from tests.differential.seeds import seeds_of
from tests.graph.gradients.differences import (
    Differences,
    NotSmooth,
    curvature_of,
    directions,
    gradient_of,
    inner,
)
from tests.support import one_graph
from tests.sweeps import sized


def assert_same(found, expected, error, name):
    """Only the sign of a zero and the payload of a NaN may differ, unless there is an `error`."""
    assert type(found) is type(expected), f"{name} is {found!r}, not {expected!r}"
    found, expected = np.asarray(found), np.asarray(expected)
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype), (
        f"{name} is {found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
    )
    if error:
        np.testing.assert_allclose(found, expected, rtol=error, atol=0, err_msg=name)
    else:
        np.testing.assert_array_equal(found, expected, err_msg=name)


def assert_same_arguments(program, found, expected):
    for name, ours, theirs in zip(program.parameters, found, expected, strict=True):
        error = program.errors.get(name, 0)
        assert_same(ours, theirs, error, f"argument {name}")
        if isinstance(theirs, np.ndarray) and theirs.base is not None:
            # The gaps of a strided argument belong to the caller.
            error = max([error, *program.errors.values()])
            assert_same(ours.base, theirs.base, error, f"the base of argument {name}")


def check_values(program):
    plain, compiled = program.function(), one_graph(program.function())
    earlier = []
    for call in range(len(program.calls)):
        ours, theirs = program.arguments(call), program.arguments(call)
        try:
            expected = plain(*theirs)
        except (IndexError, OverflowError, ValueError, ZeroDivisionError) as error:
            assert call, "the generator has kept a statement that raises"
            with pytest.raises((type(error), osw.OpswitchError)):
                compiled(*ours)
            return "raised in the second call"
        found = compiled(*ours)
        assert type(found) is list
        assert_same_arguments(program, ours, theirs)
        labels = [(name, f"{name} of call {call + 1}") for name in program.results]
        # The first call's results are compared again, as the second may have reused their memory.
        earlier += zip(labels, found, expected, strict=True)
        for (name, label), result, wanted in earlier:
            assert_same(result, wanted, program.errors.get(name, 0), label)
    return "compared"


def check_gradients(program):
    plain = program.function()
    count = sum(isinstance(each, np.ndarray) for each in program.arguments())
    differences = Differences(plain, program.arguments, count)
    weights, *probes = (directions(differences.arrays, seed) for seed in range(3))
    try:
        gradient = differences.gradient()
        curvatures = [differences.curvature(weights, probe) for probe in probes]
    except NotSmooth:
        return "not smooth"
    afterwards = program.arguments()
    plain(*afterwards)
    for wrap in (lambda fn: fn, one_graph):
        arguments = program.arguments()
        value, found = wrap(gradient_of(plain, count))(*arguments)
        differences.assert_near(value, differences.value, 1e-10)
        for ours, theirs in zip(found, gradient, strict=True):
            differences.assert_near(ours, theirs, 1e-6)
        for ours, theirs in zip(arguments[:count], afterwards[:count], strict=True):
            differences.assert_near(ours, theirs, 1e-10)
        _, found = wrap(curvature_of(plain, weights))(*program.arguments())
        for probe, expected in zip(probes, curvatures, strict=True):
            differences.assert_near(inner(found, probe), expected, 5e-5)
    return "compared"


def run_seeds(seeds, smooth):
    """How many programs came to each outcome, and a report of each failure and refusal."""
    outcomes, reports = Counter(), {"failed": [], "refused": []}
    for seed in seeds:
        program = generate(seed, smooth)
        try:
            with quietly(), osw.config(fallback="ignore"):
                outcome = (check_gradients if smooth else check_values)(program)
        except osw.OpswitchError as error:
            outcome = "refused"
            reports[outcome].append(f"seed {seed}: {error}")
        except (Exception, pytest.fail.Exception):
            outcome = "failed"
            reports[outcome].append(f"{program}\n{traceback.format_exc(-4)}")
        outcomes[outcome] += 1
    return outcomes, reports


def assert_batch_agrees(config, batch, size, smooth):
    seeds = seeds_of(config, batch, size)
    outcomes, reports = run_seeds(seeds, smooth)
    title = "program gradients" if smooth else "programs"
    COUNTS.update({f"{title}: {name}": count for name, count in outcomes.items()})
    if failed := reports["failed"]:
        pytest.fail(f"{len(failed)} failed; the shortest:\n{min(failed, key=len)}", pytrace=False)
    # A compiled gradient also refuses a write through a reshape of an array in Fortran order.
    most = (0.12 if smooth else 0.05) * len(seeds)
    assert outcomes["refused"] < most, "\n".join(reports["refused"][:20])
    assert outcomes["compared"] > 0.8 * len(seeds), outcomes


@pytest.mark.parametrize("batch", range(sized(1, 5)))
def test_a_compiled_program_gives_what_the_plain_call_gives(batch, pytestconfig):
    assert_batch_agrees(pytestconfig, batch, sized(150, 300), smooth=False)


@pytest.mark.parametrize("batch", range(sized(1, 2)))
def test_first_and_second_derivatives_of_a_program_match_finite_differences(batch, pytestconfig):
    assert_batch_agrees(pytestconfig, batch, sized(12, 100), smooth=True)


@pytest.mark.parametrize("smooth", [False, True])
def test_a_seed_always_gives_the_same_program(smooth):
    assert str(generate(7, smooth)) == str(generate(7, smooth)) != str(generate(8, smooth))


def main():
    parser = argparse.ArgumentParser(description="Check random NumPy programs.")
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--show", action="store_true", help="only print the programs")
    options = parser.parse_args()
    seeds = range(options.first, options.stop or options.first + 1)
    if options.show:
        print(*(generate(seed, options.gradients) for seed in seeds), sep="\n")
        return 0
    outcomes, reports = run_seeds(seeds, options.gradients)
    print(*reports["failed"], *reports["refused"], dict(outcomes), sep="\n")
    return bool(reports["failed"])


if __name__ == "__main__":
    sys.exit(main())
