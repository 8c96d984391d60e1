"""A driver's function: each statement of its script, and the jumps between them."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir

from opswitch.kernels.llvm.driver.codegen import overlaps, teams, views
from opswitch.kernels.llvm.driver.codegen.arrays import INDEX, Arrays
from opswitch.kernels.llvm.driver.codegen.buffers import Buffers
from opswitch.kernels.llvm.driver.codegen.nests import Nest, Work
from opswitch.kernels.llvm.driver.codegen.views import OUTSIDE, PRIVATE, View, value
from opswitch.kernels.llvm.ir.builder import INT32, INT64, POINTER, Value
from opswitch.kernels.llvm.ir.functions import BOOL
from opswitch.kernels.llvm.ir.tasks import Member, call_runtime, data_of, define_entry
from opswitch.kernels.llvm.jit.variant import Driver, Failure, Field
from opswitch.operators.fused import script
from opswitch.operators.fused.loop import Loop
from opswitch.operators.fused.script import Lines, Repeat

# In the table, after the two addresses that every kernel's starts with.
_POLL, _INTEGERS = 2, 3
# Python gets to handle signals after this many passes, or as many vectors: every few milliseconds.
_FUEL = 1 << 22
_COPY = Loop(1, ())


class _Region(NamedTuple):
    """`outer` are the arrays in buffers that it may not give away."""

    repeat: Repeat
    outer: set[int]
    head: Value
    after: Value


def generate(driver: Driver) -> Any:
    """`run(table, arrays, threads)` returns 0 or a `Failure`, as a kernel's does."""
    member = Member(module := ir.Module("driver"))
    _Emitter(member, driver).emit()
    define_entry(member.b.function, is_team=bool(driver.code.strips))
    return module


