"""Joining each DequantizeLinear with the nodes that read it, so that values stay in 8 bits.

A layer takes the integers and their scales in the place of the floats. A node that only moves
values moves the integers, and the DequantizeLinear then follows it. Any other node gets a copy of
its own just before it, so that the floats exist only inside that node's loop.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.formats.onnx.nodes.integers import Quantized, convolved, floats, is_bytes, product
from opswitch.formats.onnx.nodes.quantized import dequantize, quantize
from opswitch.formats.onnx.nodes.table import rule_of
from opswitch.formats.onnx.reader.body import Operation, Types
from opswitch.storage import Tensor

_MOVING = {"Flatten", "Gather", "MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze"}
# Within these, quantizing a dequantized value on its own scale gives its integer back.
_USUAL_SCALES = 1e-30, 1e30
_SAME = rule_of(lambda x: x)

# From a value's number to its array, if that is the same in every call.
Fixed = Callable[[int | None], Any]


def _gemm(
    a: Tensor | Quantized, b: Quantized, c: Tensor = None, *, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> Tensor:  # fmt: skip
    if transA:
        a = a.transposed() if type(a) is Quantized else floats(a).T
    result = product(a, b.transposed() if transB else b)
    result = result if alpha == 1 else alpha * result
    return result if c is None or not beta else result + (c if beta == 1 else beta * c)


_LAYERS: dict[str, Callable[..., Tensor]] = {"Conv": convolved, "MatMul": product, "Gemm": _gemm}


def _layer(run: Callable[..., Tensor], forms: Sequence[Any], /, *inputs: Any, **attrs: Any) -> Any:
    """The data and the weights each take three inputs. `forms` are their axes and blocks."""
    data, weight = (
        inputs[at] if form is None else Quantized(*inputs[at : at + 3], **form)
        for at, form in zip((0, 3), forms, strict=True)
    )
    return run(data, weight, *inputs[6:], **attrs)


def joined(
    operations: Sequence[Operation], fixed: Fixed, numbers: Iterator[int]
) -> list[Operation]:
    """`numbers` are for new values. What nothing reads any more is left for the caller to drop."""
    joiner = _Joiner(fixed, numbers)
    return [each for operation in operations for each in joiner.in_place_of(operation)]


def _with_inputs(operation: Operation, inputs: Sequence[int | None], **changes: Any) -> Operation:
    reads = [each for each in inputs if each is not None]
    return operation._replace(inputs=inputs, reads=reads, **changes)


def _three_inputs(operation: Operation) -> list[int | None]:
    return [*operation.inputs, None, None][:3]


class _Joiner:
    def __init__(self, fixed: Fixed, numbers: Iterator[int]) -> None:
        self._fixed, self._numbers = fixed, numbers
        # The DequantizeLinear that makes each value.
        self._makers: dict[int | None, Operation] = {}

    def in_place_of(self, operation: Operation) -> list[Operation]:
        made = self._rewritten(operation) if self._makers and operation.is_standard else [operation]
        last = made[-1]
        if (
            last.rule.run is dequantize
            and not last.attrs.get("output_dtype")
            and last.outputs[0] is not None
        ):
            self._makers[last.outputs[0]] = last
        return made

    def _rewritten(self, operation: Operation) -> list[Operation]:
        first, second = map(self._makers.get, _three_inputs(operation)[:2])
        if second and operation.op_type in _LAYERS:
            return [self._as_layer(operation, first, second)]
        if first and (moved := self._moved(operation, first)):
            return moved
        if first and operation.rule.run is quantize and self._undoes(operation, first):
            return [_with_inputs(operation, first.inputs[:1], rule=_SAME, attrs={}, types=None)]
        copies = {
            number: maker._replace(outputs=[next(self._numbers)])
            for number in operation.inputs
            if (maker := self._makers.get(number)) and self._fixed(maker.inputs[0]) is None
        }
        inputs = [copies[x].outputs[0] if x in copies else x for x in operation.inputs]
        has_subgraphs = len(operation.reads) > sum(x is not None for x in operation.inputs)
        return [operation] if has_subgraphs else [*copies.values(), _with_inputs(operation, inputs)]

    def _as_layer(self, layer: Operation, data: Operation | None, weight: Operation) -> Operation:
        own = _three_inputs(data) if data else [layer.inputs[0], None, None]
        inputs = [*own, *_three_inputs(weight), *layer.inputs[2:]]
        forms = [
            x and {k: v for k, v in x.attrs.items() if v or k == "axis"} for x in (data, weight)
        ]
        # The scales have the dtype of the floats.
        variables = [*(("x", "T", "x") if data else "TTT"), "w", "T", "w", "T"]
        return _with_inputs(
            layer,
            inputs,
            rule=rule_of(partial(_layer, _LAYERS[layer.op_type], forms)),
            types=Types(variables, ["T"], frozenset("T")),
        )

    def _moved(self, operation: Operation, maker: Operation) -> list[Operation] | None:
        values, scale, zero = map(self._fixed, _three_inputs(maker))
        typed, attrs = values if zero is None else zero, dict(maker.attrs)
        is_moving = operation.op_type in _MOVING and len(operation.outputs) == 1
        if not is_moving or scale is None or typed is None or not is_bytes(typed):
            return None
        if operation.op_type == "Transpose" and scale.ndim == 1 and "perm" in operation.attrs:
            order = [*operation.attrs["perm"]]
            if (axis := attrs.get("axis", 1) % max(len(order), 1)) not in order:
                return None
            attrs["axis"] = order.index(axis)
        elif not _is_one_usual_scale(scale):
            return None
        moved = next(self._numbers)
        return [
            _with_inputs(operation, [maker.inputs[0], *operation.inputs[1:]], outputs=[moved]),
            _with_inputs(maker, [moved, *maker.inputs[1:]], outputs=operation.outputs, attrs=attrs),
        ]

    def _undoes(self, quantizing: Operation, maker: Operation) -> bool:
        numbers = *_three_inputs(quantizing)[1:], *_three_inputs(maker)[1:]
        scale, zero, *others = arrays = [*map(self._fixed, numbers)]
        if quantizing.attrs.get("precision") or any(each is None for each in arrays):
            return False
        pairs = zip((scale, zero), others, strict=True)
        are_same = all(x.dtype == y.dtype and np.array_equal(x, y) for x, y in pairs)
        return are_same and is_bytes(zero) and _is_one_usual_scale(scale)


def _is_one_usual_scale(scale: Any) -> bool:
    is_single = scale.size == 1 and scale.dtype == np.float32
    return bool(is_single and _USUAL_SCALES[0] < scale.item() < _USUAL_SCALES[1])
