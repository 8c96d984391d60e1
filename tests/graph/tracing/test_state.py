"""What a trace holds of the world around it, and when it is made again."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from tests.support import assert_close, normal, one_graph


@pytest.mark.parametrize("holder", [dict, SimpleNamespace])
def test_an_attribute_that_changes_between_two_calls(holder):
    @osw.operator
    def scaled(x, *, options):
        return x * (options["gain"] if holder is dict else options.gain)

    def twice(x):
        options = holder(gain=2)
        first = scaled(x, options=options)
        (options if holder is dict else vars(options))["gain"] = 5
        return first + scaled(x, options=options) + scaled(np.ones(1), options=options)

    fast = one_graph(twice)
    assert [fast(np.ones(length))[0] for length in (1, 2, 1)] == [12] * 3


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:1]])
@pytest.mark.parametrize("values", [lambda n: (1, 10), lambda n: (n,), lambda n: (10, 1, 10, n)])
def test_a_closed_over_buffer_that_the_function_refills(values, view):
    memory = np.zeros((2, 1))

    def refilling(x):
        for value in values(x.shape[1]):
            memory[...] = value
            x = x * 2 + view(memory)
        return x

    fast = one_graph(refilling)
    for x in (np.ones((2, length)) for length in (1, 2, 3, 1, 10)):
        assert_close(fast(x), refilling(x))


def test_a_replaced_operator_or_gradient_takes_effect():
    def define(factor):
        op = osw.operator(lambda x: x * factor, name="scaled", replace=True)
        op.gradient(lambda dy, y, x: (dy * factor,))
        return op

    define(2)
    fast = one_graph(osw.value_and_grad(lambda x: ops.sum(ops.scaled(x))))
    assert [each.item() for each in fast(np.ones(1))] == [2, 2]
    op = define(3)
    assert [each.item() for each in fast(np.ones(1))] == [3, 3]
    op.gradient(lambda dy, y, x: (dy * 7,), replace=True)
    assert [each.item() for each in fast(np.ones(1))] == [3, 7]


def test_a_new_operator_with_its_rules_needs_no_new_trace():
    fast = one_graph(lambda x: -x)
    fast(np.ones(1))
    osw.operator(lambda x: x, name="unrelated").infer_shape(lambda x: x)
    fast(np.ones(1))
    assert fast.trace_count == 1


def test_attributes_that_print_alike_are_folded_apart():
    class Gain:
        def __init__(self, value):
            self.value = value

        def __repr__(self):
            return "Gain"

    scaled, one = osw.operator(lambda x, *, gain: x * gain.value, name="scaled"), np.ones(1)
    fast = one_graph(lambda x: [x + scaled(one, gain=Gain(value)) for value in (2, 3)])
    assert np.ravel(fast(np.zeros(1))).tolist() == [2, 3]


@pytest.mark.parametrize(
    "use", [lambda x, found: x * ops.sum(found), lambda x, found: x * len(found)]
)
def test_a_shape_that_depends_on_a_closed_over_array_is_an_error(use):
    distinct = osw.operator(lambda x: np.unique(x), name="distinct")
    with pytest.raises(osw.OpswitchError, match="distinct: .*must follow from the inputs' shapes"):
        one_graph(lambda x: use(x, distinct(np.array([1.0, 2, 2]))))(np.ones(1))


def test_a_shape_that_could_depend_on_values_and_does_not_is_no_error():
    small = osw.operator(lambda x: x[x < 10], name="small")
    assert one_graph(lambda x: -small(x))(np.ones(20)).tolist() == [-1] * 20


def test_a_folded_result_is_held_to_its_shape_rule():
    wrong = osw.operator(lambda x: x[:1], name="wrong")
    wrong.infer_shape(lambda x: x)
    with pytest.raises(osw.OpswitchError, match="where the graph expects"):
        one_graph(lambda x: x + wrong(np.arange(3.0)))(np.ones(3))


def test_a_function_inside_another_or_under_vjp_reads_its_weights_as_they_are():
    weight = np.ones(2)
    inner = one_graph(lambda x, gain: x * weight * gain)
    outer = one_graph(lambda x, gain: -inner(x, gain))
    inner(np.ones(2), 1.0), outer(np.ones(2), 1.0)
    weight[:] = 3
    assert [outer(np.ones(2), gain)[0] for gain in (1.0, 2.0)] == [-3, -6]
    assert osw.vjp(inner, np.ones(2), 1.0)[1](np.ones(2))[0].tolist() == [3, 3]


@pytest.fixture
def allocated():
    tracemalloc.start()
    yield tracemalloc.get_traced_memory
    tracemalloc.stop()


@pytest.mark.full
def test_memory_levels_off_over_slices_of_a_table(allocated):
    table = osw.constant(normal(2000, 64))
    fast, used = one_graph(lambda x: x + table[: len(x)]), []
    for length in range(2000, 100, -1):
        assert_close(fast(table[:length])[-1], 2 * table[length - 1])
        used.append(allocated()[0])
    assert max(used) < 40 * table.nbytes and used[-1] < used[-300] + table.nbytes / 10


def test_folding_keeps_no_dead_intermediate_and_shares_its_result(allocated):
    start = np.ones(1 << 20, np.float32)

    def folded(x):
        y = start
        for _ in range(200):
            y = ops.plus_scalar(y, scalar=1)
        return x + y

    # A generated kernel's results would stay in the pool of memory.
    osw.set_config(llvm=False)
    fast, before = one_graph(folded), allocated()[0]
    for shape in ((1,), (1, 1), (1, 1, 1)):
        assert fast(np.zeros(shape, np.float32)).min() == 201
    now, peak = allocated()
    assert now - before < 2.5 * start.nbytes and peak - before < 5 * start.nbytes


def test_a_view_of_a_mapped_file_that_no_memory_holds(tmp_path):
    table = np.memmap(tmp_path / "sparse file", np.float32, "w+", shape=(50, 4, 1 << 29))
    table[:, :, 3] = 5
    columns = table[:, :, :10]
    assert_close(one_graph(lambda x: -ops.flatten(x))(columns), -ops.flatten(columns))
