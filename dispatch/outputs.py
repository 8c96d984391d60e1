"""`out=` and `req=`: checking the caller's arrays, and delivering results into them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from opswitch.dispatch.plan import UNWANTED
from opswitch.registry.records import Definition
from opswitch.runtime import sparse
from opswitch.runtime.errors import DeviceError, InvalidOption, InvalidType, InvalidValue
from opswitch.storage import DENSE, Array, Device, Spec
from opswitch.storage.casts import add_into, cast, map_buffers
from opswitch.storage.row_sparse import RowSparse, sum_repeated_rows, trusted_row_sparse
from opswitch.storage.tensors import (
    Tensor,
    as_tensor,
    buffers,
    device_of,
    host_view,
    is_dense_array,
    is_lazy_view,
    may_overlap,
    stype,
)

REQUESTS = ("write", "add", "null")


class Destination(NamedTuple):
    """Where one output goes. `given` is the caller's object, and `array` our view of it."""

    given: Any
    array: Tensor
    req: str

    def check(self, result: Spec) -> None:
        array = self.array
        if array is None:
            return
        if array.shape != result.shape:
            raise InvalidValue(f"'out' must have shape {result.shape}, got {array.shape}")
        if array.dtype != result.dtype and array.dtype.newbyteorder() != result.dtype:
            raise InvalidType(f"'out' must have dtype {result.dtype}, got {array.dtype}")
        if stype(array) not in (DENSE, result.stype):
            wanted = " or ".join(dict.fromkeys((DENSE, result.stype)))
            raise InvalidType(f"'out' must have storage type {wanted}, got {stype(array)}")

    def target(self, inputs: Sequence[Tensor]) -> Array | None:
        """The array that a kernel may write directly, if there is one."""
        if self.req == "null":
            return UNWANTED  # type: ignore[no-any-return]
        array = self.array
        if self.req != "write" or type(array) is not np.ndarray:
            return None
        return None if any(may_overlap(array, tensor) for tensor in inputs) else array

    def deliver(self, result: Tensor) -> Tensor:
        array = self.array
        if self.req == "null" or (result is array and self.req == "write"):
            return self.given
        if array is None:
            return result
        if stype(array) is not DENSE:
            _assign(array, _sparse_sum(as_tensor(array), result) if self.req == "add" else result)
        elif self.req == "add":
            add_into(array, result)
        elif stype(result) is DENSE:
            np.copyto(array, result)
        elif may_overlap(array, result):
            np.copyto(array, cast(result, DENSE))
        else:
            array[...] = 0
            add_into(array, result)
        return self.given


def per_output(op: Definition, out: Any, req: Any, count: int) -> list[tuple[Any, str]]:
    """`out` and `req` as one checked pair for each output."""
    if out is None:
        outs = [None] * count
    elif count == 0:
        raise InvalidType("'out' must be left out: the operator has no output")
    elif not op.returns_tuple:
        outs = [out]
    elif isinstance(out, tuple | list) and len(out) == count:
        outs = list(out)
    else:
        raise InvalidOption(f"'out' must be a tuple of {count} arrays, one for each output")
    several = op.returns_tuple and isinstance(req, tuple | list)
    reqs = list(req) if several else [req] * max(count, 1)
    if not all(isinstance(each, str) and each in REQUESTS for each in reqs):
        raise InvalidOption(f"'req' must be 'write', 'add' or 'null', got {req!r}")
    if several and len(reqs) != count:
        raise InvalidOption(f"'req' must have {count} entries, one for each output, got {req!r}")
    pairs = list(zip(outs, reqs, strict=False))
    if any(array is None and each == "add" for array, each in pairs):
        raise InvalidValue("req='add' needs an array in 'out' to add to")
    return pairs


def destinations(op: Definition, out: Any, req: Any, count: int) -> list[Destination]:
    found = [
        Destination(given, None if given is None else writable(given, "'out'"), each)
        for given, each in per_output(op, out, req, count)
    ]
    written = [
        each.array for each in found if type(each.array) is np.ndarray and each.req != "null"
    ]
    for position, array in enumerate(written):
        if any(np.shares_memory(array, earlier) for earlier in written[:position]):
            raise InvalidValue("the arrays in 'out' overlap; each output needs its own memory")
    return found


def writable(given: Any, name: str) -> Tensor:
    """A view of an array that the call may change, or an error that says why it may not."""
    if device_of(given) is not Device.CPU:
        raise DeviceError(f"{name} must be on the CPU: nothing is copied silently")
    if isinstance(given, RowSparse) or (sparse.issparse(given) and given.format == "csr"):
        array: Tensor = given
        as_tensor(array)
    elif is_dense_array(given):
        if is_lazy_view(given):
            raise InvalidValue(f"{name} is a negated or conjugated view; pass an ordinary tensor")
        array = host_view(given)
    else:
        raise InvalidType(
            f"{name} must be an ndarray, a csr_array or a RowSparse, got {type(given).__name__}"
        )
    values = buffers(array)[0]
    if not values.flags.writeable:
        raise InvalidValue(f"{name} is read-only; pass a writable array")
    if values.size and any(
        n > 1 and not s for n, s in zip(values.shape, values.strides, strict=True)
    ):
        raise InvalidValue(f"{name} is a broadcast view; pass an array with distinct elements")
    return array


def _sparse_sum(first: Tensor, second: Tensor) -> Tensor:
    if not isinstance(first, RowSparse):
        return first + second
    values, indices = map(np.concatenate, zip(buffers(first), buffers(second), strict=True))
    return trusted_row_sparse(*sum_repeated_rows(values, indices), first.shape)


def _assign(array: Tensor, result: Tensor) -> None:
    result = map_buffers(result, np.copy)
    if isinstance(array, RowSparse):
        array.values, array.indices = buffers(result)
    else:
        array.data, array.indices, array.indptr = buffers(result)
        array.has_canonical_format = True
