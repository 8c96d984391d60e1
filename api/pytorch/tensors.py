"""PyTorch's tensors as arrays and as Specs, and results as tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from opswitch.runtime import sparse
from opswitch.runtime.errors import InvalidType
from opswitch.storage import CSR, Tensor
from opswitch.storage.casts import to_dense
from opswitch.storage.tensors import stype

_NAMES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64"
TORCH_DTYPES = {np.dtype(name): getattr(torch, name) for name in _NAMES.split()}
_NUMPY_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
# Inductor's kernels assume this of every result.
_ALIGNMENT = 16


def dtype_of(dtype: torch.dtype) -> np.dtype[Any]:
    if dtype not in _NUMPY_DTYPES:
        raise InvalidType(f"there are no kernels for {dtype}; convert it first, as with .float()")
    return _NUMPY_DTYPES[dtype]


def require_no_tangent(tensor: torch.Tensor) -> None:
    """PyTorch would pass the tensor on, and take the result's tangent for zero."""
    if forward_ad.unpack_dual(tensor).tangent is not None:
        raise InvalidType("there are no forward-mode tangents; use backward() or autograd.grad")


def array_of(tensor: torch.Tensor, is_written: bool = False) -> Tensor:
    """It shares the tensor's memory. A tensor on another device is left for a kernel of that."""
    dtype_of(tensor.dtype)
    if not tensor.is_cpu:
        return tensor
    if tensor.layout is torch.strided:
        array = tensor.numpy(force=True)
        if not is_written:
            array.flags.writeable = False
        return array
    if tensor.layout is not torch.sparse_csr or tensor.ndim != 2 or tensor.dense_dim():
        raise InvalidType(
            f"a sparse tensor must be a CSR matrix, as from .to_sparse_csr(), got {tensor.layout} "
            f"with the shape {tuple(tensor.shape)}"
        )
    parts = tensor.values(), tensor.col_indices(), tensor.crow_indices()
    return sparse.csr_array(tuple(array_of(x, is_written) for x in parts), tuple(tensor.shape))


def memory_format(ndim: int, inputs: Sequence[torch.Tensor]) -> torch.memory_format:
    """A graph plans with a result's strides before any kernel is chosen, so they follow a rule."""
    if ndim in _CHANNELS_LAST and (first := inputs[0]).layout is torch.strided:
        is_last = first.ndim == ndim and first.is_contiguous(memory_format=_CHANNELS_LAST[ndim])
        if is_last and not first.is_contiguous():
            return _CHANNELS_LAST[ndim]
    return torch.contiguous_format


def as_tensors(results: Sequence[Any], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each has memory of its own. A view of an input is read-only, and is copied for that."""
    tensors, taken = [], list[Any]()
    for result in results:
        if isinstance(result, torch.Tensor):
            if result.is_cpu:
                raise InvalidType(
                    "the function computes with a tensor from outside, whose gradient would be "
                    "lost; pass it as an argument"
                )
            tensors.append(result)
        elif type(result) is not np.ndarray and stype(result) is CSR:
            result = sparse.csr_array(result)
            parts = result.indptr.astype(np.int64), result.indices.astype(np.int64), result.data
            tensors.append(
                torch.sparse_csr_tensor(
                    *as_tensors(parts, inputs), size=result.shape, check_invariants=False
                )
            )
        else:
            array = result if type(result) is np.ndarray else np.asarray(to_dense(result))
            is_shared = taken and any(np.may_share_memory(array, each) for each in taken)
            if is_shared or not array.flags.writeable or min(array.strides, default=0) < 0:
                array = array.copy()
            taken.append(array)
            tensor, layout = torch.from_numpy(array), memory_format(array.ndim, inputs)
            is_fit = (
                tensor.is_contiguous(memory_format=layout) and not tensor.data_ptr() % _ALIGNMENT
            )
            tensors.append(tensor if is_fit else tensor.clone(memory_format=layout))
    return tensors
