"""Kinds of fault that any operator could have, ruled out on each of its samples."""

import contextlib
import itertools
import json
from collections import Counter, defaultdict
from pathlib import Path

import attrs
import numpy as np
import pytest

import opswitch as osw
from opswitch.storage.layout import copy_in_order
from tests.differential.agreement import assert_agree, assert_canonical, contents
from tests.differential.calls import OPERATORS, Call, as_tuple
from tests.differential.dice import DENSE_FORMS, WRITABLE_FORMS
from tests.differential.recipes import accepted_values
from tests.sweeps import sample

CALLS = [Call.of_sample(op, sample) for op in OPERATORS for sample in op.samples]
# By test and then by operator, how many of the calls are rightly refused.
REFUSALS = json.loads(Path(__file__).with_name("refusals.json").read_text())


def by_backend(call):
    """A `prefer` for each kernel that can take the call. Raises if the operator refuses it."""
    inputs, found = call.inputs(), {}
    for name in dict.fromkeys(kernel.backend for kernel in call.op.kernels):
        with osw.config(prefer=name):
            found[osw.resolve(call.op.operator, *inputs, **call.attrs).kernel] = name
    return found.values()


def by_operator(calls):
    found = defaultdict(list)
    for call in calls:
        found[call.op.name].append(call)
    return found


@pytest.fixture
def for_every(subtests, request):
    """Runs a check on each call and backend. `refusals.json` lists the calls that are refused.

    Without `--full`, each test takes a call of its own choice from each operator.
    """

    def run(check, calls=CALLS):
        refused, known = Counter(), REFUSALS.get(request.node.name, {})
        with np.errstate(all="ignore"), osw.config(fallback="ignore"):
            for name, own in by_operator(calls).items():
                seed, accepted = (request.node.name, name), []
                for call in own if name in known else sample(own, 1, seed):
                    try:
                        accepted.append((call, by_backend(call), call.expected()))
                    except osw.OpswitchError:
                        refused[name] += 1
                for call, backends, expected in sample(accepted, 1, seed):
                    with subtests.test(str(call)):
                        for backend in backends:
                            with osw.config(prefer=backend):
                                check(call, expected)
        assert dict(refused) == known

    return run


def gives(call, expected, results=None):
    results = call.run(call.inputs()) if results is None else results
    assert_agree(results, expected, call.expected, call.values, call.excuse)


def with_values(call, change):
    """The call with `change` applied to its float inputs."""
    floats = [each is not None and each.dtype.kind == "f" for each in call.values]
    pairs = zip(call.values, floats, strict=True)
    return attrs.evolve(call, values=[change(each) if chosen else each for each, chosen in pairs])


def in_form(call, form):
    def new(at, old):
        fits = old == "plain" and (form in WRITABLE_FORMS or at not in call.mutated)
        fits = fits and (form != "broadcast" or np.ndim(call.values[at]))
        return form if fits else old

    return attrs.evolve(call, forms=list(itertools.starmap(new, enumerate(call.forms))))


def packaged(call, entries):
    return tuple(entries) if call.op.returns_tuple else entries[0]


WITHOUT_EFFECTS = [call for call in CALLS if not call.mutated]


def test_every_operator_has_samples():
    assert [op.name for op in OPERATORS if not op.samples] == []


def test_any_view_gives_what_a_contiguous_copy_gives_one_call_after_the_other(for_every):
    def check(call, expected):
        for form in sample(DENSE_FORMS, 2, call.op.name):
            gives(in_form(call, form), expected)

    for_every(check, [call for call in CALLS if call.is_dense])


def test_the_axes_can_lie_in_any_order_in_memory(for_every):
    def check(call, expected):
        ndim = call.values[0].ndim
        for order in sample(itertools.permutations(range(ndim)), 2, call.op.name):
            inputs = [
                copy_in_order(each, order) if each is not None and each.ndim == ndim else each
                for each in call.inputs()
            ]
            gives(call, expected, call.run(inputs))

    for_every(check, [call for call in CALLS if call.is_dense])


def test_another_attribute_value_never_gets_the_plan_of_the_one_before(subtests):
    for op in OPERATORS:
        first = Call.of_sample(op, op.samples[0])
        changes = [{name: v} for name in op.schema.attributes for v in accepted_values(op, name)]
        with subtests.test(op.name), np.errstate(all="ignore"), osw.config(fallback="ignore"):
            for call in (attrs.evolve(first, attrs=first.attrs | each) for each in changes):
                with contextlib.suppress(osw.OpswitchError):
                    results, inputs = call.run(call.inputs()), call.inputs()
                    inputs += [None] * (len(op.schema.inputs) - len(inputs))
                    # The body itself, since every call of the operator goes through the cache.
                    runtime = op.schema.runtime_attributes(call.attrs)
                    outputs = as_tuple(op.body(*inputs, **call.checked_attrs, **runtime))
                    right = [*outputs, *(inputs[at] for at in call.mutated)]
                    gives(call, [np.asarray(osw.to_dense(each)) for each in right], results)


