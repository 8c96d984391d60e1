"""A step goes to the kernel whose own estimate is the lowest."""

import attrs
import numpy as np
import pytest

import opswitch as osw
from opswitch import Spec, ops
from opswitch.dispatch.operator import definition_of
from opswitch.registry import table
from opswitch.registry.costs import Cost
from tests.support import normal, one_graph

W = normal(32, 32, 3, 3) / 17


def backends(fn, *shape):
    return [x.decision.backend for x in one_graph(fn).plan(Spec(shape, "float32")).steps]


def layer(x):
    return ops.convolution(x, W, pad=1)


def test_a_loop_is_formed_only_where_it_repays_compiling():
    assert backends(lambda x: x * x + 1, 1000) == ["numpy", "numpy"]
    assert backends(lambda x: x * x + 1, 1 << 17) == ["llvm"]
    assert backends(lambda x: x + 1, 1 << 22) == ["numpy"]


def test_a_lone_reduction_or_write_that_has_no_other_kernel_is_a_loop():
    def shifted(x):
        x[1:, 1:] += x[0, 0].copy()

    assert backends(lambda x: x.max(1), 512, 1024)[0] == "llvm"
    assert "llvm" in backends(shifted, 512, 1024)


@pytest.mark.onednn
def test_the_choice_follows_the_kernels_estimate():
    assert backends(layer, 1, 32, 40, 40) == ["onednn"]
    op = definition_of(ops.convolution)
    with table.changing():
        op.kernels = tuple(
            attrs.evolve(each, cost=lambda work: Cost(1e6)) if each.backend == "onednn" else each
            for each in op.kernels
        )
    assert backends(layer, 1, 32, 40, 40) == ["llvm"]


@pytest.mark.onednn
def test_a_layer_among_loops_is_generated_unless_onednn_is_preferred():
    def network(x):
        return layer(np.sin(x) * x)

    assert backends(network, 1, 32, 40, 40) == ["llvm", "llvm"]
    with osw.config(prefer="onednn"):
        assert backends(network, 1, 32, 40, 40)[-1] == "onednn"


def test_an_extensions_kernel_comes_before_any_estimate():
    ops.convolution.fcompute_ex(definition_of(ops.convolution).body, backend="mine")
    ops.convolution.fcompute(definition_of(ops.convolution).body, backend="mine")
    assert backends(lambda x: layer(np.sin(x) * x), 1, 32, 40, 40) == ["llvm", "mine"]


def test_kernels_that_are_compiled_already_change_no_choice():
    with osw.config(prefer="llvm"):
        one_graph(lambda x: x * x + 1)(normal(1000))
    assert backends(lambda x: x * x + 1, 1000) == ["numpy", "numpy"]
