"""Matrix products, on the operators that have native kernels."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from opswitch.graph.tracing.lowering.ragged import fitted
from opswitch.graph.tracing.lowering.table import as_array, lowers, scalar_if_0d
from opswitch.graph.tracing.scalars import concrete
from opswitch.operators.arrays.dot import batch_dot, dot
from opswitch.operators.primitives.indexing import numpy_broadcast
from opswitch.storage import Tensor
from opswitch.storage.spec import broadcast_shapes


def _are_real(*arrays: Tensor) -> bool:
    return all(each.ndim and each.dtype.kind != "c" for each in arrays)


@lowers(np.matmul, np.linalg.matmul)
def matmul(lhs: Any, rhs: Any) -> Any:
    lhs, rhs = as_array(lhs), as_array(rhs)
    if not _are_real(lhs, rhs):
        return NotImplemented
    if rhs.ndim <= 2:
        lhs = fitted(lhs, rhs.shape[:1])
        # As in SciPy, dense times CSR is dense. MXNet's dot of two vectors has the shape (1,).
        product = dot(lhs, rhs, forward_stype="default")
        return scalar_if_0d(product[0, ...]) if lhs.ndim == rhs.ndim == 1 else product
    if lhs.ndim == 1:
        return matmul(lhs[None], rhs)[..., 0, :]
    batch = broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
    return batch_dot(
        *(
            x if x.shape[:-2] == batch else numpy_broadcast(x, shape=batch + x.shape[-2:])
            for x in (lhs, rhs)
        )
    )


@lowers(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b, axes = as_array(a), as_array(b), concrete(axes)
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    summed = [a.shape[axis] for axis in left]
    if "c" in (a.dtype.kind, b.dtype.kind) or summed != [b.shape[axis] for axis in right]:
        return NotImplemented
    a = np.moveaxis(a, left, range(a.ndim - len(left), a.ndim))
    b = np.moveaxis(b, right, range(len(right)))
    rows, columns, inner = a.shape[: a.ndim - len(left)], b.shape[len(right) :], math.prod(summed)
    product = matmul(a.reshape(math.prod(rows), inner), b.reshape(inner, math.prod(columns)))
    return product.reshape(rows + columns)


@lowers(np.dot)
def _dot(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not (a.ndim and b.ndim):
        return a * b
    return matmul(a, b) if b.ndim <= 2 else _tensordot(a, b, (-1, -2))


@lowers(np.inner)
def _inner(a: Any, b: Any) -> Any:
    a, b = as_array(a), as_array(b)
    if not _are_real(a, b):
        return NotImplemented
    return matmul(a, b.T) if b.ndim <= 2 else _tensordot(a, b, (-1, -1))


lowers(np.vdot)(lambda a, b: matmul(as_array(a).ravel(), as_array(b).ravel()))
lowers(np.outer)(lambda a, b: as_array(a).ravel()[:, None] * as_array(b).ravel()[None, :])
lowers(np.linalg.outer)(
    lambda a, b: np.outer(a, b) if np.ndim(a) == np.ndim(b) == 1 else NotImplemented
)
