"""Generated kernels for the linear layers, each with its bias, sum, activation and epilogue."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.kernels.llvm.jit.registration import layer_cost, llvm_kernel, of_launches
from opswitch.kernels.llvm.loops.kernel import why_not
from opswitch.kernels.llvm.matmul import winograd
from opswitch.kernels.llvm.matmul.epilogues import Operand, whole_epilogue
from opswitch.kernels.llvm.matmul.parts import (
    PARTS,
    Part,
    parts_of,
    takes_winograd,
    weights_are_narrow,
)
from opswitch.kernels.llvm.matmul.tiling import Product, arrange_layer, has_vnni, packed
from opswitch.operators.define.checks import not_float32
from opswitch.operators.fused.linear import fused_convolution
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_layers import (
    CONVOLUTIONS,
    INT8_LAYERS,
    Layer,
    int8_layer_loop,
    layer_loop,
)
from opswitch.operators.fused.quantized import packed_fully_connected
from opswitch.operators.nn.convolution import (
    convolution,
)
from opswitch.registry.costs import Cost, Work
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Order, Spec
from opswitch.storage.constants import derived, handle_of, is_constant
from opswitch.storage.layout import channels_last, row_major
from opswitch.storage.spec import spec_in_order

_MOST_TERMS = 1 << 19
_MOST_ZEROS = 1 << 28


@lru_cache(maxsize=32)
def _zeros(bits: int) -> Array:
    return np.zeros(1 << bits, np.uint8)


def _reads_padding(product: Product) -> bool:
    for at, length in enumerate(product.image, 1):
        reach = sum(
            (n - 1) * move[at] for n, move in zip(product.shape, product.moves, strict=True)
        )
        if not all(0 <= tap[at] < length - reach for tap in product.taps):
            return True
    return False


def _in_region(spec: Spec, region: Sequence[slice]) -> tuple[Spec, tuple[Any, ...]]:
    """An array's part for a region of the result, and its index. It may be broadcast."""
    shape, strides, index = list(spec.shape), list(spec.strides), []
    for axis in range(-min(len(region), spec.ndim), 0):
        index.append(slice(None) if shape[axis] == 1 else region[axis])
        shape[axis] = len(range(shape[axis])[index[-1]])
        strides[axis] *= index[-1].step or 1
    is_whole = tuple(shape) == spec.shape
    return (spec, ()) if is_whole else (Spec(shape, spec.dtype, strides=strides), (..., *index))


def _panels(part: Part, key: tuple[Any, ...], weight: Array, *others: Array | None) -> Array:
    """Packed once if they are all constants."""

    def pack(_: Array) -> Array:
        return packed(part.matrix(weight, *others), part.product.tile)

    is_lasting = all(each is None or is_constant(each) for each in others)
    return derived(weight, (*key, *map(handle_of, others)), pack) if is_lasting else pack(weight)


