"""What the code of a kernel depends on. Lengths, strides and addresses are its arguments."""

from enum import IntEnum
from typing import Any, Literal, NamedTuple

from opswitch.operators.define.checks import DType
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.script import Code

# The name of a kernel's function in its object file.
ENTRY = "run"
# A thread's buffers hold a value for each element of a tile, or of a row that fits.
LONGEST_TILE = 1024
LONGEST_SAVED_ROW = 4096
# The threads share a flag for each.
MOST_TASKS = 256
# A layer's table holds the address of each row of a block, for this many taps at a time.
MOST_ROWS, MOST_TAPS = 96, 64
TABLE_PITCH = MOST_ROWS + 8
# This many terms of a panel stay in the first level of the cache.
DEPTH_PER_CHUNK = 384
# A sparse product takes this many columns of the dense operand at a time.
PANEL = 64

Form = Literal["floats", "pairs", "widened", "quads", "narrow"]


class Packing(NamedTuple):
    """Weights of a few `bits`, of which so many 32-bit `words` share a scale and a zero point."""

    bits: int
    words: int
    has_zeros: bool


class Tile(NamedTuple):
    """The sums of a product that lie in registers at once: `vectors` of `lanes` in each row.

    form: what four bytes of a row hold. "pairs" are two int16, and so are their weights. "widened"
        are the same, with weights of int8. "quads" are four uint8, with weights of int8. "narrow"
        are quads of which the products may be added in 16 bits, two by two. Their sums are int32.
    packing: that of the weights of floats.
    """

    rows: int
    vectors: int
    lanes: int
    form: Form = "floats"
    packing: Packing | None = None

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def takes_bytes(self) -> bool:
        return self.form in ("quads", "narrow")

    @property
    def floats(self) -> int:
        """A *term* of a sum takes this many times four bytes of a row."""
        return self.packing.words * 32 // self.packing.bits if self.packing else 1

    @property
    def term_bytes(self) -> int:
        """The size of one term's weights, for all the columns."""
        words = self.packing.words + 1 + self.packing.has_zeros if self.packing else 1
        return self.columns * (2 if self.form == "widened" else 4 * words)


class Patch(NamedTuple):
    """Neighbouring results that a convolution makes at once, from the pixels under them all.

    sides: how many lie along each spatial axis.
    reads: for each result of a depthwise layer, the pixel that each weight multiplies. A patch
        without these is Winograd's.
    """

    sides: tuple[int, ...]
    reads: tuple[tuple[int, ...], ...] = ()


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
    tile: the first source is a product that the kernel makes in such tiles, from two more arrays.
        The kernel is a layer or, if it `walks`, attention.
    patch: the layer's rows are such patches.
    data: how it reads the data's channels, unless its tile does. With 8-bit data, the second
        source is their zero point.
    channels: their count, if it is part of the code.
    indexed: one more array holds a row's number for each work item. That is the item's place along
        the first of the reduced axes, which are not walked.
    """

    program: Loop
    sources: tuple[Access, ...]
    sinks: tuple[Access, ...]
    lanes: int
    by_rows: bool = False
    walks: bool = False
    long_sums: bool = False
    saves_rows: bool = False
    tile: Tile | None = None
    patch: Patch | None = None
    data: Access | None = None
    channels: int = 0
    indexed: bool = False

    @property
    def arrays(self) -> int:
        return len(self.sources) + len(self.sinks) + 2 * bool(self.tile) + self.indexed

    @property
    def cursors(self) -> int:
        """How many numbers an axis advances: each array's address, and then those named below.

        They fill a vector, whose length is best a power of two.
        """
        return 1 << (self.arrays + (3 if self.tile and not self.walks else 1)).bit_length()


class Routine(NamedTuple):
    """The method of `sparse/codegen.py` with this name, for arrays of these dtypes.

    `Field.LENGTH` is its matrix's count of columns, and `Field.TERMS` that of stored values.
    """

    name: str
    option: Any
    dtypes: tuple[DType, ...]

    @property
    def checks(self) -> bool:
        """Whether each task checks that its rows are canonical before it uses them."""
        return self.name not in ("transposed_product", "merge", "stored_rows")

    @property
    def arrays(self) -> int:
        return len(self.dtypes)

    @property
    def cursors(self) -> int:
        return self.arrays


class Layout(NamedTuple):
    """Of a driver's input. One that is not contiguous has its strides in the table."""

    is_contiguous: bool
    unit_axis: int | None


class Driver(NamedTuple):
    """The code of a script that has this many `integers`."""

    code: Code
    layouts: tuple[Layout, ...]
    integers: int


class Calls(NamedTuple):
    """The driver of a graph's launches."""


#: Whatever has an object file of its own.
Compilable = Variant | Tile | Routine | Driver | Calls

# The last two cursors: where a work item starts along the vector axis, and among the terms.
POSITION, TERM = -2, -1
# Before those, a layer has the place of a result's window in the image.
ROW, COLUMN = -4, -3


class Failure(IntEnum):
    BAD_INDEX = 1
    NO_MEMORY = 2
    NOT_FINITE = 3
    INTERRUPTED = 4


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


class LayerFields(NamedTuple):
    """What follows a layer's strides. Then come each tap's offset in bytes, rows and columns.

    After those, a layer of patches has an axis for each of their sides, which leads to the next
    result. In the place of its length stands the row or column at which the results end.

    multiply: the address of the compiled `Tile`.
    depth: how many terms each tap adds, or channels if they are staged. They lie `step` apart.
    panel_bytes: the size of the weights for one tile's columns.
    pitch: the bytes from one row of sums to the next.
    """

    multiply: int
    taps: int
    taps_per_chunk: int
    depth: int
    depth_per_chunk: int
    step: int
    height: int
    width: int
    panel_bytes: int
    pitch: int


class AttentionFields(NamedTuple):
    """What follows attention's strides. A stride leads to the next token, and a step within one.

    key_row, value_row: the bytes of a token's, if they are to be copied side by side, and else 0.
    """

    multiply: int
    depth: int
    width: int
    query_stride: int
    query_step: int
    key_stride: int
    key_step: int
    value_stride: int
    value_step: int
    result_stride: int
    result_step: int
    key_row: int
    value_row: int


class Nest(NamedTuple):
    """A variant, the table of its lengths and strides, and whether threads should share it."""

    variant: Variant
    arguments: list[int]
    threaded: bool
