"""Finding an axis along which a loop's passes keep apart, as rows do while it goes by columns.

All the passes can then run on one *strip* of that axis, which stays in the cache, before the next.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from opswitch.operators.fused import script
from opswitch.operators.fused.script import Code, Compute, Lines, Repeat, Size, Strips, Subscript
from opswitch.runtime.pool import CACHE_LINE
from opswitch.storage.lengths import example

# About the bytes that one pass over a strip touches, and the shortest axis that is worth cutting.
_STRIP_BYTES, _SHORTEST = 1 << 15, 256


def strips_of(code: Code, integers: Sequence[Any], written: Sequence[int]) -> Strips | None:
    """`written` are the positions of the inputs that the code changes."""
    statements, lengths = [*_statements(code.root.root)], example([*integers])
    known: dict[Size, int] = {((1, (at,)),): each for at, each in enumerate(lengths)}
    large = [each for each in statements if type(each) is Compute and each.may_be_large]
    if not (large and _repeats(code.root.root)):
        return None
    rows = large[0].shape[0]
    # Another length that is equal could meet this one in a broadcast.
    if known.get(rows, 0) < _SHORTEST or lengths.count(known[rows]) > 1:
        return None
    if any(each.shape.count(rows) > 1 for each in code.arrays):
        return None
    cut = {at: each.shape.index(rows) for at, each in enumerate(code.arrays) if rows in each.shape}
    keeps_apart = all(_keeps_apart(each, code, rows, cut) for each in statements)
    if not (keeps_apart and _always_works(code.root.root, rows)):
        return None
    columns = {x.array for x in statements if type(x) is Subscript and _takes_last(x)}

    def bytes_per_row(array: int) -> int:
        dtype, shape = code.arrays[array]
        others = (x if type(x) is int else known.get(x, 1) for x in shape if x != rows)
        return math.prod(others) * (CACHE_LINE if array in columns else dtype.itemsize)

    touched = {x for each in large for x in (*each.inputs, *each.outputs) if x in cut}
    longest = _STRIP_BYTES // max(sum(map(bytes_per_row, touched)), 1)
    return Strips(rows, 1 << longest.bit_length(), tuple(written))


def _statements(lines: Lines) -> Iterator[Any]:
    for each in lines.statements:
        yield each
        if type(each) is Repeat:
            yield from _statements(each.root)
    for arm in lines.arms:
        yield from _statements(arm)


def _repeats(lines: Lines) -> bool:
    return lines.repeats or any(map(_repeats, lines.arms))


def _always_works(lines: Lines, rows: Size) -> bool:
    """Each strip repeats the steps on single numbers, so no pass may consist of those alone."""
    if any(type(each) is Compute and rows in each.shape for each in lines.statements):
        return True
    return all(_always_works(arm, rows) for arm in lines.arms) and not lines.repeats


def _takes_last(view: Subscript) -> bool:
    return bool(view.entries) and type(view.entries[-1]) is script.Take


def _keeps_apart(statement: Any, code: Code, rows: Size, cut: dict[int, int]) -> bool:
    """Whether each row of its results needs only that row. `cut` has each array's axis of rows."""
    match statement:
        case Compute(program, inputs, outputs, shape):
            results = [*outputs, *(inputs[target] for target, _ in program.writes)]
            if rows not in shape:
                is_small = all(type(each) is int for each in shape)
                return is_small and not program.writes and cut.keys().isdisjoint(inputs)
            is_looked_up = any(inputs[at] in cut for at in program.tables())
            is_first = shape[0] == rows and shape.count(rows) == 1 and 0 not in program.axes
            return is_first and not is_looked_up and cut.keys() >= {*results}
        case Subscript(array, source, entries) if array in cut and source in cut:
            taken = [at for at, each in enumerate(entries) if each is not None]
            kept = [at for at, each in enumerate(entries) if type(each) is not script.Take]
            at = taken[cut[source]]
            return at == kept[cut[array]] and entries[at] == script.Slice(0, 1)
        case script.Reshape(array, source) if array in cut and source in cut:
            old, new = ([x for x in code.arrays[each].shape if x != 1] for each in (source, array))
            return old == new
        case Subscript(array, source) | script.Reshape(array, source):
            return array not in cut and source not in cut
        case script.Arange(array) | script.Push(array) | script.Pop(array):
            return array not in cut
        case Repeat(root):
            return not _repeats(root)
    # These name one array, or give each axis of another its own length.
    return isinstance(
        statement,
        script.Literal | script.Count | script.Allocate | script.Release | script.Bind
        | script.Require | script.Permute | script.Broadcast,
    )  # fmt: skip
