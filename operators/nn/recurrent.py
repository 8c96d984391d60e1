"""A recurrent layer, with the inputs and the order of gates that ONNX gives it.

It has no oneDNN kernel. On an AMD EPYC with AVX2, oneDNN 3.2 beat the generated kernel only for a
very small GRU.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_args

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in
from opswitch.operators.nn.nonlinearities import NONLINEARITIES
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidType
from opswitch.storage import Spec, Tensor

Kind = Literal["LSTM", "GRU", "RNN"]
Direction = Literal["forward", "reverse", "bidirectional"]
FunctionName = Literal[
    "Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh",
    "HardSigmoid", "Elu", "Softsign", "Softplus",
]  # fmt: skip
# A function with its alpha and beta.
Activation = tuple[FunctionName, float, float]
Tensors = Sequence[Tensor]

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
USUAL_FUNCTIONS = {
    "LSTM": ("Sigmoid", "Tanh", "Tanh"),
    "GRU": ("Sigmoid", "Tanh"),
    "RNN": ("Tanh",),
}

_NAMED = {"Relu": "relu", "Tanh": "tanh", "Sigmoid": "sigmoid", "LeakyRelu": "leaky"}
_NAMED |= {"Elu": "elu", "Softsign": "softsign", "Softplus": "softrelu"}
_OTHERS: dict[str, Callable[..., Any]] = {
    "Affine": lambda x, alpha, beta: alpha * x + beta,
    "ThresholdedRelu": lambda x, alpha, beta: np.where(x > alpha, x, 0),
    "ScaledTanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "HardSigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
}


def _function(name: str, alpha: float, beta: float) -> Callable[[Tensor], Tensor]:
    if name in _NAMED:
        return lambda x: NONLINEARITIES[_NAMED[name]].function(x, alpha)
    return lambda x: _OTHERS[name](x, alpha, beta)


def _samples() -> list[Sample]:
    lengths, state = np.array([3, 2]), (2, 2, 2)
    return [
        Sample((3, 2, 4), (1, 8, 4), (1, 8, 2), (1, 16), cell="LSTM"),
        Sample(
            *((3, 2, 1), (2, 8, 1), (2, 8, 2), None, lengths, state, state, (2, 6)),
            cell="LSTM",
            direction="bidirectional",
        ),
        Sample((2, 2, 3), (1, 6, 3), (1, 6, 2), (1, 12), cell="GRU", linear_before_reset=True),
        Sample((2, 1, 3), (1, 2, 3), (1, 2, 2), cell="RNN", direction="reverse"),
    ]


def _products(result: Spec, data: Spec, weight: Spec, recurrence: Spec, *_: Any, **__: Any) -> int:
    return data.shape[0] * data.shape[1] * (weight.size + recurrence.size)


@built_in(
    *_samples(),
    num_outputs=lambda attrs, _: 2 + (attrs["cell"] == "LSTM"),
    derive=True,
    products=_products,
)
@checks.quiet
def _recurrent(
    data: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    cell: Kind,
    direction: Direction = "forward",
    activations: Sequence[Activation] = (),
    clip: checks.NotNegative | None = None,
    linear_before_reset: bool = False,
    input_forget: bool = False,
) -> Tensor:
    """Run a cell over `data` (steps, batch, features), as ONNX's LSTM, GRU and RNN do.

    It returns every hidden state (steps, directions, batch, units), the last one and, for an LSTM,
    the last memory. Past a sequence's length the first is zero, and the others stay as they are.
    """
    (steps, batch, _), dtype = data.shape, data.dtype
    data, weight, recurrence = map(checks.widened, (data, weight, recurrence))
    (sides, width, units), gates = recurrence.shape, GATES[cell]
    zeros, sequences, finals = np.zeros_like(data, shape=(batch, units)), [], []
    cells = cells_of(sides, cell, activations, clip, linear_before_reset, input_forget)
    for side, own in enumerate(cells):
        biases = np.zeros(2 * width, data.dtype) if bias is None else bias[side]
        inputs, matrix = data @ weight[side].T + biases[:width], recurrence[side].T
        peeps = [] if peepholes is None else np.split(peepholes[side], 3)
        given = (hidden, memory)[: 1 + (cell == "LSTM")]
        state: Tensors = [zeros if each is None else checks.widened(each[side]) for each in given]
        outputs = [zeros] * steps
        for at in range(steps)[:: -1 if side or direction == "reverse" else 1]:
            x = np.split(inputs[at], gates, 1)
            recalled = np.split(state[0] @ matrix + biases[width:], gates, 1)
            if own.resets_first:
                reset = own.reset(x[1], recalled[1], state[0])
                recalled[2] = reset @ matrix[:, 2 * units :] + biases[width + 2 * units :]
            is_live = None if lengths is None else lengths[:, None] > at
            outputs[at], state = own.step(x, recalled, state, peeps, is_live)
        sequences.append(np.stack(outputs) if steps else zeros[None][:0])
        finals.append(state)
    results = np.stack(sequences, 1), *(np.stack(each) for each in zip(*finals, strict=True))
    return tuple(each.astype(dtype, copy=False) for each in results)


class Cell(NamedTuple):
    """The element-wise part of one direction of a layer.

    resets_first: it is a GRU whose last gate recalls `reset` in the place of the state.
    """

    kind: str
    functions: Sequence[Callable[[Tensor], Tensor]]
    clip: float | None
    resets_first: bool
    is_coupled: bool

    def reset(self, x: Tensor, recalled: Tensor, hidden: Tensor) -> Tensor:
        return self._gate(0, x + recalled) * hidden

    def step(
        self, x: Tensors, recalled: Tensors, state: Tensors, peepholes: Tensors, is_live: Tensor
    ) -> tuple[Tensor, Tensors]:
        """The output and the next state, from each gate's weighted input and weighted state."""
        sums = [*map(np.add, x, recalled)]
        if self.kind == "LSTM":
            new = self._lstm(sums, state[1], peepholes)
        elif self.kind == "GRU":
            news = sums[2] if self.resets_first else x[2] + self.reset(x[1], *recalled[1:])
            update = self._gate(0, sums[0])
            new = [(1 - update) * self._gate(1, news) + update * state[0]]
        else:
            new = [self._gate(0, sums[0])]
        if is_live is None:
            return new[0], new
        kept = [np.where(is_live, *pair) for pair in zip(new, state, strict=True)]
        return np.where(is_live, new[0], 0), kept

    def _gate(self, number: int, x: Tensor) -> Tensor:
        return self.functions[number](x if self.clip is None else np.clip(x, -self.clip, self.clip))

    def _lstm(self, sums: Tensors, memory: Tensor, peeps: Tensors) -> Tensors:
        write, read, keep, news = sums
        if peeps:
            write, keep = write + peeps[0] * memory, keep + peeps[2] * memory
        write = self._gate(0, write)
        memory = (1 - write if self.is_coupled else self._gate(0, keep)) * memory
        memory = memory + write * self._gate(1, news)
        read = self._gate(0, read + peeps[1] * memory if peeps else read)
        return [read * self.functions[2](memory), memory]


