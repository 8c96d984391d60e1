"""Each reported case holds on every backend, called directly and inside a compiled function."""

from functools import partial

import numpy as np
import pytest

import opswitch as osw
from tests.support import BACKENDS, one_graph


@pytest.fixture(params=BACKENDS)
def backend(request):
    with osw.config(fallback="ignore", **request.param), np.errstate(all="ignore"):
        yield


@pytest.fixture(params=["eager", "compiled"])
def run(request, backend):
    """`run(fn, *arrays, **keywords)` calls a function of operator calls."""

    def call(fn, *arrays, **keywords):
        bound = partial(fn, **keywords)
        return (one_graph(bound) if request.param == "compiled" else bound)(*arrays)

    return call
