"""Sums over the rows and columns of a CSR array, without the drift of a long one in float32."""

from collections.abc import Callable
from typing import Any

import numpy as np

from opswitch.storage import Array
from opswitch.storage.csr import IN_A_ROW, Csr, trusted_csr

# SciPy and MKL add the products one by one. This many equal ones come out about 1e-5 off.
_MOST_PRODUCTS = 4 * IN_A_ROW
# The sample is one cache line of indices in every 64.
_SAMPLED_FROM, _LINE, _STRIDE = 1 << 16, 16, 64
# Evenly spaced entries could miss a column in every one of a matrix's equal rows.
_JITTER = np.random.default_rng(0).integers(_STRIDE, size=1021)


def has_long_rows(matrix: Csr, dtype: np.dtype[Any]) -> bool:
    if dtype.char not in "ef" or min(matrix.shape[1], len(matrix.data)) <= _MOST_PRODUCTS:
        return False
    # Checking groups of rows is quicker. If a group is short, so is each of its rows.
    indptr = matrix.indptr
    if max(np.diff(indptr[::16]).max(initial=0), indptr[-1] - indptr[::16][-1]) <= _MOST_PRODUCTS:
        return False
    return bool(np.diff(indptr).max() > _MOST_PRODUCTS)


def in_pieces(matrix: Csr, multiply: Callable[[Csr], Array]) -> Array:
    """`multiply(matrix)`, with each row cut into short ones whose results are then added."""
    counts = np.maximum(-(-np.diff(matrix.indptr) // IN_A_ROW), 1)
    firsts = np.cumsum(counts) - counts
    within = np.arange(counts.sum()) - firsts.repeat(counts)
    starts = matrix.indptr[:-1].repeat(counts) + within * IN_A_ROW
    indptr = np.append(starts, matrix.indptr[-1]).astype(matrix.indptr.dtype)
    pieces = trusted_csr(matrix.data, matrix.indices, indptr, (len(starts), matrix.shape[1]))
    with np.errstate(all="ignore"):
        return np.add.reduceat(multiply(pieces), firsts)


def has_long_columns(matrix: Csr, dtype: np.dtype[Any]) -> bool:
    """Whether sums over its columns should be float64. Counting would cost as much as those.

    So a sample decides, which misses a column of 2,048 entries once in 1,500 times, and then
    the error is 2e-5. Longer columns are missed far less often.
    """
    if dtype.char not in "ef" or min(matrix.shape[0], stored := len(matrix.data)) <= IN_A_ROW:
        return False
    if stored < _SAMPLED_FROM:
        return True
    lines = matrix.indices[: stored - stored % _LINE].reshape(-1, _LINE)
    starts = np.arange(0, len(lines) - _STRIDE, _STRIDE)
    sample = lines.take(starts + _JITTER.take(starts // _STRIDE, mode="wrap"), axis=0).ravel()
    return bool(np.bincount(sample).max() * _STRIDE >= _MOST_PRODUCTS)
