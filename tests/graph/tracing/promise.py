"""Holding a traced function to the plain call."""

import copy
from collections import deque

import numpy as np
from scipy.sparse import issparse, spmatrix

import opswitch as osw
from tests.support import assert_close, one_graph


def assert_same(found, expected):
    """Equal classes, dtypes, orders and values. Only the format of a sparse array may differ."""
    if issparse(expected):
        assert issparse(found) and isinstance(found, spmatrix) == isinstance(expected, spmatrix)
        return assert_same(found.toarray(), expected.toarray())
    assert type(found) is type(expected)
    if isinstance(expected, np.ndarray | np.generic):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind == "f":
            assert_close(np.asarray(found), np.asarray(expected), 1e-5)
        else:
            np.testing.assert_array_equal(found, expected)
    elif isinstance(expected, dict):
        assert_same(list(found.items()), list(expected.items()))
    elif isinstance(expected, tuple | list | deque):
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
    elif state := object.__getstate__(expected):
        assert_same(object.__getstate__(found), state)
    else:
        assert found == expected


def under_vjp(fn):
    return lambda *arguments: osw.vjp(fn, *arguments)[0]


def assert_as_plain(fn, *calls, transform=one_graph):
    """Makes each call twice, on copies of its arguments, and returns the number of traces."""
    traced = transform(fn)
    for arguments in calls:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        for _ in range(2):
            assert_same(traced(*ours), fn(*theirs))
            assert_same(ours, theirs)
    return getattr(traced, "trace_count", None)


def function_of(parameters, source, **names):
    """From statements with semicolons between them, of which the last is the result."""
    *statements, result = source.split("; ")
    namespace = {"np": np, **names}
    exec(f"def fn({parameters}): {'; '.join([*statements, f'return {result}'])}", namespace)
    return namespace["fn"]


def cases(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" | ")]
