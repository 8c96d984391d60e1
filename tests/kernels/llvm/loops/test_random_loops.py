"""Random programs on random views agree with the reference body."""

import math
import random

import numpy as np
import pytest

from opswitch.kernels.llvm.loops.kernel import prepare
from opswitch.operators.fused.loop import Loop, Reduce, can_generate, cast, chain, extent_of, gather
from opswitch.storage.tensors import spec_of
from tests.kernels.llvm.support import generated, interpreted
from tests.sweeps import sized

DTYPES = [np.dtype(code) for code in "ffdd?bHil"]
# On small whole numbers these are exact in any order, so the results must be equal.
UFUNCS = [np.add, np.subtract, np.maximum, np.minimum, np.less, np.equal, np.absolute, np.sign]
UFUNCS += [np.negative, np.logical_and, np.bitwise_xor, np.sqrt, np.sqrt]
REDUCING = [np.add, np.add, np.maximum, np.minimum, np.logical_or, np.logical_and]
LENGTHS = [1, 2, 3, 4, 5, 8, 16, 17, 33, 64, 100, 300, 1025, 5000, 70_000]


def random_view(dice, values):
    """The same values, with the axes in another order, steps and perhaps no alignment."""
    order = list(range(values.ndim))
    if dice.random() < 0.3:
        dice.shuffle(order)
    steps = [dice.choice([1] * 8 + [-1, 2, -2, 3, 5]) for _ in order]
    shape = [values.shape[axis] * abs(steps[axis]) for axis in order]
    if math.prod(shape) > 1 << 21:
        return values
    memory = np.zeros(math.prod(shape) * values.itemsize + 1, np.uint8)
    whole = np.ndarray(shape, values.dtype, memory, dice.random() < 0.1)
    view = whole.transpose(np.argsort(order))[(..., *(slice(None, None, step) for step in steps))]
    view[...] = values
    return view


def random_case(seed):
    dice, rng = random.Random(seed), np.random.default_rng(seed)
    shape = [1 << 30]
    while math.prod(shape) > 300_000:
        shape = dice.choices(LENGTHS, k=dice.choice([0, 1, 1, 2, 2, 2, 3, 3, 4]))
    axes = dice.sample(range(len(shape)), dice.randint(0, len(shape))) * (dice.random() < 0.7)

    def array(lengths, dtype, low=-3):
        return random_view(dice, np.asarray(rng.integers(low, 3, lengths)).astype(dtype))

    def broadcastable():
        return [n if dice.random() < 0.7 else 1 for n in shape][dice.choice([0, 0, 0, 1, 4]) :]

    inputs = [array(shape, dice.choice(DTYPES))]
    inputs += [array(broadcastable(), dice.choice(DTYPES)) for _ in range(dice.randint(0, 3))]
    usable, instructions = list(range(len(inputs))), []
    if dice.random() < 0.25:
        indexed = dice.randint(1, 2)
        inputs.append(array([3] * indexed + broadcastable(), dice.choice(DTYPES)))
        inputs += [array(broadcastable(), dice.choice("bil")) for _ in range(indexed)]
        instructions.append((gather, range(len(usable), len(inputs)), inputs[len(usable)].dtype))
        usable.append(len(inputs))
    dtypes = [each.dtype for each in inputs] + [dtype for *_, dtype in instructions]
    wanted = len(instructions) + dice.randint(1, 7)
    while len(instructions) < wanted:
        function = dice.choice(
            [*UFUNCS, cast, chain, np.where, np.clip, *[Reduce] * (5 if axes else 1)]
        )
        count = {np.where: 3, np.clip: 3, chain: 2}.get(function, getattr(function, "nin", 1))
        operands = [dice.choice([usable[-1], dice.choice(usable)]) for _ in range(count)]
        given = [dtypes[at] for at in operands]
        dtype = dice.choice([np.result_type(*given)] * 3 + DTYPES[:4])
        if function is Reduce:
            function = Reduce(dice.choice(REDUCING))
        if function is np.sqrt:
            # The root of a square is whole, and a kernel saves it between its passes.
            instructions += [(cast, operands, np.float64), (np.square, [len(dtypes)], np.float64)]
            dtypes += [np.dtype(np.float64)] * 2
            operands, given = [len(dtypes) - 1], dtypes[-1:]
        if can_generate(function, given, dtype):
            instructions.append((function, operands, dtype))
            usable.append(len(dtypes))
            dtypes.append(dtype)
    outputs = [usable[-1], *dice.sample(usable, dice.randint(0, 2))]
    program = Loop(len(inputs), instructions, outputs, axes=axes)
    if dice.random() < 0.25:
        return Loop(
            len(inputs), instructions, outputs[1:], writes=[(0, usable[-1])], axes=axes
        ), inputs
    keepdims = dice.random() < 0.5 or any(extent_of(program, inputs).spans[n] for n in outputs)
    return Loop(len(inputs), instructions, outputs, axes=axes, keepdims=keepdims), inputs


def check(seed):
    (program, inputs), (_, copies) = random_case(seed), random_case(seed)
    actual, expected = generated(program, *inputs), interpreted(program, *copies)
    for ours, theirs in zip([*actual, *inputs], [*expected, *copies], strict=True):
        # Only a float32 sum past 2**24 is rounded.
        tolerance = 1e-6 if theirs.dtype == np.float32 and np.abs(theirs).max() > 2**24 else 0
        np.testing.assert_allclose(ours, theirs, tolerance, err_msg=str(program), strict=True)


@pytest.mark.parametrize("seed", range(sized(40, 120)))
def test_a_random_loop_agrees_with_the_reference(seed):
    check(seed)


def test_outputs_have_the_order_that_numpy_would_give_them():
    program = Loop(2, [(np.add, [0, 1], np.float64)], [2])
    for seed in range(200):
        dice = random.Random(seed)
        shapes = [[dice.choice([1, n, n]) for n in (2, 3, 4)] for _ in "xy"]
        x, y = (random_view(dice, np.zeros(shape)) for shape in shapes)
        (order,) = prepare(program, [spec_of(x), spec_of(y)]).orders
        assert (x + y).transpose(order).flags.c_contiguous
