"""Every registered gradient against central differences in float64, on the operator's samples."""

import numpy as np
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.registry import table
from opswitch.storage.tensors import buffers
from tests.support import assert_close

BUILT_IN = {
    op.name: op
    for op in map(table.find, table.names() if ops else ())
    if op.body.__module__.startswith("opswitch.")
}
DIFFERENTIABLE = [name for name, op in BUILT_IN.items() if op.gradient]
# As in MXNet, no gradient reaches these.
STATE = {"BatchNorm": ("moving_mean", "moving_var")}
# It compares these for equality, so it has no slope where they meet.
STATE["_backward_extremum"] = ("lhs", "output")
# These are part of its frozen weights, and only float32, which has no room for the step.
STATE["_packed_FullyConnected"] = ("scales",)
STEP = 1e-6


def outputs_of(result):
    return result if isinstance(result, tuple) else (result,)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(name, subtests):
    assert BUILT_IN[name].samples
    for sample in BUILT_IN[name].samples:
        with subtests.test(repr(sample)), osw.config(fallback="ignore"):
            check_sample(BUILT_IN[name], sample)


def check_sample(op, sample):
    def fresh_inputs():
        return sample.arrays(np.random.default_rng(0), np.float64)

    rng = np.random.default_rng(1)
    result, pullback = osw.vjp(op.name, *fresh_inputs(), **sample.attrs)
    dy = tuple(rng.standard_normal(y.shape) for y in outputs_of(result))
    # A root's derivative is infinite at a sparse input's zeros.
    with np.errstate(divide="ignore"):
        gradients = pullback(dy if op.returns_tuple else dy[0])

    def weighted_sum(position, direction):
        inputs = fresh_inputs()
        buffers(inputs[position])[0][...] += direction
        results = outputs_of(op.operator(*inputs, **sample.attrs))
        return sum(np.vdot(osw.to_dense(y), part) for y, part in zip(results, dy, strict=True))

    for position, gradient in enumerate(gradients):
        if gradient is None or op.schema.input_name(position) in STATE.get(op.name, ()):
            continue
        for _ in range(3):
            # A sparse input moves only where it stores values.
            moved = fresh_inputs()[position]
            direction = buffers(moved)[0]
            direction[...] = rng.standard_normal(direction.shape)
            ahead, behind = (weighted_sum(position, s * direction) for s in (STEP, -STEP))
            moved = osw.to_dense(moved)
            predicted = np.vdot(osw.to_dense(gradient)[moved != 0], moved[moved != 0])
            assert_close(predicted, (ahead - behind) / (2 * STEP), 1e-5)


def test_every_differentiable_built_in_has_a_gradient():
    def is_exempt(op):
        derived = (
            op.body.__module__.split(".")[2].startswith(("fused", "int8", "loop")) or op.inlined
        )
        return derived or op.name.startswith("_backward_") or op.num_outputs == 0

    assert [name for name, op in BUILT_IN.items() if not (op.gradient or is_exempt(op))] == [
        *("_arange", "_foreign", "_ids", "_match", "_number", "_on_stored", "_pop", "_position"),
        *(
            "_random",
            "_roi_align",
            "_roi_pool",
            "_stored_rows",
            "_suppress",
            "_top_positions",
            "argmax",
        ),
    ]
