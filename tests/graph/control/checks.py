import copy

import numpy as np

import opswitch as osw
from tests.support import assert_close


def assert_same(found, expected):
    assert type(found) is type(expected)
    if type(found) in (tuple, list):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif found is not None:
        assert np.result_type(found) == np.result_type(expected)
        assert_close(found, expected, 1e-9)


def regions_run(compiled, fn, *arguments, place=copy.deepcopy):
    """Holds a watched and an unwatched call to the plain one, and gives the regions' backends."""
    theirs = copy.deepcopy(arguments)
    expected = fn(*theirs)
    with osw.config(prefer="llvm"):
        ours = tuple(map(place, arguments))
        assert_same((compiled(*ours), ours), (expected, theirs))
        with osw.record() as calls:
            ours = tuple(map(place, arguments))
            assert_same((compiled(*ours), ours), (expected, theirs))
    return [each.backend for each in calls if each.op == "_region"]
