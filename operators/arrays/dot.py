"""Matrix products."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from opswitch.operators.arrays.reshaping import with_shape
from opswitch.operators.define import checks
from opswitch.operators.define.registration import built_in
from opswitch.operators.define.summation import matrix_product
from opswitch.registry.modes import FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.rules import dense_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, Shape, Spec, StorageType, Tensor
from opswitch.storage.tensors import stype

_TRANSPOSES = [{"transpose_a": a, "transpose_b": b} for a in (False, True) for b in (False, True)]


@built_in(
    products=lambda result, lhs, rhs, transpose_a, **_: result.size * lhs.shape[transpose_a - 1]
)
def dot(
    lhs: Tensor,
    rhs: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    forward_stype: StorageType | str | None = None,
) -> Tensor:
    """Sum the products over the last axis of `lhs` and the first of `rhs`.

    `transpose_a` takes the first axis of `lhs` instead, and `transpose_b` the last of `rhs`. Two
    vectors give shape (1,). The result's storage type is `forward_stype`; by default it is
    row-sparse for a transposed CSR `lhs`, CSR for dense times CSR, and otherwise dense.
    """
    if rhs.ndim == 1 and lhs.ndim < 3 and not transpose_a and lhs.dtype.char == "d":
        # Iterative solvers make many of these, and the reshaping below takes longer than some.
        return lhs @ rhs if lhs.ndim == 2 else lhs[None] @ rhs
    left, right = as_matrix(lhs, not transpose_a), as_matrix(rhs, transpose_b)
    product = _matmul(left.T if transpose_a else left, right.T if transpose_b else right)
    return product.reshape(product_shape(lhs.shape, rhs.shape, transpose_a, transpose_b))


def _matmul(lhs: Array, rhs: Array) -> Array:
    product = matrix_product(checks.widened(lhs), checks.widened(rhs))
    return product.astype(np.promote_types(lhs.dtype, rhs.dtype), copy=False)


def matrix_shape(shape: Shape, sums_last: bool) -> tuple[int, int]:
    """An operand's shape with the axes that are not summed over merged into one."""
    return (math.prod(shape[:-1]), shape[-1]) if sums_last else (shape[0], math.prod(shape[1:]))


def as_matrix(array: Array, sums_last: bool) -> Array:
    return array if array.ndim == 2 else array.reshape(matrix_shape(array.shape, sums_last))


def product_shape(lhs: Shape, rhs: Shape, transpose_a: bool, transpose_b: bool) -> Shape:
    return (lhs[1:] if transpose_a else lhs[:-1]) + (rhs[:-1] if transpose_b else rhs[1:]) or (1,)


def _has_sparse_kernel(pair: tuple[StorageType, ...], transpose_b: bool) -> bool:
    if pair == (CSR, ROW_SPARSE):
        return not transpose_b
    return pair in ((CSR, DENSE), (DENSE, CSR), (DENSE, ROW_SPARSE))


def product_stype(
    pair: tuple[StorageType, ...], transpose_a: bool, transpose_b: bool, forward_stype: str | None
) -> StorageType:
    if forward_stype is not None:
        return StorageType(forward_stype)
    if transpose_a:
        return ROW_SPARSE if pair[0] is CSR and _has_sparse_kernel(pair, transpose_b) else DENSE
    return CSR if pair == (DENSE, CSR) else DENSE


@dot.infer_storage
def _dot_rule(query: StorageQuery) -> StorageAnswer:
    served = _has_sparse_kernel(query.stypes, query.attrs["transpose_b"])
    return FCOMPUTE_EX if served else dense_rule(query), product_stype(query.stypes, **query.attrs)


def _product_dtype(lhs: Spec, rhs: Spec, left_axis: int, right_axis: int) -> checks.DType:
    checks.real(lhs=lhs, rhs=rhs)
    if lhs.shape[left_axis] != rhs.shape[right_axis]:
        raise InvalidValue(
            f"'rhs' must have length {lhs.shape[left_axis]} on axis {right_axis}, like axis "
            f"{left_axis} of 'lhs' with shape {lhs.shape}, got shape {rhs.shape}"
        )
    return np.promote_types(lhs.dtype, rhs.dtype)


@dot.infer_shape
def _dot_shape(
    lhs: Spec, rhs: Spec, *, transpose_a: bool, transpose_b: bool, forward_stype: str | None
) -> Spec:
    checks.rank("lhs", lhs, 1)
    checks.rank("rhs", rhs, 1)
    dtype = _product_dtype(lhs, rhs, 0 if transpose_a else -1, -1 if transpose_b else 0)
    if (lhs.stype, rhs.stype) == (DENSE, CSR) and not transpose_a and forward_stype is None:
        checks.rank("lhs", lhs, 2, 2, "for a csr result; forward_stype='default' takes any number")
    return Spec(product_shape(lhs.shape, rhs.shape, transpose_a, transpose_b), dtype)


