"""Small pieces of work for each backend, large enough to run on several threads."""

import numpy as np
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from tests.support import one_graph

_rng = np.random.default_rng(0)
WEIGHT = _rng.standard_normal((16, 16, 3, 3), np.float32) / 12
SHARED_WEIGHT = osw.constant(WEIGHT)
MATRIX = csr_array(np.triu(_rng.random((256, 16), np.float32)))


def images(height=24, width=24, batch=2):
    return np.random.default_rng([height, width]).random((batch, 16, height, width), np.float32)


def convolve(x):
    return ops.convolution(x, SHARED_WEIGHT, pad=(1, 1))


def vector_math(x):
    return ops.erf(x)


def sparse_product(x):
    return ops.dot(MATRIX, ops.reshape(x, shape=(16, -1)))


def network(x):
    inner = ops.relu(ops.convolution(x, WEIGHT, pad=(1, 1)))
    outer = ops.relu(ops.convolution(inner, SHARED_WEIGHT, pad=(1, 1)) + inner)
    return ops.pooling(outer, kernel=(2, 2), stride=(2, 2), pool_type="avg")


@one_graph
def doubled(x):
    return x + x


BACKEND_OF = {convolve: "onednn", vector_math: "mkl", sparse_product: "mkl", network: "onednn"}


def expected(work, x):
    with osw.config(onednn=False, mkl=False, llvm=False, fallback="ignore"):
        return work(x)


def require_close(actual, wanted):
    np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


def verify(work, x, compiled=None):
    """Run `work`, or its compiled form, on its native backend, and check the backend and values."""
    run, wanted = compiled or work, expected(work, x)
    with osw.config(prefer=BACKEND_OF[work]):
        with osw.record() as calls:
            require_close(run(x), wanted)
        assert calls[-1 if work is sparse_product else 0].backend == BACKEND_OF[work], str(calls)
        # A call that nobody watches takes a shorter path.
        require_close(run(x), wanted)


def verify_all(x):
    for work in BACKEND_OF:
        verify(work, x)
