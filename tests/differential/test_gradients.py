"""Gradients of random calls: against finite differences, and across layouts, dtypes and compile."""

from itertools import product

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.differential import recipes
from tests.differential.calls import OPERATORS, Call, as_tuple
from tests.differential.dice import FORMS, Dice
from tests.graph.gradients.differences import Differences, NotSmooth, directions, gradient_of, inner
from tests.operators.test_finite_differences import STATE
from tests.support import one_graph
from tests.sweeps import sized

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

    operator, values, attrs = op.operator, call.values, call.attrs

    def loss(*arrays):
        fixed = [x if at in varied or x is None else x.copy() for at, x in enumerate(values)]
        fixed = [
            x.astype(arrays[0].dtype) if getattr(x, "dtype", None) == "float64" else x
            for x in fixed
        ]
        given = dict(enumerate(fixed)) | dict(zip(varied, arrays, strict=True))
        results = as_tuple(operator(*given.values(), **attrs))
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
        ("transposed", one_graph(differentiated), np.float32),
    ):
        for found, wanted in zip(fn(*make(form, dtype))[1], expected, strict=True):
            floor = 1e3 * np.finfo(dtype).eps * (1 + np.abs(wanted).max(initial=0))
            np.testing.assert_allclose(osw.to_dense(found), wanted, 0, floor)
    return True


@pytest.mark.parametrize("op", LAYERS, ids=lambda op: op.name)
def test_the_gradient_of_a_random_call(op):
    with osw.config(fallback="ignore"):
        assert sum(check(op, seed) for seed in range(3))


def results_and_gradients(op, call, scale, dtype):
    """By the first input, which is scaled."""
    first, *rest = (
        x.astype(dtype) if getattr(x, "dtype", None) == "float32" else x
        for x in (call.values[0] * np.float32(scale), *call.values[1:])
    )
    if op.name == "_packed_FullyConnected":
        # Its scales are float32 whatever its data is.
        rest = call.values[1:]
    y, pullback = osw.vjp(lambda x: as_tuple(op.operator(x, *rest, **call.attrs))[0], first)
    dy = np.random.default_rng(1).integers(1, 9, y.shape).astype(y.dtype)
    return osw.to_dense(y), osw.to_dense(pullback(dy)[0])


def float_calls(op):
    calls = [Call.of_sample(op, each, np.random.default_rng(0), np.float32) for each in op.samples]
    return [
        call
        for call in calls
        if call.values and type(call.values[0]) is np.ndarray and call.values[0].dtype == "float32"
    ]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "op",
    [op for op in OPERATORS if op.gradient and op.pure and float_calls(op)],
    ids=lambda op: op.name,
)
def test_float32_agrees_with_float64_at_tiny_and_huge_arguments(op):
    compared = 0
    for call, scale in product(float_calls(op)[: sized(1, None)], (1e-25, 1e-4, 1, 1e4, 1e25)):
        with osw.config(fallback="ignore"):
            (y, found), (exact, expected) = (
                results_and_gradients(op, call, scale, dtype) for dtype in (np.float32, np.float64)
            )
        largest = np.abs(expected).max(initial=0)
        # Where the function itself is out of float32's range, there is nothing to compare.
        if largest < 1e37 and np.allclose(y, exact, 1e-3, 1e-4 * np.abs(exact).max(initial=0)):
            np.testing.assert_allclose(found, expected, 0, 3e-4 * largest + 1e-35)
            compared += 1
    assert compared
