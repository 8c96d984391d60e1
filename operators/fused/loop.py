"""`_loop`: a fused loop. Its attribute is a small program, which its body interprets in NumPy."""

from collections.abc import Container, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.operators.define import checks
from opswitch.operators.define.axes import reduced_shape
from opswitch.operators.define.checks import DType
from opswitch.operators.define.registration import built_in, primitive
from opswitch.operators.fused.loop_functions import (
    Accumulate,
    Function,
    NotFinite,
    Position,
    Reduce,
    Scatter,
    can_generate,
    cast,
    converted_dtypes,
    gather,
)
from opswitch.operators.primitives.chain import chain
from opswitch.operators.primitives.indexing import InvalidIndex
from opswitch.registry.samples import Sample
from opswitch.runtime.errors import InvalidType, InvalidValue
from opswitch.runtime.pool import recycled_bytes
from opswitch.storage import Array, Shape, Spec, Tensor
from opswitch.storage.layout import allocator, row_major
from opswitch.storage.spec import broadcast_shapes

__all__ = ["Instruction", "Loop", "Reduce", "can_generate", "cast", "chain", "gather", "loop"]

# Elements times instructions. Below this NumPy takes some microseconds, and compiling never pays.
WORTH_COMPILING = 1 << 16


class Instruction(NamedTuple):
    """`function` of earlier values, with the result converted to `dtype`.

    `function` is a ufunc, `np.where`, `np.clip`, `cast`, `chain`, `finite` or `gather`, or else a
    `Reduce`, an `Accumulate` or a `Scatter`.
    """

    function: Function
    operands: tuple[int, ...]
    dtype: DType

    def __str__(self) -> str:
        function, kind = self.function, type(self.function).__name__.lower()
        if isinstance(function, Reduce | Accumulate | Scatter):
            name = f"{function.ufunc.__name__}.{kind}" if function.ufunc else kind
        else:
            name = function.__name__
        return f"{self.dtype} {name}({', '.join(map(str, self.operands))})"

    @property
    def indices(self) -> tuple[int, ...]:
        """Those into its first operand, if that is a table."""
        if type(self.function) is Scatter:
            return self.operands[1:-1]
        return self.operands[1:] if self.function is gather else ()


def _instructions(given: Iterable[Any]) -> tuple[Instruction, ...]:
    return tuple(Instruction(f, tuple(operands), np.dtype(dtype)) for f, operands, dtype in given)


def _numbers(given: Iterable[int]) -> tuple[int, ...]:
    return tuple(given)


