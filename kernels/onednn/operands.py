"""How a call's arrays become a primitive's arguments: as views, as copies, or packed."""

from collections.abc import Callable
from operator import methodcaller
from typing import NamedTuple

import attrs

from opswitch.kernels.onednn.declarations import Arg
from opswitch.kernels.onednn.memory import MemoryDesc, strided
from opswitch.kernels.onednn.primitive import Descriptor, Primitive
from opswitch.runtime.pool import aligned_bytes, recycled_bytes
from opswitch.storage import Array, Order, Spec, layout
from opswitch.storage.constants import derived
from opswitch.storage.magnitude import without_subnormals

OUT = -1

# Below this many elements NumPy changes a layout sooner than a reorder starts its threads.
_REORDER_FROM = 1 << 12
_SAMPLE_SIZE = 256


class Operand(NamedTuple):
    """`convert(arrays[source])` is the C-contiguous array that a primitive takes.

    It is `lasting` if it stays right when reused: a view, or derived from a constant. `desc` is its
    layout, needed only where the primitive's descriptor does not know it.
    """

    source: int
    convert: Callable[[Array], Array]
    lasting: bool = True
    desc: MemoryDesc | None = None


def reorder(source: MemoryDesc, target: MemoryDesc) -> Primitive:
    return Primitive(Descriptor("reorder", source, target), {Arg.SRC: source, Arg.DST: target})


def written(order: Order, source: int = OUT) -> Operand:
    """An output, which the engine allocates in the order that the kernel declares."""
    return Operand(source, methodcaller("transpose", order))


def fixed(array: Array, desc: MemoryDesc | None = None) -> Operand:
    """An array that the kernel holds itself."""
    return Operand(OUT, lambda _: array, desc=desc)


def read(source: int, spec: Spec, order: Order | None = None) -> Operand:
    """An input in `order`, by default C order: a view if it lies that way, else a copy."""
    wanted = order or layout.row_major(spec.ndim)

    def view(array: Array) -> Array:
        return array.transpose(wanted) if array.flags.aligned else array.transpose(wanted).copy()

    if spec.is_contiguous(wanted):
        return Operand(source, view)
    copy = _copier(spec, wanted)
    if spec.constant:
        return Operand(source, lambda array: derived(array, (array.shape, wanted), copy))
    return Operand(source, copy, lasting=False)


def _memory_for(spec: Spec) -> Callable[[int], Array]:
    # What is derived from a constant lasts, and must be freed for good along with it.
    return aligned_bytes if spec.constant else recycled_bytes


def _copier(spec: Spec, order: Order) -> Callable[[Array], Array]:
    if spec.size < _REORDER_FROM or spec.ndim > 6 or not spec.is_contiguous(spec.order):
        return lambda array: layout.copy_in_order(array, order).transpose(order)
    view = read(0, spec, spec.order).convert
    allocate = layout.allocator(spec.shape, spec.dtype, order, _memory_for(spec))
    primitive = reorder(*(strided(spec.shape, each, spec.dtype) for each in (spec.order, order)))

    def copy(array: Array) -> Array:
        result = allocate().transpose(order)
        primitive(view(array), result)
        return result

    return copy


def laid_out(source: int, spec: Spec, order: Order, wanted: MemoryDesc) -> Operand:
    """An input in a layout that a primitive chose: read in `order`, or else copied on each call."""
    if wanted == strided(spec.shape, order, spec.dtype):
        return read(source, spec, order)
    view = read(source, spec, spec.order).convert
    primitive = reorder(strided(spec.shape, spec.order, spec.dtype), wanted)

    def copy(array: Array) -> Array:
        result = recycled_bytes(wanted.nbytes)
        primitive(view(array), result)
        return result

    return Operand(source, copy, lasting=False)


def packed(source: int, spec: Spec, plain: MemoryDesc, order: Order, wanted: MemoryDesc) -> Operand:
    """Weights in the layout that a primitive chose. A constant is packed once.

    `plain` describes the array once it lies in `order`, with the primitive's own dimensions.
    """
    in_order = read(source, attrs.evolve(spec, constant=False), order).convert
    if plain == wanted and not spec.constant:
        return Operand(source, lambda array: _without_subnormals(in_order(array)), lasting=False)
    primitive = reorder(plain, wanted)

    def pack(array: Array) -> Array:
        result = _memory_for(spec)(wanted.nbytes)
        primitive(_without_subnormals(in_order(array), everywhere=spec.constant), result)
        return result

    if not spec.constant:
        return Operand(source, pack, lasting=False)
    return Operand(source, lambda array: derived(array, (plain, wanted), pack))


def _without_subnormals(weights: Array, everywhere: bool = False) -> Array:
    """Weights that are packed on every call are searched only if a sample holds any."""
    sample = weights.reshape(-1)[:: weights.size // _SAMPLE_SIZE | 1]
    is_clean = not everywhere and without_subnormals(sample) is sample
    return weights if is_clean else without_subnormals(weights)
