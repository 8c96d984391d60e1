"""`RNN`, and the operators for a batch of sequences of different lengths."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Annotated, Any, Literal

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.define import checks
from opswitch.operators.define.checks import Positive
from opswitch.operators.nn.recurrent import recurrent
from opswitch.operators.nn.softmax import softmax
from opswitch.operators.numpy.operands import arange
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather, numpy_view
from opswitch.registry.hints import Must
from opswitch.runtime.errors import InvalidOption, InvalidValue
from opswitch.storage import Shape, Tensor

Mode = Literal["rnn_relu", "rnn_tanh", "lstm", "gru"]
_GPU_ONLY = "left out, as MXNet has it only on a GPU"
NoClip = Annotated[float | None, Must(_GPU_ONLY, lambda given: given is None)]
NoLengths = Annotated[bool, Must(_GPU_ONLY, lambda given: not given)]

# The cell, and for each of its gates the position that MXNet gives it.
_CELLS: dict[str, tuple[Any, list[int]]] = {
    "lstm": ("LSTM", [0, 3, 1, 2]),
    "gru": ("GRU", [1, 0, 2]),
    "rnn_tanh": ("RNN", [0]),
    "rnn_relu": ("RNN", [0]),
}


@replaceable(
    "RNN", outputs=lambda attrs: 1 + attrs["state_outputs"] * (1 + (attrs["mode"] == "lstm"))
)
def _rnn(
    data: Tensor,
    parameters: Tensor,
    state: Tensor,
    state_cell: Tensor | None = None,
    *,
    state_size: Positive,
    num_layers: Annotated[int, Must("from 1 to 1024", lambda n: 0 < n <= 1024)],
    mode: Mode,
    bidirectional: bool = False,
    p: float = 0.0,
    state_outputs: bool = False,
    projection_size: Positive | None = None,
    lstm_state_clip_min: NoClip = None,
    lstm_state_clip_max: NoClip = None,
    lstm_state_clip_nan: bool = False,
    use_sequence_length: NoLengths = False,
) -> Tensor:
    (cell, order), sides, units = _CELLS[mode], 1 + bidirectional, state_size
    if (state_cell is None) == (mode == "lstm"):
        raise InvalidValue(f"an LSTM takes 'state_cell' and no other mode does, got {mode=}")
    if projection_size and mode != "lstm":
        raise InvalidOption(f"only an LSTM takes attribute 'projection_size', got {mode=}")
    checks.rank("data", data, 3, 3, "steps, batch, features")
    (steps, batch, features), size = data.shape, projection_size or units
    for name, given, length in (("state", state, size), ("state_cell", state_cell, units)):
        if given is not None:
            wanted = num_layers * sides, batch, length
            checks.shape(name, given, wanted, "layers times directions, batch, units")

    width = len(order) * units
    shapes = [[(width, sides * size), (width, size)] for _ in range(num_layers)]
    shapes[0][0] = width, features
    shapes = [each + [(size, units)] * bool(projection_size) for each in shapes]
    parts = list(_cut(parameters, sides, shapes + [[(2, width)]] * num_layers))
    data, *states = (
        as_dtype(each, parameters.dtype) for each in (data, state, state_cell) if each is not None
    )
    attrs = {"cell": cell, "direction": "bidirectional" if bidirectional else "forward"}
    attrs |= {"linear_before_reset": mode == "gru"}
    attrs |= {"activations": [("Relu", 0.0, 0.0)] * sides * (mode == "rnn_relu")}
    rows, finals = np.arange(width).reshape(-1, units)[order].ravel(), []
    for layer in range(num_layers):
        (weight, recurrence, *projection), (bias,) = parts[layer], parts[num_layers + layer]
        weights = weight[:, rows], recurrence[:, rows], bias[..., rows].reshape(sides, -1)
        initial = [each[layer * sides : (layer + 1) * sides] for each in states]
        if projection:
            outputs, *final = _projected(data, *weights, *projection, *initial, **attrs)
        else:
            outputs, *final = recurrent(data, *weights, None, *initial, **attrs)
        data = outputs.transpose(0, 2, 1, 3).reshape(steps, batch, sides * size)
        finals.append(final)
    return (data, *map(np.concatenate, zip(*finals, strict=True))) if state_outputs else data


def _cut(
    parameters: Tensor, sides: int, shapes: Sequence[Sequence[Shape]]
) -> Iterator[list[Tensor]]:
    """Each group of `shapes` is stored once for each direction, which becomes the first axis."""
    ends = [*accumulate((sides * sum(map(prod, group)) for group in shapes), initial=0)]
    checks.shape("parameters", parameters, (ends[-1],), "for these attributes and this 'data'")
    # Traced steps on a constant are folded, and all programs then share their results.
    parameters = numpy_view(parameters, key=(...,))
    for group, (start, stop) in zip(shapes, pairwise(ends), strict=True):
        block = parameters[start:stop].reshape(sides, -1)
        spans = pairwise(accumulate(map(prod, group), initial=0))
        yield [block[:, a:b].reshape(sides, *x) for x, (a, b) in zip(group, spans, strict=True)]


def _projected(
    data: Tensor, weight: Tensor, recurrence: Tensor, bias: Tensor, projection: Tensor,
    hidden: Tensor, memory: Tensor, **attrs: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """An LSTM whose state is projected, as a plain one whose recurrent weights project too.

    The given state is projected already, so it enters as further features of the first step.
    """
    at, features = arange(data.shape[0])[:, None, None], [data]
    for side, first in enumerate((0, data.shape[0] - 1)[: weight.shape[0]]):
        features.append(np.where(at == first, hidden[side], 0))
        is_own = np.arange(weight.shape[0])[:, None, None] == side
        weight = np.concatenate([weight, np.where(is_own, recurrence, 0)], 2)
    outputs, hidden, memory = recurrent(
        np.concatenate(features, 2), weight, recurrence @ projection, bias, None, None, memory,
        **attrs,
    )  # fmt: skip
    sides = [outputs[:, side] @ projection[side].T for side in range(weight.shape[0])]
    return np.stack(sides, 1), hidden @ projection.mT, memory


def _lengths(data: Tensor, lengths: Tensor | None, is_used: bool, axis: int) -> Tensor | None:
    checks.rank("data", data, 2, meaning="steps and batch")
    if (lengths is not None) != is_used:
        raise InvalidValue("it must have the input 'sequence_length' just if it is to use lengths")
    if lengths is None:
        return None
    checks.shape("sequence_length", lengths, (data.shape[1 - axis],), "one for each sequence")
    return as_dtype(lengths, "int64")


@replaceable("SequenceMask")
def _sequence_mask(
    data: Tensor,
    sequence_length: Tensor | None = None,
    *,
    use_sequence_length: bool = False,
    value: float = 0.0,
    axis: Literal[0, 1] = 0,
) -> Tensor:
    if (lengths := _lengths(data, sequence_length, use_sequence_length, axis)) is None:
        return data
    at = arange(data.shape[axis])
    is_kept = at < lengths[:, None] if axis else at[:, None] < lengths
    with np.errstate(all="ignore"):
        filler = np.array(value).astype(data.dtype)[()]
    return np.where(is_kept[(..., *[None] * (data.ndim - 2))], data, filler)


@replaceable("SequenceLast")
def _sequence_last(
    data: Tensor,
    sequence_length: Tensor | None = None,
    *,
    use_sequence_length: bool = False,
    axis: Literal[0, 1] = 0,
) -> Tensor:
    if (lengths := _lengths(data, sequence_length, use_sequence_length, axis)) is None:
        return data[:, -1] if axis else data[-1]
    index = np.minimum(np.maximum(lengths, 1), data.shape[axis]) - 1, arange(lengths.shape[0])
    return numpy_gather(data, *(index[::-1] if axis else index), key=(ARRAY, ARRAY))


@replaceable("SequenceReverse")
def _sequence_reverse(
    data: Tensor,
    sequence_length: Tensor | None = None,
    *,
    use_sequence_length: bool = False,
    axis: Literal[0] = 0,
) -> Tensor:
    if (lengths := _lengths(data, sequence_length, use_sequence_length, axis)) is None:
        return np.copy(data[::-1])
    at, lengths = arange(data.shape[0])[:, None], np.minimum(lengths, data.shape[0])
    sources = np.where(at < lengths, lengths - 1 - at, at)
    return numpy_gather(data, sources, arange(data.shape[1]), key=(ARRAY, ARRAY))


@replaceable("WarpCTC", is_loss_head=True)
def _warp_ctc(data: Tensor) -> Tensor:
    """The loss head of a plugin with which speech and text recognisers were trained."""
    return softmax(data)
