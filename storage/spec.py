"""`Spec`: an array described without its data."""

import math
import mmap
import sys
from collections.abc import Callable, Iterable, Sequence
from operator import index
from typing import Any, SupportsIndex

import attrs
import numpy as np
from numpy.typing import DTypeLike

from opswitch.runtime.errors import InvalidOption, InvalidType, InvalidValue, LimitError
from opswitch.runtime.memory import available_memory, format_bytes
from opswitch.storage import layout
from opswitch.storage.kinds import CSR, DENSE, Device, StorageType, one_device
from opswitch.storage.layout import Array, Order, Shape
from opswitch.storage.lengths import Fix, Length, example, lengths_in, replaced

MAX_RANK = 32
MAX_LENGTH = 2**63 - 1
# Linux's MAP_NORESERVE, which Python names only from 3.13.
_NO_RESERVE = 0x4000
_FREE = frozenset([Length, str])


def _integers(name: str, values: Iterable[SupportsIndex]) -> tuple[int, ...]:
    try:
        return tuple(map(index, values))
    except TypeError:
        raise InvalidOption(f"{name} must be a sequence of integers, got {values!r}") from None


def checked_shape(shape: Iterable[SupportsIndex]) -> Shape:
    given: Any = shape
    if type(shape) in (tuple, list) and not _FREE.isdisjoint(map(type, given)):
        numbers = checked_shape([1 if type(x) is str and x else example(x) for x in given])
        return tuple([x if type(x) in _FREE else n for x, n in zip(given, numbers, strict=True)])
    lengths = _integers("shape", shape)
    if min(lengths, default=0) < 0:
        raise InvalidValue(f"shape must have no negative length, got {lengths}")
    if len(lengths) > MAX_RANK:
        raise LimitError(f"shape has {len(lengths)} axes; the limit is {MAX_RANK}")
    if max(lengths, default=0) > MAX_LENGTH:
        raise LimitError(f"shape {lengths} has an axis past the limit of 2**63 - 1")
    return lengths


def numeric_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    """The dtype in the machine's byte order, if it is one of numbers."""
    try:
        found = np.dtype(dtype)
    except (TypeError, ValueError):
        raise InvalidType(f"dtype must be a NumPy dtype such as 'float32', got {dtype!r}") from None
    if found.kind not in "biufc":
        raise InvalidType(f"dtype must be boolean, integer, float or complex, got {found}")
    return found if found.isnative else found.newbyteorder("=")


def plain_array(value: Any) -> Array:
    """`numpy.asarray`, but it refuses an array with a mask or units, which that would drop."""
    if type(value) is np.ndarray:
        return value
    require_no_units(value)
    array = np.asanyarray(value)
    if type(array) is not np.ndarray:
        require_no_units(array)
        if hasattr(array, "mask"):
            raise InvalidType("a masked array would lose its mask; pass `array.filled(...)`")
    return np.asarray(array)


def require_no_units(value: Any) -> None:
    """astropy calls them `unit`, and pint, unyt and quantities call them `units`."""
    if isinstance(value, list | tuple):
        for item in value:
            if type(item) not in (int, float, bool):
                require_no_units(item)
    for name in ("unit", "units"):
        # A table offers its columns as attributes too, and those are no units.
        is_declared = hasattr(type(value), name) or name in getattr(value, "__dict__", ())
        if is_declared and (units := getattr(value, name)) is not None:
            raise InvalidType(
                f"a {type(value).__name__} would lose its units ({units}); convert the inputs to "
                "the same units and strip those, as with `.to_value(unit)` or `.m_as(unit)`"
            )
    if hasattr(type(value), "dims") and hasattr(type(value), "data"):
        require_no_units(value.data)  # xarray's arrays may hold a quantity.


