"""Each exact function and cast gives NumPy's bits, on the values where CPUs and NumPy differ."""

import contextlib

import numpy as np
import pytest

from opswitch.kernels.llvm.ir.math import FUNCTIONS
from opswitch.operators.fused.loop import Loop, can_generate, cast, chain
from opswitch.operators.fused.loop_functions import EXACT, TRANSCENDENTAL
from tests.kernels.llvm.support import (
    DTYPES,
    F4,
    F8,
    assert_identical,
    generated,
    interpreted,
    single,
)

# NumPy's own choice between 0.0 and -0.0 depends on the CPU and on the element's position.
EITHER_ZERO = (np.maximum, np.minimum, np.fmax, np.fmin, np.clip)


def edge_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, 0.1, 0.5, 1, 1.5, 2.5, 3, 7.3, 1e6, 1e20, limits.max, limits.smallest_subnormal]
        sizes = np.array([*sizes, np.inf], dtype)
        return np.concatenate([sizes, -sizes, [np.nan]], dtype=dtype)
    limits = np.iinfo(dtype)
    small = np.array([0, 1, 2, 3, 7, 8, 15, 16, 31, 32, 63, 64, 100])
    ends = np.array([limits.min, limits.min + 1, limits.max - 1, limits.max], dtype)
    return np.concatenate([small.astype(dtype), (-small).astype(dtype), ends])


def exact_instructions(dtype):
    for function in sorted(EXACT, key=lambda each: each.__name__):
        with contextlib.suppress(TypeError):
            result = function.resolve_dtypes((*[dtype] * function.nin, None))[-1]
            if can_generate(function, [dtype] * function.nin, result):
                yield function, range(function.nin), result
    yield from ((chain, [0, 1], dtype), (np.where, [0, 1, 2], dtype), (np.clip, [0, 1, 2], dtype))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_exact_functions_agree_on_every_pair_of_edge_values(dtype):
    x, y = (each.ravel() for each in np.meshgrid(*[edge_values(dtype)] * 2))
    instructions = list(exact_instructions(dtype))
    program = Loop(3, instructions, range(3, 3 + len(instructions)))
    inputs = x, y, np.roll(x, 5)
    results = generated(program, *inputs), interpreted(program, *inputs)
    for (function, *_), actual, expected in zip(instructions, *results, strict=True):
        if function in EITHER_ZERO:
            np.testing.assert_array_equal(actual, expected, function.__name__)
        else:
            assert_identical(actual, expected, function.__name__)


@pytest.mark.parametrize("dtype", [F4, F8], ids=str)
def test_remainders_are_exact_where_the_quotient_is_nearly_whole(dtype):
    rng = np.random.default_rng(0)
    y = rng.uniform(-3, 3, 3000).astype(dtype)
    x = y * rng.integers(-100_000, 100_000, 3000).astype(dtype)
    functions = np.fmod, np.remainder, np.floor_divide
    program = Loop(2, [(function, [0, 1], dtype) for function in functions], [2, 3, 4])
    for function, actual in zip(functions, generated(program, x, y), strict=True):
        assert_identical(actual, function(x, y))


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_casts_agree(source):
    x = edge_values(source)
    program = Loop(1, [(cast, [0], target) for target in DTYPES], range(1, 1 + len(DTYPES)))
    for actual, expected in zip(generated(program, x), interpreted(program, x), strict=True):
        # NumPy's vector and scalar loops give different uint32 for floats that do not fit.
        fits = np.abs(x) < 2**31 if (source.kind, actual.dtype) == ("f", np.uint32) else ...
        assert_identical(actual[fits], expected[fits], str(actual.dtype))


def test_a_float_too_large_for_int64_still_fits_uint64():
    x = np.array([2.0**63, 1.5 * 2.0**63, 2.0**62])
    assert_identical(generated(single(cast, 1, np.uint64), x)[0], x.astype(np.uint64))


@pytest.mark.parametrize("exponent", [2, 3, 4, 0.5, -1, 1, 0, 2.5, -1.5])
def test_a_power_by_a_number_agrees(exponent):
    x = np.array([0, 0.3, 1, 7, 1e30, -2, np.inf, np.nan], F4)
    program, number = single(np.power, 2, F4), np.array(exponent, F4)
    np.testing.assert_allclose(generated(program, x, number), interpreted(program, x, number), 5e-7)


def test_the_predicate_lists_just_the_transcendental_functions_that_exist():
    assert set(FUNCTIONS) == TRANSCENDENTAL
