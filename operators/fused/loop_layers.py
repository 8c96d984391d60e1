"""Products that hand their sums to a fused loop: a layer with its epilogue, and attention.

The loop is whatever followed the product, so no activation, mask or softmax needs a pattern, and
none changes its answer. Its first input is the product, and the operator's last are its others.
"""

from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.keys import value_key
from opswitch.dispatch.operator import definition_of
from opswitch.operators.arrays.dot import batch_dot, dot
from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in
from opswitch.operators.fused.int8 import int8_convolution, int8_fully_connected, ramp
from opswitch.operators.fused.linear import fused_convolution, fused_fully_connected
from opswitch.operators.fused.loop import Loop, Reduce, loop, output_specs
from opswitch.operators.fused.quantized import (
    int8_convolution_sums,
    int8_fully_connected_sums,
    packed_fully_connected,
)
from opswitch.operators.nn.convolution import convolution, deconvolution
from opswitch.operators.nn.fully_connected import fully_connected
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidOption, InvalidType
from opswitch.storage import Spec, Tensor

INT8_LAYERS = frozenset(
    [int8_convolution, int8_fully_connected, int8_convolution_sums, int8_fully_connected_sums]
)
CONVOLUTIONS = frozenset(
    [convolution, deconvolution, fused_convolution, int8_convolution, int8_convolution_sums]
)
LAYERS = (
    CONVOLUTIONS
    | INT8_LAYERS
    | {fully_connected, fused_fully_connected, packed_fully_connected, dot}
)


@attrs.frozen(repr=False)
class Layer:
    """An operator with all its attributes."""

    op: Any
    items: tuple[tuple[str, Any], ...]

    @property
    def attrs(self) -> dict[str, Any]:
        return dict(self.items)

    @property
    def inputs(self) -> int:
        return len(definition_of(self.op).schema.inputs)

    def as_key(self) -> object:
        return self.op, value_key(self.items)

    def __repr__(self) -> str:
        return f"{self.op.name}{self.attrs}"


def _after(program: Loop, product: Spec, others: Sequence[Spec | None]) -> Spec:
    given = [each for each in others if each]
    is_epilogue = not (program.tables() or program.is_sequential)
    if len(program.outputs) != 1 or program.writes or not is_epilogue or len(given) < len(others):
        raise InvalidOption("attribute 'program' must have one output, and no write or gather")
    (result,) = output_specs(product, *given, program=program)
    checks.shape("the program's output", result, product.shape, "like the product")
    return result


_SINGLE = np.float32
_SCALED = Loop(2, [(np.tanh, [0], _SINGLE), (np.multiply, [2, 1], _SINGLE)], [3])
_DENSE = Layer(fully_connected, (("num_hidden", None), ("no_bias", None), ("flatten", False)))


@built_in(Sample((2, 3, 4), (5, 4), (5,), (3, 5), layer=_DENSE, program=_SCALED))
def _layer_loop(*inputs: Tensor, layer: Layer, program: Loop) -> Tensor:
    """A linear layer of the first inputs, and then an element-wise loop."""
    sums = definition_of(layer.op).body(*inputs[: layer.inputs], **layer.attrs)
    return definition_of(loop).body(sums, *inputs[layer.inputs :], program=program)[0]


_BYTES = ramp("uint8", 3, 4), ramp("int8", 5, 4), np.array(9, np.uint8)
_SUMS = Layer(int8_fully_connected_sums, ())
_AS_FLOATS = Loop(2, [(np.multiply, [0, 1], np.float64)], [2])


@built_in(Sample(*_BYTES, (5,), layer=_SUMS, program=_AS_FLOATS))
def _int8_layer_loop(*inputs: Tensor, layer: Layer, program: Loop) -> Tensor:
    """`_layer_loop` for a layer that multiplies in 8 bits."""
    return definition_of(_layer_loop).body(*inputs, layer=layer, program=program)


layer_loop, int8_layer_loop = _layer_loop, _int8_layer_loop


@int8_layer_loop.infer_shape
@layer_loop.infer_shape
def _layer_shape(*specs: Spec, layer: Layer, program: Loop) -> Spec:
    rule = definition_of(layer.op).shape_rule
    if rule is None or len(specs) < layer.inputs or not all(specs[:2]) or program.axes:
        raise InvalidType(f"it takes the inputs of {layer}, and those of an element-wise loop")
    return _after(program, rule(*specs[: layer.inputs], **layer.attrs), specs[layer.inputs :])


_SOFTMAX = [
    *((np.add, [0, 1], _SINGLE), (Reduce(np.maximum), [2], _SINGLE)),
    *((np.subtract, [2, 3], _SINGLE), (np.exp, [4], _SINGLE)),
    *((Reduce(np.add), [5], _SINGLE), (np.divide, [5, 6], _SINGLE)),
]


@built_in(Sample((2, 3, 4), (2, 4, 5), (2, 5, 2), (5,), program=Loop(2, _SOFTMAX, [7], axes=[2])))
def _attention(
    queries: Tensor, keys: Tensor, values: Tensor, *others: Tensor, program: Loop
) -> Tensor:
    """`program(queries @ keys, *others) @ values`. The loop may reduce along the last axis."""
    product = definition_of(batch_dot).body
    (weights,) = definition_of(loop).body(product(queries, keys), *others, program=program)
    return product(weights, values)


attention = _attention


@attention.infer_shape
def _attention_shape(queries: Spec, keys: Spec, values: Spec, *others: Spec, program: Loop) -> Spec:
    if program.axes not in ((), (queries.ndim - 1,)):
        raise InvalidOption(
            f"attribute 'program' may reduce only the last axis, not {program.axes}"
        )
    checks.real(queries=queries, keys=keys, values=values)
    checks.rank("queries", queries, 2)
    *batch, count, depth = queries.shape
    checks.shape("keys", keys, (*batch, depth, *keys.shape[-1:]), "for these queries")
    checks.shape("values", values, (*batch, *keys.shape[-1:], *values.shape[-1:]), "for these keys")
    scores = Spec((*batch, count, keys.shape[-1]), np.promote_types(queries.dtype, keys.dtype))
    dtype = np.promote_types(_after(program, scores, others).dtype, values.dtype)
    return Spec((*batch, count, values.shape[-1]), dtype)


def carried_values(program: Loop) -> list[int] | None:
    """For each pass over the scores, the value that can take their place for the later passes.

    The last is the output. None if some pass would have to leave two, or one that is no float32.
    """
    before, (output,), from_scores = program.passes_before(), program.outputs, {0}
    for number, (function, operands, _) in program.numbered():
        if not isinstance(function, Reduce) and from_scores.intersection(operands):
            from_scores.add(number)
    reductions = [n for n, each in program.numbered() if isinstance(each.function, Reduce)]
    carried = [0]
    for done in range(1, before[output] + 1):
        ended = [n for n in reductions if before[n] <= done]
        computed = from_scores.intersection(program.needed(ended)) | {0}
        later = [output, *(n for n in reductions if before[n] > done)]
        carried += computed.intersection(program.needed(later, {*computed, *ended}))
        if len(carried) != done + 1 or carried[-1] < carried[-2]:
            return None
    kept = [*carried[1:], output]
    is_single = all(n < program.inputs or program.instruction(n).dtype == _SINGLE for n in kept)
    return kept if is_single and output in from_scores else None