def prepare(
    *specs: Any, layer: Layer, program: Loop, side: int | None = None, is_narrow: bool = False
) -> Prepared:
    """With the `side` of a patch, a convolution is Winograd's."""
    data, weight = specs[:2]
    rule: Any = definition_of(layer.op).shape_rule
    shape = rule(*specs[: layer.inputs], **layer.attrs).shape
    if not (math.prod(shape) and data.size):
        raise Unsupported("an array is empty")
    if weight.size > _MOST_TERMS * shape[1 if layer.op in CONVOLUTIONS else -1]:
        raise Unsupported(f"its sums drift past {_MOST_TERMS} terms")
    parts = parts_of(layer, specs, shape, side, is_narrow)
    first, ndim = parts[0].product, len(shape)
    axis, is_float = first.axis, data.dtype.kind == "f"
    epilogue, operands = whole_epilogue(layer, specs, first, program)
    loop_specs = [Spec(shape, "f4" if is_float else "i4"), *(each.spec for each in operands)]
    if reason := why_not(*loop_specs, program=epilogue):
        raise Unsupported(reason)
    order: Order = channels_last(ndim) if axis == 1 else row_major(ndim)
    result = spec_in_order(Spec(shape, epilogue.dtypes(loop_specs)[epilogue.outputs[0]]), order)
    same = [x.source for x in operands if type(x.source) is int and specs[x.source] == result]
    operands.append(Operand(-1, result))
    is_padded = any(_reads_padding(part.product) for part in parts)
    reach = max(data.shape[1] * first.step, 4) if is_padded else 4
    if is_padded and not (first.step > 0 and reach < _MOST_ZEROS):
        raise Unsupported("the channels of a padded image must lie near each other, in order")
    zeros = _zeros(reach.bit_length())

    def launch(part: Part) -> tuple[Launch, Callable[[Sequence[Array]], list[Array]]]:
        own, indices = zip(*(_in_region(each.spec, part.region) for each in operands), strict=True)
        kind, product = (PARTS[layer.op], layer.attrs.get("transpose_b"), side), part.product
        key = *kind, product.tile, product.blocks, product.depth, part.taps

        def arrays(given: Sequence[Array]) -> list[Array]:
            others: list[Any] = [each.among(given) for each in operands]
            views = [x[index] if index else x for x, index in zip(others, indices, strict=True)]
            return [given[0], *views, _panels(part, key, *given[1 : 1 + part.inputs]), zeros]

        return Launch(arrange_layer(part.product, epilogue, own)), arrays

    prepared = of_launches(
        [*specs, result],
        [*map(launch, parts)],
        lasting=all(each.constant for each in specs[1 : 1 + parts[0].inputs] if each),
        overwrites=same[0] if same else None,
        # It multiplies the padding's zeros by the weights, and 0 * inf is NaN.
        needs_moderate=(1,) if is_padded and is_float else (),
    )
    if not is_float:
        # The epilogue would store as an integer what the operator refuses.
        floats = [at for at, x in enumerate(specs[: layer.inputs]) if x and x.dtype.kind == "f"]
        name = _winograd_name(2) if first.tile.form == "pairs" else prepared.implementation
        if first.tile.form == "widened":
            again = partial(prepare, *specs, layer=layer, program=program, is_narrow=True)
            prepared = _narrow_if_exact(prepared, again())
        return attrs.evolve(prepared, implementation=name, needs_moderate=tuple(floats))
    if side:
        # A NaN would spread over its whole patch.
        name, tolerates = _winograd_name(side), winograd.stays_finite
        return attrs.evolve(
            prepared, implementation=name, needs_moderate=(0, 1), tolerates=tolerates
        )

    def candidates() -> dict[str, Callable[[], Prepared]]:
        again = partial(prepare, *specs, layer=layer, program=program)
        is_fit = layer.op in (convolution, fused_convolution) and weight.constant
        sides = winograd.POINTS if is_fit and takes_winograd(data, weight, **layer.attrs) else ()
        return {_winograd_name(each): partial(again, side=each) for each in sides}

    return attrs.evolve(prepared, candidates=candidates)


def _narrow_if_exact(widened: Prepared, narrow: Prepared) -> Prepared:
    """The narrow tile is a third faster, and only the weights can tell whether it is exact."""

    def chosen(weight: Array) -> Any:
        return narrow if derived(weight, "narrow", weights_are_narrow) else widened

    return attrs.evolve(
        widened,
        run=lambda *arrays: chosen(arrays[1]).run(*arrays),
        launches=widened.launches and (lambda *arrays: chosen(arrays[1]).launches(*arrays)),
    )


def _winograd_name(side: int) -> str:
    return f"winograd_{side}x{side}"


def _unfit_dtypes(op: Operator[..., Any], /, *specs: Any, **_: Any) -> str | None:
    if op in INT8_LAYERS:
        return None
    return not_float32(*specs[: 1 if op is packed_fully_connected else None])


def _not_generated(*specs: Spec | None, layer: Layer, **_: Any) -> str | None:
    if layer.op not in PARTS:
        return f"has no {layer.op.name}"
    return _unfit_dtypes(layer.op, *specs[: layer.inputs])


def _alone(op: Operator[..., Any], /, *specs: Any, **given: Any) -> Prepared:
    return prepare(*specs, layer=Layer(op, tuple(given.items())), program=Loop(1, (), [0]))


def _int8_cost(work: Work) -> Cost:
    return layer_cost(work, speed=3.5 if has_vnni() else 2)


for _op in (layer_loop, int8_layer_loop):
    llvm_kernel(_op, unless=_not_generated, slower=None, cost=None)(prepare)
for _op in PARTS:
    _cost = _int8_cost if _op in INT8_LAYERS else layer_cost
    llvm_kernel(_op, unless=partial(_unfit_dtypes, _op), cost=_cost)(partial(_alone, _op))
