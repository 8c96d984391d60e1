"""Gradients of NumPy's sums along an axis, `einsum` and linear algebra, which run as one step."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.graph.tracing.lowering.arrays import along
from opswitch.graph.tracing.lowering.table import as_array
from opswitch.operators.binary import summed_for
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.elementwise import apply
from opswitch.storage import Tensor

Thunks = Sequence[Callable[[], Tensor] | None]


def _cumsum(dy: Tensor, y: Tensor, a: Tensor, axis: int | None = None, dtype: Any = None) -> Thunks:
    return [
        lambda: np.flip(np.cumsum(np.flip(dy, axis or 0), axis or 0), axis or 0).reshape(a.shape)
    ]


def _cumulative_sum(
    dy: Tensor, y: Tensor, x: Tensor, *, axis: int | None = None, include_initial: bool = False
) -> Thunks:
    return _cumsum(along(dy, axis or 0, slice(int(include_initial), None)), y, x, axis)


def _subscripts(text: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with letters in place of an ellipsis."""
    given, arrow, result = text.replace(" ", "").partition("->")
    terms = given.split(",")
    widths = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spare = "".join(letter for letter in string.ascii_letters if letter not in text)[: max(widths)]
    if not arrow:
        result = "..." + "".join(sorted(x for x in given if x.isalpha() and given.count(x) == 1))
    terms = [x.replace("...", spare[len(spare) - n :]) for x, n in zip(terms, widths, strict=True)]
    return terms, result.replace("...", spare)


def _einsum(dy: Tensor, y: Tensor, text: str, *given: Any, optimize: Any = False) -> Thunks:
    if not isinstance(text, str):
        raise TypeError
    arrays = [as_array(each) for each in given]
    terms, result = _subscripts(text, [each.ndim for each in arrays])

    def of(position: int) -> Tensor:
        own, shape = terms[position], arrays[position].shape
        others = [
            (result, dy),
            *(x for at, x in enumerate(zip(terms, arrays, strict=True)) if at != position),
        ]
        spare = (x for x in string.ascii_letters if x not in result + "".join(terms))
        letters = ""
        for letter, length in zip(own, shape, strict=True):
            if letter in letters:
                # A repeated letter reads a diagonal.
                letters += next(spare)
                others.append((letter + letters[-1], np.eye(length, dtype=dy.dtype)))
                continue
            letters += letter
            if not any(x.shape[t.index(letter)] >= length for t, x in others if letter in t):
                others.append((letter, np.ones(length, dy.dtype)))
        product = f"{','.join(term for term, _ in others)}->{letters}"
        operands = (array for _, array in others)
        return summed_for(arrays[position], np.einsum(product, *operands, optimize=bool(optimize)))

    return [None, *(partial(of, position) for position in range(len(arrays)))]


def _solve(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Thunks:
    a, b = as_array(a), as_array(b)
    dy, y = (dy[..., None], y[..., None]) if b.ndim == 1 else (dy, y)
    to_b = np.linalg.solve(a.mT, dy)
    return [
        lambda: summed_for(a, -to_b @ y.mT),
        lambda: summed_for(b, to_b[..., 0] if b.ndim == 1 else to_b),
    ]


def _of_lower_half(gradient: Tensor) -> Tensor:
    """For a function that reads only the lower triangle of a symmetric matrix."""
    size = gradient.shape[-1]
    return (gradient + gradient.mT) * (np.tri(size) - np.eye(size) / 2).astype(gradient.dtype)


def _cholesky(dy: Tensor, y: Tensor, a: Tensor) -> Thunks:
    size, inverse = a.shape[-1], np.linalg.inv(y)
    lower = (y.mT @ dy) * (np.tri(size) - np.eye(size) / 2).astype(y.dtype)
    return [lambda: _of_lower_half(inverse.mT @ lower @ inverse)]


def _eigvalsh(dy: Tensor, y: Tensor, a: Tensor) -> Thunks:
    vectors = np.linalg.eigh(a)[1]
    return [lambda: _of_lower_half((vectors * dy[..., None, :]) @ vectors.mT)]


def _eigh(dy: Sequence[Tensor], y: Sequence[Tensor], a: Tensor) -> Thunks:
    (values, vectors), eye = y, np.eye(a.shape[-1], dtype=a.dtype)
    gaps = values[..., None, :] - values[..., None] + eye
    inner = apply(chain, vectors.mT @ dy[1], (1 - eye) / gaps) + eye * dy[0][..., None]
    return [lambda: _of_lower_half(vectors @ inner @ vectors.mT)]


#: From (dy, y, *arguments) to a function for each argument that gives its gradient.
PULLBACKS: dict[Any, Callable[..., Thunks]] = {
    np.cumsum: _cumsum,
    getattr(np, "cumulative_sum", None): _cumulative_sum,
    np.einsum: _einsum,
    np.linalg.solve: _solve,
    np.linalg.inv: lambda dy, y, a: [lambda: -y.mT @ dy @ y.mT],
    np.linalg.det: lambda dy, y, a: [lambda: (dy * y)[..., None, None] * np.linalg.inv(a).mT],
    np.linalg.slogdet: lambda dy, y, a: [lambda: dy[1][..., None, None] * np.linalg.inv(a).mT],
    np.linalg.cholesky: _cholesky,
    np.linalg.eigh: _eigh,
    np.linalg.eigvalsh: _eigvalsh,
}
