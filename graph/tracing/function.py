"""A Python function with its graphs, one for each signature, and the arrays that they copied."""

import logging
import pickle
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import attrs

from opswitch.dispatch import hooks
from opswitch.dispatch.keys import value_key
from opswitch.graph.tracing import trees
from opswitch.graph.tracing.arguments import Parameters, as_form, is_array
from opswitch.graph.tracing.captures import Captures
from opswitch.graph.tracing.recording import Recording, record
from opswitch.graph.tracing.scalars import asks_for_types, concrete, is_number
from opswitch.graph.tracing.tracer import without_layout
from opswitch.registry import plugins, table
from opswitch.runtime import locks
from opswitch.runtime.caches import Bounded
from opswitch.runtime.errors import InvalidType, LimitError
from opswitch.storage import Spec, Tensor
from opswitch.storage.constants import handle_of

MAX_SIGNATURES = 32

#: Set while a call that int8 could not answer runs again. Quantized models then stay float32.
in_float32: ContextVar[bool] = ContextVar("opswitch.in_float32", default=False)

logger = logging.getLogger("opswitch.compile")


class TracedFunction:
    """Traces once per signature, and again after an operator or a rule has been replaced.

    A pickle holds the graphs, so that it gives the sender's answers. For another signature the
    receiver needs the function, and puts the sender's arrays in place of those that it reads.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.parameters = fn, Parameters(fn)
        self.lock = locks.PerProcess()
        #: By the form of a call: the positions of the numbers on whose values a trace depended.
        self.baked_in: dict[Any, frozenset[int]] = {}
        self.recordings: Bounded[tuple[Any, ...], Recording] = Bounded(MAX_SIGNATURES)
        self._captures = Captures()
        self._received: list[Recording] = []
        # By the id of a constant that was made here: itself, and the sender's that replaces it.
        self._senders: dict[int, tuple[Any, Tensor]] = {}
        # As a decorator, `compile` takes the name by which pickle would look up the function.
        self.carrier = lambda: fn
        self.carrier.__module__ = getattr(fn, "__module__", __name__)
        self.carrier.__qualname__ = f"{getattr(fn, '__qualname__', '')}._function.carrier"

    def key(
        self, leaves: Sequence[Any], form: Any, describe: Callable[[Any], object]
    ) -> tuple[Any, ...]:
        baked_in = self.baked_in.get(form, ())
        return form, *[
            describe(leaf)
            if is_array(leaf)
            else type(leaf)
            if is_number(leaf) and position not in baked_in
            else (value_key(leaf),)
            for position, leaf in enumerate(leaves)
        ]

    def trace(self, given: Sequence[Any], form: Any) -> Recording:
        leaves = [without_layout(hooks.described(x)) if is_array(x) else x for x in given]
        call = leaves, form, in_float32.get()
        with self.lock():
            plugins.load()
            revision = table.revision
            found = self.recordings.find(self._filed_under(revision, *call))
            if found is None:
                self.keep(found := self._retraced(*call), revision)
            return found

    def has_traced(self, specs: Sequence[Any], form: Any) -> bool:
        return self._filed_under(table.revision, specs, form, in_float32.get()) in self.recordings

    def keep(self, recording: Recording, revision: int) -> None:
        self.recordings[self._filed_under(revision, *recording.call)] = recording

    def traced_anew(self, leaves: list[Any], form: Any) -> Recording:
        """A trace that is not kept. It has the same copies of arrays as those that are."""
        with self.lock():
            plugins.load()
            return self._retraced(leaves, form, False)

    def as_traced(self, given: Sequence[Any], form: Any) -> list[Any]:
        """For `replay` in an outer trace, which must bake in the numbers that this one has."""
        baked_in = self.baked_in.get(form, ())
        return [concrete(leaf) if at in baked_in else leaf for at, leaf in enumerate(given)]

    def _filed_under(self, revision: int, leaves: Sequence[Any], form: Any, float32: bool) -> Any:
        return revision, self.key(leaves, form, lambda spec: spec), float32

    def _retraced(self, *call: Any) -> Recording:
        """A new trace, with the sender's arrays if this function came out of a pickle."""
        while self._received:
            self._match_arrays(self._received[-1])
            self._received.pop()
        made = self._record(*call)
        constants = {
            slot: self._senders.get(id(handle_of(array)), (None, array))[1]
            for slot, array in made.graph.constants.items()
        }
        return made._replace(graph=attrs.evolve(made.graph, constants=constants))

    def _record(self, leaves: list[Any], form: Any, float32: bool) -> Recording:
        self._check_signature(leaves, form)
        baked_in = self.baked_in.get(form, frozenset())
        numbers = frozenset(at for at, leaf in enumerate(leaves) if is_number(leaf))
        recording = None
        if not numbers <= baked_in and not asks_for_types(self.fn):
            try:
                recording, more = self._attempt(leaves, form, float32, baked_in)
            except LimitError:
                raise
            except Exception as error:
                # Compiled code in other libraries may take only real numbers.
                logger.debug("%s is traced again, with its numbers as they are: %s", self, error)
        if recording is None:
            recording, more = self._attempt(leaves, form, float32, numbers)[0], set(numbers)
        if more:
            self.baked_in[form] = baked_in | more
        return recording._replace(in_float32=float32)

    def _attempt(
        self, leaves: list[Any], form: Any, float32: bool, baked_in: frozenset[int]
    ) -> tuple[Recording, set[int]]:
        # In a context of its own, so that no Ctrl-C leaves a tracer or a setting in force.
        context = copy_context()
        context.run(in_float32.set, float32)
        self._captures.start_trace()
        try:
            return context.run(record, self.fn, leaves, form, self._captures, baked_in)
        finally:
            self._captures.end_trace()

    def _check_signature(self, leaves: list[Any], form: Any) -> None:
        if self.parameters.signature is not None:
            args, kwargs = trees.unflatten(as_form(form).structure, leaves)
            try:
                self.parameters.signature.bind(*args, **kwargs)
            except TypeError as error:
                raise InvalidType(f"<compiled {self}>: {error}") from None

    def _match_arrays(self, sent: Recording) -> None:
        """Trace a call that the sender traced. Both read the same arrays, in the same order."""
        ours = self._record(*sent.call)
        by_spec: dict[Spec, tuple[list[Tensor], ...]] = defaultdict(lambda: ([], []))
        for side, recording in enumerate((ours, sent)):
            for slot, array in recording.graph.constants.items():
                by_spec[slot.spec][side].append(array)
        for spec, (own, senders) in by_spec.items():
            if len(own) == len(senders):
                pairs = zip(own, senders, strict=True)
                self._senders |= {id(handle_of(pair[0])): pair for pair in pairs}
            elif senders:
                logger.warning(
                    "%s reads other %s arrays here than where it was pickled", self, spec
                )

    @property
    def holds_arrays(self) -> bool:
        recordings = [*self.recordings.snapshot().values(), *self._received]
        return any(each.graph.constants for each in recordings)

    def __reduce__(self) -> tuple[Any, ...]:
        owner = getattr(under_name_of(self.fn), "_function", None)
        is_decorated = isinstance(owner, TracedFunction) and owner.fn is self.fn
        fn = _Carried(getattr(owner, "carrier", None)) if is_decorated else self.fn
        with self.lock():
            sent = {key: each for key, each in self.recordings.items() if self._can_send(each)}
            current = [each for key, each in sent.items() if key[0] == table.revision]
            to_match = self._received or self._as_of_now([*sent.values()])
            forms = {each.form for each in sent.values()}
            baked_in = {form: at for form, at in self.baked_in.items() if form in forms}
            return _received, (fn, baked_in, current, list(to_match))

    def _as_of_now(self, recordings: list[Recording]) -> list[Recording]:
        """Traces that show which arrays a new signature would get, as names may be bound anew."""
        fresh, seen = [], set[int]()
        for each in reversed(recordings):
            reads = {id(handle_of(array)) for array in each.graph.constants.values()}
            if not reads <= seen:
                seen |= reads
                with suppress(Exception):
                    each = self._retraced(*each.call)
                fresh.append(each)
        return fresh

    def _can_send(self, recording: Recording) -> bool:
        attributes = [(node.attrs, node.runtime) for node in recording.graph.nodes]
        try:
            pickle.dumps((recording[1:], recording.graph.numbers, attributes))
        except Exception as error:
            if recording.graph.constants:
                logger.warning("A copy of %s will read its arrays anew: %s", self, error)
            return False
        return True

    def __str__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


def under_name_of(fn: Any) -> Any:
    """What pickle would find by the function's name, or None."""
    found = sys.modules.get(getattr(fn, "__module__", ""))
    for name in getattr(fn, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


class _Carried(NamedTuple):
    carrier: Any


def _received(
    fn: Any,
    baked_in: dict[Any, frozenset[int]],
    recordings: list[Recording],
    to_match: list[Recording],
) -> TracedFunction:
    plugins.load()
    function = TracedFunction(fn.carrier() if isinstance(fn, _Carried) else fn)
    function.baked_in, function._received = baked_in, list(to_match)
    for recording in recordings:
        function.keep(recording, table.revision)
    return function
