"""Loops and branches that cannot be unrolled are saved as `Loop` and `If`."""

import numpy as np
import onnx
import pytest

import opswitch as osw
from tests.formats.onnx.models import as_tuple
from tests.formats.onnx.writer.test_saving import engine, saved  # noqa: F401
from tests.graph.control import programs
from tests.graph.control.test_branches import choosing, early, either
from tests.graph.control.test_loops import first_over, skipping, solver
from tests.support import assert_close, normal
from tests.sweeps import sized

X = np.linspace(0.1, 1, 30)


def node_types(path):
    return {node.op_type for node in onnx.load(path).graph.node}


def assert_gives(expected, path, engine, *inputs):  # noqa: F811
    for found in (as_tuple(osw.load_onnx(path)(*inputs)), engine(path, *inputs)):
        for ours, wanted in zip(found, as_tuple(expected), strict=True):
            assert ours.dtype == np.asarray(wanted).dtype
            assert_close(ours, np.asarray(wanted), 1e-9)


def regions_run(path, *inputs):
    model = osw.load_onnx(path)
    with osw.record() as calls:
        model(*inputs)
    return {each.backend for each in calls if each.op == "_region"}


@pytest.mark.parametrize("fn", [either, early, choosing])
def test_a_branch_keeps_both_ways(fn, path, engine):  # noqa: F811
    saved(osw.compile(fn), path, X)
    assert "If" in node_types(path) and regions_run(path, X) == {"llvm"}
    for x in (X, -X, 9 * X):
        assert_gives(fn(x), path, engine, x)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize(("fn", "number"), [(solver, 0.05), (skipping, 3.0), (first_over, 0.7)])
def test_a_loop_ends_where_its_values_say(fn, number, path, engine):  # noqa: F811
    saved(osw.compile(fn), path, X, number)
    assert "Loop" in node_types(path) and regions_run(path, X) == {"llvm"}
    for x in (X, X / 10, normal(30, dtype=float)):
        assert_gives(fn(x, number), path, engine, x)


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize(
    "fn",
    [
        *(programs.forward_substitution, programs.back_substitution, programs.cholesky),
        *(programs.lu, programs.gauss_seidel, programs.time_warping),
    ],
)
def test_a_ragged_loop_takes_any_length(fn, path, engine):  # noqa: F811
    specs = [osw.Spec(["n"] * x.ndim, x.dtype) for x in programs.RAGGED[fn](2)]
    specs[-1] = osw.Spec(["m"], float) if fn is programs.time_warping else specs[-1]
    saved(osw.compile(fn), path, *specs)
    assert "Loop" in node_types(path)
    for size in sized((1, 3), (1, 2, 5)):
        inputs = programs.RAGGED[fn](size)
        assert_gives(fn(*inputs), path, engine, *inputs)


def test_a_failed_check_is_an_error_in_the_file_too(path, engine):  # noqa: F811
    saved(osw.compile(programs.checked), path, X)
    assert_gives(np.sqrt(X), path, engine, X)
    for run in (osw.load_onnx(path), lambda x: engine(path, x)):
        with pytest.raises(Exception, match="out of (data )?(bounds|range)"):
            run(-X)
