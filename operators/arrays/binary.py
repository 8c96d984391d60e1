"""Element-wise functions of two inputs, with equal shapes or broadcast, and of several."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opswitch.dispatch.operator import Operator, definition_of, operator
from opswitch.operators.arrays import rows
from opswitch.operators.arrays.casting import cast_storage
from opswitch.operators.arrays.unary import negative
from opswitch.operators.define import checks, signatures
from opswitch.operators.define.registration import built_in
from opswitch.operators.define.summation import accumulator
from opswitch.operators.primitives.elementwise import densified
from opswitch.registry.facts import Reads, reading
from opswitch.registry.modes import FCOMPUTE, FCOMPUTE_EX, StorageAnswer, StorageQuery
from opswitch.registry.records import BUILT_IN_PRIORITY
from opswitch.registry.rules import dense_rule, onednn_rule
from opswitch.registry.samples import Sample, Uniform
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.storage import CSR, DENSE, ROW_SPARSE, Shape, Spec, StorageType, Tensor
from opswitch.storage.spec import broadcast_shapes
from opswitch.storage.tensors import stype

Binary = Operator[..., Tensor]
# The result's storage type for each pair of inputs that has a sparse kernel.
Served = Mapping[tuple[StorageType, ...], StorageType]

_SPARSE = (CSR, ROW_SPARSE)
_ALIKE: Served = {(kind, kind): kind for kind in _SPARSE}
_QUOTIENTS: Served = {(kind, DENSE): kind for kind in _SPARSE}
_PRODUCTS: Served = {**_ALIKE, **_QUOTIENTS, **{(DENSE, kind): kind for kind in _SPARSE}}
_SUMS: Served = {**dict.fromkeys(_PRODUCTS, DENSE), **_ALIKE}

#: Every operator that `binary_operator` has made.
OF_TWO: list[Binary] = []


@signatures.binary
def binary_operator(name: str, function: np.ufunc, served: Served, broadcasts: bool) -> Binary:
    def body(lhs: Tensor, rhs: Tensor) -> Tensor:
        return function(lhs, rhs)

    shapes = "broadcast against each other" if broadcasts else "of one shape"
    body.__name__, body.__doc__ = name, f"`numpy.{function.__name__}` of two arrays {shapes}."
    op = built_in(as_primitive=lambda lhs, rhs: rows.elementwise(function))(body)
    OF_TWO.append(op)

    def storage_rule(query: StorageQuery) -> StorageAnswer:
        return (FCOMPUTE_EX, served[query.stypes]) if query.stypes in served else dense_rule(query)

    op.infer_storage(onednn_rule(sparse=storage_rule) if name == "elemwise_add" else storage_rule)

    @op.infer_shape
    def shape_rule(lhs: Spec, rhs: Spec) -> Spec:
        dtype = checks.result_dtype(function, lhs=lhs, rhs=rhs)
        if not broadcasts:
            checks.shape("rhs", rhs, lhs.shape, "like 'lhs' (the broadcast operators allow more)")
        if served.get((lhs.stype, rhs.stype)) is CSR:
            for input_name, spec in (("lhs", lhs), ("rhs", rhs)):
                checks.rank(input_name, spec, 0, 2, "for a csr result; cast_storage the csr input")
        return Spec(broadcast_shape(lhs, rhs), dtype)

    op.add_samples(Sample((2, 3, 4), Uniform((3, 1) if broadcasts else (2, 3, 4), 0.5, 2)))
    for left, right in served:
        shape = (1, 6) if broadcasts else (5, 6)
        op.add_samples(Sample(Uniform((5, 6), stype=left), Uniform(shape, 0.5, 2, right)))
    return op


def broadcast_shape(lhs: Tensor, rhs: Tensor) -> Shape:
    try:
        return broadcast_shapes(lhs.shape, rhs.shape)
    except InvalidValue:
        raise InvalidValue(
            f"'rhs' must have a shape that broadcasts with {lhs.shape} of 'lhs', got {rhs.shape}"
        ) from None


def _applied(same: Binary, broadcast: Binary, lhs: Tensor, rhs: Tensor) -> Tensor:
    if max(lhs.ndim, rhs.ndim) > 2:
        # The result would be CSR, which has only two axes.
        lhs, rhs = (cast_storage(x, stype=DENSE) if stype(x) is CSR else x for x in (lhs, rhs))
    return (same if lhs.shape == rhs.shape else broadcast)(lhs, rhs)


def times(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _applied(elemwise_mul, broadcast_mul, lhs, rhs)


def _over(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _applied(elemwise_div, broadcast_div, lhs, rhs)


def _gradient(of_lhs: Callable[..., Tensor], of_rhs: Callable[..., Tensor]) -> Callable[..., Any]:
    def gradient(
        dy: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor, *, wanted: tuple[bool, ...] = (True, True)
    ) -> tuple[Tensor, ...]:
        def of(operand: Tensor, partial: Callable[..., Tensor]) -> Tensor:
            found = partial(dy, y, lhs, rhs)
            # Sparsity that comes from the other operand would only make earlier steps fall back.
            is_kept = stype(found) is not DENSE and found.shape == operand.shape
            if is_kept and stype(dy) is DENSE and stype(operand) is DENSE:
                return cast_storage(found, stype=DENSE)
            return found

        return of(lhs, of_lhs) if wanted[0] else None, of(rhs, of_rhs) if wanted[1] else None

    return gradient


@signatures.binary.twice
def _both_spellings(
    name: str, function: np.ufunc, served: Served, *partials: Callable[..., Tensor]
) -> tuple[Binary, Binary]:
    """`partials` give each operand's gradient from (dy, y, lhs, rhs)."""
    same = binary_operator(f"elemwise_{name}", function, served, broadcasts=False)
    broadcast = binary_operator(f"broadcast_{name}", function, served, broadcasts=True)
    for op in (same, broadcast):
        op.gradient(_gradient(*partials))
        if served is _SUMS:
            op.infer_bound(lambda lhs, rhs: lhs + rhs)
    return same, broadcast