def cells_of(
    sides: int, cell: str, activations: Sequence[Activation], clip: float | None,
    linear_before_reset: bool, input_forget: bool,
) -> list[Cell]:  # fmt: skip
    usual = [(name, 0.0, 0.0) for name in USUAL_FUNCTIONS[cell]]
    functions = [_function(*each) for each in activations or usual * sides]
    resets_first = cell == "GRU" and not linear_before_reset
    return [
        Cell(cell, functions[side * len(usual) :], clip, resets_first, input_forget)
        for side in range(sides)
    ]


recurrent = _recurrent


@recurrent.infer_shape
def _recurrent_shape(
    *specs: Any, cell: str, direction: str, activations: Sequence[Activation], **_: Any
) -> list[Spec]:
    data, weight, recurrence, bias, lengths, hidden, memory, peepholes = specs
    states = {"hidden": hidden, "memory": memory}
    others = {"weight": weight, "recurrence": recurrence, "bias": bias, "peepholes": peepholes}
    checks.one_dtype(data=data, **others, **states)
    checks.floats(data=data)
    if cell != "LSTM" and (memory or peepholes):
        raise InvalidType(f"only an LSTM takes 'memory' and 'peepholes', got {cell=}")
    checks.numbers(lengths=lengths)
    checks.rank("data", data, 3, 3, "steps, batch, features")
    checks.rank("recurrence", recurrence, 3, 3, "directions, gates times units, units")
    (steps, batch, features), units = data.shape, recurrence.shape[2]
    sides, width = 1 + (direction == get_args(Direction)[2]), GATES[cell] * units
    for name, spec, shape in (
        ("weight", weight, (sides, width, features)),
        ("recurrence", recurrence, (sides, width, units)),
        ("bias", bias, (sides, 2 * width)),
        ("lengths", lengths, (batch,)),
        ("peepholes", peepholes, (sides, 3 * units)),
        *((name, spec, (sides, batch, units)) for name, spec in states.items()),
    ):
        checks.shape(name, spec, shape, f"for a {direction} {cell} of {units} units")
    if len(activations) not in (0, count := sides * len(USUAL_FUNCTIONS[cell])):
        raise InvalidOption(f"attribute 'activations' must have {count} entries, got {activations}")
    state = Spec((sides, batch, units), data.dtype)
    return [Spec((steps, *state.shape), data.dtype), *[state] * (1 + (cell == "LSTM"))]
