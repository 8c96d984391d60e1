"""Generated kernels for large CSR arrays. What they decline runs on MKL or SciPy."""

from functools import partial, reduce
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator, definition_of
from opswitch.dispatch.settings import current_flags
from opswitch.kernels.llvm.jit.library import llvm
from opswitch.kernels.llvm.jit.registration import llvm_kernel, too_few
from opswitch.kernels.llvm.loops.built_ins import UNARY, elementwise_formula
from opswitch.kernels.llvm.sparse import routines as routines
from opswitch.kernels.sparse.dot import csr_times, dense_times
from opswitch.kernels.sparse.long_sums import has_long_rows
from opswitch.kernels.sparse.unary import moves_zero
from opswitch.operators.arrays import binary, reductions, scalar
from opswitch.operators.arrays.casting import cast_storage
from opswitch.operators.arrays.concat import concat
from opswitch.operators.arrays.dot import as_matrix, dot
from opswitch.operators.define.axes import reduced_axes, reduced_count, reduced_shape
from opswitch.operators.fused.loop import WORTH_COMPILING, Loop
from opswitch.operators.primitives.structure import stored_rows
from opswitch.registry import table
from opswitch.registry.modes import FCOMPUTE_EX
from opswitch.registry.records import BUILT_IN_PRIORITY, Function, Kernel, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Array, Spec
from opswitch.storage.csr import IN_A_ROW, MANY_VALUES, Csr

_SAME = Loop(1, (), [0])
_NORMS = {1: Loop(1, [(np.absolute, [0], "d")], [1]), 2: Loop(1, [(np.square, [0], "d")], [1])}


def _another_is_preferred() -> str | None:
    """The SciPy kernels run the stored values on the preferred backend."""
    prefer = current_flags().prefer
    return f"prefer={prefer!r} leaves sparse arrays to the other kernels" if prefer else None


def _few_values(*specs: Spec, **_: Any) -> str | None:
    if not any(spec.many_values for spec in specs):
        return f"compiling does not pay below {MANY_VALUES} stored values"
    return _another_is_preferred()


def _small_result(first: Spec, *_: Spec, **__: Any) -> str | None:
    return too_few(first.size, 2 * MANY_VALUES) or _another_is_preferred()


def _attach(
    op: Operator[..., Any], function: Function, *stypes: Any, variant: str = "csr", **fields: Any
) -> None:
    """By default the kernel checks the indices, so it must use them only through such routines."""
    unless = fields.pop("unless", None)

    def cannot(first: Spec, *others: Spec, **attrs: Any) -> str | None:
        if first.dtype.char not in "fd" or any(each.dtype != first.dtype for each in others):
            return "takes inputs that are all float32 or all float64"
        return unless(first, *others, **attrs) if unless else None

    takes = tuple(frozenset(each if type(each) is tuple else [each]) for each in stypes)
    fields = {"stypes": takes, "slower": _few_values, "checks_indices": True, **fields}
    name, priority = f"llvm_{op.__name__}_{variant}", BUILT_IN_PRIORITY + 1
    kernel = Kernel(name, function, FCOMPUTE_EX, "llvm", priority, unless=cannot, **fields)
    table.add_kernel(definition_of(op), kernel)


def _few_values_or_extended(op: Operator[..., Any], data: Spec, **_: Any) -> str | None:
    has_own = definition_of(op).has_own_kernel
    return "an extension's kernel may take the stored values" if has_own else _few_values(data)


def _prepare_elementwise(op: Operator[..., Any], data: Spec, **attrs: Any) -> Prepared:
    program, given = elementwise_formula(op, data, **attrs)
    numbers = np.array(given, data.dtype)

    def run(matrix: Csr, out: None) -> Csr:
        return routines.stacked([matrix], program, numbers, matrix.indices.dtype)

    return Prepared(run, implementation=llvm().code_path)


def _concat(*parts: Csr, **_: Any) -> Csr:
    return routines.stacked(parts, _SAME, np.empty(0, parts[0].dtype))


def _product(lhs: Csr, rhs: Array, **_: Any) -> Array:
    if has_long_rows(lhs, lhs.dtype):
        raise Unsupported("sums over long rows would drift")
    product = routines.multiply(lhs, as_matrix(rhs, False), transposed=False)
    return product.reshape(lhs.shape[0], *rhs.shape[1:])


def _cannot_multiply(
    lhs: Spec, rhs: Spec, *, forward_stype: str | None, **transposes: bool
) -> str | None:
    if any(transposes.values()) or forward_stype not in (None, DENSE) or not rhs.is_contiguous():
        return "takes no transposes and a C-contiguous 'rhs', and gives a dense result"
    return None


