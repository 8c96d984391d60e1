"""Gradients of random calls: against finite differences, and across layouts, dtypes and compile."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.differential import recipes
from tests.differential.calls import OPERATORS, Call, as_tuple
from tests.differential.dice import FORMS, Dice
from tests.graph.gradients.differences import Differences, NotSmooth, directions, gradient_of, inner
from tests.operators.test_finite_differences import STATE

# The layers, whose attributes and kernels vary most. The others' samples are checked as they are.
LAYERS = [
    op
    for op in OPERATORS
    if op.name in recipes.RECIPES and op.gradient and op.pure and "_backward" not in op.name
]


def check(op, seed):
    """False if the call has a kink within reach, or nothing to differentiate."""
    dice = Dice(seed)
    call = Call.of_sample(op, recipes.valid_sample(dice, op), dice.numpy, np.float64)
    varied = [
        at
        for at, value in enumerate(call.values)
        if getattr(value, "dtype", None) == "float64"
        and op.schema.input_name(at) not in STATE.get(op.name, ())
    ]

    def loss(*arrays):
        fixed = [x if at in varied or x is None else x.copy() for at, x in enumerate(call.values)]
        fixed = [
            x.astype(arrays[0].dtype) if getattr(x, "dtype", None) == "float64" else x
            for x in fixed
        ]
        given = dict(enumerate(fixed)) | dict(zip(varied, arrays, strict=True))
        results = as_tuple(op.operator(*given.values(), **call.attrs))
        return inner(
            directions(results, 9), [ops.cast_storage(x, stype="default") for x in results]
        )

    def make(form="plain", dtype=np.float64):
        return [FORMS[form](call.values[at].astype(dtype)) for at in varied]

    if not varied or call.mutated:
        return False
    differences, differentiated = (
        Differences(loss, make, len(varied)),
        gradient_of(loss, len(varied)),
    )
    direction = directions(differences.arrays, seed)
    try:
        slope = differences.slope(direction)
    except NotSmooth:
        return False
    expected = [*map(osw.to_dense, differentiated(*make())[1])]
    differences.assert_near(inner(expected, direction), slope, 1e-6)
    for form, fn, dtype in (
        ("transposed", differentiated, np.float64),
        ("reversed", differentiated, np.float32),
        ("transposed", osw.compile(differentiated), np.float32),
    ):
        for found, wanted in zip(fn(*make(form, dtype))[1], expected, strict=True):
            floor = 1e3 * np.finfo(dtype).eps * (1 + np.abs(wanted).max(initial=0))
            np.testing.assert_allclose(osw.to_dense(found), wanted, 0, floor)
    return True


@pytest.mark.parametrize("op", LAYERS, ids=lambda op: op.name)
def test_the_gradient_of_a_random_call(op):
    with osw.config(fallback="ignore"):
        assert sum(check(op, seed) for seed in range(3))
