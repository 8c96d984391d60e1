"""Sparse arrays, and the matrix classes, for which `*` is the matrix product."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from opswitch.dispatch.hooks import Traced, described
from opswitch.dispatch.operator import definition_of
from opswitch.graph.tracing.errors import leave_to_python, refused
from opswitch.graph.tracing.lowering.matmul import matmul
from opswitch.graph.tracing.lowering.parameters import by_rule
from opswitch.graph.tracing.lowering.table import as_array, as_kind, scalar_if_0d
from opswitch.graph.tracing.scalars import Number, computed, concrete, plain
from opswitch.graph.tracing.stand_ins import innermost
from opswitch.operators.arrays import reductions, unary
from opswitch.operators.arrays.casting import cast, cast_storage
from opswitch.operators.arrays.dot import dot
from opswitch.operators.arrays.serving import row_for
from opswitch.operators.primitives.elementwise import NUMBER, numpy_elementwise, numpy_number
from opswitch.operators.primitives.indexing import numpy_view
from opswitch.operators.primitives.structure import from_parts, values_at
from opswitch.runtime import sparse
from opswitch.runtime.errors import InvalidType, TracingError
from opswitch.storage import CSR, DENSE, Tensor
from opswitch.storage.lengths import example
from opswitch.storage.row_sparse import RowSparse
from opswitch.storage.tensors import stype

_LEAST_COLUMNS = 8


def kind_of(array: Any) -> type | None:
    """See `Traced.kind`."""
    if isinstance(array, Traced):
        return array.kind
    if isinstance(array, np.matrix):
        return np.matrix
    return type(array) if sparse.issparse(array) and type(array) is not sparse.csr_array else None


def _is_spmatrix(kind: Any) -> bool:
    return kind not in (None, np.generic, np.matrix) and issubclass(kind, sparse.spmatrix)


def _as_csr(kind: type | None) -> type | None:
    """The kind of a sparse result: it is CSR, whatever the formats of the operands."""
    return sparse.csr_matrix if _is_spmatrix(kind) else None


def is_matrix(leaf: Any) -> bool:
    if isinstance(leaf, Traced):
        return leaf.kind is np.matrix or leaf.stype is not DENSE
    return type(leaf) is not np.ndarray and (
        isinstance(leaf, np.matrix | RowSparse) or sparse.issparse(leaf)
    )


def _refuse(function: Any) -> NoReturn:
    raise TracingError(
        f"{getattr(function, '__name__', function)} is not traced for sparse arrays and np.matrix, "
        "which take arithmetic, `@`, `.T @`, `.sum()` and `.mean()`. Use opswitch's operators, or "
        "a dense ndarray: `.toarray()` and `.A` give one"
    )


def _leave_to_scipy() -> None:
    """SciPy's formats, explicit zeros and infinities are its own, and a graph gains little here."""
    leave_to_python("this work on a sparse array is left to SciPy")


def _bare(operand: Any) -> Any:
    """As an ndarray or a sparse array."""
    if kind_of(operand) is np.matrix:
        return (
            numpy_view(operand, key=(...,)) if isinstance(operand, Traced) else np.asarray(operand)
        )
    return operand if isinstance(operand, NUMBER) else as_array(operand)


def lowered(function: Any, *args: Any, out: Any = None, **kwargs: Any) -> Any:
    if not args:
        _refuse(function)
    kinds = [kind_of(each) for each in args]
    has_spmatrix = any(map(_is_spmatrix, kinds))
    has_matrix_class = np.matrix in kinds or has_spmatrix
    out = out[0] if isinstance(out, tuple) and len(out) == 1 else out
    if out is args[0] and stype(out) is DENSE and any(stype(x) is not DENSE for x in args):
        out = None  # `dense += sparse` binds the name to a new array.
    if function is operator.mul:
        # ndarray's own `*=` does not ask whether the other operand is a matrix.
        is_product = has_matrix_class and (out is None or is_matrix(out))
        function = np.dot if is_product else np.multiply
    if function in _RULES:
        keywords = kwargs if out is None else {**kwargs, "out": out}
        result = by_rule(_RULES[function], function, args, keywords)
        return _refuse(function) if result is NotImplemented else result
    if kwargs:
        _refuse(function)
    if function in (np.matmul, np.dot):
        result = _product(*args)
    elif type(function) is np.ufunc or (function is operator.pow and not has_matrix_class):
        result = _elementwise(function, *map(_bare, args))
    else:
        _refuse(function)
    if stype(result) is not DENSE:
        result = as_kind(result, sparse.csr_matrix if has_spmatrix else None)
    elif np.matrix in kinds or (has_matrix_class and function not in (np.matmul, np.dot)):
        result = as_kind(np.atleast_2d(result), np.matrix)
    return result if out is None else _in_place(out, result, function, args)


