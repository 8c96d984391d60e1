"""The primitives that keep a sparse array's values apart from its structure.

A *structure* is two arrays, as SciPy's constructors take them: the column indices and `indptr` if
it is `compressed`, and otherwise the rows and the columns. Places may repeat, in any order.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.registration import primitive
from opswitch.registry.hints import Runtime
from opswitch.registry.modes import FALLBACK, FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.rules import dense_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime import sparse
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import CSR, DENSE, Array, Shape, Spec, StorageType, Tensor
from opswitch.storage.casts import to_dense
from opswitch.storage.csr import Csr, canonical_csr

_INDICES, _INDPTR = np.array([1, 3, 0], np.int32), np.array([0, 2, 2, 3], np.int32)


@primitive(Sample(_INDPTR, _INDICES), name="_stored_rows")
def stored_rows(indptr: Tensor, indices: Tensor) -> Tensor:
    """The row of each of a valid CSR array's `indices`."""
    return np.arange(len(indptr) - 1, dtype=indices.dtype).repeat(np.diff(indptr))


@stored_rows.infer_shape
def _rows_shape(indptr: Spec, indices: Spec) -> Spec:
    _check_structure(indptr, indices)
    return Spec(indices.shape, indices.dtype)


def _check_structure(*parts: Spec) -> None:
    if any(each.dtype.kind not in "iu" or each.ndim != 1 for each in parts):
        raise InvalidType(f"sparse indices must be vectors of integers, got {parts[0]}, {parts[1]}")


def built(
    values: Array, first: Array, second: Array, shape: Sequence[int], compressed: bool
) -> Csr:
    parts = (values, first, second) if compressed else (values, (first, second))
    try:
        matrix = sparse.csr_array(parts, shape=tuple(shape), copy=True)
    except ValueError as error:
        raise InvalidValue(str(error)) from None
    return canonical_csr(matrix)


@primitive(
    Sample((3,), _INDICES, _INDPTR, shape=(3, 4), compressed=True),
    Sample((3,), _INDICES // 2, _INDICES // 3, shape=(2, 4), compressed=False),
    name="_csr",
)
def from_parts(
    values: Tensor, first: Tensor, second: Tensor, *, shape: Sequence[int], compressed: bool
) -> Tensor:
    """The CSR array with these values in this structure."""
    return to_dense(built(values, first, second, shape, compressed))


from_parts.infer_storage(lambda query: (FCOMPUTE_EX if query.all_dense else FALLBACK, CSR))


@from_parts.infer_shape
def _csr_shape(values: Spec, first: Spec, second: Spec, *, shape: Shape, compressed: bool) -> Spec:
    _check_structure(first, second)
    checks.shape("values", values, first.shape, "like the indices")
    return Spec(shape, values.dtype)


@from_parts.gradient
def _csr_gradient(dy: Tensor, y: Tensor, _: Tensor, *parts: Tensor, **attrs: Any) -> Any:
    return values_at(dy, *parts, compressed=attrs["compressed"]), None, None


def places_of(first: Array, second: Array, compressed: bool) -> tuple[Array, Array]:
    return (stored_rows(second, first), first) if compressed else (first, second)


@primitive(
    Sample((3, 4), _INDICES, _INDPTR, compressed=True),
    Sample(Uniform((2, 4), stype=CSR), _INDICES // 2, _INDICES, compressed=False),
    name="_values_at",
)
def values_at(matrix: Tensor, first: Tensor, second: Tensor, *, compressed: bool) -> Tensor:
    """The elements of `matrix` in this structure."""
    return matrix[places_of(first, second, compressed)]


values_at.infer_storage(
    lambda query: FCOMPUTE_EX if query.stypes == (CSR, DENSE, DENSE) else dense_rule(query)
)


@values_at.infer_shape
def _values_shape(matrix: Spec, first: Spec, second: Spec, *, compressed: bool) -> Spec:
    checks.rank("matrix", matrix, 2, 2)
    _check_structure(first, second)
    return Spec(first.shape, matrix.dtype)


@values_at.gradient
def _values_gradient(
    dy: Tensor, y: Tensor, matrix: Tensor, *parts: Tensor, compressed: bool
) -> Any:
    return from_parts(dy, *parts, shape=matrix.shape, compressed=compressed), None, None


#: The graph layer adds one, from a function of dense arrays and its arguments to its results. It
#: computes those at the stored places of the sparse arguments, or raises `Unsupported`.
sparsifiers: list[Callable[[Callable[..., Any], Sequence[Tensor]], list[Tensor]]] = []


def _negated(inputs: Sequence[Any], numbers: Sequence[Any]) -> Sequence[Tensor]:
    return [-each.astype(np.float32) for each in inputs]


@primitive(
    Sample(
        Uniform((3, 4), stype=CSR), on_values=_negated, densely=_negated,
        results=[Spec((3, 4), "float32", CSR)], stypes=[CSR],
    ),
    name="_on_stored",
    num_outputs=lambda attrs, _: len(attrs["results"]),
)  # fmt: skip
def on_stored(
    *inputs: Tensor, on_values: Callable[..., Any], densely: Callable[..., Any],
    stypes: Sequence[StorageType], results: Sequence[Spec], numbers: Runtime[Any] = (),
) -> Tensor:  # fmt: skip
    """`densely(inputs, numbers)`, of which `on_values` is the form for inputs of `stypes`."""
    pairs = zip(densely(inputs, numbers), results, strict=True)
    return tuple(np.array(each, spec.dtype) for each, spec in pairs)


@on_stored.infer_storage
def _stored_rule(query: StorageQuery) -> StorageAnswer:
    if query.stypes != tuple(query.attrs["stypes"]):
        return dense_rule(query)
    return FCOMPUTE_EX, [each.stype for each in query.attrs["results"]]


on_stored.infer_shape(lambda *_, results, **__: results)
