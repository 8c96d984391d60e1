"""Running a dense graph on sparse arguments, in the time and memory of their stored values."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.compile.compiled import Compiled
from opswitch.graph.derivation.elsewhere import Elsewhere
from opswitch.graph.derivation.places import Places
from opswitch.graph.derivation.sampling import Sampling
from opswitch.graph.gradients.tape import Taped
from opswitch.graph.ir import Graph
from opswitch.graph.passes.costs import InlineCosts
from opswitch.graph.passes.loops.fusion import with_bodies_spliced
from opswitch.graph.passes.writes import without_needless_writes
from opswitch.graph.tracing.arguments import Mode, is_array
from opswitch.graph.tracing.function import TracedFunction
from opswitch.graph.tracing.recording import graph_of
from opswitch.graph.tracing.replay import replay
from opswitch.graph.tracing.scalars import concrete
from opswitch.operators.primitives.structure import on_stored
from opswitch.runtime.caches import Bounded
from opswitch.runtime.errors import OpswitchError, Unsupported
from opswitch.runtime.locks import lazy
from opswitch.storage import CSR, DENSE, Spec, StorageType, Tensor
from opswitch.storage.stored import aligned, unshared, with_values
from opswitch.storage.tensors import stype

# With fewer stored elements, NumPy's steps take less time than a compiled program saves.
_MANY_VALUES = 1 << 14

_graphs: Bounded[Hashable, Graph] = Bounded(32)
_known: WeakKeyDictionary[Graph, dict[tuple[Any, ...], "OnStored"]] = WeakKeyDictionary()


class OnStored:
    """A graph, for arguments of these storage types. `Unsupported` says why there is none."""

    def __init__(self, graph: Graph, stypes: Sequence[StorageType | None]) -> None:
        graph = without_needless_writes(with_bodies_spliced(graph, InlineCosts()))
        read = {*graph.outputs, *graph.readers()}
        sparse = {at: x for at, x in graph.inputs.items() if stypes[at] is not DENSE and x in read}
        if not sparse or any(stype(each) is not DENSE for each in graph.constants.values()):
            raise Unsupported("the body reads none of the sparse inputs, or has some of its own")
        self._sparse = [*sparse]
        self._unread = [at for at, slot in graph.inputs.items() if slot not in read]
        self.places = places = Places(graph, {x: stypes[at] or DENSE for at, x in sparse.items()})
        stored = [slot.spec for slot in graph.outputs if slot in places.stored]
        if places.stype is CSR and any(spec.dtype == np.float16 for spec in stored):
            raise Unsupported("SciPy has no float16 arrays")
        self._elsewhere = Elsewhere(places)
        self.results = [
            Spec(x.spec.shape, x.spec.dtype, places.stype if x in places.stored else DENSE)
            for x in graph.outputs
        ]

    @staticmethod
    def of(graph: Graph, arguments: Sequence[Any]) -> "OnStored":
        key = tuple(
            [stype(arguments[at]) if at in graph.inputs else None for at in range(len(arguments))]
        )
        known = _known.setdefault(graph, {})
        if key not in known:
            known[key] = OnStored(graph, key)
        return known[key]

    @lazy
    def _compiled(self) -> Compiled:
        return Compiled(TracedFunction(self._on_vectors, Mode.WHOLE))

    def _on_vectors(self, structure: Sequence[Tensor], *given: Any) -> list[Tensor]:
        return Sampling(self.places, structure, given).results()

    def require_zeros(self, arguments: Sequence[Any], is_trial: bool) -> None:
        if reason := self._elsewhere.why_not_zero(arguments, is_trial):
            raise Unsupported(reason)

    def run(self, arguments: Sequence[Any]) -> list[Tensor]:
        self.require_zeros(arguments, is_trial=False)
        places, values = aligned([arguments[at] for at in self._sparse])
        replaced = dict.fromkeys(self._unread) | dict(zip(self._sparse, values, strict=True))
        given = [replaced.get(at, each) for at, each in enumerate(arguments)]
        structure = (
            (places.indices, places.indptr) if self.places.stype is CSR else (places.indices,)
        )
        if values[0].size >= _MANY_VALUES:
            found = self._compiled(structure, *given)
        else:
            with hooks.unwatched():
                found = self._on_vectors(structure, *given)
        taken, results = [each for each in given if type(each) is np.ndarray], []
        for each, spec in zip(found, self.results, strict=True):
            taken.append(each := unshared(np.asarray(each), taken))
            results.append(each if spec.stype is DENSE else with_values(places, each))
        return results

    def called(self, arguments: Sequence[Any]) -> list[Tensor]:
        """As the call of an operator, which a trace can record and which may fall back."""
        self.require_zeros([*map(concrete, arguments)], is_trial=True)
        arrays = [arguments[at] for at in self._read]
        numbers = tuple([None if is_array(each) else concrete(each) for each in arguments])
        work = {"on_values": self._on_values, "densely": self._densely}
        stypes = [*map(stype, arrays)]
        return list(
            on_stored(*arrays, **work, stypes=stypes, results=self.results, numbers=numbers)
        )

    @lazy
    def _read(self) -> list[int]:
        return [at for at in self.places.graph.inputs if at not in self._unread]

    def _arguments(self, arrays: Sequence[Tensor], numbers: Sequence[Any]) -> list[Any]:
        given = dict(zip(self._read, arrays, strict=True))
        return [given.get(at, each) for at, each in enumerate(numbers)]

    def _on_values(self, arrays: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        return self.run(self._arguments(arrays, numbers))

    def _densely(self, arrays: Sequence[Tensor], numbers: Sequence[Any]) -> list[Tensor]:
        return replay(self.places.graph, self._arguments(arrays, numbers))


def fixed_spec(value: Any) -> Spec | None:
    """The analysis holds for one shape, so no length stays free."""
    spec = None if value is None else hooks.described(value)
    return spec and Spec(tuple(map(int, spec.shape)), spec.dtype)


def is_differentiated(arguments: Sequence[Any]) -> bool:
    return Taped in map(type, arguments)


def sparsified(function: Callable[..., Any], arguments: Sequence[Tensor]) -> list[Tensor]:
    """`function` takes dense arrays and None, and returns a list of arrays."""
    if is_differentiated(arguments):
        raise Unsupported("a gradient of a gradient takes the dense steps")
    try:
        graph = graph_of(function, [*map(fixed_spec, arguments)]).graph
    except OpswitchError as error:
        raise Unsupported(str(error)) from error
    # The function is new on each call, and its graph seldom is.
    key = graph.key(), *((at, slot.spec) for at, slot in graph.inputs.items())
    _graphs[key] = graph = _graphs.find(key) or graph
    return OnStored.of(graph, arguments).called(arguments)
