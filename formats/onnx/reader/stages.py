"""Running a model whose shapes or branches depend on values.

A trace takes every node that it can. It leaves out those that are *blocked*, and all that follow
from them. When its graph has run, the blocked nodes run on the real arrays. The remaining nodes
are then traced and compiled as a function of their own, and so on until none is left.
"""

from typing import Any

from opswitch.formats.onnx.nodes.values import Blocked, as_operand, is_static
from opswitch.formats.onnx.reader.body import Body, Values
from opswitch.formats.onnx.reader.interpreter import Interpreter, with_inputs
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
        if not blocked:
            return self._outputs(body, values)
        why = (
            f"Then {len(blocked) + len(waiting)} nodes run, from {body.operations[blocked[0]]}, "
            "where shapes or branches depend on values. opswitch.record() shows their steps."
        )
        static = {number for number, value in values.items() if is_static(value)}
        rest = frozenset([*waiting, *_shape_operations(body, pending, waiting, static)])
        read = [
            *(x for at in blocked for x in body.operations[at].reads),
            *_read(body, rest, values),
        ]
        live = {number: as_operand(values[number]) for number in read if number in values}
        return Unfinished(why, (rest, tuple(blocked)), live)

    def finished(self, body: Body, result: Any) -> tuple[Any, ...]:
        while type(result) is Unfinished:
            (rest, blocked), values = result.place, result.values
            for at in blocked:
                self._interpreter.execute(body.operations[at], values, self._run)
            result = self._stage(body, rest, values)
        return result  # type: ignore[no-any-return]

    def _run(self, body: Body, captured: Values, *inputs: Any) -> tuple[Any, ...]:
        values = with_inputs(body, captured, inputs)
        return self.finished(
            body, self._stage(body, frozenset(range(len(body.operations))), values)
        )

    def _stage(self, body: Body, pending: Positions, values: Values) -> Any:
        if not pending:
            return self._outputs(body, values)
        key = id(body), pending, frozenset(values)
        if (found := self._compiled.find(key)) is None:
            numbers = _read(body, pending, values)

            def stage(*arrays: Any) -> Any:
                return self.traced(body, pending, dict(zip(numbers, arrays, strict=True)))

            found = self._compiled[key] = numbers, as_model(stage, self._tune)
        return found[1](*(values[number] for number in found[0]))

    def _outputs(self, body: Body, values: Values) -> tuple[Any, ...]:
        return tuple(as_operand(self._interpreter.value(x, values)) for x in body.outputs)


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
    found, pending = set[int](), [number for at in later for number in body.operations[at].reads]
    while pending:
        if (at := makers.get(pending.pop())) is not None and at not in found:
            found.add(at)
            pending += body.operations[at].reads
    return found
