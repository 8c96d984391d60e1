"""Embedding: looking up the rows of a table by their ids."""

from typing import Any

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.operators.define import checks
from opswitch.operators.define.checks import DType, Positive
from opswitch.operators.define.registration import built_in, primitive
from opswitch.registry.modes import FCOMPUTE_EX, DispatchMode, StorageAnswer, StorageQuery
from opswitch.registry.records import BUILT_IN_PRIORITY
from opswitch.registry.rules import dense_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import DENSE, ROW_SPARSE, Array, Spec, Tensor
from opswitch.storage.casts import to_dense
from opswitch.storage.row_sparse import (
    RowSparse,
    find_rows,
    sum_repeated_rows,
    take_rows,
    trusted_row_sparse,
)

_IDS = np.array([[2, 0], [2, 3], [0, 2]])


def _in_range(ids: Array, count: int, name: str = "data") -> Array:
    """The ids as int64. Float ones lose their fraction."""
    # NaN fails both tests. As Python numbers, large counts are not rounded to the ids' dtype.
    if ids.size and not (ids.min().item() >= 0 and ids.max().item() < count):
        at = np.argwhere(~((ids >= 0) & (ids.astype(np.float64) < count)))[0].tolist()
        raise InvalidValue(
            f"{name!r} must hold ids from 0 to {count - 1}, got {ids[*at]}" + f" at {at}" * bool(at)
        )
    return np.asarray(ids, np.int64)


@primitive(Sample(_IDS, count=4, name="label"))
def _ids(ids: Tensor, *, count: int, name: str) -> Tensor:
    """`ids` as int64, if each is from 0 to `count - 1`. An error calls the input `name`."""
    return _in_range(ids, count, name).copy()


checked_ids = _ids


@checked_ids.infer_shape
def _ids_shape(ids: Spec, *, count: int, name: str) -> Spec:
    checks.numbers(**{name: ids})
    return Spec(ids.shape, np.int64)


@built_in(
    Sample(_IDS, (5, 3)),
    Sample(_IDS, (5, 3), sparse_grad=True),
    Sample(_IDS, Uniform((5, 3), stype="row_sparse"), input_dim=5, output_dim=3),
    name="Embedding",
)
def embedding(
    data: Tensor,
    weight: Tensor,
    *,
    input_dim: Positive | None = None,
    output_dim: Positive | None = None,
    dtype: DType | None = None,
    sparse_grad: bool = False,
) -> Tensor:
    """The rows of the table `weight` for the ids in `data`. An id without a row is an error.

    With `sparse_grad`, the table's gradient is row-sparse, and stores just the rows that were read.
    """
    return take_rows(weight, _in_range(data, len(weight)))


@embedding.fcompute_ex(
    name="sparse_embedding",
    backend="sparse",
    stypes=[DENSE, ROW_SPARSE],
    priority=BUILT_IN_PRIORITY,
)
def _from_stored_rows(data: Array, weight: RowSparse, **_: Any) -> Array:
    places, stored = find_rows(weight, _in_range(data, weight.shape[0]).ravel())
    result = np.zeros((data.size, weight.shape[1]), weight.dtype)
    result[stored] = take_rows(weight.values, places[stored])
    return result.reshape(*data.shape, weight.shape[1])


@embedding.infer_storage
def _embedding_storage(query: StorageQuery) -> DispatchMode:
    return FCOMPUTE_EX if query.stypes == (DENSE, ROW_SPARSE) else dense_rule(query)


@embedding.infer_shape
def _embedding_shape(data: Spec, weight: Spec, **attrs: Any) -> Spec:
    checks.numbers(data=data)
    checks.rank("weight", weight, 2, 2, "a row for each id; the ids come first")
    for name, actual in zip(_IMPLIED, (*weight.shape, weight.dtype), strict=True):
        checks.implied(name, attrs[name], actual)
    return Spec((*data.shape, weight.shape[1]), weight.dtype)


_IMPLIED = "input_dim", "output_dim", "dtype"
embedding.infer_bound(lambda data, weight, **_: weight)


@embedding.gradient
def _embedding_gradient(
    dy: Tensor, y: Tensor, data: Tensor, weight: Tensor, *, sparse_grad: bool, **_: Any
) -> tuple[None, Tensor]:
    return None, backward_embedding(dy, data, input_dim=weight.shape[0], sparse_grad=sparse_grad)


@built_in(
    Sample((3, 2, 4), _IDS, input_dim=5),
    Sample((3, 2, 4), _IDS, input_dim=5, sparse_grad=True),
    name="_backward_Embedding",
)
@checks.quiet
def backward_embedding(
    out_grad: Tensor, data: Tensor, *, input_dim: int, sparse_grad: bool = False
) -> Tensor:
    """The gradient of a table of `input_dim` rows: the rows of `out_grad`, summed for each id."""
    ids, width = _in_range(data, input_dim).ravel(), out_grad.shape[-1]
    sums, rows = sum_repeated_rows(checks.widened(out_grad).reshape(len(ids), width), ids)
    # A cast from dense would drop a row whose sum is zero, which a lazy update must still see.
    result = trusted_row_sparse(sums.astype(out_grad.dtype, copy=False), rows, (input_dim, width))
    return result if sparse_grad else to_dense(result)


@backward_embedding.infer_storage
def _backward_storage(query: StorageQuery) -> StorageAnswer:
    if not query.attrs["sparse_grad"]:
        return dense_rule(query)
    return FCOMPUTE_EX if query.all_dense else DispatchMode.FALLBACK, ROW_SPARSE


@backward_embedding.infer_shape
def _backward_shape(out_grad: Spec, data: Spec, *, input_dim: int, sparse_grad: bool) -> Spec:
    checks.numbers(out_grad=out_grad, data=data)
    checks.rank("out_grad", out_grad, 1)
    checks.shape("out_grad", out_grad, (*data.shape, out_grad.shape[-1]), "a row for each id")
    return Spec((input_dim, out_grad.shape[-1]), out_grad.dtype)


backward_embedding.fcompute_ex(
    definition_of(backward_embedding).body,
    name="sparse_backward_embedding",
    backend="sparse",
    stypes=[DENSE],
    priority=BUILT_IN_PRIORITY,
)
backward_embedding.gradient(lambda dy, y, out_grad, data, **_: (embedding(data, dy), None))
