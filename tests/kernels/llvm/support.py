"""Running loops on the generated kernel and on the reference body."""

import numpy as np

from opswitch.operators.fused.loop import Loop, loop
from opswitch.runtime import special
from tests.support import reference, run_on

F4, F8 = np.dtype(np.float32), np.dtype(np.float64)
DTYPES = [np.dtype(code) for code in "?bBhHiIlLfd"]


def generated(program, *inputs):
    return run_on("llvm", loop, *inputs, program=program)


def interpreted(program, *inputs):
    return reference(loop, *inputs, program=program)


def single(function, count, dtype, **options):
    """The loop that returns `function` of its inputs."""
    return Loop(count, [(function, range(count), dtype)], [count], **options)


def assert_identical(actual, expected, message=""):
    """Equal shapes, dtypes and values, with zeros of the same sign."""
    np.testing.assert_array_equal(actual, expected, err_msg=message, strict=True)
    if expected.dtype.kind == "f":
        signs = [np.signbit(each) & (expected == 0) for each in (actual, expected)]
        np.testing.assert_array_equal(*signs, err_msg=message)


def assert_agrees(program, *inputs, tolerance=1e-5):
    pairs = zip(generated(program, *inputs), interpreted(program, *inputs), strict=True)
    for actual, expected in pairs:
        np.testing.assert_allclose(actual, expected, tolerance, tolerance, strict=True)


def function_of(key):
    """The inverse of `special.key`."""
    return getattr(special, key.removeprefix("special.")) if isinstance(key, str) else key
