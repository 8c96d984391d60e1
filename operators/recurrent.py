"""A recurrent layer, with the inputs and the order of gates that ONNX gives it."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import numpy as np

from opswitch.operators import checks
from opswitch.operators.composite import newer
from opswitch.operators.nonlinearities import NONLINEARITIES
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidType
from opswitch.storage import Spec, Tensor

Cell = Literal["LSTM", "GRU", "RNN"]
Direction = Literal["forward", "reverse", "bidirectional"]
FunctionName = Literal[
    "Relu", "Tanh", "Sigmoid", "Affine", "LeakyRelu", "ThresholdedRelu", "ScaledTanh",
    "HardSigmoid", "Elu", "Softsign", "Softplus",
]  # fmt: skip
# A function with its alpha and beta.
Activation = tuple[FunctionName, float, float]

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


@newer(*_samples(), num_outputs=lambda attrs, _: 2 + (attrs["cell"] == "LSTM"), derive=True)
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
    cell: Cell,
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
    steps, batch, _ = data.shape
    units, dtype, usual = recurrence.shape[2], data.dtype, USUAL_FUNCTIONS[cell]
    named = activations or [(name, 0.0, 0.0) for name in usual] * len(weight)
    data, weight, recurrence = map(checks.widened, (data, weight, recurrence))
    width, zeros = GATES[cell] * units, np.zeros_like(data, shape=(batch, units))
    sequences, finals = [], []
    for side in range(len(weight)):
        functions = [_function(*each) for each in named[side * len(usual) :][: len(usual)]]
        inputs = data @ weight[side].T
        step = _Step(
            recurrence[side].T,
            np.zeros(width, data.dtype) if bias is None else bias[side, width:],
            None if peepholes is None else np.split(peepholes[side], 3),
            functions,
            clip,
        )
        inputs = inputs if bias is None else inputs + bias[side, :width]
        given = (hidden, memory)[: 1 + (cell == "LSTM")]
        state = [zeros if each is None else checks.widened(each[side]) for each in given]
        outputs = [zeros] * steps
        for at in range(steps)[:: -1 if side or direction == "reverse" else 1]:
            new = getattr(step, cell.lower())(inputs[at], *state, linear_before_reset, input_forget)
            outputs[at] = new[0]
            if lengths is not None:
                is_live = lengths[:, None] > at
                outputs[at] = np.where(is_live, new[0], 0)
                new = [np.where(is_live, *pair) for pair in zip(new, state, strict=True)]
            state = new
        sequences.append(np.stack(outputs) if steps else zeros[None][:0])
        finals.append(state)
    results = np.stack(sequences, 1), *(np.stack(each) for each in zip(*finals, strict=True))
    return tuple(each.astype(dtype, copy=False) for each in results)


class _Step:
    """One direction of a layer. Each method takes the weighted input and a state to the next."""

    def __init__(
        self, weight: Tensor, bias: Tensor, peepholes: Any, functions: Any, clip: float | None
    ) -> None:
        self._weight, self._bias, self._peepholes = weight, bias, peepholes
        self._functions, self._clip = functions, clip

    def _gate(self, number: int, x: Tensor) -> Tensor:
        return self._functions[number](x if self._clip is None else x.clip(-self._clip, self._clip))

    def rnn(self, x: Tensor, hidden: Tensor, *_: bool) -> list[Tensor]:
        return [self._gate(0, x + hidden @ self._weight + self._bias)]

    def gru(self, x: Tensor, hidden: Tensor, linear_before_reset: bool, _: bool) -> list[Tensor]:
        cut, weight, bias = 2 * hidden.shape[1], self._weight, self._bias
        gates = self._gate(0, x[:, :cut] + hidden @ weight[:, :cut] + bias[:cut])
        update, reset = np.split(gates, 2, 1)
        if linear_before_reset:
            recalled = reset * (hidden @ weight[:, cut:] + bias[cut:])
        else:
            recalled = (reset * hidden) @ weight[:, cut:] + bias[cut:]
        return [(1 - update) * self._gate(1, x[:, cut:] + recalled) + update * hidden]

    def lstm(self, x: Tensor, hidden: Tensor, memory: Tensor, _: bool, coupled: bool) -> Any:
        write, read, keep, news = np.split(x + hidden @ self._weight + self._bias, 4, 1)
        if peeps := self._peepholes:
            write, keep = write + peeps[0] * memory, keep + peeps[2] * memory
        write = self._gate(0, write)
        memory = (1 - write if coupled else self._gate(0, keep)) * memory
        memory = memory + write * self._gate(1, news)
        read = self._gate(0, read + peeps[1] * memory if peeps else read)
        return [read * self._functions[2](memory), memory]


recurrent = _recurrent


@recurrent.infer_shape
def _recurrent_shape(
    *specs: Any, cell: str, direction: str, activations: Sequence[Activation], **_: Any
) -> list[Spec]:
    data, weight, recurrence, bias, lengths, hidden, memory, peepholes = specs
    states = {"hidden": hidden, "memory": memory}
    others = {"weight": weight, "recurrence": recurrence, "bias": bias, "peepholes": peepholes}
    if checks.one_dtype(data=data, **others, **states).kind != "f":
        raise InvalidType(f"'data' must have a float dtype, got {data.dtype}")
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
