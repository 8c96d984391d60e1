"""Branches that a flag among the inputs chooses, such as a sample rate or `use_cache_branch`.

Each call finds those conditions first. A trace then knows them, and takes the branches in.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from opswitch.formats.onnx.reader.body import Body, Values, needed_in_order
from opswitch.formats.onnx.reader.declared import Declared
from opswitch.formats.onnx.reader.interpreter import Interpreter
from opswitch.runtime.caches import Bounded

_MOST_KEPT = 64


class Switches:
    """`inputs` are those of a call, each with the number of its value."""

    def __init__(
        self, body: Body, inputs: Sequence[tuple[Declared, int]], interpreter: Interpreter
    ) -> None:
        self._inputs, self._interpreter = inputs, interpreter
        flags = {number for each, number in inputs if _is_flag(each)}
        from_flags, varying = set[Any](flags), set[Any](body.inputs)
        for operation in body.operations:
            read = varying.intersection(operation.reads)
            varying.update(operation.outputs if read or not operation.rule.folds else ())
            if read and read <= from_flags and operation.rule.folds and len(operation.outputs) == 1:
                from_flags.update(operation.outputs)
        branches = [x for x in body.operations if x.is_standard and x.op_type == "If" and x.inputs]
        self._conditions = [x.reads[0] for x in branches if x.inputs[0] in from_flags]
        self._operations = needed_in_order(body.operations, self._conditions)
        read = {
            *self._conditions,
            *(number for operation in self._operations for number in operation.reads),
        }
        self._positions = [at for at, (_, number) in enumerate(inputs) if number in flags & read]
        self._known: Bounded[tuple[Any, ...], str] = Bounded(_MOST_KEPT)

    def setting(self, arguments: Sequence[Any]) -> tuple[str, ...]:
        """The conditions as one more argument, or nothing if the flags have no values yet."""
        flags = [arguments[at] for at in self._positions]
        if not flags or not all(type(x) is np.ndarray and x.size == 1 for x in flags):
            return ()
        key = tuple([(each.item(), each.dtype, each.ndim) for each in flags])
        if (found := self._known.find(key)) is None:
            inputs = [self._inputs[at] for at in self._positions]
            values = {n: each.checked(x) for (each, n), x in zip(inputs, flags, strict=True)}
            for operation in self._operations:
                self._interpreter.execute(operation, values)
            found = json.dumps([values[number].tolist() for number in self._conditions])
            self._known[key] = found
        return (found,)

    def conditions(self, setting: str) -> Values:
        return dict(zip(self._conditions, map(np.array, json.loads(setting)), strict=True))


def _is_flag(declared: Declared) -> bool:
    is_one = declared.shape is not None and set(declared.shape) <= {1}
    return is_one and not declared.is_sequence and declared.dtype.kind in "biu"