@attrs.frozen(init=False, repr=False)
class Spec:
    """The shape, dtype, storage type and device of an array, without its data.

    `strides` are in bytes, as in NumPy, and default to C order. `constant` says that the array
    comes from `opswitch.constant`. For `save_onnx`, a string in `shape` names a free length.
    `many_values` says that a CSR array stores enough to repay a generated kernel.
    """

    shape: Shape
    dtype: np.dtype[Any]
    stype: StorageType
    device: Device
    _strides: tuple[int, ...] | None
    constant: bool
    many_values: bool = attrs.field(eq=False)

    def __init__(
        self,
        shape: Iterable[SupportsIndex | str],
        dtype: DTypeLike,
        stype: StorageType | str = StorageType.DEFAULT,
        device: Device = Device.CPU,
        strides: Iterable[SupportsIndex] | None = None,
        constant: bool = False,
        many_values: bool = False,
    ) -> None:
        lengths = checked_shape(shape)  # type: ignore[arg-type]
        element, storage = numeric_dtype(dtype), StorageType(stype)
        if (storage is not DENSE and not lengths) or (storage is CSR and len(lengths) != 2):
            wanted = "2 axes" if storage is CSR else "at least 1 axis"
            raise InvalidValue(f"a {storage} array must have {wanted}, got shape {lengths}")
        if storage is CSR and element == np.float16:
            raise InvalidType("SciPy has no float16 CSR arrays; use float32 or float64")
        steps: Any = tuple(strides) if type(strides) is list else strides
        if not (steps is None or (type(steps) is tuple and Length in map(type, steps))):
            steps = _integers("strides", steps)
        if steps is not None:
            if len(steps) != len(lengths):
                raise InvalidValue(f"strides must have one entry per axis of {lengths}: {steps}")
            if layout.has_order(lengths, steps, element.itemsize, layout.row_major(len(lengths))):
                steps = None
        hints = bool(constant), bool(many_values)
        self.__attrs_init__(lengths, element, storage, one_device(device), steps, *hints)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the array in dense form."""
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> tuple[int, ...]:
        in_c_order = layout.row_major(self.ndim)
        return self._strides or layout.strides_of(self.shape, in_c_order, self.dtype.itemsize)

    @property
    def order(self) -> Order:
        """The axes from outermost to innermost in memory."""
        return layout.nearest_order(self.shape, self.strides, self.dtype.itemsize)

    def is_contiguous(self, order: Order | None = None) -> bool:
        """Whether the elements fill one block of memory, in C order or in the one given."""
        if order is None:
            return self._strides is None
        return layout.has_order(self.shape, self.strides, self.dtype.itemsize, order)

    def with_lengths(self, convert: Callable[[Length], Any]) -> "Spec":
        if Length not in map(type, (*self.shape, *(self._strides or ()))):
            return self
        shape, strides = replaced(convert, (self.shape, self._strides))
        return Spec(shape, self.dtype, self.stype, self.device, strides, self.constant)

    def __str__(self) -> str:
        storage = "" if self.stype is DENSE else f"{self.stype} "
        device = "" if self.device is Device.CPU else f" on {self.device.name}"
        return f"{storage}{self.dtype}{list(self.shape)}{device}"

    def __repr__(self) -> str:
        parts = [f"{self.shape}", f"{str(self.dtype)!r}"]
        parts += [f"stype={self.stype.value!r}"] * (self.stype is not DENSE)
        parts += [f"device={self.device}"] * (self.device is not Device.CPU)
        parts += [f"strides={self._strides}"] * (self._strides is not None)
        parts += ["constant=True"] * self.constant
        return f"Spec({', '.join(parts)})"


def spec_in_order(spec: Spec, order: Order) -> Spec:
    """A dense array like `spec` that fills one block in `order`."""
    strides = layout.strides_of(spec.shape, order, spec.dtype.itemsize)
    return Spec(spec.shape, spec.dtype, strides=strides)


def zeros_like_spec(spec: Spec) -> Array:
    """Zeros with exactly these strides. Pages that are never touched take no memory."""
    if not spec.size:
        return np.zeros(spec.shape, spec.dtype)
    reaches = [(length - 1) * step for length, step in zip(spec.shape, spec.strides, strict=True)]
    start = -sum(reach for reach in reaches if reach < 0)
    size = sum(map(abs, reaches)) + spec.dtype.itemsize
    # A view of a mapped file may reach further than the system would promise memory for.
    is_huge = size > 1 << 30 and sys.platform == "linux"
    memory: Any = (
        mmap.mmap(-1, size, mmap.MAP_PRIVATE | _NO_RESERVE) if is_huge else np.zeros(size, "u1")
    )
    return np.ndarray(spec.shape, spec.dtype, memory, start, spec.strides)


def has_layout(array: Array, spec: Spec) -> bool:
    """Whether its elements lie as `spec` says. Along an axis of length 1, any stride will do."""
    if (array.shape, array.dtype) != (spec.shape, spec.dtype):
        return False
    steps = zip(array.shape, array.strides, spec.strides, strict=True)
    return not array.size or all(length == 1 or got == wanted for length, got, wanted in steps)


def require_numbers(spec: Spec) -> Spec:
    if str in map(type, spec.shape):
        raise InvalidOption(f"only save_onnx takes a name for a length; give numbers, got {spec}")
    return spec


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Unlike NumPy's, this takes free lengths, and shapes far too large for a dense array."""
    result: list[int] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for axis, length in enumerate(shape, len(result) - len(shape)):
            if type(result[axis]) is int and result[axis] == 1:
                result[axis] = length
            elif length != result[axis] and length != 1:
                if result[axis] != 1:
                    listed = " and ".join(map(str, shapes))
                    raise InvalidValue(f"the shapes {listed} do not broadcast together")
                result[axis] = length
    return tuple(result)


def guessed(find: Callable[[Fix], Sequence[Spec]], inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    """The results of a call, which `find` can only learn by running it on real lengths.

    A length with the value of an input's free length or size, or of a multiple, is taken to be
    that. A guard checks.
    """
    found = tuple(find(example))
    known = {x.value: x for x in lengths_in([*(spec.size for spec in inputs), *inputs])}
    if not known:
        return found
    fixed = {length for spec in inputs for length in spec.shape if type(length) is int}

    def free(length: int) -> Any:
        factors = [value for value in known if length * value and not length % value]
        if not factors or (length not in known and length in fixed):
            return length
        return length // max(factors) * known[max(factors)]  # type: ignore[operator]

    specs = tuple(Spec([*map(free, each.shape)], each.dtype, each.stype) for each in found)

    def holds(fix: Fix) -> bool:
        try:
            return bool(tuple(find(fix)) == fix(specs))
        except Exception:
            return False

    next(iter(known.values())).shapes.guard(holds, holds, "guess")
    return specs


def require_memory(spec: Spec) -> None:
    if example(spec.nbytes) > available_memory():
        raise LimitError(
            f"a dense {spec.dtype} array of shape {spec.shape} takes {format_bytes(spec.nbytes)}; "
            f"the limit is the {format_bytes(available_memory())} that this process can use"
        )
