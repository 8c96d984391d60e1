"""Random loops and branches, on arrays that lie against unreadable pages.

To run one seed, or those from FIRST up to STOP:

    python -m tests.differential.test_loops FIRST [STOP] [--gradients]
"""

import argparse
import sys
import traceback
from collections import Counter

import numpy as np
import pytest

import opswitch as osw
from tests.differential import test_scripts
from tests.differential.dice import COUNTS
from tests.differential.loops import generate
from tests.differential.programs import quietly
from tests.differential.scripts import MAIN
from tests.differential.seeds import seeds_of
from tests.sweeps import sized


def check_values(seed):
    return test_scripts.check(seed, generate=generate)


def check_gradients(seed):
    script, counts, module = generate(seed, is_smooth=True), Counter(scripts=1), {"__name__": MAIN}
    with test_scripts.files(True) as build, quietly(), osw.config(prefer=script.prefer):
        exec(build(script.modules[MAIN]), module)
        plain = osw.value_and_grad(module["entry"], (0, 1, 2))
        compiled = osw.compile(plain)
        for call in script.calls[:2]:
            expected = plain(*eval(call.arguments, module)[0])
            try:
                with osw.record() as steps:
                    found = compiled(*eval(call.arguments, module)[0])
                for ours, theirs in zip(
                    (found[0], *found[1]), (expected[0], *expected[1]), strict=True
                ):
                    largest = np.abs(np.nan_to_num(theirs)).max()
                    if largest < 1e12:
                        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-9 * (1 + largest))
            except Exception as error:
                raise AssertionError(f"seed {seed}: {error}\n{script}") from error
            counts.update(calls=1, **test_scripts.regions_in(steps))
    return counts


@pytest.mark.parametrize("batch", range(sized(1, 2)))
@pytest.mark.parametrize(
    ("check", "size"), [(check_values, sized(3, 30)), (check_gradients, sized(1, 8))]
)
def test_compiled_loops_do_what_the_plain_ones_do(check, size, batch, pytestconfig):
    seeds = seeds_of(pytestconfig, batch, size)
    counts = sum(map(check, seeds), Counter())
    COUNTS[f"loops: {check.__name__}"] += counts["scripts"]
    assert counts["calls with a driver"] > 0, counts


def main():
    parser = argparse.ArgumentParser(description="Check random loops under osw.compile.")
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?")
    parser.add_argument("--gradients", action="store_true")
    options, counts = parser.parse_args(), Counter()
    check = check_gradients if options.gradients else check_values
    with osw.config(disk_cache=False):
        for seed in range(options.first, options.stop or options.first + 1):
            try:
                counts += check(seed)
            except AssertionError as error:
                counts["failed"] += 1
                short = str(error).strip().partition("\n")[0][:200]
                print(
                    short if options.stop else "".join(traceback.format_exception(error, limit=-6)),
                    flush=True,
                )
    print(dict(counts))
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main())
