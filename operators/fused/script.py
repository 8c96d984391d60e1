"""`Script`: a region as views, fused loops and jumps, from which its driver is generated.

A script holds no long length. Those are among its *integers*, which arrive at run time, so one
driver serves all of them. Arrays are named by number.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import attrs

from opswitch.operators.define.checks import DType
from opswitch.operators.fused.loop import Loop
from opswitch.storage import Array
from opswitch.storage.lengths import Length, replaced

#: An integer up to this is part of the code, and so is each element of an array of this size.
TINY = 16

#: A small integer, or a sum of terms. A term is a coefficient and the names that it multiplies:
#: from 0 up those of the script's integers, and from -1 down those that `Bind` gives a value.
Size = int | tuple[tuple[int, tuple[int, ...]], ...]


class Declared(NamedTuple):
    dtype: DType
    shape: tuple[Size, ...]


@attrs.frozen
class Literal:
    """An array without axes, whose bytes read as this signed integer."""

    array: int
    bits: int


@attrs.frozen
class Count:
    """An array without axes that holds a size."""

    array: int
    size: Size


@attrs.frozen
class Arange:
    array: int


@attrs.frozen
class Allocate:
    """An array with any contents."""

    array: int


@attrs.frozen
class Release:
    """Nothing reads this array's memory again."""

    array: int


@attrs.frozen
class Bind:
    name: int
    array: int


@attrs.frozen
class Take:
    """Drops an axis. The index is the value of `array`, or else `position`, and may be negative."""

    array: int | None
    position: Size = 0


@attrs.frozen
class Slice:
    """It has as many elements as the result's axis, all of which must lie in the source."""

    start: Size
    step: int


@attrs.frozen
class Subscript:
    """A view. An entry of None adds an axis, and each other indexes the source's next."""

    array: int
    source: int
    entries: tuple[Take | Slice | None, ...]


@attrs.frozen
class Permute:
    array: int
    source: int
    axes: tuple[int, ...]


@attrs.frozen
class Broadcast:
    array: int
    source: int


@attrs.frozen
class Reshape:
    """A view of the source, or of a copy. Nothing may depend on which."""

    array: int
    source: int


@attrs.frozen
class Compute:
    """A fused loop of this shape.

    width: how many registers a vector should fill, where nothing speaks against it.
    may_be_large: it may have enough work for threads.
    """

    program: Loop
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    shape: tuple[Size, ...]
    width: int
    may_be_large: bool


@attrs.frozen
class Require:
    array: int


@attrs.frozen
class Push:
    array: int


@attrs.frozen
class Pop:
    array: int


@attrs.frozen
class Lines:
    """As a region's `Block`, with statements for nodes and numbers for slots."""

    statements: tuple[Any, ...]
    outputs: tuple[int, ...]
    arms: tuple["Lines", ...]
    repeats: bool


@attrs.frozen
class Repeat:
    """A region. The `carried` arrays start as copies of the `initial` ones."""

    root: Lines
    carried: tuple[int, ...]
    initial: tuple[int, ...]
    results: tuple[int, ...]


class Strips(NamedTuple):
    """The code may run for each part of the axis that has the length `rows`, in any order.

    longest: how many rows a part should have at most.
    written: the positions of the inputs that must then overlap no other.
    """

    rows: Size
    longest: int
    written: tuple[int, ...]


@attrs.frozen(cache_hash=True)
class Code:
    """The `inputs` are given. Those that are `numbers` have no axes, and never change."""

    arrays: tuple[Declared, ...]
    inputs: tuple[int, ...]
    numbers: tuple[int, ...]
    root: Repeat
    strips: Strips | None = None


@attrs.frozen(eq=False)
class Script:
    """`constants` are the code's last inputs, which follow those of the call."""

    code: Code
    integers: Sequence[Any]
    constants: Sequence[Array]

    def with_lengths(self, convert: Callable[[Length], Any]) -> "Script":
        return Script(self.code, replaced(convert, list(self.integers)), self.constants)