def _in_place(out: Any, result: Tensor, function: Any, args: tuple[Any, ...]) -> Any:
    if not isinstance(out, Traced) or (out.stype is DENSE and result.shape != out.shape):
        _refuse(function)
    if out.stype is DENSE:
        np.copyto(_bare(out), _bare(result) if stype(result) is DENSE else result.toarray())
        return out
    if out is not args[0] or len(args) != 2:
        _refuse(function)
    # SciPy scales in place, and LIL adds too. Otherwise Python binds the name to a new array.
    is_lil = out.kind in (sparse.lil_array, sparse.lil_matrix)
    scales = function in (np.multiply, np.dot, np.divide) and not np.shape(plain(args[1]))
    if not (scales or (is_lil and function in (np.add, np.subtract))):
        return result
    if getattr(vars(out).get("slot"), "name", "") is not None:
        raise TracingError("it changes a sparse array from outside the function in place")
    # These two formats store value by value, which converts whatever it is given.
    converts = is_lil or (out.kind is not None and issubclass(out.kind, dict))
    if not (converts or np.can_cast(result.dtype, out.dtype, "same_kind")):
        raise InvalidType(
            f"a result of {result.dtype} cannot be written to an array of {out.dtype}"
        )
    stored = result if stype(result) is not DENSE else cast_storage(result, stype=out.stype)
    return cast(stored, dtype=out.dtype, out=out)


def _product(lhs: Any, rhs: Any) -> Tensor:
    if not (np.shape(plain(lhs)) and np.shape(plain(rhs))):
        if stype(lhs) is stype(rhs) is DENSE:
            return np.dot(_bare(lhs), _bare(rhs))
        return _elementwise(np.multiply, _bare(lhs), _bare(rhs))
    if stype(lhs) is not DENSE and stype(rhs) is not DENSE:
        _leave_to_scipy()
        return dot(lhs, rhs, forward_stype="csr" if stype(lhs) is stype(rhs) else "default")
    _require_many_columns(lhs, rhs)
    return matmul(_bare(lhs), _bare(rhs))


def _require_many_columns(lhs: Any, rhs: Any) -> None:
    """A graph checks the indices on each call, which takes as long as a product with a vector."""
    if stype(lhs) is not DENSE or stype(rhs) is not DENSE:
        shape = np.shape(rhs)[1:] if stype(rhs) is DENSE else np.shape(lhs)[:-1]
        if example(math.prod(shape)) < _LEAST_COLUMNS:
            _leave_to_scipy()


def _elementwise(function: Any, *operands: Any) -> Tensor:
    if all(stype(each) is DENSE for each in operands):
        return function(*operands)
    _leave_to_scipy()
    if function is operator.pow and isinstance(operands[1], NUMBER) and operands[1] == 2:
        return unary.square(operands[0])
    operands = tuple(_scale(function, operands, each) for each in operands)
    numbers = [(at, each) for at, each in enumerate(operands) if isinstance(each, NUMBER)]
    arrays = [each for each in operands if not isinstance(each, NUMBER)]
    attributes = {"function": function, "numbers": numbers}
    found = row_for(definition_of(numpy_elementwise), [*map(described, arrays)], attributes)
    return found.op.operator(*arrays, **found.attrs) if found else _refuse(function)


def _scale(function: Any, operands: tuple[Any, ...], operand: Any) -> Any:
    """A factor that changes between calls, or that has a dtype, as an array without axes."""
    is_factor = function is np.multiply or (function is np.divide and operand is operands[1])
    is_changing = type(operand) is Number
    if is_factor and isinstance(operand, NUMBER):
        check = divisor if function is np.divide else factor
        operand = computed(check, operand) if is_changing else check(operand)
    if not (is_factor and isinstance(operand, NUMBER)) or type(operand) in (int, float):
        return operand.item() if isinstance(operand := concrete(operand), np.generic) else operand
    dtype = np.result_type(*(plain(x) if isinstance(x, NUMBER) else x.dtype for x in operands))
    return numpy_number(value=operand, dtype=dtype)


def factor(number: Any) -> Any:
    """SciPy scales only the stored values, where an operator makes NaN of the zeros."""
    if not np.isfinite(complex(number)):
        raise TracingError(f"it scales a sparse array by {number}, which only SciPy can")
    return number


def divisor(number: Any) -> Any:
    factor(1.0 / number)
    return number


def _reduced(function: Any, array: Tensor, axis: Any = None, dtype: Any = None) -> Tensor:
    keepdims = (array.kind is np.matrix or _is_spmatrix(array.kind)) and axis is not None
    reduce = reductions.sum if function is np.sum else reductions.mean
    if stype(array) is DENSE:
        result = function(_bare(array), axis, dtype, keepdims=keepdims)
    else:
        _leave_to_scipy()
        result = reduce(array, axis=concrete(axis), dtype=dtype, keepdims=keepdims)
    return as_kind(result, np.matrix) if result.ndim == array.ndim else scalar_if_0d(result)


