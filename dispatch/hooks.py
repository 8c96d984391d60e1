"""The hooks by which others watch a call, take it over, or learn that an array was written."""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from opswitch.dispatch.decision import Decision
from opswitch.registry.records import Definition
from opswitch.runtime import locks
from opswitch.runtime.scoping import Assigned
from opswitch.storage import Shape, Spec, StorageType, Tensor
from opswitch.storage.tensors import as_tensor, spec_of


class Invocation(NamedTuple):
    """A call as its caller made it: nothing is checked but the number of inputs."""

    op: Definition
    inputs: tuple[Any, ...]
    attrs: Mapping[str, Any]
    out: Any
    req: Any

    @property
    def expands(self) -> bool:
        """Whether the operator's body may be traced in place of the call."""
        inlined, is_plain = self.op.inlined, self.out is None and self.req == "write"
        return inlined is not None and is_plain and inlined(self.inputs, self.attrs)

    def expanded(self, body: Callable[..., Any]) -> Any:
        """`body` is the operator's, as the trace follows it."""
        inputs = [x if x is None or isinstance(x, Traced) else as_tensor(x) for x in self.inputs]
        schema = self.op.schema
        runtime = {k: self.attrs.get(k, schema.attributes[k].default) for k in schema.runtime}
        return body(*inputs, **schema.static_attributes(self.attrs), **runtime)


_levels = itertools.count()


class Trace(ABC):
    """Takes over calls. Where several could, the one that was made last does."""

    def __init__(self) -> None:
        self.level = next(_levels)

    @abstractmethod
    def take_over(self, call: Invocation) -> Any: ...

    @abstractmethod
    def constant(self, array: Tensor) -> "Traced":
        """A stand-in for an ordinary array, on which nothing is written."""

    def kept(self, array: Tensor) -> Tensor:
        """An ordinary array as a line of NumPy reads it now, whatever later lines do to it."""
        return array


class Traced:
    """A stand-in for a value. Any call that is given one goes to its trace."""

    #: The class that the plain call would have here, where the spec does not say it:
    #: `numpy.generic` for a scalar, `numpy.matrix`, or any of SciPy's but `csr_array`.
    kind: type | None = None

    def __init__(self, recorder: Trace, spec: Spec) -> None:
        self.recorder, self.spec = recorder, spec

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def ndim(self) -> int:
        return self.spec.ndim

    @property
    def size(self) -> int:
        return self.spec.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.spec.dtype

    @property
    def stype(self) -> StorageType:
        return self.spec.stype


def described(value: Tensor) -> Spec:
    return value.spec if isinstance(value, Traced) else spec_of(value)


# Called as a call starts. What it returns is called with the decision that ran.
Observer: TypeAlias = Callable[[], Callable[[Decision], None]]


class Watch(NamedTuple):
    observers: tuple[Observer, ...] = ()
    # Takes over every call, even one without a traced argument.
    trace: Trace | None = None


# None whenever nobody watches, so that the usual call pays for one comparison.
watch: ContextVar[Watch | None] = ContextVar("opswitch.watch", default=None)

#: The level of the innermost trace that is recording calls for a gradient.
tape_level: ContextVar[int] = ContextVar("opswitch.tape_level", default=-1)


def _watching(new: Watch) -> AbstractContextManager[None]:
    return Assigned(watch, new if any(new) else None)


def observing(observer: Observer) -> AbstractContextManager[None]:
    old = watch.get() or Watch()
    return _watching(old._replace(observers=(*old.observers, observer)))


def tracing(trace: Trace) -> AbstractContextManager[None]:
    return _watching((watch.get() or Watch())._replace(trace=trace))


def unwatched() -> AbstractContextManager[None]:
    """For the engine's own calls, such as running a body on zeros to learn a shape."""
    return _watching(Watch())


def trace_for(values: Iterable[object]) -> Trace | None:
    """The trace that takes over a call with these arguments, if any."""
    watching = watch.get()
    latest = watching.trace if watching else None
    for value in values:
        if isinstance(value, Traced) and (latest is None or value.recorder.level > latest.level):
            latest = value.recorder
    return latest


@contextmanager
def record() -> Iterator[list[Decision]]:
    """Collect the decision of each call that runs in the block, on this thread or task.

    A call that a kernel makes comes after the call of that kernel.
    """
    calls: list[Decision] = []

    def observer() -> Callable[[Decision], None]:
        position = len(calls)
        return lambda decision: calls.insert(position, decision)

    with observing(observer):
        yield calls


class WriteListener(Protocol):
    def written(self, array: Tensor, operator: str) -> None: ...


_write_listeners: weakref.WeakSet[WriteListener] = weakref.WeakSet()


def listen_to_writes(listener: WriteListener) -> None:
    """Tell `listener`, while it lives, of each array that an operator is about to change."""
    with locks.tables:
        _write_listeners.add(listener)


def announce_writes(arrays: Iterable[Tensor], operator: str) -> None:
    if _write_listeners:
        with locks.tables:
            listeners = list(_write_listeners)
        for array, listener in itertools.product(arrays, listeners):
            listener.written(array, operator)