def _pairs(given: Iterable[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    return tuple((target, value) for target, value in given)


@attrs.frozen(repr=False, cache_hash=True)
class Loop:
    """A program over arrays that broadcast to one shape, the loop's. It holds no length.

    Values are numbered: first the `inputs`, then the result of each instruction.

    outputs: the values to return. Each has the loop's shape, but with a length of 1 along `axes`
        if it does not vary along any of them.
    writes: pairs of an input and the value to assign to it. The input has the shape that an output
        would have. All inputs are read before any is written, so any input may overlap a target.
        Targets must not overlap each other.
    axes: those of the loop's shape that each `Reduce` reduces.
    keepdims: if False, the outputs must all be reduced, and lose these axes.

    The table of a `gather` or a `Scatter` is an input that has no other use, and its indexed axes
    take no part in the loop's shape. A `Scatter` is the last value, and the one write assigns it to
    its table.
    """

    inputs: int
    instructions: tuple[Instruction, ...] = attrs.field(converter=_instructions)
    outputs: tuple[int, ...] = attrs.field(default=(), converter=_numbers)
    writes: tuple[tuple[int, int], ...] = attrs.field(default=(), converter=_pairs, kw_only=True)
    axes: tuple[int, ...] = attrs.field(default=(), converter=_numbers, kw_only=True)
    keepdims: bool = attrs.field(default=True, kw_only=True)

    def __attrs_post_init__(self) -> None:
        tables, targets = self.tables(), [target for target, _ in self.writes]
        ordinary = [*self.outputs, *(x for pair in self.writes for x in pair if not self.scatter)]
        last = self.inputs + len(self.instructions) - 1
        for number, each in self.numbered():
            if not (operands := each.operands) or not all(0 <= x < number for x in operands):
                raise InvalidValue(f"value {number} must come from earlier ones, got {operands}")
            is_lookup = each.indices and tables[operands[0]] == len(each.indices)
            ordinary += operands[1:] if is_lookup else operands
            is_written = self.writes == ((operands[0], last),) and last not in self.outputs
            if type(each.function) is Scatter and not (is_lookup and is_written and number == last):
                raise InvalidValue("a scatter must come last, and be written to its table alone")
            if type(each.function) in (Accumulate, Position) and len(self.axes) != 1:
                raise InvalidValue(f"{each} needs one axis, got {self.axes}")
        if not all(0 <= number < self.inputs + len(self.instructions) for number in ordinary):
            raise InvalidValue("an output or a write names a value that the program does not have")
        if any(table >= self.inputs or table in ordinary for table in tables):
            raise InvalidValue("the table of a gather must be an input that has no other use")
        if len(set(targets)) < len(targets) or max(targets, default=-1) >= self.inputs:
            raise InvalidValue(f"writes must go to distinct inputs, got {targets}")

    def as_key(self) -> "Loop":
        """It holds no number that could equal another."""
        return self

    def with_first(self, number: int) -> "Loop":
        """With this input moved before the others."""
        at = [*range(1, number + 1), 0, *range(number + 1, self.inputs + len(self.instructions))]
        instructions = [(f, [at[x] for x in operands], to) for f, operands, to in self.instructions]
        return attrs.evolve(self, instructions=instructions, outputs=[at[x] for x in self.outputs])

    def then(self, later: "Loop") -> "Loop":
        """One element-wise program, in which this one's output is the first input of `later`."""
        inputs, count = self.inputs + later.inputs - 1, len(self.instructions)
        own = [*range(self.inputs), *range(inputs, inputs + count)]
        others = [own[self.outputs[0]], *range(self.inputs, inputs)]
        others += range(inputs + count, inputs + count + len(later.instructions))
        instructions = [
            (function, [numbers[each] for each in operands], dtype)
            for program, numbers in ((self, own), (later, others))
            for function, operands, dtype in program.instructions
        ]
        return Loop(inputs, instructions, [others[later.outputs[0]]])

    def numbered(self) -> Iterable[tuple[int, Instruction]]:
        return enumerate(self.instructions, self.inputs)

    def instruction(self, number: int) -> Instruction:
        return self.instructions[number - self.inputs]

    def tables(self) -> dict[int, int]:
        """The inputs that are indexed, each with its count of indexed axes."""
        return {each.operands[0]: len(each.indices) for each in self.instructions if each.indices}

    @property
    def scatter(self) -> Scatter | None:
        function = self.instructions[-1].function if self.instructions else None
        return function if type(function) is Scatter else None

    @property
    def is_sequential(self) -> bool:
        """Whether it has to take the elements along its axes in their order."""
        return any(type(x.function) in (Accumulate, Position, Scatter) for x in self.instructions)

    def dtypes(self, inputs: Sequence[Spec | Array]) -> list[DType]:
        """That of each value."""
        return [each.dtype for each in (*inputs, *self.instructions)]

    def needed(self, wanted: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The values that `wanted` depend on, in order, looking no further back than `known`."""
        found = set(wanted)
        for number in range(max(found, default=0), self.inputs - 1, -1):
            if number in found and number not in known:
                found.update(self.instruction(number).operands)
        return sorted(found)

    def passes_before(self, known: Container[int] = ()) -> list[int]:
        """For each value, how many passes over the axes must end before it can be had."""
        counts = [0] * self.inputs
        for number, (function, operands, _) in self.numbered():
            count = max(counts[operand] for operand in operands) + isinstance(function, Reduce)
            counts.append(0 if number in known else count)
        return counts

    def __repr__(self) -> str:
        lines = [f"{number} = {instruction}" for number, instruction in self.numbered()]
        lines += [f"write {value} to {target}" for target, value in self.writes]
        lines += [f"reduce along {self.axes}"] * bool(self.axes)
        return "; ".join([*lines, f"return {self.outputs}"])


class Extent(NamedTuple):
    """A loop's shape for given inputs. `spans` says of each value if it varies along the axes."""

    shape: Shape
    reduced: Shape
    spans: tuple[bool, ...]

    def shape_of(self, number: int) -> Shape:
        return self.shape if self.spans[number] else self.reduced


def extent_of(program: Loop, inputs: Sequence[Spec | Array]) -> Extent:
    if len(inputs) != program.inputs:
        raise InvalidType(f"the program takes {program.inputs} inputs, got {len(inputs)}")
    tables, axes = program.tables(), program.axes
    if any(inputs[table].ndim < count for table, count in tables.items()):
        raise InvalidType("the program cannot take these inputs: a table has too many indices")
    shapes = [each.shape[tables.get(at, 0) :] for at, each in enumerate(inputs)]
    try:
        shape = broadcast_shapes(*shapes)
    except InvalidValue:
        raise InvalidValue(f"the inputs must broadcast to one shape, got {shapes}") from None
    if len(set(axes)) < len(axes) or not all(0 <= axis < len(shape) for axis in axes):
        raise InvalidValue(f"the program's axes must be distinct ones of {shape}, got {axes}")
    padded = [(1,) * (len(shape) - len(each)) + each for each in shapes]
    spans = [any(each[axis] != 1 for axis in axes) for each in padded]
    for function, operands, _ in program.instructions:
        spans.append(not isinstance(function, Reduce) and any(spans[at] for at in operands))
    return Extent(shape, reduced_shape(shape, axes, True), tuple(spans))


@checks.quiet
def interpret(
    program: Loop, shape: Shape, known: Mapping[int, Array], wanted: Sequence[int]
) -> list[Array]:
    """The `wanted` values, from the inputs and any other values that are `known`."""
    needed = [number for number in program.needed(wanted, known) if number not in known]
    last_use = {at: number for number in needed for at in program.instruction(number).operands}
    values = dict(known)
    for number in needed:
        function, operands, dtype = program.instruction(number)
        dtypes = converted_dtypes(function, tuple(values[at].dtype for at in operands), dtype)
        arrays = [
            values[at].astype(to, copy=False) for at, to in zip(operands, dtypes, strict=True)
        ]
        if isinstance(function, Reduce | Accumulate):
            result = function(np.broadcast_to(arrays[0], shape), program.axes)
        else:
            result = function(*arrays)
        values[number] = np.asarray(result).astype(dtype, copy=False)
        for at in {at for at in operands if last_use[at] == number}.difference(wanted):
            del values[at]
    return [values[number] for number in wanted]


def _samples() -> Iterable[Sample]:
    single = np.float32
    swish = [(np.tanh, [0], single), (np.multiply, [2, 1], single), (np.less, [0, 1], bool)]
    yield Sample((3, 20), (20,), program=Loop(2, [*swish, (np.where, [4, 3, 0], single)], [5, 4]))
    centred = [(Reduce(np.maximum), [0], single), (np.subtract, [0, 1], single)]
    yield Sample((3, 20), program=Loop(1, centred, [2, 1], axes=[1]))
    total = [(Reduce(np.add), [0], single)]
    yield Sample((3, 4, 5), program=Loop(1, total, [1], axes=[0], keepdims=False))
    added = Loop(2, [(np.add, [0, 1], single)], writes=[(0, 2)])
    yield Sample((3, 4), (4,), program=added)
    running = [(Accumulate(np.add), [0], single), (Position(np.maximum), [1], np.int64)]
    yield Sample((3, 20), program=Loop(1, running, [1, 2], axes=[1]))
    summed = Loop(3, [(Scatter(np.add), [0, 1, 2], single)], writes=[(0, 3)])
    yield Sample((3, 4), np.array([[-1], [0], [-1], [-1], [0]]), (5, 4), program=summed)


@built_in(
    *_samples(),
    num_outputs=lambda attrs, _: len(attrs["program"].outputs),
    mutates=lambda attrs: [f"inputs[{target}]" for target, _ in attrs["program"].writes],
    takes_overlaps=True,
)
@checks.quiet
def _loop(*inputs: Tensor, program: Loop) -> Tensor:
    """Run a fused loop, and return a tuple of its outputs."""
    extent, count = extent_of(program, inputs), len(program.outputs)
    wanted = [*program.outputs, *(value for _, value in program.writes)]
    results = interpret(program, extent.shape, dict(enumerate(inputs)), wanted)
    for at, number in enumerate(wanted):
        shape = results[at].shape if program.scatter and at == count else extent.shape_of(number)
        is_shared = any(np.may_share_memory(results[at], each) for each in (*inputs, *results[:at]))
        if is_shared or results[at].shape != shape:
            results[at] = np.broadcast_to(results[at], shape).copy("K")
    for (target, _), result in zip(program.writes, results[count:], strict=True):
        np.copyto(inputs[target], result, "unsafe")
    return tuple(
        each if program.keepdims else each.squeeze(program.axes) for each in results[:count]
    )


# The function's own name would become a public alias of the operator.
loop = _loop


@loop.infer_shape
def output_specs(*inputs: Spec, program: Loop) -> tuple[Spec, ...]:
    checks.real(**{f"inputs[{at}]": spec for at, spec in enumerate(inputs)})
    extent, dtypes = extent_of(program, inputs), program.dtypes(inputs)
    small = tuple(min(n, 1) if at in program.axes else 1 for at, n in enumerate(extent.shape))
    _check_instructions(program, tuple([(x.ndim, x.dtype) for x in inputs]), small)
    for target, value in program.writes:
        shape = extent.shape if extent.spans[target] else extent.shape_of(value)
        if program.scatter:
            if 0 in inputs[target].shape and 0 not in extent.shape:
                raise InvalidIndex(f"no index is within the empty inputs[{target}]")
        elif (1,) * (len(shape) - inputs[target].ndim) + inputs[target].shape != shape:
            checks.shape(f"inputs[{target}]", inputs[target], shape, "like what is written to it")
    if program.keepdims:
        return tuple(Spec(extent.shape_of(number), dtypes[number]) for number in program.outputs)
    if any(extent.spans[number] for number in program.outputs):
        raise InvalidValue("without keepdims, each of the program's outputs must be reduced")
    shape = reduced_shape(extent.shape, program.axes, False)
    return tuple(Spec(shape, dtypes[number]) for number in program.outputs)


@lru_cache(maxsize=1024)
def _check_instructions(program: Loop, inputs: Sequence[tuple[int, DType]], small: Shape) -> None:
    """Run the program on one element, or on none along the axes that have none."""
    zeros = {at: np.zeros((1,) * ndim, dtype) for at, (ndim, dtype) in enumerate(inputs)}
    try:
        interpret(program, small, zeros, [number for number, _ in program.numbered()])
    except TypeError as error:
        raise InvalidType(f"the program cannot take these inputs: {error}") from None
    except (NotFinite, IndexError):
        return  # Those depend on the values.
    except ValueError as error:
        raise InvalidValue(f"the program cannot take these inputs: {error}") from None


@primitive(Sample(shape=(0, 3), dtype="float32"))
def _empty(*, shape: Sequence[int], dtype: np.dtype[Any]) -> Tensor:
    """An array with any contents, for loops to fill."""
    return allocator(tuple(shape), dtype, row_major(len(shape)), recycled_bytes)()


uninitialised = _empty
uninitialised.infer_shape(lambda shape, dtype: Spec(shape, dtype))
