"""One program for all lengths, whose generated kernels a driver calls."""

import itertools

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.graph.execution.test_merging import python_calls
from tests.support import assert_close, fenced, normal, one_graph

WIDTH = 64
W, PLACES = (osw.constant(normal(rows, WIDTH) / 8) for rows in (WIDTH, 200))


@pytest.fixture(autouse=True)
def generated():
    with osw.config(prefer="llvm"):
        yield


def tower(x, depth):
    x = x + PLACES[: len(x)]
    for _ in range(depth):
        x = np.tanh(ops.softmax((x @ W) @ x.T / 8) @ x @ W) + x
    return x


def backends(compiled, *arguments):
    with osw.record() as calls:
        compiled(*arguments)
    return {each.backend for each in calls if each.op in ("_loop", "_layer_loop", "_attention")}


def test_a_new_length_runs_no_python_for_each_step():
    counts = []
    for depth in (1, 6):
        model, lengths = one_graph(lambda x, depth=depth: tower(x, depth)), itertools.count(30)
        for length in (20, 21):
            model(normal(length, WIDTH))
        inputs = iter([normal(next(lengths), WIDTH) for _ in range(2)])
        counts.append(python_calls(lambda _, model=model, inputs=inputs: model(next(inputs))))
        assert backends(model, normal(40, WIDTH)) == {"llvm"}
    assert counts[0] == counts[1]


def test_every_length_gives_the_plain_answer_and_stays_inside_its_arrays():
    model = one_graph(lambda x: tower(x, 2))
    for length in (20, 21, 2, 3, 1, 64, 65, 17, 200, 5, 199):
        x = normal(length, WIDTH)
        assert_close(model(fenced(x)), tower(x, 2))
    assert backends(model, x) == {"llvm"}
    with pytest.raises(ValueError, match="broadcast|shape"):
        model(normal(201, WIDTH))


def test_a_numpy_step_reads_a_launched_result_with_the_strides_of_this_call():
    def grown(past, new):
        return np.sort(np.concatenate([past, new * 2], 1), 1)

    model, past = one_graph(grown), normal(3, 4, 8)
    for seed in range(8):
        new = normal(3, 1, 8, seed=seed)
        np.testing.assert_array_equal(model(past, new), past := grown(past, new))
    assert model.trace_count == 2


def test_an_offset_into_a_cache_needs_no_new_trace():
    def store(cache, new, at):
        cache[:, at : at + 2] = np.tanh(new)
        return cache[:, : at + 2].sum(1)

    model, ours, theirs = one_graph(store), fenced(np.zeros((3, 60))), np.zeros((3, 60))
    for at in range(2, 58):
        new = normal(3, 2, dtype=float, seed=at)
        assert_close(model(ours, new, at), store(theirs, new, at), 1e-12)
    assert_close(ours, theirs, 1e-12)
    assert model.trace_count == 2 and backends(model, ours.copy(), new, 9) == {"llvm"}
    for at in (58, 0, -5):
        assert_close(model(ours, new, at), store(theirs, new, at), 1e-12)
    with pytest.raises(ValueError, match="broadcast|shape"):
        model(ours, new, 59)


def test_a_kernel_reads_a_view_of_another_operators_view():
    def blended(x, y):
        first, second = osw.ops.backward_add(y)
        return np.tanh(x * first[None]) + second[None] * x

    x, y = np.full((400, 300), 0.5), np.linspace(0, 1, 300)
    compiled = osw.compile(blended, fullgraph=True)
    np.testing.assert_allclose(compiled(x, y), blended(x, y), 1e-9)
    assert compiled.plan(x, y).steps[-1].decision.backend == "llvm"
