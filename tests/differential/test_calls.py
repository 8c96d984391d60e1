"""Random calls of every operator, against the reference body on plain copies."""

import contextlib
import re
from functools import partial

import attrs
import numpy as np
import pytest

import opswitch as osw
from opswitch.dispatch.plan import Plan
from opswitch.dispatch.resolution import Choice
from opswitch.dispatch.settings import current_flags
from opswitch.registry import backends, table
from opswitch.storage.tensors import may_overlap
from tests.differential.agreement import assert_agree, assert_canonical, contents
from tests.differential.calls import (
    OPERATORS,
    as_tuple,
    call_for,
    declared_outputs,
    planned_call,
    random_call,
    some_name,
    weight,
)
from tests.differential.dice import REFERENCE, SETTINGS, WRITABLE_FORMS, Dice, note, run_cases
from tests.support import assert_close, normal, one_graph, stored_as
from tests.sweeps import sized

pytestmark = pytest.mark.filterwarnings("error")

# Each kernel must be compared this often, within this many calls that are aimed at it.
LEAST_COMPARED, PATIENCE = sized(1, 3), 200


def check_decision(planned, ran):
    if ran.kernel == planned.kernel:
        assert ran == planned
    else:
        assert planned.kernel in ran.rejected, "a kernel that hands a call on says why"
        assert ran.out_stypes == planned.out_stypes


def check_plain_call(call, expected):
    inputs = call.inputs()
    before = [contents(each) for each in inputs]
    planned = osw.resolve(call.op.operator, *inputs, **call.attrs)
    with osw.record() as ran:
        results = call.run(inputs)
    note(str(ran[0]))
    check_decision(planned, ran[0])
    assert_agree(results, expected, call.expected, call.values, call.excuse)

    specs = declared_outputs(call.op, inputs, call.attrs)
    for result, spec in zip(results, specs, strict=False):
        assert osw.Spec(result.shape, result.dtype, osw.stype(result)) == spec
        assert_canonical(result)
        if not call.op.returns_view:
            assert not any(may_overlap(result, each) for each in inputs if not hasattr(each, "col"))
    for at, each in enumerate(inputs):
        assert at in call.mutated or contents(each) == before[at], f"input {at} was changed"

    # Unwatched and with its plan known, a call takes a shorter path.
    for again, result in zip(call.run(call.inputs()), results, strict=True):
        assert type(again) is type(result)
        assert_close(again, result, 1e-5)
    return results[: len(specs)], ran[0].kernel


def destination(dice, result, inputs, taken):
    """An array to pass as `out`: new, in any layout, sparse like the result, or an input."""
    alike = [
        each
        for each in inputs
        if type(each) is np.ndarray
        and each.flags.writeable
        and (each.shape, each.dtype) == (result.shape, result.dtype)
        and not any(may_overlap(each, other) for other in taken)
    ]
    if alike and dice.chance(0.5):
        chosen = dice.choice(alike)
        return chosen[::-1] if chosen.ndim and dice.chance(0.3) else chosen
    values = np.array(dice.numpy.integers(0, 3, result.shape), result.dtype)
    if osw.stype(result) != "default" and dice.chance(0.5):
        return stored_as(values, osw.stype(result))
    return dice.choice(list(WRITABLE_FORMS.values()))(values)


def check_destinations(dice, call, results):
    inputs, outs = call.inputs(), []
    for result in results:
        outs.append(destination(dice, result, inputs, [*outs, *(inputs[i] for i in call.mutated)]))
    reqs = [dice.pick("write", "write", "add", "add", "null") for _ in outs]
    note(f"req={reqs}")
    before = [np.array(osw.to_dense(out)) for out in outs]
    packaged = tuple if call.op.returns_tuple else lambda entries: entries[0]
    returned = call.run(inputs, out=packaged(outs), req=packaged(reqs))
    assert all(each is out for each, out in zip(returned, outs, strict=False))

    def combined(results):
        return [
            {"write": result, "add": np.asarray(old + result), "null": old}[req]
            for result, old, req in zip(map(osw.to_dense, results), before, reqs, strict=False)
        ]

    assert_agree(outs, combined(results), lambda v: combined(call.expected(v)), call.values)
    for out in outs:
        assert_canonical(out)