def _merge(function: np.ufunc, *terms: Csr, **_: Any) -> Csr:
    return reduce(partial(routines.merged, function), terms)


def _cannot_merge(first: Spec, *others: Spec, **_: Any) -> str | None:
    if not 0 < len(others) < IN_A_ROW or any(each.shape != first.shape for each in others):
        return f"takes 2 to {IN_A_ROW} arrays of one shape"
    return None


def _cannot_spread(*specs: Spec, stype: str = DENSE) -> str | None:
    if stype != DENSE:
        return "gives a dense result"
    fits = all(each.shape == specs[0].shape and each.is_contiguous() for each in specs)
    return None if fits else "takes a C-contiguous dense array of the same shape"


def _cannot_reduce(
    data: Spec, *, axis: Any, exclude: bool, ord: int = 1, **attrs: Any
) -> str | None:
    if attrs.get("dtype") is not None or attrs.get("initial") is not None:
        return "takes no dtype and no initial value"
    if ord == 2 and data.dtype.char == "d":
        return "squares of float64 may leave its range"
    return None if reduced_axes(2, axis, exclude) else "no axis is reduced"


@np.errstate(all="ignore")
def _reduce(
    averages: bool, data: Csr, *, axis: Any, exclude: bool, keepdims: bool, ord: int = 0, **_: Any
) -> Array:
    axes = reduced_axes(2, axis, exclude)
    sums = routines.sums(data, axes, _NORMS.get(ord, _SAME))
    if averages:
        sums = sums / float(reduced_count(data.shape, axes))
    result = np.asarray(np.sqrt(sums) if ord == 2 else sums, data.dtype)
    return result.reshape(reduced_shape(data.shape, axes, True)) if keepdims else result


def _not_a_structure(indptr: Spec, indices: Spec) -> str | None:
    is_usual = {indptr.dtype, indices.dtype} <= {np.dtype(np.int32), np.dtype(np.int64)}
    return None if is_usual and indices.size and indptr.size > 1 else "takes int32 or int64 indices"


def _few_indices(indptr: Spec, indices: Spec) -> str | None:
    return too_few(indices.size, WORTH_COMPILING // 4, "indices")


@llvm_kernel(stored_rows, unless=_not_a_structure, slower=_few_indices, cost=None)
def _stored_rows(*_: Spec) -> Prepared:
    return Prepared(
        lambda indptr, _, out: routines.stored_rows(indptr, out), implementation=llvm().code_path
    )


for _op in (*(row.op for row in UNARY.values() if row.keeps_zero), *scalar.MAY_KEEP_ZERO):
    _unless, _slower = partial(moves_zero, _op), partial(_few_values_or_extended, _op)
    _prepare = partial(_prepare_elementwise, _op)
    _attach(_op, _prepare, CSR, unless=_unless, slower=_slower, prepared=True)

_attach(concat, _concat, CSR)

for _op in (reductions.sum, reductions.mean, reductions.norm):
    _kernel = partial(_reduce, _op is reductions.mean)
    _attach(_op, _kernel, CSR, unless=_cannot_reduce)

# The usual product checks as it goes. The others share SciPy's steps, which need valid input.
_attach(dot, _product, CSR, DENSE, unless=_cannot_multiply)
for _variant, _product_of, *_stypes in (
    ("lhs", csr_times, CSR, (DENSE, ROW_SPARSE)),
    ("rhs", dense_times, DENSE, CSR),
):
    _kernel = partial(_product_of, routines.multiply)
    _attach(dot, _kernel, *_stypes, variant=_variant, checks_indices=False)

for _function, _ops in (
    (np.add, (binary.elemwise_add, binary.broadcast_add, binary.add_n)),
    (np.subtract, (binary.elemwise_sub, binary.broadcast_sub)),
    (np.multiply, (binary.elemwise_mul, binary.broadcast_mul)),
):
    for _op in _ops:
        _attach(_op, partial(_merge, _function), CSR, unless=_cannot_merge, checks_indices=False)

_spreading = partial(_attach, unless=_cannot_spread, slower=_small_result)
_spreading(cast_storage, lambda data, stype: routines.spread(data), CSR)
for _op in (binary.elemwise_add, binary.broadcast_add):
    _spreading(_op, routines.spread, CSR, DENSE, variant="lhs")
    _spreading(_op, lambda lhs, rhs: routines.spread(rhs, lhs), DENSE, CSR, variant="rhs")
