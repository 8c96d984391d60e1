"""Random networks in plain NumPy and operator calls, of the blocks that exporters and people write.

Each block takes the dice and a width, and gives a function and the width of its result. Many have
variants that look like attention or like an epilogue, and must not be run as one.
"""

import math

import numpy as np
from scipy import special

from opswitch import ops


def weights(dice, *shape):
    fan_in = math.prod(shape[1:]) if len(shape) > 2 else shape[0]
    return dice.numpy.standard_normal(shape).astype("f4") / np.float32(math.sqrt(fan_in))


ACTIVATIONS = [
    lambda x: x,
    lambda x: 0.5 * x * (1 + special.erf(x / math.sqrt(2))),
    lambda x: 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x**3))),
    lambda x: x * special.expit(x),
    lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda x: np.maximum(x, 0) * 0.5 + 0.1,
    lambda x: ops.leaky_relu(x, act_type="gelu"),
    lambda x: ops.activation(x, act_type="softrelu"),
    lambda x: ops.leaky_relu(x, act_type="elu") - x,
]


def written_softmax(x, axis=-1):
    powers = np.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def without_nan(x):
    return np.where(np.isnan(x), 0, x)


SOFTMAXES = [
    ops.softmax,
    written_softmax,
    lambda x: without_nan(ops.softmax(x)),
    lambda x: np.exp(ops.log_softmax(x)),
    lambda x: ops.softmax(x, temperature=2.0),
    # Near misses: another axis, two values that outlive a pass, and no reduction at all.
    lambda x: ops.softmax(x, axis=-2),
    lambda x: written_softmax(x) + 0.1 * np.tanh(x),
    lambda x: np.tanh(x),
]
MASKS = [
    lambda scores, keep: scores,
    lambda scores, keep: scores + (1 - keep[:, None, None].astype("f4")) * np.finfo("f4").min,
    lambda scores, keep: np.where(keep[:, None, None], scores, -np.inf),
    lambda scores, keep: np.where(keep[:, None, :, None] & keep[:, None, None], scores, -1e9),
    lambda scores, keep: scores + np.log(np.tril(np.ones_like(scores[0, 0]))),
]


def linear(dice, width, hidden=None):
    hidden = hidden or dice.channels() or 1
    w, b = weights(dice, width, hidden), weights(dice, hidden)
    forms = [
        lambda x: x @ w + b,
        lambda x: ops.fully_connected(x, w.T, b, flatten=False),
        lambda x: b + ops.fully_connected(x, w.T, flatten=False),
        lambda x: (x.reshape(-1, width) @ w).reshape(*x.shape[:-1], hidden),
    ]
    return dice.choice(forms), hidden


def norm(dice, width):
    gamma, beta = weights(dice, width), weights(dice, width)

    def written(x):
        centred = x - x.mean(-1, keepdims=True)
        return centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 0.01) * gamma + beta

    forms = [
        written,
        lambda x: ops.layer_norm(x, gamma, beta, eps=0.01),
        lambda x: x / np.sqrt((x * x).mean(-1, keepdims=True) + 0.01) * gamma,
        lambda x: x - x.mean(1, keepdims=True),
    ]
    form = dice.choice(forms)
    return lambda x, keep, extra: form(x), width


def feed_forward(dice, width):
    (up, hidden), act = linear(dice, width), dice.choice(ACTIVATIONS)
    down, is_shown = linear(dice, hidden, width)[0], dice.chance(0.2)

    def block(x, keep, extra):
        inner = up(x)
        extra += [inner] * is_shown
        return x + down(act(inner))

    return block, width


def attention(dice, width):
    heads, depth = dice.pick(1, 2, 3), dice.pick(1, 4, 7, 16, 33)
    q, k, v = (linear(dice, width, heads * depth)[0] for _ in range(3))
    joined = linear(dice, heads * depth, width)[0]
    soft, mask = dice.choice(SOFTMAXES), dice.choice(MASKS)
    is_shown, scales_first, by_flag = (dice.chance(0.2) for _ in range(3))

    def block(x, keep, extra):
        def split(part):
            return part(x).reshape(*x.shape[:2], heads, depth).transpose(0, 2, 1, 3)

        queries = split(q) * depth**-0.5 if scales_first else split(q)
        scores = (
            ops.batch_dot(queries, split(k), transpose_b=True) if by_flag else queries @ split(k).mT
        )
        shares = soft(mask(scores if scales_first else scores / depth**0.5, keep))
        extra += [shares] * is_shown
        return x + joined((shares @ split(v)).transpose(0, 2, 1, 3).reshape(*x.shape[:2], -1))

    return block, width