def compare(dice, call, settings):
    """The name of the kernel that was compared with the reference body, or None for a refusal."""
    note(f"{call} with {settings}")
    with np.errstate(all="ignore"), osw.config(fallback="ignore", **settings):
        try:
            osw.resolve(call.op.name, *call.inputs(), **call.attrs)
            expected = call.expected()
        except osw.OpswitchError as refusal:
            with pytest.raises(type(refusal)):
                call.run(call.inputs())
            return None
        results, kernel = check_plain_call(call, expected)
        if results:
            check_destinations(dice, call, results)
        if dice.chance(0.15):
            compiled = one_graph(call.as_function())(call.inputs())
            assert_agree(compiled, expected, call.expected, call.values, call.excuse)
    return f"{call.op.name} on {kernel}"


def any_call(name, seed):
    dice = Dice(name, seed)
    return compare(dice, random_call(dice, name), dice.choice(SETTINGS))


def aimed_call(name, kernel_name, seed):
    dice, op = Dice(name, kernel_name, seed), table.find(name)
    [kernel] = [each for each in op.kernels if each.name == kernel_name]
    switches = {"onednn": False} if kernel.backend == "numpy" and kernel.mode == "FCompute" else {}
    return compare(dice, call_for(dice, op, kernel), {"prefer": kernel.backend, **switches})


def share(op):
    """So many calls of `_sparse_retain` are refused that a sample of one or two shows nothing."""
    return weight(op) * (sized(20, 1) if op.name == "_sparse_retain" else 1)


def check_operator(name):
    op = table.find(name)
    outcomes = run_cases(any_call, 0.02 * share(op), name)
    for kernel in op.kernels:
        # The body is the oracle. Where another NumPy kernel stands before it, it never runs.
        shadowed = kernel.name == "reference" and any(k.name == "wanted_parts" for k in op.kernels)
        # Only oneDNN's storage rule sends dense inputs to a storage-aware NumPy kernel.
        needs = "onednn" if (kernel.backend, kernel.mode) == ("numpy", "FComputeEx") else None
        if shadowed or backends.why_not(needs or kernel.backend, current_flags()):
            continue
        label, seeds = f"{name} on {kernel.name}", iter(range(PATIENCE))
        while outcomes[label] < LEAST_COMPARED and (seed := next(seeds, None)) is not None:
            outcomes[aimed_call(name, kernel.name, seed)] += 1
        assert outcomes[label] >= LEAST_COMPARED, f"too few calls ran {label}: {outcomes}"
    assert outcomes[None] < 0.6 * outcomes.total(), f"most calls were refused: {outcomes}"


@pytest.mark.parametrize("name", [op.name for op in OPERATORS])
def test_every_kernel_gives_what_the_reference_body_gives(name):
    check_operator(name)


@pytest.mark.parametrize("refuses", ["the operator", "a kernel"])
def test_refusing_every_call_does_not_pass(refuses):
    def refuse(*_, **__):
        raise osw.Unsupported("never")

    if refuses == "a kernel":
        osw.ops.sign.fcompute(refuse)
    else:
        osw.ops.sign.infer_shape(refuse, replace=True)
    with pytest.raises((AssertionError, osw.Unsupported), match="too few|never"):
        check_operator("sign")


def excused(call, label, found, wanted):
    """The two rules that docs/accuracy.md gives for Winograd convolutions."""
    error, allowed = np.abs(found - wanted), call.excuse(found, wanted)
    if "winograd" in label:
        # Its transforms shrink their terms, so a subnormal result loses more of its bits.
        allowed = allowed | (np.abs(wanted) < np.finfo(np.float32).smallest_normal) & (
            error < 1e-40
        )
    if label == "winograd_4x4" and call.attrs.get("act") in ("tanh", "sigmoid", "clip"):
        # A bounded activation hides the size of the sums, which sets the size of their error.
        (sums,) = attrs.evolve(call, attrs={**call.attrs, "act": None}).expected()
        allowed = allowed | (error < 4e-6 * np.abs(sums[np.isfinite(sums)]).max(initial=0))
    return allowed


