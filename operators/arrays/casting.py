"""Operators that change how an array is stored, or its dtype."""

from typing import Any

import numpy as np

from opswitch.dispatch.operator import operator
from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in, call_of
from opswitch.operators.primitives.elementwise import numpy_astype
from opswitch.registry.modes import FALLBACK, FCOMPUTE, FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.rules import keeps_zero_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, Spec, StorageType, Tensor
from opswitch.storage.tensors import stype


@built_in(explicit_cast=True)
def cast_storage(data: Tensor, *, stype: StorageType | str) -> Tensor:
    """A copy of `data` in the storage type `stype`: "default", "csr" or "row_sparse"."""
    return data.copy("K")


@cast_storage.infer_storage
def _cast_storage_rule(query: StorageQuery) -> StorageAnswer:
    target = StorageType(query.attrs["stype"])
    return FCOMPUTE if query.all_dense and target is DENSE else FCOMPUTE_EX, target


@cast_storage.infer_shape
def _cast_storage_shape(data: Spec, *, stype: StorageType | str) -> Spec:
    return Spec(data.shape, data.dtype, stype)


@cast_storage.gradient
def _cast_storage_gradient(dy: Tensor, y: Tensor, data: Tensor, **_: object) -> tuple[Tensor]:
    if stype(dy) is CSR and stype(data) is not CSR:
        return (cast_storage(dy, stype=stype(data)),)
    return (dy,)


cast_storage.add_samples(
    *(
        Sample(Uniform((5, 6), stype=source), stype=target.value)
        for source in StorageType
        for target in StorageType
    )
)


@operator(name="_sparse_retain")
def sparse_retain(data: Tensor, indices: Tensor) -> Tensor:
    """The rows of `data` that `indices` names, as a row-sparse array of the same shape."""
    rows = retained_rows(indices, len(data))
    result = np.zeros_like(data)
    result[rows] = data[rows]
    return result


def retained_rows(indices: Array, row_count: int) -> Array:
    """The indices as int64. They may come as floats, which is MXNet's default dtype."""
    if indices.dtype.kind == "f" and (broken := indices[indices != np.trunc(indices)]).size:
        raise InvalidValue(f"'indices' must be whole numbers, got {broken[0]}")
    if indices.size and (indices.min() < 0 or indices.max().item() >= row_count):
        raise InvalidValue(
            f"'indices' must lie in [0, {row_count}), got {indices.min()} to {indices.max()}"
        )
    return indices.astype(np.int64, copy=False)


@sparse_retain.infer_storage
def _retain_rule(query: StorageQuery) -> StorageAnswer:
    data, indices = query.stypes
    return FCOMPUTE_EX if data is not CSR and indices is DENSE else FALLBACK, ROW_SPARSE


@sparse_retain.infer_shape
def _retain_shape(data: Spec, indices: Spec) -> Spec:
    checks.rank("data", data, 1)
    checks.rank("indices", indices, 1, 1)
    checks.numbers(indices=indices)
    return Spec(data.shape, data.dtype)


sparse_retain.gradient(lambda dy, y, data, indices: (sparse_retain(dy, indices), None))
sparse_retain.add_samples(
    Sample(Uniform((7, 3), stype="row_sparse"), np.array([5, 0, 2, 5])),
    Sample((4, 2, 3), np.array([1, 3])),
)


@built_in(name="Cast", as_primitive=lambda data, dtype: call_of(numpy_astype, dtype=dtype))
def cast(data: Tensor, *, dtype: np.dtype[Any]) -> Tensor:
    """A copy of `data` in another dtype. A float becomes an integer by dropping its fraction."""
    return data.astype(dtype)


@cast.infer_shape
def _cast_shape(data: Spec, *, dtype: checks.DType) -> Spec:
    checks.real(data=data)
    return Spec(data.shape, dtype)


@cast.infer_storage
def _cast_rule(query: StorageQuery) -> StorageAnswer:
    # SciPy has no float16 arrays.
    if query.stypes == (CSR,) and query.attrs["dtype"] == np.float16:
        return FALLBACK
    return keeps_zero_rule(query)


@cast.gradient
def _cast_gradient(dy: Tensor, y: Tensor, data: Tensor, *, dtype: checks.DType) -> tuple[Tensor]:
    return (cast(dy, dtype=data.dtype) if data.dtype.kind == dtype.kind == "f" else None,)


cast.add_samples(
    *(Sample(Uniform((5, 3), stype=s), dtype="float64") for s in ("default", "csr", "row_sparse"))
)


def with_dtype(array: Tensor, dtype: checks.DType) -> Tensor:
    return array if array.dtype == dtype else cast(array, dtype=dtype)
