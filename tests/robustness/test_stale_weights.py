"""Nothing is remembered by the identity or the address of an array that can change."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from tests.support import BACKENDS, assert_close, normal, one_graph, reference

IMAGE, ROWS = normal(2, 16, 16, 16), normal(64, 64)
# The operator, its other inputs with `...` in the weights' place, and the weights' shape.
CALLS = {
    "Convolution": ([IMAGE, ...], (16, 16, 3, 3)),
    "Deconvolution": ([IMAGE, ...], (16, 16, 3, 3)),
    "FullyConnected": ([ROWS, ...], (64, 64)),
    "BatchNorm": ([IMAGE, *[...] * 4], (16,)),
    "LayerNorm": ([ROWS, ..., ...], (64,)),
    "dot": ([csr_array(ROWS), ...], (64, 64)),
    "batch_dot": ([ROWS[None], ...], (1, 64, 64)),
}


@pytest.fixture(params=BACKENDS)
def _backend(request):
    osw.set_config(fallback="ignore", **request.param)


@pytest.mark.usefixtures("_backend")
@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", CALLS)
def test_each_call_sees_the_weights_as_they_are_now(name, compiled):
    given, shape = CALLS[name]

    def inputs(weight):
        return [weight if each is ... else each for each in given]

    def layer(weight):
        return osw.invoke(name, *inputs(weight))

    run = one_graph(layer) if compiled else layer
    memory = np.empty(shape, np.float32)
    read_only = memory.view()
    read_only.flags.writeable = False
    # The same array, a read-only view, a new array at that address, and short-lived constants.
    disguises = lambda: memory, lambda: read_only, memory.view, lambda: osw.constant(memory)
    for seed, weight in enumerate(each for each in disguises for _ in range(2)):
        memory[...] = np.abs(normal(*shape, seed=seed)) + 0.5
        assert_close(run(weight()), reference(name, *inputs(memory.copy())))


@pytest.mark.usefixtures("_backend")
def test_a_sparse_matrix_is_read_anew_on_each_call():
    matrix = csr_array(np.eye(64, dtype=np.float32))
    assert_close(ops.dot(matrix, ROWS), ROWS)
    matrix.data *= 2
    matrix.indices[:] = matrix.indices[::-1].copy()
    assert_close(ops.dot(matrix, ROWS), 2 * ROWS[::-1])


@pytest.mark.usefixtures("_backend")
def test_a_compiled_function_does_not_take_a_new_array_for_a_freed_one():
    @one_graph
    def layer(x):
        return ops.fully_connected(x, np.full((64, 64), x.shape[0], np.float32))

    for rows in range(1, 6):
        assert_close(layer(np.ones((rows, 64), np.float32)), np.full((rows, 64), 64.0 * rows))


def test_a_constant_cannot_be_changed_through_itself_or_its_source():
    source = np.ones(4)
    constant = osw.constant(source)
    source[:] = 2
    for array in (constant, constant[:]):
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
        with pytest.raises(osw.OpswitchError, match="read-only"):
            ops.abs(source, out=array)
    assert (constant == 1).all()
