"""Running a model whose shapes or branches depend on values.

A trace takes every node that it can. It leaves out those that are *blocked*, and all that follow
from them. When its graph has run, the blocked nodes run on the real arrays. The remaining nodes
are then traced and compiled as a function of their own, and so on until none is left.

Strings and dicts go past the traces, and the nodes that read them run between the graphs.
"""

from typing import Any

from opswitch.formats.onnx.nodes.values import Blocked, Withheld, as_operand, is_opaque, is_static
from opswitch.formats.onnx.reader.body import Body, Values
from opswitch.formats.onnx.reader.interpreter import Interpreter, with_inputs
from opswitch.formats.ordering import needed
from opswitch.graph.compile.compiled import Compiled, Unfinished, as_model
from opswitch.graph.tuning.tuner import Tune
from opswitch.runtime.caches import Bounded

_MOST_STAGES = 256

Positions = frozenset[int]


class Stages:
    def __init__(self, interpreter: Interpreter, tune: Tune) -> None:
        self._interpreter, self._tune = interpreter, tune
        self._compiled: Bounded[object, tuple[list[int], Compiled]] = Bounded(_MOST_STAGES)

    def traced(self, body: Body, pending: Positions, values: Values) -> Any:
        """The body's outputs, or else an `Unfinished`. `pending` are still to run."""
        missing, blocked, waiting = set[int | None](), [], []
        for at in sorted(pending):
            operation = body.operations[at]
            if missing.isdisjoint(operation.reads):
                try:
                    self._interpreter.execute(operation, values)
                    continue
                except Blocked:
                    blocked.append(at)
            else:
                waiting.append(at)
            missing.update(operation.outputs)
        if not (
            blocked or any(is_opaque(self._interpreter.value(x, values)) for x in body.outputs)
        ):
            return self._outputs(body, values)
        static = {number for number, value in values.items() if is_static(value)}
        rest = frozenset([*waiting, *_shape_operations(body, pending, waiting, static)])
        read = [
            *(x for at in blocked for x in body.operations[at].reads),
            *_read(body, rest, values),
        ]
        live = {number: as_operand(values[number]) for number in read if number in values}
        return Unfinished(_why(body, blocked, waiting), (rest, tuple(blocked)), live)

    def finished(self, body: Body, result: Any, opaque: Values) -> tuple[Any, ...]:
        """`opaque` are the values that were withheld from the trace which gave `result`."""
        while type(result) is Unfinished:
            (rest, blocked), values = result.place, result.values | opaque
            values |= {at: x.labels() for at, x in values.items() if type(x) is Withheld}
            for at in blocked:
                self._interpreter.execute(body.operations[at], values, self._run)
            if any(map(is_opaque, values.values())):
                rest = self._after_opaque_work(body, rest, values)
            result, opaque = self._stage(body, rest, values), _opaque_among(values)
        return result  # type: ignore[no-any-return]

    def _after_opaque_work(self, body: Body, pending: Positions, values: Values) -> Positions:
        """Run each node that reads an opaque value and has its inputs. The others stay pending."""
        missing, rest = set[int | None](), []
        for at in sorted(pending):
            read = (operation := body.operations[at]).reads
            if missing.isdisjoint(read) and any(is_opaque(values.get(x)) for x in read):
                self._interpreter.execute(operation, values, self._run)
            else:
                rest.append(at)
                missing.update(operation.outputs)
        return frozenset(rest)

    def _run(self, body: Body, captured: Values, *inputs: Any) -> tuple[Any, ...]:
        values = with_inputs(body, captured, inputs)
        result = self._stage(body, frozenset(range(len(body.operations))), values)
        return self.finished(body, result, _opaque_among(values))

    def _stage(self, body: Body, pending: Positions, values: Values) -> Any:
        if not pending:
            return self._outputs(body, values)
        withheld = dict.fromkeys(_opaque_among(values), Withheld())
        key = id(body), pending, frozenset(values), frozenset(withheld)
        if (found := self._compiled.find(key)) is None:
            numbers = [x for x in _read(body, pending, values) if x not in withheld]

            def stage(*arrays: Any) -> Any:
                return self.traced(
                    body, pending, withheld | dict(zip(numbers, arrays, strict=True))
                )

            found = self._compiled[key] = numbers, as_model(stage, self._tune)
        return found[1](*(values[number] for number in found[0]))

    def _outputs(self, body: Body, values: Values) -> tuple[Any, ...]:
        return tuple(as_operand(self._interpreter.value(x, values)) for x in body.outputs)


def _opaque_among(values: Values) -> Values:
    return {number: value for number, value in values.items() if is_opaque(value)}


def _why(body: Body, blocked: list[int], waiting: list[int]) -> str:
    operations = [body.operations[at] for at in (*blocked, *waiting)]
    if all(each.op_type in ("ZipMap", "Identity") for each in operations):
        return "Then Python makes the strings and dicts among the outputs."
    return (
        f"Then {len(operations)} nodes run, from {operations[0]}, where shapes or branches "
        "depend on values, or strings are read. opswitch.record() shows their steps."
    )


def _read(body: Body, positions: Positions, values: Values) -> list[int]:
    """The values from elsewhere that these operations and the outputs read."""
    operations = [body.operations[at] for at in sorted(positions)]
    made = {number for operation in operations for number in operation.outputs}
    read = dict.fromkeys(
        [*(number for operation in operations for number in operation.reads), *body.outputs]
    )
    return [number for number in read if number in values and number not in made]


def _shape_operations(body: Body, done: Positions, later: list[int], static: set[int]) -> set[int]:
    """The operations that made the `static` values which later ones read.

    They run again in the next trace. Handed on as arrays, their results would not be known there.
    """
    makers = {
        number: at for at in done for number in body.operations[at].outputs if number in static
    }

    def makers_for(at: int) -> list[int]:
        return [makers[number] for number in body.operations[at].reads if number in makers]

    return set(needed([maker for at in later for maker in makers_for(at)], makers_for))