class _Transposed:
    """`sparse.T`, which a product reads without forming it."""

    __array_ufunc__ = None

    def __init__(self, array: Tensor) -> None:
        self.T, self.shape, self.dtype, self.ndim = array, array.shape[::-1], array.dtype, 2

    def __matmul__(self, other: Any) -> Tensor:
        return self._product(self.T, other, transpose_a=True)

    def __rmatmul__(self, other: Any) -> Tensor:
        return self._product(other, self.T, transpose_b=True)

    dot = __matmul__

    def __mul__(self, other: Any) -> Tensor:
        return self @ other if self._multiplies_as_matrix(other) else self._other_use()

    def __rmul__(self, other: Any) -> Tensor:
        return self.__rmatmul__(other) if self._multiplies_as_matrix(other) else self._other_use()

    def _multiplies_as_matrix(self, other: Any) -> bool:
        return _is_spmatrix(self.T.kind) and np.ndim(plain(other)) > 0

    def _product(self, lhs: Any, rhs: Any, **transposed: Any) -> Tensor:
        if stype(lhs) is stype(rhs):
            _leave_to_scipy()
            return as_kind(dot(lhs, rhs, forward_stype="csr", **transposed), _as_csr(self.T.kind))
        _require_many_columns(lhs, rhs)
        result = dot(_bare(lhs), _bare(rhs), forward_stype="default", **transposed)
        return as_kind(result, np.matrix if np.matrix in map(kind_of, (lhs, rhs)) else None)

    def _other_use(self, *_: Any, **__: Any) -> NoReturn:
        _refuse("any use of `.T` but a product")

    __array__ = __getitem__ = __neg__ = __truediv__ = _other_use
    __add__ = __radd__ = __sub__ = __rsub__ = toarray = tocsr = sum = _other_use


def _transposed(array: Tensor) -> Any:
    return as_kind(_bare(array).T, np.matrix) if stype(array) is DENSE else _Transposed(array)


def _cast(array: Tensor, dtype: Any) -> Tensor:
    if stype(array) is not DENSE:
        _leave_to_scipy()
    return as_kind(cast(array, dtype=dtype), array.kind)


def _to_csr(array: Tensor) -> Tensor:
    """Any other format gives a copy, which a later `*=` tells from the array itself."""
    kind = _as_csr(array.kind)
    return array if array.kind is kind else as_kind(cast(array, dtype=array.dtype), kind)


_RULES: dict[Any, Callable[..., Any]] = {
    np.shape: lambda array: array.shape,
    np.ndim: lambda array: array.ndim,
    np.sum: partial(_reduced, np.sum),
    np.mean: partial(_reduced, np.mean),
    **dict.fromkeys(("transpose", np.transpose), _transposed),
    "astype": _cast,
    "copy": lambda array: _cast(array, array.dtype),
}

_SPARSE_METHODS: dict[str, Callable[..., Tensor]] = {
    "toarray": lambda array: cast_storage(array, stype=DENSE),
    "todense": lambda array: as_kind(array.toarray(), _as_csr(array.kind) and np.matrix),
    "tocsr": _to_csr,
    "multiply": lambda array, other: lowered(np.multiply, array, other),
    "power": lambda array, n: as_kind(_elementwise(operator.pow, array, n), _as_csr(array.kind)),
}


def constructed(
    kind: type, given: Any, /, shape: Any = None, dtype: Any = None, **more: Any
) -> Any:
    """SciPy's CSR and COO constructors, for values with their structure."""
    is_csr = kind in (sparse.csr_array, sparse.csr_matrix)
    if type(given) is not tuple or len(given) not in (2, 2 + is_csr) or more or shape is None:
        return NotImplemented
    _leave_to_scipy()
    values, *parts = map(as_array, given if len(given) == 3 else (given[0], *given[1]))
    values = values if dtype is None else values.astype(dtype)
    made = from_parts(values, *parts, shape=tuple(shape), compressed=len(given) == 3)
    return as_kind(made, None if kind is sparse.csr_array else kind)


def _part(array: Any, name: str) -> Any:
    """`data`, `indices`, `indptr` or `nnz`. They are SciPy's own for an array from outside."""
    sandbox, real = getattr(array.recorder, "sandbox", None), innermost(array)
    if sandbox and (found := sandbox.part_of(array, name)) is not None:
        return found
    if isinstance(real, Traced) or _as_csr(array.kind) is not array.kind:
        raise refused(f"it reads the {name} of a sparse array whose structure only a run has")
    if name != "data":
        return getattr(real, name)
    return values_at(array, real.indices, real.indptr, compressed=True)


class MatrixMethods:
    """The methods of SciPy's arrays and of `numpy.matrix` that an ndarray lacks."""

    def __getattr__(self: Any, name: str) -> Any:
        if name == "A" and self.kind is np.matrix:
            return _bare(self)
        if name == "A1" and self.kind is np.matrix:
            return _bare(self).ravel()
        if name in _SPARSE_METHODS and self.stype is not DENSE:
            return partial(_SPARSE_METHODS[name], self)
        if name in ("data", "indices", "indptr", "nnz") and self.stype is CSR:
            return _part(self, name)
        return super().__getattr__(name)  # type: ignore[misc]
