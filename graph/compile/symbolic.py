"""One trace, and one run of the passes, for all calls that differ only in some lengths.

A function's first call is traced with its shapes as they are. The axes that differ in a later call
become free lengths, and axes that have always been equal become the same one. An integer whose
value the trace has needed, such as an offset, counts as one more axis.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import attrs
import numpy as np

from opswitch.dispatch.keys import value_key
from opswitch.graph.ir import Graph
from opswitch.graph.tracing.arguments import validated
from opswitch.graph.tracing.function import MAX_SIGNATURES, TracedFunction
from opswitch.graph.tracing.recording import Call, Match, Recording
from opswitch.graph.tracing.tracer import without_layout
from opswitch.runtime.caches import Bounded
from opswitch.storage import DENSE, Device, Spec
from opswitch.storage.lengths import Length, example
from opswitch.storage.symbolic import SymbolicShapes
from opswitch.storage.tensors import spec_of

_MOST_TRACES = 8

logger = logging.getLogger("opswitch.compile")


class SharedTrace:
    """`graph` is the recording's after the passes. `programs` is for its user to fill.

    `lengths` has for each axis a number, a free length, or None if any integer will do.
    """

    def __init__(
        self, shapes: SymbolicShapes, lengths: list[Any], recording: Recording, graph: Graph
    ) -> None:
        self.shapes, self.recording, self.graph = shapes, recording, graph
        self.programs: Sequence[Any] = ()
        self._admits = shapes.evaluator()
        numbers = {each.terms: at for at, each in enumerate(shapes.lengths)}
        self._free = [(at, numbers[x.terms]) for at, x in enumerate(lengths) if type(x) is Length]
        self._first = [
            next(at for at, n in self._free if n == number) for number in numbers.values()
        ]
        self._fixed = [(at, each) for at, each in enumerate(lengths) if type(each) is int]

    def values_in(self, lengths: Sequence[Any]) -> list[int] | None:
        """Those of its free lengths, if it serves the call."""
        values = [lengths[at] for at in self._first]
        if None in values or min(values) < 2 or any(lengths[at] != n for at, n in self._fixed):
            return None
        is_alike = all(lengths[at] == values[number] for at, number in self._free)
        return values if is_alike and self._admits(values) else None


class Shared(NamedTuple):
    """A trace, and the values of its free lengths in one call."""

    trace: SharedTrace
    values: list[int]
    match: Match


@attrs.define
class _Kind:
    """What is known of the calls that differ in nothing but their lengths.

    labels: for each axis, a number that it shares with those that have always been as long.
    fixed: the axes whose lengths the function needs as numbers.
    traces: by the settings under which the passes ran.
    """

    first: list[Any]
    labels: list[int]
    varied: set[int] = attrs.Factory(set)
    fixed: set[int] = attrs.Factory(set)
    traces: dict[Hashable, list[SharedTrace]] = attrs.Factory(dict)

    def free_axes(self, lengths: Sequence[Any]) -> list[int]:
        """A length of 1 broadcasts, and one of 0 leaves nothing to do. Neither is ever free."""
        pairs = list(zip(self.labels, lengths, strict=True))
        self.labels = [pairs.index(pair) for pair in pairs]
        self.varied |= {at for at, length in enumerate(lengths) if length != self.first[at]}
        return [at for at in sorted(self.varied - self.fixed) if (lengths[at] or 0) > 1]


class SymbolicTraces:
    def __init__(self, function: TracedFunction, passes: Callable[[Graph], Graph]) -> None:
        self._function, self._passes = function, passes
        self._kinds: Bounded[Hashable, _Kind] = Bounded(MAX_SIGNATURES)

    def note(self, match: Match, leaves: Sequence[Any]) -> None:
        """A call that has been traced with its shapes as they are."""
        key, lengths = _described(match, leaves)
        self._kinds.setdefault(key, _Kind(lengths, [0] * len(lengths))).free_axes(lengths)

    def known(self, match: Match, leaves: Sequence[Any], state: Hashable) -> Shared | None:
        key, lengths = _described(match, leaves)
        kind = self._kinds.find(key)
        for trace in reversed(kind.traces.get(state, ()) if kind else ()):
            if values := trace.values_in(lengths):
                return Shared(trace, values, match)
        return None

    def find(self, call: Call, state: Hashable) -> Shared | None:
        """None if the call needs a trace of its own."""
        known = []
        for match in self._function.matches(call):
            leaves = validated(match.given, call.dry)
            if found := self.known(match, leaves, state):
                return found
            key, lengths = _described(match, leaves)
            known += [(kind, match, leaves, lengths)] if (kind := self._kinds.find(key)) else []
        if not known or any(self._function.known(each[1], call.dry) for each in known):
            return None
        kind, match, leaves, lengths = known[0]
        if not (free := kind.free_axes(lengths)):
            return None
        labels = list(dict.fromkeys(kind.labels[at] for at in free))
        shapes, symbols = SymbolicShapes([lengths[label] for label in labels]), list(lengths)
        for at in free:
            symbols[at] = shapes.lengths[labels.index(kind.labels[at])]
        try:
            return self._traced(call, state, kind, shapes, symbols, match, leaves)
        except Exception as error:
            logger.debug("%s is traced again, with its lengths fixed: %s", self._function, error)
        # If this fails too, the call is wrong, and other lengths may still be left free.
        if isinstance(self._function.outcome(call)[0], Recording):
            kind.fixed.update(free)
        return None

    def _traced(
        self, call: Call, state: Hashable, kind: _Kind, shapes: SymbolicShapes, symbols: list[Any],
        match: Match, leaves: Sequence[Any],
    ) -> Shared | None:  # fmt: skip
        function, rest, paths = self._function, iter(symbols), match.form.paths
        by_path = {
            path: next(rest) if type(x) is int else Spec([next(rest) for _ in x.shape], x.dtype)
            for at, (path, x) in enumerate(zip(paths, leaves, strict=True))
            if type(x) is int or (at in match.form.arrays and _may_vary(x))
        }
        with shapes.in_use():
            recording, found = function.traced_anew(call, lambda place: by_path.get(place.path))
            pinned = {each.terms for each in shapes.lengths} & shapes.guards.keys()
            is_free = len(pinned) < len(shapes.lengths)
            graph = self._passes(recording.graph).with_shared_attributes() if is_free else None
        kind.fixed |= {
            at for at, x in enumerate(symbols) if type(x) is Length and x.terms in pinned
        }
        fixed = recording._replace(graph=example(recording.graph))
        # At these lengths the function may have read other things, and so have other guards.
        if graph is None or found.form.paths != paths or found.form.arrays != match.form.arrays:
            function.keep(fixed, found, call.dry)
            return None
        key, lengths = _described(found, leaves)
        symbols = [
            own if type(own) is Length else now for own, now in zip(symbols, lengths, strict=True)
        ]
        traces = self._kinds.setdefault(key, attrs.evolve(kind, traces={})).traces
        latest = [*traces.pop(state, ()), SharedTrace(shapes, symbols, recording, graph)][
            -_MOST_TRACES:
        ]
        for stale in [*traces][: 1 - _MOST_TRACES]:
            del traces[stale]
        traces[state] = latest
        return Shared(latest[-1], shapes.values[: len(shapes.lengths)], found)


def _may_vary(array: Any) -> bool:
    if type(array) is np.ndarray:
        return True
    return (spec := spec_of(array)).stype is DENSE and spec.device is Device.CPU


def _described(match: Match, leaves: Sequence[Any]) -> tuple[Hashable, list[Any]]:
    """What a call's kind is known by, and its lengths."""
    form, key, lengths = match.form, list[object](), list[Any]()
    arrays = set(form.arrays)
    for at, leaf in enumerate(leaves):
        if type(leaf) is int:
            lengths.append(leaf if at in form.baked_in else None)
        elif at in arrays and _may_vary(leaf):
            key += leaf.ndim, leaf.dtype
            lengths += leaf.shape
        elif at in arrays or at in form.baked_in:
            key.append(without_layout(spec_of(leaf)) if at in arrays else value_key(leaf))
    return (form, *key), lengths
