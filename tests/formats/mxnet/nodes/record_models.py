"""Builds small models with MXNet 1.9.1, and records its answers into models.npz.

Run it with a Python that has MXNet, and with MXNET_SUBGRAPH_BACKEND=NONE. The keys are NAME/symbol,
NAME/params/KEY, NAME/CALL/in/VARIABLE and NAME/CALL/out/NUMBER.
"""

from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet.gluon import nn, rnn

RANDOM = np.random.RandomState(0)
# The steps and the batch size of each call.
ANY_LENGTH, THREE_STEPS = [(5, 3), (1, 1), (4, 4), (7, 2)], [(3, 2), (3, 1), (3, 4)]
S, DATA, LENGTHS = mx.sym, mx.sym.var("data"), mx.sym.var("lengths")


def normal(*shape):
    return RANDOM.randn(*shape).astype("float32")


def features(steps, batch):
    return {"data": normal(batch, steps, 4)}


def tokens(steps, batch):
    return {"data": RANDOM.randint(9, size=(batch, steps)).astype("float32")}


def with_lengths(steps, batch):
    return features(steps, batch) | {"lengths": np.float32(RANDOM.randint(steps, size=batch) + 1)}


def with_states(steps, batch):
    return features(steps, batch) | {"h": normal(2, batch, 2), "c": normal(2, batch, 3)}


def embedded():
    return S.Embedding(DATA, input_dim=9, output_dim=4)


def text_recogniser():
    columns = nn.Conv2D(2, 3, padding=1, activation="relu")(DATA.expand_dims(1))
    columns = columns.transpose((0, 2, 1, 3)).reshape((0, 0, -1))
    states = rnn.LSTM(3, 2, "NTC", bidirectional=True, input_size=8)(columns)
    return S.topk(nn.Dense(5, flatten=False)(states).log_softmax(), k=2, ret_typ="both")


def stacked_cells():
    cells = rnn.HybridSequentialRNNCell()
    for cell in (rnn.ResidualCell(rnn.GRUCell(4)), rnn.ZoneoutCell(rnn.RNNCell(3), 0.2, 0.2)):
        cells.add(cell)
    return cells.unroll(3, DATA, merge_outputs=True)[0]


def cells_of_both_directions():
    cell = rnn.BidirectionalCell(rnn.LSTMCell(2), rnn.GRUCell(2))
    return cell.unroll(3, DATA, merge_outputs=True, valid_length=LENGTHS)[0]


def decoder_that_reads_its_output():
    cell, output = mx.rnn.RNNCell(3), S.zeros((0, 3))
    states = cell.begin_state()
    for step in S.split(DATA, 3, squeeze_axis=True):
        output, states = cell(S.concat(step, output), states)
    return output


def attention_with_a_mask():
    """The range has no end: it takes its length from the zeros that are added to it."""
    zeros = DATA.slice((0, 0, 0), (1, None, 1)).reshape(-1).zeros_like()
    positions = S.arange(start=0, infer_range=True) + zeros
    mask = S.broadcast_lesser(positions.reshape((1, 1, -1)), LENGTHS.reshape((-1, 1, 1)))
    scores = S.batch_dot(S.contrib.div_sqrt_dim(DATA), DATA, transpose_b=True)
    mask = mask.broadcast_like(scores)
    weights = S.where(mask, scores, scores.ones_like() * -1e18).softmax() * mask
    return S.SequenceMask(S.batch_dot(weights, DATA), LENGTHS, use_sequence_length=True, axis=1)


def interleaved_attention():
    steps_first = DATA.swapaxes(0, 1)
    projections = nn.Dense(12, flatten=False)(steps_first)
    scores = S.contrib.interleaved_matmul_selfatt_qk(projections, heads=2)
    zeros = S.contrib.arange_like(DATA, axis=1).zeros_like().reshape((1, 1, -1))
    lengths = S.broadcast_add(LENGTHS.reshape((-1, 1, 1)), zeros).broadcast_axes(1, 2)
    weights = S.softmax(scores, lengths.reshape((-3, 0)).astype("int32"), use_length=True)
    mixed = S.contrib.interleaved_matmul_selfatt_valatt(projections, weights, heads=2)
    return S.Group([S.SequenceLast(mixed, LENGTHS, use_sequence_length=True), mixed.shape_array()])


def models():
    """The name, the symbol, its inputs, their sizes, and the cell that stores its own weights."""
    yield "text_recogniser", text_recogniser(), features, ANY_LENGTH, None
    output, states = rnn.LSTM(3, 1, "NTC", bidirectional=True, projection_size=2, input_size=4)(
        DATA, [S.var("h"), S.var("c")]
    )
    yield "projected_with_states", S.Group([output, *states]), with_states, ANY_LENGTH, None
    yield "stacked_cells", stacked_cells(), features, THREE_STEPS, None
    yield "cells_of_both_directions", cells_of_both_directions(), with_lengths, THREE_STEPS, None
    yield "decoder", decoder_that_reads_its_output(), features, THREE_STEPS, None
    yield "attention_with_a_mask", attention_with_a_mask(), with_lengths, ANY_LENGTH, None
    yield "interleaved_attention", interleaved_attention(), with_lengths, ANY_LENGTH, None
    for mode, is_bidirectional in ("lstm", False), ("gru", True), ("rnn_relu", True):
        cell = mx.rnn.FusedRNNCell(2, 2, mode, is_bidirectional, get_next_state=True)
        output, states = cell.unroll(3, embedded(), merge_outputs=True)
        yield f"fused_{mode}", S.Group([output, *states]), tokens, ANY_LENGTH, cell
    for name, cell in ("lstm", mx.rnn.LSTMCell(2)), ("gru", mx.rnn.GRUCell(2)):
        output, _ = cell.unroll(3, embedded(), merge_outputs=True)
        yield f"unrolled_{name}", output, tokens, THREE_STEPS, cell


def record(name, symbol, make_inputs, sizes, cell):
    calls = [make_inputs(*each) for each in sizes]
    shapes = symbol.infer_shape(**{key: each.shape for key, each in calls[0].items()})[0]
    params = {
        key: mx.nd.array(normal(*shape) / 2)
        for key, shape in zip(symbol.list_arguments(), shapes, strict=True)
        if key not in calls[0]
    }
    stored = cell.unpack_weights(params) if cell else params
    found = {f"params/{key}": each.asnumpy() for key, each in stored.items()}
    found["symbol"] = np.array(symbol.tojson().encode())
    for number, inputs in enumerate(calls):
        given = {key: mx.nd.array(each) for key, each in inputs.items()}
        outputs = symbol.bind(mx.cpu(), params | given).forward()
        found |= {f"{number}/in/{key}": each for key, each in inputs.items()}
        found |= {f"{number}/out/{at}": each.asnumpy() for at, each in enumerate(outputs)}
    return {f"{name}/{key}": each for key, each in found.items()}


if __name__ == "__main__":
    arrays = {key: each for model in models() for key, each in record(*model).items()}
    np.savez_compressed(Path(__file__).with_name("models.npz"), **arrays)