elemwise_add, broadcast_add = _both_spellings(
    "add", np.add, _SUMS, lambda dy, *_: dy, lambda dy, *_: dy
)
elemwise_sub, broadcast_sub = _both_spellings(
    "sub", np.subtract, _SUMS, lambda dy, *_: dy, lambda dy, *_: negative(dy)
)
elemwise_mul, broadcast_mul = _both_spellings(
    "mul",
    np.multiply,
    _PRODUCTS,
    lambda dy, y, lhs, rhs: times(dy, rhs),
    lambda dy, y, lhs, rhs: times(dy, lhs),
)
elemwise_div, broadcast_div = _both_spellings(
    "div",
    np.divide,
    _QUOTIENTS,
    lambda dy, y, lhs, rhs: _over(dy, rhs),
    lambda dy, y, lhs, rhs: negative(_over(times(dy, y), rhs)),
)


@operator
def add_n(*args: Tensor, num_args: int | None = None) -> Tensor:
    """The sum of any number of arrays of one shape."""
    dtype = np.result_type(*{term.dtype for term in args})
    total = args[0].astype(accumulator(dtype, len(args)))
    for term in args[1:]:
        total += term
    return total.astype(dtype, copy=False)


@add_n.infer_storage
def _add_n_rule(query: StorageQuery) -> StorageAnswer:
    if query.all_dense:
        return FCOMPUTE
    return FCOMPUTE_EX, query.stypes[0] if len(set(query.stypes)) == 1 else DENSE


@add_n.infer_shape
def _add_n_shape(*args: Spec, num_args: int | None) -> Spec:
    if not args:
        raise InvalidType("input 'args' must be at least one array, got none")
    checks.implied("num_args", num_args, len(args))
    for position, spec in enumerate(args):
        checks.real(**{f"args[{position}]": spec})
        checks.shape(f"args[{position}]", spec, args[0].shape, "like the first")
    return Spec(args[0].shape, np.result_type(*{spec.dtype for spec in args}))


add_n.gradient(lambda dy, y, *args, num_args: (dy,) * len(args))
add_n.add_samples(
    Sample((2, 3, 4)),
    *(Sample(*[Uniform((5, 4), stype=kind)] * 3) for kind in StorageType),
    Sample(*(Uniform((5, 4), stype=kind) for kind in StorageType)),
)


@operator(name="_backward_add", num_outputs=2, returns_view=True)
def backward_add(out_grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of both terms of a sum. Each is `out_grad` itself, not a copy."""
    return out_grad, out_grad


backward_add.gradient(lambda dy, y, out_grad: (elemwise_add(*dy),))
backward_add.infer_shape(lambda out_grad: (out_grad, out_grad))
backward_add.infer_storage(onednn_rule(sparse=lambda query: (FCOMPUTE_EX, query.stypes[0])))
backward_add.add_samples(
    *(Sample(Uniform((5, 3), stype=s)) for s in ("default", "csr", "row_sparse"))
)
# There is no work for oneDNN to do, so the body also serves the mode that the shared rule gives.
backward_add.fcompute_ex(
    definition_of(backward_add).body,
    backend="numpy",
    stypes=["default"],
    priority=BUILT_IN_PRIORITY,
)


# MXNet gives this spelling a backward operator of its own, whose mode users can observe.
@elemwise_add.gradient(replace=True)
@reading(Reads(inputs=False, result=False))
def _sum_gradient(dy: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    return backward_add(dy)


broadcast_maximum = binary_operator("broadcast_maximum", np.maximum, {}, broadcasts=True)
broadcast_minimum = binary_operator("broadcast_minimum", np.minimum, {}, broadcasts=True)


def _extremum_gradient(dy: Tensor, y: Tensor, lhs: Tensor, rhs: Tensor) -> tuple[Tensor, Tensor]:
    """At a tie MXNet gives `lhs` the whole gradient, where NumPy code gets a half."""
    dy, took_lhs = densified(dy), densified(lhs) == y
    return np.where(took_lhs, dy, 0), np.where(took_lhs, 0, dy)


broadcast_maximum.gradient(_extremum_gradient)
broadcast_minimum.gradient(_extremum_gradient)
