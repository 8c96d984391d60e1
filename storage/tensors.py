"""Turning whatever a caller passes into a validated array, and describing it."""

import sys
from typing import Any, TypeAlias

import numpy as np

from opswitch.runtime import sparse
from opswitch.runtime.errors import InvalidType
from opswitch.storage.constants import is_constant
from opswitch.storage.csr import canonical_csr, has_many_values
from opswitch.storage.kinds import CSR, DENSE, ROW_SPARSE, Device, StorageType
from opswitch.storage.layout import Array
from opswitch.storage.row_sparse import RowSparse, canonical_row_sparse
from opswitch.storage.spec import Spec, numeric_dtype, plain_array, require_no_units

# Dense, CSR, row-sparse, another library's array or a traced value: no static type covers these.
Tensor: TypeAlias = Any

# DLPack's device types for ordinary memory and for host memory pinned by CUDA or ROCm.
_HOST_DEVICES = (1, 3, 11)


def device_of(array: Tensor) -> Device:
    report = getattr(array, "__dlpack_device__", None)
    return Device.CPU if report is None or report()[0] in _HOST_DEVICES else Device.GPU


def stype(array: Tensor) -> StorageType:
    """The storage type of an array or a `Spec`. Every SciPy sparse format counts as CSR."""
    if isinstance(array, RowSparse):
        return ROW_SPARSE
    if sparse.issparse(array):
        return CSR
    described = getattr(array, "stype", DENSE)
    return described if isinstance(described, StorageType) else DENSE


def as_tensor(value: object) -> Tensor:
    """A plain ndarray, a canonical sparse array, or an untouched array on another device."""
    if type(value) is np.ndarray and value.dtype.isnative and value.dtype.kind in "fiub":
        return value
    if isinstance(value, RowSparse):
        return canonical_row_sparse(value)
    if sparse.issparse(value):
        return canonical_csr(value)
    if device_of(value) is not Device.CPU:
        if not (hasattr(value, "shape") and hasattr(value, "dtype")):
            raise InvalidType(f"a {type(value).__name__} on a GPU must have a shape and a dtype")
        return value
    array = host_view(value)
    return array.astype(numeric_dtype(array.dtype), copy=False)


def is_dense_array(value: object) -> bool:
    """Whether this is a dense array of any library. From NumPy 2.6, scalars offer DLPack too."""
    return hasattr(value, "__dlpack__") and not isinstance(value, np.generic)


def is_lazy_view(value: Any) -> bool:
    """Whether this is a PyTorch tensor whose memory holds the negative or conjugate of it."""
    return hasattr(value, "resolve_neg") and (value.is_neg() or value.is_conj())


def mark_written(value: Any) -> None:
    """Tell PyTorch of a write into its tensor, so that autograd refuses a stale saved value."""
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        torch.autograd.graph.increment_version(value)


def host_view(value: Any) -> Array:
    """`value` as a plain ndarray, sharing its memory if that holds its values."""
    if value is None or isinstance(value, Spec | str | bytes | dict):
        raise InvalidType(f"expected an array of numbers, got {type(value).__name__}")
    if isinstance(value, list | tuple) and any(getattr(item, "ndim", 0) for item in value):
        # NumPy would stack them, which is seldom what `concat([a, b])` means.
        raise InvalidType("expected an array, got a list of arrays; unpack it with * or stack it")
    try:
        if not is_dense_array(value) or isinstance(value, np.ndarray):
            return plain_array(value)
        require_no_units(value)
        if getattr(value, "requires_grad", False):
            raise InvalidType(
                "this tensor requires a gradient, which would be lost. Call the operator through "
                "osw.to_torch, or pass tensor.detach()"
            )
        if is_lazy_view(value):
            value = value.resolve_conj().resolve_neg()
        view = np.from_dlpack(value)
    except InvalidType:
        raise
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise InvalidType(f"this {type(value).__name__} is not a usable array: {error}") from None
    # Before NumPy 2.2.5, and from an older PyTorch, DLPack gives only read-only views.
    return view if view.flags.writeable or not hasattr(value, "resolve_neg") else value.numpy()


def spec_of(tensor: Tensor) -> Spec:
    """Describe a result of `as_tensor`."""
    if type(tensor) is np.ndarray:
        return Spec(
            tensor.shape, tensor.dtype, strides=tensor.strides, constant=is_constant(tensor)
        )
    if isinstance(tensor, Spec):
        return tensor
    if isinstance(tensor, RowSparse) or sparse.is_csr_array(tensor):
        return Spec(tensor.shape, tensor.dtype, stype(tensor), many_values=has_many_values(tensor))
    dtype = tensor.dtype
    if type(dtype).__module__ == "torch":
        dtype = str(dtype).removeprefix("torch.")
    return Spec(tensor.shape, dtype, device=device_of(tensor))


def buffers(tensor: Tensor) -> tuple[Array, ...]:
    """The ndarrays that hold a tensor, values first. There are none on another device."""
    if isinstance(tensor, np.ndarray):
        return (tensor,)
    if isinstance(tensor, RowSparse):
        return tensor.values, tensor.indices
    if stype(tensor) is CSR:
        return tensor.data, tensor.indices, tensor.indptr
    return ()


def may_overlap(first: Tensor, second: Tensor) -> bool:
    return any(np.may_share_memory(a, b) for a in buffers(first) for b in buffers(second))