def recurrence(dice, width):
    cell, units = dice.pick("LSTM", "GRU", "RNN"), dice.pick(1, 5, 16, 19)
    sides, rows = dice.pick(1, 2), {"LSTM": 4, "GRU": 3, "RNN": 1}[cell] * units
    given = [weights(dice, sides, rows, n) * 3 for n in (width, units)]
    given.append(weights(dice, sides, 2 * rows) if dice.chance(0.7) else None)
    options = dice.some(linear_before_reset=[True], clip=[0.5], input_forget=[True])
    direction = "bidirectional" if sides == 2 else dice.pick("forward", "reverse")
    has_lengths = dice.chance(0.5)

    def block(x, keep, extra):
        lengths = keep.sum(1) if has_lengths else None
        states, *finals = ops._recurrent(
            x.transpose(1, 0, 2), *given, lengths, cell=cell, direction=direction, **options
        )
        extra += finals[-1:]
        return states.transpose(2, 0, 1, 3).reshape(*x.shape[:2], -1)

    return block, sides * units


def convolution(dice, width, rank):
    groups = dice.choice([1, 1, width, *(n for n in (2, 3) if not width % n)])
    filters = width if groups == width and dice.chance(0.8) else groups * dice.pick(1, 3, 8, 17)
    kernel, stride = ([dice.pick(*each) for _ in range(rank)] for each in ((1, 2, 3, 5), (1, 1, 2)))
    dilate, is_transposed = [dice.pick(1, 1, 2) for _ in kernel], dice.chance(0.2)
    pad = [
        (size - 1) * gap // 2 + (not is_transposed)
        for size, gap in zip(kernel, dilate, strict=True)
    ]
    shape = (width, filters // groups) if is_transposed else (filters, width // groups)
    w, b = weights(dice, *shape, *kernel), weights(dice, filters)
    scale, act = weights(dice, filters, *[1] * rank), dice.choice(ACTIVATIONS)
    op, form = ops.deconvolution if is_transposed else ops.convolution, dice.randrange(3)

    def block(x, keep, extra):
        y = op(x, w, None if form else b, stride=stride, dilate=dilate, pad=pad, num_group=groups)
        y = y * scale + 0.5 if form == 1 else y + scale if form else y
        return act(y + x) if filters == width and y.shape == x.shape else act(y)

    return block, filters


def excitation(dice, width, rank):
    w = weights(dice, width, width, *[1] * rank)

    def block(x, keep, extra):
        pooled = ops.pooling(x, pool_type="avg", global_pool=True)
        return x * ops.hard_sigmoid(ops.convolution(pooled, w))

    return block, width


def movement(dice, width, rank):
    mode, how = dice.pick("constant", "edge", "reflect"), dice.pick("nearest", "linear", "cubic")
    forms = [
        (lambda x: ops.concat(x, x[:, ::-1] * 2, x[:, :1], dim=1), 2 * width + 1),
        (lambda x: x[:, width // 2 :], width - width // 2),
        (lambda x: ops.pad(x, mode=mode, pad_width=(0, 0, 0, 0, *(1, 2) * rank)), width),
        (
            lambda x: ops._resize(
                x, sizes=(*x.shape[:2], *(n * 3 // 2 for n in x.shape[2:])), mode=how
            ),
            width,
        ),
        (lambda x: x.reshape(x.shape[0], -1).reshape(x.shape), width),
        (lambda x: ops.pooling(x, kernel=3, pad=1), width),
    ]
    form, result = dice.choice(forms)
    return lambda x, keep, extra: form(x), result


def network(dice):
    """A function of an array and a mask, and one that makes those for a batch size and a length."""
    rank, first = dice.pick(0, 0, 1, 2), dice.channels() or 1
    blocks, width = [], first
    for _ in range(dice.randint(2, 4)):
        if rank:
            block, width = dice.pick(convolution, convolution, excitation, movement)(
                dice, width, rank
            )
        else:
            block, width = dice.pick(attention, attention, feed_forward, norm, recurrence)(
                dice, width
            )
        blocks.append(block)

    def run(x, keep):
        extra = []
        for block in blocks:
            x = block(x, keep, extra)
        return [x, *extra]

    def inputs(batch, length):
        shape = (
            (batch, first, *[length, length // 2 + 2][:rank]) if rank else (batch, length, first)
        )
        # Some rows are masked whole.
        keep = np.arange(length) < dice.numpy.integers(0, 2 * length + 1, (batch, 1))
        return dice.numpy.standard_normal(shape).astype("f4"), keep

    return run, inputs
