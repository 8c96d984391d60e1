"""Random NumPy programs, saved as ONNX and read again from their standard nodes alone."""

import random
from collections import Counter

import numpy as np
import onnx
import pytest

import opswitch as osw
from tests.differential.dice import COUNTS
from tests.differential.programs import generate, quietly
from tests.support import one_graph
from tests.sweeps import sized


def without_writes(program):
    """It works on copies of its arguments, and gives those too."""
    function = program.function()

    def run(*arguments):
        copies = [each.copy() if isinstance(each, np.ndarray) else each for each in arguments]
        results = function(*copies)
        results = results if type(results) is list else [results]
        return [x for x in (*results, *copies) if isinstance(x, np.ndarray | np.generic)]

    return run


def from_standard_nodes(path, inputs):
    model = onnx.load(path)
    del model.metadata_props[:]
    results = osw.load_onnx(model)(*inputs)
    return results if type(results) is tuple else [results]


def check(seed, path, run=from_standard_nodes):
    program = generate(seed, smooth=True)
    function, arguments = without_writes(program), program.arguments()
    expected = function(*arguments)
    try:
        osw.save_onnx(one_graph(function), path, *arguments)
    except osw.OpswitchError as error:
        return f"refused: {str(error).splitlines()[0]}"
    onnx.checker.check_model(path, full_check=True)
    results = run(path, [each for each in arguments if isinstance(each, np.ndarray)])
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, np.asarray(wanted), 1e-6, 1e-9, strict=True)
    return "compared"


def test_a_saved_program_gives_what_the_plain_call_gives(tmp_path, pytestconfig):
    is_long = pytestconfig.getoption("--long")
    first = random.SystemRandom().randrange(10**6, 10**12) if is_long else 0
    outcomes = Counter()
    for seed in range(first, first + (3000 if is_long else sized(30, 120))):
        try:
            with quietly():
                outcomes[check(seed, tmp_path / "program.onnx").partition(":")[0]] += 1
        except Exception:
            pytest.fail(str(generate(seed, smooth=True)))
    COUNTS.update({f"saved programs: {name}": count for name, count in outcomes.items()})
    # Many of the programs write through masks and reshapes, which ONNX cannot follow.
    assert outcomes["compared"] > 0.45 * outcomes.total(), outcomes
