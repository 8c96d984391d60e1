"""One trace, and one run of the passes, for all calls that differ only in some lengths.

A function's first call is traced with its shapes as they are. The axes that differ in a later call
become free lengths, and axes that have always been equal become the same one.
"""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from typing import Any

import attrs

from opswitch.graph.ir import Graph
from opswitch.graph.tracing.arguments import is_array
from opswitch.graph.tracing.function import MAX_SIGNATURES, TracedFunction
from opswitch.graph.tracing.recording import Recording
from opswitch.graph.tracing.tracer import without_layout
from opswitch.registry import table
from opswitch.runtime.caches import Bounded
from opswitch.runtime.errors import OpswitchError
from opswitch.storage import DENSE, Device, Spec
from opswitch.storage.lengths import SymbolicShapes, example
from opswitch.storage.tensors import spec_of

_MOST_TRACES = 8

logger = logging.getLogger("opswitch.compile")


@attrs.frozen
class _Traced:
    """`lengths` has a number or a free length for each axis. The passes have run on the graph."""

    shapes: SymbolicShapes
    lengths: list[Any]
    recording: Recording

    def fixed_at(self, lengths: Sequence[int]) -> Recording | None:
        pairs = zip(self.lengths, lengths, strict=True)
        given = {own.terms: length for own, length in pairs if type(own) is not int}
        values = [given[each.terms] for each in self.shapes.lengths]
        if min(values) < 2 or not self.shapes.admits(values):
            return None
        fix = self.shapes.at(values)
        if fix(self.lengths) != lengths:
            return None
        with suppress(OpswitchError):
            return self.recording._replace(graph=fix(self.recording.graph))
        return None


@attrs.define
class _Kind:
    """What is known of the calls that differ in nothing but their lengths.

    labels: for each axis, a number that it shares with those that have always been as long.
    fixed: the axes whose lengths the function needs as numbers.
    """

    first: list[int]
    labels: list[int]
    varied: set[int] = attrs.Factory(set)
    fixed: set[int] = attrs.Factory(set)
    traces: list[_Traced] = attrs.Factory(list)

    def free_axes(self, lengths: Sequence[int]) -> list[int]:
        """A length of 1 broadcasts, and one of 0 leaves nothing to do. Neither is ever free."""
        pairs = list(zip(self.labels, lengths, strict=True))
        self.labels = [pairs.index(pair) for pair in pairs]
        self.varied |= {at for at, length in enumerate(lengths) if length != self.first[at]}
        return [at for at in sorted(self.varied - self.fixed) if lengths[at] > 1]


class SymbolicTraces:
    def __init__(self, function: TracedFunction, passes: Callable[[Graph], Graph]) -> None:
        self._function, self._passes = function, passes
        self._kinds: Bounded[Hashable, _Kind] = Bounded(MAX_SIGNATURES)

    def find(self, leaves: Sequence[Any], form: Any, state: Hashable) -> Recording | None:
        """The call's trace with its graph after the passes, or None if it needs its own."""
        specs = [without_layout(spec_of(each)) if is_array(each) else each for each in leaves]
        lengths = [length for each in specs if _may_vary(each) for length in each.shape]
        key = state, self._function.key(specs, form, _without_lengths)
        kind: _Kind = self._kinds.setdefault(key, _Kind(lengths, [0] * len(lengths)))
        for traced in reversed(kind.traces):
            if (found := traced.fixed_at(lengths)) is not None:
                return found
        if not (free := kind.free_axes(lengths)) or self._function.has_traced(specs, form):
            return None
        labels = list(dict.fromkeys(kind.labels[at] for at in free))
        shapes = SymbolicShapes([lengths[label] for label in labels])
        symbols: list[Any] = list(lengths)
        for at in free:
            symbols[at] = shapes.lengths[labels.index(kind.labels[at])]
        try:
            return self._traced(kind, shapes, symbols, specs, form)
        except Exception as error:
            logger.debug("%s is traced again, with its lengths fixed: %s", self._function, error)
        # If this raises too, the call is wrong, and other lengths may still be left free.
        self._function.trace(leaves, form)
        kind.fixed.update(free)
        return None

    def _traced(
        self, kind: _Kind, shapes: SymbolicShapes, symbols: list[Any], specs: list[Any], form: Any
    ) -> Recording | None:
        rest, revision = iter(symbols), table.revision
        leaves = [
            Spec([next(rest) for _ in x.shape], x.dtype) if _may_vary(x) else x for x in specs
        ]
        with shapes.in_use():
            recording = self._function.traced_anew(leaves, form)
            pinned = {each.terms for each in shapes.lengths} & shapes.guards.keys()
            is_free = len(pinned) < len(shapes.lengths)
            graph = self._passes(recording.graph).with_shared_attributes() if is_free else None
        kind.fixed |= {
            at for at, x in enumerate(symbols) if type(x) is not int and x.terms in pinned
        }
        # A pickle then holds the arrays that this trace has read.
        fixed = recording._replace(graph=example(recording.graph), leaves=specs)
        self._function.keep(fixed, revision)
        if graph is None:
            return None
        traced = _Traced(shapes, symbols, recording._replace(graph=graph))
        kind.traces = [*kind.traces, traced][-_MOST_TRACES:]
        return recording._replace(graph=example(graph))


def _may_vary(leaf: object) -> bool:
    return type(leaf) is Spec and leaf.stype is DENSE and leaf.device is Device.CPU


def _without_lengths(spec: Spec) -> Hashable:
    return (spec.ndim, spec.dtype) if _may_vary(spec) else spec
