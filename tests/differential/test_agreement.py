"""The second chances of `assert_agree` let no faulty kernel through."""

import re

import numpy as np
import pytest

from opswitch.dispatch.operator import definition_of
from opswitch.dispatch.settings import current_flags
from opswitch.registry import table
from tests.differential.agreement import assert_agree
from tests.differential.calls import OPERATORS, call_for, weight
from tests.differential.dice import Dice
from tests.differential.test_calls import compare
from tests.sweeps import sized

# The others give integers, which must be equal, or only move values.
WITH_KERNELS = [op for op in OPERATORS if weight(op) > 1 and not re.search("int8|retain", op.name)]


@pytest.mark.parametrize("op", WITH_KERNELS, ids=lambda op: op.name)
def test_one_element_that_is_off_by_a_thousandth_is_caught(op):
    caught = 0
    for seed in range(8):
        dice = Dice(op.name, seed)
        call = call_for(dice, op, op.kernels[-1])
        with np.errstate(all="ignore"):
            expected = call.expected()
            faulty = [each.copy() for each in expected]
            result = faulty[0]
            finite = np.flatnonzero(np.isfinite(result))
            if result.dtype.char not in "fd" or not len(finite):
                continue
            result.flat[dice.choice(finite)] += 1e-3 * np.abs(result.flat[finite]).max(initial=1)
            with pytest.raises(AssertionError, match="differs in 1 of"):
                assert_agree(faulty, expected, call.expected, call.values, call.excuse)
        caught += 1
        if caught == sized(2, 8):
            break
    assert caught


def unless_preferred():
    return None if current_flags().prefer == "faulty" else "the reference must not run this"


@pytest.mark.parametrize("name", ["Convolution", "Deconvolution", "FullyConnected"])
def test_a_kernel_that_drops_one_tap_is_caught(name):
    op, changes = table.find(name), []

    @op.operator.fcompute(backend="faulty", unless=lambda *_, **__: unless_preferred())
    def drops_a_tap(data, weight, bias, **attrs):
        fewer = weight.copy()
        fewer.flat[-1:] = 0
        right, wrong = (definition_of(name).body(data, w, bias, **attrs) for w in (weight, fewer))
        changes.append(np.abs(right - wrong).max(initial=0) / np.abs(right).max(initial=1))
        return wrong

    caught = 0
    for seed in range(30):
        dice = Dice(name, seed)
        changes.clear()
        try:
            compare(dice, call_for(dice, op, op.kernels[-1]), {"prefer": "faulty"})
        except AssertionError:
            caught += 1
        else:
            assert changes[0] < 1e-4, "only a tap that reads padding or zeros may go unnoticed"
    assert caught > 15
