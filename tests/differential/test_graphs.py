"""Random graphs, compiled and eager, against the reference bodies called one by one."""

import numpy as np
import pytest

import opswitch as osw
from tests.differential.agreement import assert_agree, within_absolute_accuracy
from tests.differential.dice import (
    NOT_FINITE,
    REFERENCE,
    SPOILERS,
    WRITABLE_FORMS,
    Dice,
    note,
    run_cases,
    spoil,
    without_subnormals,
)
from tests.differential.graphs import Function, register_users_operators
from tests.support import one_graph

SWITCHES = [{name: False} for name in ("fuse_conv_bn", "fuse_conv_act", "fuse_conv_sum", "onednn")]
SWITCHES += [{"conv_opt": False}] * 2


@pytest.fixture(autouse=True)
def _users_operators(_isolated):
    register_users_operators()


class Experiment:
    """Runs a function with some leaves as arguments, and the others closed over."""

    def __init__(self, dice, function, body):
        self.function, self.body = function, body
        layouts = [np.copy, np.copy, WRITABLE_FORMS["channels last"], *WRITABLE_FORMS.values()]
        self.layouts = [dice.choice(layouts) for _ in function.arguments]

    def closing_over(self, leaves):
        numbers = self.function.arguments
        return lambda *passed: self.body(leaves | dict(zip(numbers, passed, strict=True)))

    def run(self, fn, leaves):
        """The outputs, and then the arguments as they are afterwards."""
        pairs = zip(self.layouts, self.function.arguments, strict=True)
        passed = [layout(leaves[number]) for layout, number in pairs]
        return [*fn(*passed), *passed]

    def expected(self, values):
        leaves = dict(zip(self.function.leaves, values, strict=True))
        with osw.config(**REFERENCE):
            return self.run(self.closing_over(leaves), leaves)

    def check(self, results, leaves, expected=None):
        values = list(leaves.values())
        calls = [(step.op, step.attrs) for step in self.function.steps]
        has_gelu = any(attrs.get("act_type") == "gelu" for _, attrs in calls)

        def excuse(found, wanted):
            # Where oneDNN's gelu gives 0, a later infinite weight makes NaN of it.
            is_product = has_gelu & np.isnan(found) & np.isinf(wanted)
            return within_absolute_accuracy(calls, found, wanted) | is_product

        assert_agree(results, expected or self.expected(values), self.expected, values, excuse)


def spoiled(dice, function, leaves, among, spoilers=SPOILERS):
    # An infinite scale that is folded into weights gives NaN, as docs/accuracy.md says.
    number = dice.choice([each for each in among if each not in function.late_scales])
    array = leaves[number].copy()
    spoil(dice, array, spoilers)
    # Folding a BatchNorm into a weight can make that subnormal.
    without_subnormals(array, margin=1e4)
    note(f"special values in {number}")
    return leaves | {number: array}


def compiled_function(seed):
    dice = Dice(seed)
    function = Function(dice)
    note(str(function))
    experiment, leaves = Experiment(dice, function, function), function.leaves
    is_spoiled = dice.chance(0.3)
    if is_spoiled:
        leaves = spoiled(dice, function, leaves, leaves)
    other = spoiled(
        dice, function, leaves, function.arguments, NOT_FINITE if is_spoiled else SPOILERS
    )
    eager = experiment.closing_over(leaves)
    fast = one_graph(eager)
    with np.errstate(all="ignore"), osw.config(fallback="ignore", **dice.some(prefer=["onednn"])):
        expected = experiment.expected(list(leaves.values()))
        experiment.check(experiment.run(eager, leaves), leaves, expected)
        first = experiment.run(fast, leaves)
        experiment.check(first, leaves, expected)

        # Neither what a run has returned nor what the next one gives depends on a run between.
        experiment.check(experiment.run(fast, other), other)
        for again, earlier in zip(experiment.run(fast, leaves), first, strict=True):
            np.testing.assert_array_equal(again, earlier)

        switch = dice.choice(SWITCHES)
        note(str(switch))
        with osw.config(**switch), osw.record() as ran:
            experiment.check(experiment.run(fast, leaves), leaves, expected)
            steps = fast.plan(*experiment.run(lambda *_: (), leaves)).steps
        for step in steps:
            planned = step.decision
            same_op = [each for each in ran if each.op == planned.op]
            assert any(planned.kernel in (each.kernel, *each.rejected) for each in same_op)
    return "compared"


def test_a_compiled_function_gives_what_its_calls_give_one_by_one():
    assert run_cases(compiled_function, 1)["compared"]


def function_gradients(seed):
    dice = Dice(seed, "vjp")
    function = Function(dice, differentiable=True)
    note(str(function))

    def gradients(arrays):
        def forward(*passed):
            return function(arrays | dict(zip(function.arguments, passed, strict=True)))[0]

        y, pullback = osw.vjp(forward, *(arrays[number] for number in function.arguments))
        dy = np.cos(np.arange(y.size, dtype=y.dtype)).reshape(y.shape)
        return y, *(each for each in pullback(dy) if each is not None)

    experiment, leaves = Experiment(dice, function, gradients), function.leaves
    if dice.chance(0.25):
        leaves = spoiled(dice, function, leaves, leaves, NOT_FINITE)
    eager = experiment.closing_over(leaves)
    with np.errstate(all="ignore"), osw.config(fallback="ignore", **dice.some(prefer=["onednn"])):
        expected = experiment.expected(list(leaves.values()))
        for fn in (eager, one_graph(eager)):
            experiment.check(experiment.run(fn, leaves), leaves, expected)
    return "compared"


def test_gradients_are_the_same_on_every_backend_and_compiled():
    assert run_cases(function_gradients, 0.5)["compared"]