def test_equal_numbers_of_another_type_or_sign_are_other_attributes(run):
    ones = np.ones(2, np.int32)
    for scalar in (1, 1.0, 0.0, -0.0, 0):
        found = run(osw.ops.mul_scalar, ones, scalar=scalar)
        assert found.tobytes() == (ones * scalar).tobytes()


def test_a_broadcast_input_gives_what_a_contiguous_copy_gives(for_every):
    def repeated(call):
        values = [x[[0] * len(x)] if np.ndim(x) else x for x in call.values]
        return in_form(attrs.evolve(call, values=values), "broadcast")

    for_every(gives, [repeated(call) for call in WITHOUT_EFFECTS if call.is_dense])


def test_a_view_as_out_gets_the_result(for_every):
    forms = itertools.cycle(WRITABLE_FORMS.values())

    def check(call, expected):
        outs = [next(forms)(np.ones_like(each)) for each in expected]
        call.run(call.inputs(), out=packaged(call, outs))
        gives(call, expected, outs)

    for_every(check, WITHOUT_EFFECTS)


def test_an_empty_axis_is_handled(for_every):
    def emptied(call, length):
        def cut(array):
            return array[tuple(slice(0 if n == length else n) for n in array.shape)]

        return with_values(call, cut)

    lengths = [(call, call.values[0].shape[axis]) for call in CALLS for axis in (0, -1)]
    for_every(gives, list(itertools.starmap(emptied, lengths)))


def test_an_array_without_axes_is_handled(for_every):
    dense = [call for call in CALLS if call.is_dense]
    for_every(gives, [with_values(call, lambda each: np.array(each.flat[0])) for call in dense])


@pytest.mark.parametrize("dtype", ["float16", "float64", "int32"])
def test_other_dtypes_give_the_reference_result(for_every, dtype):
    for_every(gives, [with_values(call, lambda each: each.astype(dtype)) for call in CALLS])


def test_adding_three_times_gives_three_times_the_result(for_every):
    def check(call, expected):
        outs = [np.zeros_like(each) for each in expected]
        for _ in range(3):
            call.run(call.inputs(), out=packaged(call, outs), req="add")
        gives(call, [np.asarray(each + each + each) for each in expected], outs)

    for_every(check, WITHOUT_EFFECTS)


def test_each_output_is_the_same_when_the_others_are_not_wanted(for_every):
    def check(call, expected):
        for at in range(len(expected) if call.op.returns_tuple else 0):
            reqs = tuple("write" if each == at else "null" for each in range(len(expected)))
            gives(call, [expected[at]], [call.run(call.inputs(), req=reqs)[at]])

    for_every(check, WITHOUT_EFFECTS)


@pytest.mark.parametrize("shift", [0, 1])
def test_out_may_be_an_input_or_overlap_one(for_every, shift):
    def check(call, expected):
        first = expected[0]
        for at, value in enumerate(call.values):
            if value is None or call.forms[at] != "plain" or value.dtype != first.dtype:
                continue
            memory, inputs = np.zeros(value.size + first.size + 1, first.dtype), call.inputs()
            inputs[at] = memory[: value.size].reshape(value.shape)
            inputs[at][...] = value
            out = memory[shift : shift + first.size].reshape(first.shape)
            outs = [out, *map(np.empty_like, expected[1:])]
            gives(call, expected, call.run(inputs, out=packaged(call, outs)))

    for_every(check, WITHOUT_EFFECTS)


def test_a_result_that_is_the_input_itself_is_added_into_it():
    x = np.ones(3, np.float32)
    osw.ops.backward_add(x, out=(x, None), req=("add", "null"))
    assert x.tolist() == [2, 2, 2]


def test_sparse_inputs_in_disorder_are_left_alone_and_results_are_in_order(for_every):
    def check(call, expected):
        inputs = call.inputs()
        before = list(map(contents, inputs))
        results = call.run(inputs)
        gives(call, expected, results)
        assert list(map(contents, inputs)) == before
        for result in results:
            assert_canonical(result)

    def disordered(call):
        forms = [form if form == "plain" else f"unsorted {form}" for form in call.forms]
        return attrs.evolve(call, forms=forms)

    for_every(check, [disordered(call) for call in WITHOUT_EFFECTS if not call.is_dense])


def test_an_all_zero_sparse_operand_leaves_nothing_of_what_out_held(for_every):
    def check(call, expected):
        outs = [np.full_like(each, 7) for each in expected]
        gives(call, expected, call.run(call.inputs(), out=packaged(call, outs)))

    def zeroed(call, at):
        values = [
            each * (position != at) if each is not None else None
            for position, each in enumerate(call.values)
        ]
        return attrs.evolve(call, values=values)

    sparse = [
        (c, at) for c in WITHOUT_EFFECTS for at, form in enumerate(c.forms) if form != "plain"
    ]
    for_every(check, list(itertools.starmap(zeroed, sparse)))


def test_with_onednn_off_no_dense_call_counts_as_densified():
    with osw.config(onednn=False, fallback="error"), osw.record() as ran, np.errstate(all="ignore"):
        for call in CALLS:
            if call.is_dense:
                call.run(call.inputs())
    assert not any(each.densified_bytes for each in ran)
