"""Gradients of `bincount`, `einsum` and linear algebra, which run as one step."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from opswitch.graph.tracing.lowering.table import as_array
from opswitch.operators.arrays.reductions import summed_for
from opswitch.operators.primitives.calls import NumPyCall, Operand, numpy_call
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.elementwise import apply
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.storage import Array, Spec, Tensor

Thunks = Sequence[Callable[[], Tensor] | None]


def _bincount(dy: Tensor, y: Tensor, x: Tensor, /, weights: Tensor, minlength: int = 0) -> Thunks:
    return [None, lambda: numpy_gather(dy, as_array(x).astype(np.intp, copy=False), key=(ARRAY,))]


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


def _einsum(dy: Tensor, y: Tensor, *given: Any, optimize: Any = False, **_: Any) -> Thunks:
    if isinstance(given[0], str):
        return [None, *_of_product(dy, given[0], given[1:], optimize)]
    # Each operand is followed by a list of numbers for its axes, and the result's may come last.
    text = ",".join(map(_as_letters, given[1::2]))
    text += f"->{_as_letters(given[-1])}" if len(given) % 2 else ""
    thunks = _of_product(dy, text, given[:-1:2], optimize)
    return [each for thunk in thunks for each in (thunk, None)]


def _as_letters(axes: Sequence[Any]) -> str:
    letters = string.ascii_uppercase + string.ascii_lowercase
    return "".join("..." if axis is ... else letters[axis] for axis in axes)


def _of_product(dy: Tensor, text: str, given: Sequence[Any], optimize: Any) -> Thunks:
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

    return [partial(of, position) for position in range(len(arrays))]


def _solve(dy: Tensor, y: Tensor, a: Tensor, b: Tensor) -> Thunks:
    a, b = as_array(a), as_array(b)
    dy, y = (dy[..., None], y[..., None]) if b.ndim == 1 else (dy, y)
    to_b = np.linalg.solve(a.mT, dy)
    return [
        lambda: summed_for(a, -to_b @ y.mT),
        lambda: summed_for(b, to_b[..., 0] if b.ndim == 1 else to_b),
    ]


def _of_triangle(gradient: Tensor, is_upper: bool) -> Tensor:
    """For a function that reads only one triangle of a symmetric matrix."""
    half = _lower_half(gradient)
    return (gradient + gradient.mT) * (half.T if is_upper else half)


def _lower_half(like: Tensor) -> Tensor:
    size = like.shape[-1]
    return (np.tri(size) - np.eye(size) / 2).astype(like.dtype)


def _cholesky(dy: Tensor, y: Tensor, a: Tensor, *, upper: bool = False) -> Thunks:
    dy, y = (dy.mT, y.mT) if upper else (dy, y)
    inverse, lower = np.linalg.inv(y), (y.mT @ dy) * _lower_half(y)
    return [lambda: _of_triangle(inverse.mT @ lower @ inverse, upper)]


def _eigvalsh(dy: Tensor, y: Tensor, a: Tensor, UPLO: str = "L") -> Thunks:
    vectors = np.linalg.eigh(a, UPLO)[1]  # type: ignore[call-overload]
    return [lambda: _of_triangle((vectors * dy[..., None, :]) @ vectors.mT, UPLO in "Uu")]


def _eigh(dy: Sequence[Tensor], y: Sequence[Tensor], a: Tensor, UPLO: str = "L") -> Thunks:
    (values, vectors), eye = y, np.eye(a.shape[-1], dtype=a.dtype)
    gaps = values[..., None, :] - values[..., None] + eye
    inner = apply(chain, vectors.mT @ dy[1], (1 - eye) / gaps) + eye * dy[0][..., None]
    return [lambda: _of_triangle(vectors @ inner @ vectors.mT, UPLO in "Uu")]


def _det(dy: Tensor, y: Tensor, a: Tensor) -> Thunks:
    call, results = NumPyCall(_cofactors, (Operand(0),), {}), [Spec(a.shape, a.dtype)]
    return [lambda: dy[..., None, None] * numpy_call(a, calls=[call], results=results)[0]]


def _cofactors(a: Array) -> Array:
    """`det(a) * inv(a).mT`, also where the determinant is zero or out of range."""
    with np.errstate(all="ignore"):
        det = np.linalg.det(a)
        is_regular = (np.abs(det) >= np.finfo(a.dtype).tiny) & np.isfinite(det)
        is_singular = ~is_regular & np.isfinite(a).all((-2, -1))
        result = np.empty_like(a)
        result[~is_singular] = det[~is_singular, None, None] * np.linalg.inv(a[~is_singular]).mT
        if is_singular.any():
            left, values, right = np.linalg.svd(a[is_singular].astype(float))
            others = np.where(np.eye(a.shape[-1], dtype=bool), 1, values[:, None]).prod(-1)
            signs = np.sign(np.linalg.det(left @ right))[:, None, None]
            result[is_singular] = signs * (left * others[:, None]) @ right
    return result


def _of_cofactors(dy: Tensor, y: Tensor, a: Tensor) -> Thunks:
    inverse = np.linalg.inv(a).mT
    return [lambda: (dy * y).sum((-2, -1), keepdims=True) * inverse - y @ dy.mT @ inverse]


#: From (dy, y, *arguments) to a function for each argument that gives its gradient.
PULLBACKS: dict[Any, Callable[..., Thunks]] = {
    np.bincount: _bincount,
    np.einsum: _einsum,
    np.linalg.solve: _solve,
    np.linalg.inv: lambda dy, y, a: [lambda: -y.mT @ dy @ y.mT],
    np.linalg.det: _det,
    _cofactors: _of_cofactors,
    np.linalg.slogdet: lambda dy, y, a: [lambda: dy[1][..., None, None] * np.linalg.inv(a).mT],
    np.linalg.cholesky: _cholesky,
    np.linalg.eigh: _eigh,
    np.linalg.eigvalsh: _eigvalsh,
}
