"""One vocabulary in a graph, and the structural key."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.graph.tracing.arguments import Mode
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.recording import Call
from opswitch.registry import table
from tests.support import assert_close, normal, one_graph

X, W = normal(3, 4), osw.constant(normal(4))


def graph_of(fn, *inputs):
    return TracedFunction(fn, Mode.WHOLE).trace(Call(fn, inputs, {}))[0].graph


@pytest.mark.parametrize(
    ("in_numpy", "in_operators", "name"),
    [
        (np.log1p, ops.log1p, "log1p"),
        (lambda x: x * x, lambda x: ops.elemwise_mul(x, x), "elemwise_mul"),
        (lambda x: x + W, lambda x: ops.broadcast_add(x, W), "broadcast_add"),
        (lambda x: 2 - x, lambda x: ops.rminus_scalar(x, scalar=2), "_rminus_scalar"),
        (lambda x: x.sum(1), lambda x: ops.sum(x, axis=1), "sum"),
        (lambda x: np.concatenate([x, x], 1), lambda x: ops.concat(x, x), "Concat"),
    ],
)
def test_both_spellings_are_one_primitive_under_the_rows_name(in_numpy, in_operators, name):
    x = np.abs(X)
    (first,), (second,) = (graph_of(fn, x).nodes for fn in (in_numpy, in_operators))
    assert first.op is second.op and first.op.primitive and first.attrs == second.attrs
    for fn in (in_numpy, in_operators):
        assert [step.decision.op for step in one_graph(fn).plan(x).steps] == [name]
        assert_close(one_graph(fn)(x), in_numpy(x))


def test_every_row_is_recorded_as_a_primitive_with_the_rows_values(subtests):
    rows = [op for op in table.built_ins() if op.as_primitive]
    assert len(rows) > 60
    for op in rows:
        for sample in op.samples:
            inputs = sample.arrays(np.random.default_rng(0))
            if all(type(each) is np.ndarray for each in inputs):
                with subtests.test(op.name):
                    call = op.as_primitive(
                        *(osw.Spec(x.shape, x.dtype) for x in inputs),
                        **op.schema.static_attributes(sample.attrs),
                    )
                    expected = op.operator(*inputs, **sample.attrs)
                    assert call.op.primitive
                    assert_close(call.op.operator(*inputs, **call.attrs), expected)


@pytest.mark.parametrize("traced", [lambda fn: fn, one_graph], ids=["called", "compiled"])
@pytest.mark.parametrize(
    ("fn", "at_tie"),
    [
        (lambda x: np.maximum(x, 0), 0.5),
        (lambda x: ops.maximum_scalar(x, scalar=0), 1),
        (ops.relu, 0),
        (lambda x: np.clip(x, 0, 1), 0.5),
        (lambda x: ops.clip(x, a_min=0, a_max=1), 1),
        (np.max, 0.5),
        (ops.max, 1),
    ],
)
def test_each_spelling_keeps_its_own_rule_at_ties(fn, at_tie, traced):
    inner = traced(lambda x: (fn(x) * W[:1].astype(bool)).sum())
    for gradient in (osw.value_and_grad(inner), one_graph(osw.value_and_grad(inner))):
        assert gradient(np.zeros(2))[1].tolist() == [at_tie] * 2


def test_a_key_leaves_out_shapes_names_and_lines():
    def first(x, y):
        return np.exp(x) * y + 1

    def second(a, b):
        powers = np.exp(a)
        return powers * b + 1

    assert graph_of(first, X, -X).key() == graph_of(second, X[:2], X[:2]).key()


def test_graphs_that_compute_anything_else_have_other_keys():
    other = osw.constant(normal(4, seed=1))
    functions = [
        *(lambda x, y: x - y, lambda x, y: y - x, lambda x, y: x + y),
        *(lambda x, y: x + 1, lambda x, y: x + 1.0, lambda x, y: x + 2),
        *(lambda x, y: x * 0.0, lambda x, y: x * -0.0, lambda x, y: x * W, lambda x, y: x * other),
        *(lambda x, y: x.sum(0), lambda x, y: x.sum(1), lambda x, y: (x, y), lambda x, y: (y, x)),
        *(lambda x, y: np.add(x, y, out=x), lambda x, y: np.add(x, y, out=y)),
    ]
    graphs = [graph_of(fn, X, X.copy()) for fn in functions]
    assert len({graph.key() for graph in graphs}) == len(functions)
