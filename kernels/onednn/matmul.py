"""dot and batch_dot of dense arrays."""

import math
from collections.abc import Callable
from typing import Any

from opswitch.dispatch.operator import Operator
from opswitch.kernels.onednn.costs import matrix_cost
from opswitch.kernels.onednn.declarations import Arg
from opswitch.kernels.onednn.kernel import launch, onednn_kernel, require_short_sums, require_size
from opswitch.kernels.onednn.memory import strided
from opswitch.kernels.onednn.operands import Operand, read, written
from opswitch.kernels.onednn.primitive import Descriptor
from opswitch.operators.arrays.dot import batch_dot, dot, matrix_shape, product_shape
from opswitch.registry.records import Prepared
from opswitch.storage import Shape, Spec
from opswitch.storage.layout import row_major

# With fewer multiplications than this, NumPy's BLAS is done before a primitive has started.
_LEAST_WORK = 1 << 21


def _operand(source: int, spec: Spec, stack: Shape, transposed: bool) -> Operand:
    """An input seen as a `stack` of matrices. One that lies transposed is read as it lies."""
    plain = row_major(spec.ndim)
    swapped = (*plain[:-2], *plain[-2:][::-1])
    lies_swapped = (
        spec.shape[-2:] == stack[1:] and not spec.is_contiguous() and spec.is_contiguous(swapped)
    )
    batch, rows, columns = stack
    shape = (batch, columns, rows) if transposed else stack
    desc = strided(shape, (0, 2, 1) if transposed != lies_swapped else None)
    return read(source, spec, swapped if lies_swapped else plain)._replace(desc=desc)


def _dot_stacks(lhs: Spec, rhs: Spec, transpose_a: bool, transpose_b: bool) -> tuple[Shape, Shape]:
    return (1, *matrix_shape(lhs.shape, not transpose_a)), (
        1,
        *matrix_shape(rhs.shape, transpose_b),
    )


def _batch_stacks(lhs: Spec, rhs: Spec, *_: bool) -> tuple[Shape, Shape]:
    batch = math.prod(lhs.shape[:-2])
    return (batch, *lhs.shape[-2:]), (batch, *rhs.shape[-2:])


def _attach(
    op: Operator[..., Any],
    stacks: Callable[..., tuple[Shape, Shape]],
    rank: Callable[[int, int], int],
) -> None:
    """`stacks` sees both inputs as (batch, rows, columns), and `rank` gives that of the result."""

    def slower(
        lhs: Spec, rhs: Spec, *, transpose_a: bool, transpose_b: bool, **_: Any
    ) -> str | None:
        left, right = stacks(lhs, rhs, transpose_a, transpose_b)
        rows, columns = product_shape(left[1:], right[1:], transpose_a, transpose_b)
        if 1 in (rows, columns):
            return "NumPy is faster on a matrix times a vector"
        if lhs.size * columns < _LEAST_WORK:
            return f"NumPy is faster below {_LEAST_WORK} multiplications"
        return None

    @onednn_kernel(op, slower=slower, fcompute=True, cost=matrix_cost)
    def prepare(
        lhs: Spec, rhs: Spec, *, transpose_a: bool, transpose_b: bool, **_: Any
    ) -> Prepared:
        left, right = stacks(lhs, rhs, transpose_a, transpose_b)
        result = left[0], *product_shape(left[1:], right[1:], transpose_a, transpose_b)
        require_size(result)
        require_short_sums(result[1], left[1 if transpose_a else 2], result[2])
        source, weights = _operand(0, lhs, left, transpose_a), _operand(1, rhs, right, transpose_b)
        descriptor = Descriptor("matmul", source.desc, weights.desc, None, strided(result))
        order = row_major(rank(lhs.ndim, rhs.ndim))
        operands = {Arg.SRC: source, Arg.WEIGHTS: weights, Arg.DST: written(order)}
        return launch(descriptor, operands, order)


_attach(dot, _dot_stacks, lambda left, right: max(left + right - 2, 1))
_attach(batch_dot, _batch_stacks, max)
