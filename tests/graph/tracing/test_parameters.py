"""Every parameter of the functions and methods that are lowered, beside the plain call."""

import dis
import functools
import inspect

import numpy as np
import pytest

from opswitch.graph.tracing.lowering.table import LOWERINGS
from tests.graph.tracing.promise import assert_as_plain, assert_same, function_of
from tests.graph.tracing.signatures import arguments, difference, sources
from tests.support import normal, one_graph
from tests.sweeps import sized


@pytest.mark.parametrize(
    ("dtype", "shape", "order"), [("f8", (3, 3), "C"), ("f4", (2, 3, 3), "F"), ("i8", (3, 3), "C")]
)
def test_a_seeded_part_of_all_calls(dtype, shape, order):
    rng = np.random.default_rng(len(shape) + ord(dtype[0]))
    # A default of None gives an array of objects.
    calls = [x for x in sources() if not (x.startswith("np.select") and "None" in x)]
    # Whether a reshape can do without a copy depends on a layout that a trace does not know.
    calls = [x for x in calls if not ("reshape" in x and "copy=False" in x)]
    chosen = rng.choice(calls, sized(100, 400), replace=False)
    found = {str(x): difference(str(x), arguments(rng, dtype, shape, order)) for x in chosen}
    # A few calls that NumPy refuses for a reason of its own have a meaning all the same.
    assert {x: why for x, why in found.items() if why and not why.startswith("accepted")} == {}


def test_a_rule_reads_each_parameter_that_it_names():
    unread = set()
    for rule in LOWERINGS.values():
        function = rule.func if isinstance(rule, functools.partial) else rule
        code, steps = function.__code__, dis.get_instructions(function)
        loaded = [x.argval for x in steps if "LOAD_FAST" in x.opname]
        read = {*code.co_cellvars, *(x for each in loaded for x in np.ravel(each))}
        names = [name for name in inspect.signature(rule).parameters if name.strip("_")]
        unread |= {(code.co_name, name) for name in names if name not in read}
    assert unread == set()


def test_a_parameter_that_a_rule_does_not_name_goes_to_numpy(monkeypatch):
    monkeypatch.setitem(LOWERINGS, np.cumsum, lambda a: a * 0)
    x = normal(2, 3)
    for call in ("np.cumsum(x, 1)", "np.cumsum(x, axis=1)", "np.cumsum(x, None, 'f8')"):
        assert_as_plain(function_of("x", call), (x,))
    assert_same(one_graph(lambda x: np.cumsum(a=x, axis=None, dtype=None))(x), x * 0)


@pytest.mark.parametrize(
    "call",
    [
        "np.sum(x, 0, None, None, True)",
        "np.add(x, 1, casting='same_kind', order='K', subok=False)",
        "np.concatenate([x, x], 0, None, casting='same_kind')",
        "np.clip(x, 0, 1, out=x, where=x > 0)",
        "np.zeros_like(x, None, 'K', False, device='cpu')",
    ],
)
def test_a_default_that_is_spelt_out_does_not_send_a_call_to_numpy(call):
    plan = one_graph(function_of("x", call)).plan(normal(2, 3))
    assert "runs on NumPy as one step" not in [step.note for step in plan.steps]
