"""The generated kernel of a recurrent layer: a product for all inputs, then two calls a step."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from opswitch.kernels.llvm.jit.launch import Launch, PerStep, out_of_memory
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.registration import layer_cost, llvm_kernel
from opswitch.kernels.llvm.jit.variant import Tile
from opswitch.kernels.llvm.loops.jobs import filling
from opswitch.kernels.llvm.matmul.tiling import Product, arrange_layer, packed
from opswitch.operators.define.checks import not_float32
from opswitch.operators.fused.terms import Formula, formula
from opswitch.operators.nn.recurrent import GATES, Cell, cells_of, recurrent
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.runtime.native import NativeCall, NativeCalls
from opswitch.runtime.pool import CACHE_LINE
from opswitch.storage import Array, Spec
from opswitch.storage.constants import derived
from opswitch.storage.tensors import spec_of

_SINGLE = np.dtype(np.float32)
_ZERO = np.zeros((), _SINGLE)
_FLOAT = Spec((), _SINGLE)
_COPY, _BIASED = formula(lambda x: x, _FLOAT), formula(np.add, _FLOAT, _FLOAT)
# The directions lie inside the batch, so that joining them to one axis of features is a view.
_ORDER = 0, 2, 1, 3

Call = tuple[Launch, list[Any]]
# A count, and the calls that are repeated in order that many times.
Phase = tuple[int, list[Call]]


class _Product(Product):
    @property
    def tile(self) -> Tile:
        """The usual tile would spend most of its time on rows that a small batch lacks."""
        usual = super().tile
        return Tile(2, 4, usual.lanes) if math.prod(self.rows) <= 2 else usual


class _Calls:
    """Makes the calls of one layer. Its two directions, and all its runs, share the launches."""

    def __init__(self, cells: Sequence[Cell], reverses: bool) -> None:
        self._cells, self._reverses = cells, reverses
        self._launches: dict[object, Launch] = {}
        self._steps: dict[int, Formula] = {}

    def of(
        self, inputs: Sequence[Any], outputs: Sequence[Array], scratch: Array
    ) -> Iterator[Phase]:
        data, weight, recurrence, bias, lengths, *initial, peepholes = inputs
        (steps, batch, _), (_, width, units) = data.shape, recurrence.shape
        sums = np.ndarray((steps + 2, batch, width), _SINGLE, scratch)
        recalled, reset, sums = sums[0], sums[1, :, :units], sums[2:]
        gates = [slice(at, at + units) for at in range(0, width, units)]
        for side, cell in enumerate(self._cells):
            state = [each[side] for each in outputs[1:]]
            for target, start in zip(state, initial, strict=False):
                yield 1, [self._loop(_COPY, [_ZERO if start is None else start[side]], [target])]
            biases: Any = [None, None] if bias is None else np.split(bias[side], 2)
            yield 1, [self._product(weight, side, biases[0], sums, data, slice(None))]

            turn = slice(None, None, -1 if side or self._reverses else 1)
            recall = partial(self._product, recurrence, side, biases[1], recalled)
            own, parts = [PerStep(sums[turn, :, x]) for x in gates], [recalled[:, x] for x in gates]
            calls = [recall(state[0], slice(2 * units if cell.resets_first else None))]
            if cell.resets_first:
                resetting = formula(cell.reset, *[_FLOAT] * 3)
                calls.append(self._loop(resetting, [own[1], parts[1], state[0]], [reset]))
                calls.append(recall(reset, gates[2]))
            given: list[Any] = [*own, *parts, *state]
            given += [] if peepholes is None else np.split(peepholes[side], 3)
            given += [] if lengths is None else [lengths[:, None], PerStep(np.arange(steps)[turn])]
            if side not in self._steps:
                body = partial(_step, cell, lengths is not None)
                self._steps[side] = formula(body, *[_FLOAT] * len(given))
            step = self._steps[side]
            yield (
                steps,
                [*calls, self._loop(step, given, [PerStep(outputs[0][turn, side]), *state])],
            )

    def _loop(self, made: Formula, inputs: list[Any], outputs: list[Any]) -> Call:
        arrays = [*inputs, *made.numbers, *outputs]
        specs = [spec_of(each.array[0, ...] if type(each) is PerStep else each) for each in arrays]
        if (key := (made.program, *specs)) not in self._launches:
            self._launches[key] = filling(made.program, specs)
        return self._launches[key], arrays

    def _product(
        self, weights: Array, side: int, bias: Array | None, sums: Array, data: Array, rows: slice
    ) -> Call:
        others = [*([] if bias is None else [bias[rows]]), sums[..., rows]]
        moves = [(stride, 0, 0) for stride in (*data.strides[:-1], 0)]
        product = _Product(others[-1].shape, data.ndim - 1, moves, data.shape[-1], data.strides[-1])
        key = product.shape, data.strides, *[each.strides for each in others]
        if key not in self._launches:
            program = (_COPY if bias is None else _BIASED).program
            self._launches[key] = Launch(arrange_layer(product, program, [*map(spec_of, others)]))
        tile = product.tile
        panels = derived(
            weights,
            (side, rows.start, rows.stop, tile),
            lambda x: packed(x[None, side, rows, None], tile),
        )
        return self._launches[key], [data, *others, panels, _ZERO]


def _step(cell: Cell, has_lengths: bool, *inputs: Any) -> tuple[Any, ...]:
    """The output, and then the new state."""
    gates, values = GATES[cell.kind], list(inputs)
    is_live = values.pop(-2) > values.pop() if has_lengths else None
    own, recalled, rest = values[:gates], values[gates : 2 * gates], values[2 * gates :]
    output, state = cell.step(own, recalled, rest[:2], rest[2:], is_live)
    return output, *state


@llvm_kernel(
    recurrent,
    unless=lambda *specs, **_: not_float32(*specs[:4], *specs[5:]),
    slower=lambda *specs, **_: _too_short(*specs[:3]),
    cost=layer_cost,
)
def _recurrent(*specs: Any, direction: str, **attrs: Any) -> Prepared:
    data, weight, recurrence, _, lengths, *_ = specs
    if not all(spec.size for spec in specs if spec) or (lengths and lengths.dtype == np.float16):
        raise Unsupported("an array is empty, or the lengths are float16")
    calls = _Calls(cells_of(weight.shape[0], **attrs), direction == "reverse")
    size = 4 * (data.shape[0] + 2) * data.shape[1] * weight.shape[1] + CACHE_LINE

    def bind(*arrays: Any) -> Callable[[], None]:
        *inputs, outputs = arrays
        given, kept = [each if each is None else np.asarray(each) for each in inputs], list[Any]()

        def make(scratch: Array) -> list[tuple[Any, ...]]:
            kept.clear()
            made: list[tuple[Any, ...]] = []
            for count, step in calls.of(given, outputs, scratch):
                columns, cells = zip(*(x.stepping(own, count) for x, own in step), strict=True)
                made += chain(*zip(*columns, strict=True))
                kept.append((step, cells))
            return made

        return NativeCalls([NativeCall(make, llvm().threads, out_of_memory, size)])

    states = [(0, 1, 2)] * (1 + (attrs["cell"] == "LSTM"))
    return Prepared(
        lambda *arrays: bind(*arrays)(),
        implementation=llvm().code_path,
        orders=[_ORDER, *states],
        bind=bind if weight.constant and recurrence.constant else None,
    )


def _too_short(data: Spec, weight: Spec, recurrence: Spec) -> str | None:
    """A step takes NumPy about 50 µs, and compiling takes as long as thousands do."""
    is_long = data.shape[0] >= 32 or math.prod(data.shape[:2]) * recurrence.size >= 1 << 26
    return None if is_long else "the sequence is too short to repay compiling"
