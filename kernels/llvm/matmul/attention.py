"""The generated kernel of attention. No scores but those of one vector of queries are stored."""

import math

import numpy as np

from opswitch.kernels.llvm.jit.launch import Launch
from opswitch.kernels.llvm.jit.registration import llvm_kernel, of_launches
from opswitch.kernels.llvm.jit.variant import MOST_TASKS, AttentionFields, Nest, Variant
from opswitch.kernels.llvm.loops.kernel import why_not
from opswitch.kernels.llvm.loops.nest import argument_table, loop_strides, row_of
from opswitch.kernels.llvm.matmul.tiling import THREADED_FROM, accesses, usual_tile
from opswitch.operators.define.checks import not_float32
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.loop_layers import attention, carried_values
from opswitch.registry.records import Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Spec
from opswitch.storage.layout import row_major
from opswitch.storage.lengths import example
from opswitch.storage.spec import spec_in_order

# What a softmax costs, counted as multiplications.
_PER_SCORE = 50
_MANY_QUERIES = 128


def _row_to_copy(queries: int, length: int, stride: int, step: int) -> int:
    """Rows that lie among those of other heads fall into few sets of the cache, and so leave it."""
    return 4 * length * (queries >= _MANY_QUERIES and step == 4 and stride > 4 * length)


@llvm_kernel(
    attention, unless=lambda *specs, program: not_float32(*specs[:3]), slower=None, cost=None
)
def _prepare(queries: Spec, keys: Spec, values: Spec, *others: Spec, program: Loop) -> Prepared:
    *batch, count, depth = queries.shape
    shape, width = (*batch, count, keys.shape[-1]), values.shape[-1]
    if reason := why_not(Spec(shape, np.float32), *others, program=program):
        raise Unsupported(reason)
    if not (depth and width) or carried_values(program) is None:
        raise Unsupported("an array is empty, or the loop needs more room than the scores have")
    # With the heads inside the tokens, joining them again is a view.
    plain = row_major(len(shape))
    order = (plain[0], plain[-2], *plain[1:-2], plain[-1]) if len(batch) > 1 else plain
    result, tile = spec_in_order(Spec((*batch, count, width), np.float32), order), usual_tile(2)

    strides = [loop_strides(each, shape) for each in (*others, result)]
    specs = [*others, result]
    variant = Variant(
        program, *accesses(program, specs, strides, -2, -1), tile.columns, walks=True, tile=tile
    )
    arrays = [queries.strides, *strides, keys.strides, values.strides]
    by_query = [tile.columns * each[-2] for each in arrays[:-2]]
    outer = [row_of(variant, -(-count // tile.columns), by_query, position=tile.columns)]
    for axis in reversed(range(len(batch))):
        outer.append(row_of(variant, batch[axis], [each[axis] for each in arrays]))
    by_key = row_of(variant, shape[-1], [0, *(each[-1] for each in strides[:-1])])
    query, key, value = queries.strides[-2:], keys.strides[:-3:-1], values.strides[-2:]
    copied = _row_to_copy(count, depth, *key), _row_to_copy(count, width, *value)
    fields = AttentionFields._make(
        (0, depth, width, *query, *key, *value, *result.strides[-2:], *copied)
    )
    items = math.prod(each[0] for each in outer)
    head = [items, -(-items // MOST_TASKS), count, tile.columns, shape[-1], shape[-1]]
    table = argument_table(head, [4, *(each[-2] for each in strides), *fields], [outer, [by_key]])
    cycles = items * (shape[-1] + tile.columns) * (depth + width + _PER_SCORE)
    launch = Launch(Nest(variant, table, example(cycles) >= THREADED_FROM and example(items) > 1))
    return of_launches(
        [queries, keys, values, *others, result],
        [(launch, lambda given: [given[0], *given[3:], *given[1:3]])],
    )
