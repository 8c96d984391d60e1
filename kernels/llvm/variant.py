"""What the code of a kernel depends on. Lengths, strides and addresses are its arguments."""

from enum import IntEnum
from typing import NamedTuple

from opswitch.operators.checks import DType
from opswitch.operators.loop import Loop

# Buffers on a thread's stack hold a value for each element of a tile, or of a row that fits.
LONGEST_TILE = 1024
LONGEST_SAVED_ROW = 4096
# The threads share a flag for each.
MOST_TASKS = 256


class Access(NamedTuple):
    """An array that a kernel reads a value from, or writes one to.

    step: between neighbours along the vector axis, in elements. None if it is an argument.
    spans: whether it varies along the reduced axes.
    fixed: whether it is one number.
    """

    value: int
    dtype: DType
    step: int | None
    spans: bool
    fixed: bool


class Variant(NamedTuple):
    """A kernel computes the values of `sinks` from those of `sources`, by `program`.

    by_rows: the vector axis is a reduced one, so each reduction ends by combining its lanes.
        Otherwise each lane has a result of its own.
    walks: there are reduced axes besides the vector axis.
    long_sums: a lane adds up so many values that plain sums would drift.
    saves_rows: a row fits in a buffer, so that costly values need not be computed in each pass.
    """

    program: Loop
    sources: tuple[Access, ...]
    sinks: tuple[Access, ...]
    lanes: int
    by_rows: bool
    walks: bool
    long_sums: bool
    saves_rows: bool

    @property
    def cursors(self) -> int:
        """How many numbers an axis advances: each array's address, then `POSITION` and `TERM`.

        They fill a vector, whose length is best a power of two.
        """
        return 1 << (len(self.sources) + len(self.sinks) + 1).bit_length()


# The last two cursors: where a work item starts along the vector axis, and among the terms.
POSITION, TERM = -2, -1


class Field(IntEnum):
    """The head of a kernel's table of int64 arguments.

    From `STRIDES` on come each array's stride along the vector axis, then the length and stride of
    each indexed axis of each table. An axis of a walk is its length and what it adds to each
    cursor, and the innermost comes first.
    """

    PARALLEL = 0  # The address of `GOMP_parallel`.
    THREAD_NUMBER = 1  # That of `omp_get_thread_num`.
    ITEMS = 2  # The count of work items, which is the product of the outer axes.
    ITEMS_PER_TASK = 3
    LENGTH = 4  # Of the vector axis.
    TILE = 5  # How much of that an item covers.
    TERMS = 6  # The product of the reduced axes besides the vector axis.
    TERMS_PER_ITEM = 7
    OUTER_AT = 8  # Where in the table the outer axes start.
    OUTER_RANK = 9
    REDUCED_AT = 10
    REDUCED_RANK = 11
    STRIDES = 12
