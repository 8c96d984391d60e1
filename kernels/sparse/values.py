"""Kernels that join stored values with a structure, or take them from one."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.kernels.sparse.kernel import SPARSE, sparse_kernel
from opswitch.operators.primitives import structure
from opswitch.storage import CSR, DENSE, Array, Spec, Tensor
from opswitch.storage.csr import Csr

sparse_kernel(structure.from_parts, DENSE)(structure.built)


@sparse_kernel(structure.values_at, CSR, DENSE)
def _values_at(matrix: Csr, first: Array, second: Array, *, compressed: bool) -> Array:
    own = matrix.indices, matrix.indptr
    if compressed and all(map(np.array_equal, (first, second), own)):
        return matrix.data.copy()
    if not len(first):
        return np.empty(0, matrix.dtype)
    return np.asarray(matrix[structure.places_of(first, second, compressed)]).reshape(-1)


@sparse_kernel(structure.on_stored, (DENSE, *SPARSE))
def _on_stored(
    *inputs: Tensor, on_values: Any, results: Sequence[Spec], numbers: Any = (), **_: Any
) -> tuple[Tensor, ...]:
    return tuple(on_values(inputs, numbers))