class _Emitter:
    def __init__(self, member: Member, driver: Driver) -> None:
        self._b = b = member.b
        self._member, self._driver, self._table = member, driver, member.arguments
        self._fuel = b.variable(INT64(_FUEL))
        self._exit, self._exits = b.append_basic_block(), dict[Failure, Value]()
        self._buffers = Buffers(b, lambda condition: self._fail_if(condition, Failure.NO_MEMORY))
        self._arrays = Arrays(b, driver.code.arrays, self._buffers, self._fail_if)
        self._views = self._arrays.views

    def emit(self) -> None:
        b, code, arrays = self._b, self._driver.code, self._arrays
        fields = map(self._field, itertools.count(_INTEGERS))
        arrays.integers |= {at: next(fields) for at in range(self._driver.integers)}
        for at, (array, layout) in enumerate(zip(code.inputs, self._driver.layouts, strict=True)):
            view = self._given(array, at)
            if not layout.is_contiguous:
                strides = [next(fields) for _ in view.shape]
                if layout.unit_axis is not None:
                    strides[layout.unit_axis] = view.dtype.itemsize
                view = view._replace(strides=strides, is_contiguous=False)
            self._views[array] = view
            if array in code.numbers:
                self._copy(view, arrays.allocate(array))
        places = enumerate(code.root.results, len(code.inputs))
        results = {array: self._given(array, at) for at, array in places}
        with self._in_strips(results):
            self._repeat(code.root)
            for array, view in results.items():
                self._copy(self._views[array], view)
        b.branch(self._exit)
        b.position_at_end(self._exit)
        self._buffers.release_all()
        b.ret_void()

    @contextmanager
    def _in_strips(self, results: dict[int, View]) -> Iterator[None]:
        """Around code for each strip that this thread takes, to which all views are narrowed."""
        b, arrays, member = self._b, self._arrays, self._member
        if (strips := self._driver.code.strips) is None:
            yield
            return
        rows = arrays.size(strips.rows)
        share = b.smaller(b.udiv(rows, member.threads), INT64(strips.longest - 1))
        length = b.and_(b.add(share, INT64(teams.GRAIN)), INT64(-teams.GRAIN))
        start = b.variable(member.take(length))
        # Even without rows, one strip has to give the other results.
        stop = b.intrinsic("smax", rows, INT64(1))
        with b.repeating(lambda: b.icmp_signed("<", start.get(), stop)):
            first = start.get()
            arrays.strip[strips.rows] = b.smaller(length, b.sub(rows, first))
            for found in (self._views, results):
                found |= {at: arrays.within_strip(at, x, first) for at, x in found.items()}
            yield
            start.set(member.take(length))

    def _field(self, at: int) -> Value:
        return self._b.load(self._b.offset(self._table, at, INT64), typ=INT64)

    def _given(self, array: int, position: int) -> View:
        return self._arrays.packed(
            array, data_of(self._b, self._member.arrays, position, POINTER), OUTSIDE
        )

    def _fail_if(self, condition: Value, why: Failure = Failure.BAD_INDEX) -> None:
        b = self._b
        if why not in self._exits:
            with b.goto_block(self._exits.setdefault(why, b.append_basic_block())):
                self._member.fail(why)
                b.branch(self._exit)
        following = b.append_basic_block()
        b.cbranch(condition, self._exits[why], following).set_weights([1, 9999])
        b.position_at_end(following)

    def _copy(self, source: View, target: View, may_be_large: bool = False) -> None:
        self._run(Work(_COPY, target.shape, [source], [(0, target)], 2, may_be_large))

    def _run(self, work: Work) -> None:
        b = self._b
        if not work.is_unrolled:
            work = work.flattened(b)
            self._fuel.add(b.neg(b.lshr(value(views.product(b, work.shape)), INT64(2))))
        is_large = work.may_be_large and not (work.is_unrolled or self._arrays.strip)
        if is_large and teams.shared_axis(work) is not None:
            teams.in_team(b, work, self._table, self._member.threads, self._fail_if)
        else:
            Nest(b, work, self._fail_if).emit()

    def _repeat(self, repeat: Repeat) -> None:
        b, arrays = self._b, self._arrays
        for array, first in zip(repeat.carried, repeat.initial, strict=True):
            self._copy(self._views[first], arrays.allocate(array))
        for array in repeat.results:
            if arrays.is_tiny(array):
                arrays.allocate(array)
            else:
                arrays.held[array] = self._buffers.take()
        outer = arrays.held.keys() - set(repeat.carried)
        region = _Region(repeat, outer, b.append_basic_block(), b.append_basic_block())
        b.branch(region.head)
        b.position_at_end(region.head)
        arrays.reload(repeat.carried)
        self._lines(repeat.root, region)
        b.position_at_end(region.after)
        arrays.reload(repeat.results)
        for array in repeat.carried:
            arrays.release(array)

    def _lines(self, lines: Lines, region: _Region) -> None:
        b, before = self._b, set(self._arrays.held)
        for statement in lines.statements:
            self._statement(statement)
        if lines.arms:
            blocks = b.append_basic_block(), b.append_basic_block()
            b.cbranch(self._views[lines.outputs[0]].load(b, BOOL), *blocks)
            for block, arm in zip(blocks, lines.arms, strict=True):
                b.position_at_end(block)
                self._lines(arm, region)
        elif lines.repeats:
            self._move(lines.outputs, region.repeat.carried, region.outer)
            self._poll()
            b.branch(region.head)
        else:
            self._move(lines.outputs, region.repeat.results, region.outer)
            b.branch(region.after)
        for array in sorted(self._arrays.held.keys() - before):
            self._arrays.release(array)

    def _move(self, sources: Sequence[int], targets: Sequence[int], outer: set[int]) -> None:
        """A buffer of the region's own changes hands. Anything else is copied first."""
        arrays, moves, spares, copies, taken = self._arrays, [], [], [], set(outer)
        for source, target in zip(sources, targets, strict=True):
            if arrays.is_tiny(target):
                self._copy(self._views[source], spare := arrays.on_the_stack(target))
                copies.append((spare, self._views[target]))
            elif source in arrays.held and source not in taken:
                taken.add(source)
                moves.append((arrays.held[source], arrays.held[target]))
            else:
                spares.append(buffer := self._buffers.take())
                self._copy(self._views[source], arrays.in_buffer(target, buffer))
                moves.append((buffer, arrays.held[target]))
        for spare, view in copies:
            self._copy(spare, view)
        self._buffers.permute(moves)
        self._buffers.free += spares

    def _poll(self) -> None:
        b = self._b
        self._fuel.add(INT64(-1))
        with b.if_then(b.icmp_signed("<", self._fuel.get(), INT64(0)), likely=False):
            self._fuel.set(INT64(_FUEL))
            may_poll = b.icmp_unsigned("!=", address := self._field(_POLL), INT64(0))
            if self._arrays.strip:
                with b.if_then(self._member.has_failed()):
                    b.branch(self._exit)
                number = call_runtime(b, self._table, Field.THREAD_NUMBER, INT32)
                may_poll = b.and_(may_poll, b.icmp_signed("==", number, INT32(0)))
            with b.if_then(may_poll):
                raised = b.call(b.inttoptr(address, ir.FunctionType(INT64, []).as_pointer()), [])
                self._fail_if(b.icmp_signed("!=", raised, INT64(0)), Failure.INTERRUPTED)

    def _statement(self, statement: Any) -> None:
        b, arrays = self._b, self._arrays
        match statement:
            case script.Compute():
                self._compute(statement)
            case Repeat():
                self._repeat(statement)
            case script.Subscript():
                arrays.subscript(statement)
            case script.Permute():
                arrays.permute(statement)
            case script.Broadcast():
                arrays.broadcast(statement)
            case script.Reshape(array, source) if not arrays.has_reshaped(statement):
                self._copy(
                    self._views[source],
                    arrays.packed(source, arrays.allocate(array).pointer, array),
                )
            case script.Literal(array, bits):
                view = arrays.allocate(array)
                b.store(ir.IntType(8 * view.dtype.itemsize)(bits), view.pointer)
            case script.Count(array, size):
                arrays.allocate(array).store(b, value(arrays.size(size)), INDEX)
            case script.Arange(array):
                view = arrays.allocate(array)
                with b.counting(INT64(0), value(view.shape[0])) as index:
                    views.moved(b, view, views.multiply(b, index, view.strides[0])).store(
                        b, index, INDEX
                    )
            case script.Allocate(array):
                arrays.allocate(array)
            case script.Release(array):
                arrays.release(array)
            case script.Bind(name, array):
                arrays.bind(name, array)
            case script.Require(array):
                self._fail_if(b.not_(self._views[array].load(b, BOOL)))
            case script.Push(array):
                pointer = self._buffers.pushed(arrays.nbytes(array))
                self._copy(self._views[array], arrays.packed(array, pointer, OUTSIDE))
            case script.Pop(array):
                # A copy, as a region further in may use the stack before this array is read.
                pointer = self._buffers.popped(arrays.nbytes(array))
                self._copy(arrays.packed(array, pointer, OUTSIDE), arrays.allocate(array))

    def _compute(self, statement: script.Compute) -> None:
        b, program, arrays = self._b, statement.program, self._arrays
        sources = [self._views[array] for array in statement.inputs]
        sinks = [*zip(program.outputs, map(arrays.allocate, statement.outputs), strict=True)]
        sinks += [(number, sources[target]) for target, number in program.writes]
        shape = arrays.lengths(statement.shape)
        work = Work(program, shape, sources, sinks, statement.width, statement.may_be_large)
        spares, staged = [], []
        for at in () if work.is_unrolled else overlaps.repeated_sources(work):
            if arrays.is_tiny(array := statement.inputs[at]):
                copy = arrays.on_the_stack(array)
            else:
                spares.append(self._buffers.take())
                copy = arrays.in_buffer(array, spares[-1])
            self._copy(sources[at], copy)
            sources[at] = copy._replace(owner=PRIVATE)
        for at in () if work.is_unrolled else range(len(statement.outputs), len(sinks)):
            number, target = sinks[at]
            if (clashes := overlaps.clashes(b, work, target)) is not None:
                buffer = self._buffers.take()
                sinks[at] = number, overlaps.staged(b, work, target, clashes, self._buffers, buffer)
                staged.append((clashes, buffer, sinks[at][1], target))
        self._run(work)
        for clashes, buffer, view, target in staged:
            with b.if_then(clashes):
                self._copy(view, target, statement.may_be_large)
            spares.append(buffer)
        self._buffers.free += spares