def _product_gradients(
    product: Callable[..., Tensor],
    dy: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    transpose_a: bool,
    transpose_b: bool,
    wanted: tuple[bool, ...],
) -> tuple[Tensor, Tensor]:
    d_lhs = d_rhs = None
    if wanted[0] and transpose_a:
        d_lhs = product(rhs, dy, transpose_a=transpose_b, transpose_b=True)
    elif wanted[0]:
        d_lhs = product(dy, rhs, transpose_a=False, transpose_b=not transpose_b)
    if wanted[1] and transpose_b:
        d_rhs = product(dy, lhs, transpose_a=True, transpose_b=transpose_a)
    elif wanted[1]:
        d_rhs = product(lhs, dy, transpose_a=not transpose_a, transpose_b=False)
    return d_lhs, d_rhs


def _reshaped(tensor: Tensor, shape: Shape) -> Tensor:
    return None if tensor is None else with_shape(tensor, shape)


def _dot_for_gradient(lhs: Tensor, rhs: Tensor, **transposes: bool) -> Tensor:
    return dot(lhs, rhs, forward_stype=DENSE if stype(rhs) is CSR else None, **transposes)


@dot.gradient
def _dot_gradient(
    dy: Tensor,
    y: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    *,
    transpose_a: bool,
    transpose_b: bool,
    forward_stype: str | None,
    wanted: tuple[bool, ...] = (True, True),
) -> tuple[Tensor, Tensor]:
    """NumPy code asks for a dense product, and gets dense gradients too."""
    d_rhs, stored_as = None, DENSE if forward_stype == DENSE else None
    if wanted[1] and stype(lhs) is CSR and (not transpose_b or rhs.ndim == 1):
        # With no Reshape on the way, the gradient stays row-sparse for weights of any rank.
        d_rhs = dot(lhs, dy, transpose_a=not transpose_a, forward_stype=stored_as)
        wanted = wanted[0], False
    if not any(wanted):
        return None, d_rhs
    left, right = matrix_shape(lhs.shape, not transpose_a), matrix_shape(rhs.shape, transpose_b)
    found = _product_gradients(
        partial(dot, forward_stype=DENSE) if stored_as else _dot_for_gradient,
        _reshaped(dy, product_shape(left, right, transpose_a, transpose_b)),
        _reshaped(lhs, left),
        _reshaped(rhs, right),
        transpose_a,
        transpose_b,
        wanted,
    )
    return _reshaped(found[0], lhs.shape), _reshaped(found[1], rhs.shape) if wanted[1] else d_rhs


def _samples(
    lhs: StorageType, rhs: StorageType, batch: Shape = (), **attributes: Any
) -> list[Sample]:
    return [
        Sample(
            Uniform((*batch, 5, 4) if each["transpose_a"] else (*batch, 4, 5), stype=lhs),
            Uniform((*batch, 3, 5) if each["transpose_b"] else (*batch, 5, 3), stype=rhs),
            **each,
            **attributes,
        )
        for each in _TRANSPOSES
    ]


dot.add_samples(
    *_samples(DENSE, DENSE),
    Sample((4,), (4,)),
    Sample((2, 3, 4), (4,)),
    Sample((4, 2, 3), (2, 2, 4), transpose_a=True, transpose_b=True),
    *_samples(CSR, DENSE),
    Sample(Uniform((4, 5), stype=CSR), (5,)),
    *_samples(CSR, ROW_SPARSE)[::2],
    *_samples(DENSE, CSR),
    *_samples(DENSE, CSR, forward_stype="default")[:2],
    *_samples(DENSE, ROW_SPARSE),
)


@built_in(
    products=lambda result, lhs, rhs, transpose_a, **_: result.size * lhs.shape[-1 - transpose_a]
)
def batch_dot(
    lhs: Tensor, rhs: Tensor, *, transpose_a: bool = False, transpose_b: bool = False
) -> Tensor:
    """The matrix product over the last two axes, for each position along the others."""
    return _matmul(lhs.mT if transpose_a else lhs, rhs.mT if transpose_b else rhs)


@batch_dot.infer_shape
def batch_dot_shape(lhs: Spec, rhs: Spec, *, transpose_a: bool, transpose_b: bool) -> Spec:
    checks.rank("lhs", lhs, 3, meaning="batch, rows, columns")
    checks.rank("rhs", rhs, lhs.ndim, lhs.ndim, "like 'lhs'")
    batch = lhs.shape[:-2]
    checks.shape("rhs", rhs, batch + rhs.shape[-2:], "with the batch axes of 'lhs'")
    dtype = _product_dtype(lhs, rhs, -2 if transpose_a else -1, -1 if transpose_b else -2)
    matrix = product_shape(lhs.shape[-2:], rhs.shape[-2:], transpose_a, transpose_b)
    return Spec(batch + matrix, dtype)


@batch_dot.gradient
def _batch_dot_gradient(
    dy: Tensor,
    y: Tensor,
    lhs: Tensor,
    rhs: Tensor,
    *,
    transpose_a: bool,
    transpose_b: bool,
    wanted: tuple[bool, ...] = (True, True),
) -> tuple[Tensor, Tensor]:
    return _product_gradients(batch_dot, dy, lhs, rhs, transpose_a, transpose_b, wanted)


batch_dot.add_samples(*_samples(DENSE, DENSE, batch=(2,)), Sample((2, 2, 3, 4), (2, 2, 4, 2)))