def tuning_candidates(backend, seed):
    name = Dice(seed).pick("Convolution", "_fused_Convolution", "Deconvolution")
    dice, compared = Dice(name, seed), None
    call = random_call(dice, name, ["float32"])
    call = attrs.evolve(call, forms=["plain", "constant", *["plain"] * len(call.forms[2:])])
    note(str(call))
    with osw.config(prefer=backend):
        plan, inputs = planned_call(call.op, call.inputs(), call.attrs)
        expected = call.expected()
        for label, make in plan.prepared.candidates().items() if plan.prepared else ():
            note(label)
            with contextlib.suppress(osw.Unsupported):
                tuned = Plan(plan.request, choice=Choice(plan.decision, plan.kernel, make()))
                results = tuned.execute(inputs)[0]
                excuse = partial(excused, call, label)
                assert_agree(results, expected, call.expected, call.values, excuse)
                compared = name
    return compared


@pytest.mark.parametrize("backend", [pytest.param("onednn", marks=pytest.mark.onednn), "llvm"])
def test_every_candidate_for_tuning_gives_what_the_reference_body_gives(backend):
    assert any(run_cases(tuning_candidates, 1, backend))


def pulled_back(call, inputs):
    """The gradient of each float input, for a `dy` that depends only on the result's shape."""
    y, pull = osw.vjp(call.op.operator, *inputs, **call.attrs)
    dys = [normal(*each.shape, dtype=each.dtype) for each in as_tuple(y)]
    gradients = pull(tuple(dys) if call.op.returns_tuple else dys[0])
    return [osw.to_dense(each) for each in gradients if each is not None]


def pullback(name, seed):
    dice = Dice(name, seed)
    call, settings = random_call(dice, name, ["float64", "float16"], 0), dice.choice(SETTINGS)
    note(f"{call} with {settings}")

    def expected(values):
        with osw.config(**REFERENCE):
            return pulled_back(call, [None if each is None else each.copy() for each in values])

    with np.errstate(all="ignore"), osw.config(fallback="ignore", **settings):
        try:
            call.run(call.inputs())
        except osw.OpswitchError:
            return None
        found = pulled_back(call, call.inputs())
        assert_agree(found, expected(call.values), expected, call.values, call.excuse)
    return name


@pytest.mark.parametrize("op", [op for op in OPERATORS if op.gradient], ids=lambda op: op.name)
def test_a_pullback_gives_what_it_gives_on_the_reference_bodies(op):
    assert run_cases(pullback, 0.015 * share(op) + 0.02, op.name)[op.name]


def under_errstate(seed):
    dice = Dice(name := some_name(seed), seed)
    call, settings = random_call(dice, name, spoiled=1), dice.choice(SETTINGS)
    note(f"{call} with {settings}")
    inputs, is_layer = call.inputs(), re.search("[A-Z]|softmax", name) and name != "Cast"
    with osw.config(fallback="ignore", **settings), contextlib.suppress(osw.OpswitchError):
        try:
            with np.errstate(all="raise", under="raise" if is_layer else "ignore"):
                call.run(inputs)
        except FloatingPointError:
            assert not is_layer
            with np.errstate(all="ignore"):
                # The result for these very arrays: whether a product overflows depends on layout.
                results = map(osw.to_dense, call.run(call.inputs()))
                arrays = [*results, *(each for each in call.values if each is not None)]
            assert "dtype" in call.attrs or not all(np.isfinite(each).all() for each in arrays)
        return "compared"
    return None


def test_errstate_never_stops_a_layer_and_stops_the_others_only_for_a_special_result():
    outcomes = run_cases(under_errstate, 4)
    assert outcomes["compared"] > 4 * outcomes[None]
