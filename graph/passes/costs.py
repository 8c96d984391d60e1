"""Choosing by the kernels' own estimates: which loops to generate, and what runs each step.

A step's price is the time of one run, with its share of the time to prepare and compile it. All
times are in microseconds.
"""

import math
from collections import Counter
from collections.abc import Hashable
from contextlib import suppress
from typing import Any, NamedTuple

import attrs

from opswitch.dispatch.environment import Setting
from opswitch.dispatch.keys import value_key
from opswitch.dispatch.settings import current_flags
from opswitch.graph.ir import Graph, Node
from opswitch.graph.tracing.work import products
from opswitch.registry import backends
from opswitch.registry.costs import Cost, Work, on_numpy
from opswitch.registry.records import Kernel
from opswitch.storage import DENSE, Device, Shape
from opswitch.storage.lengths import example, is_free, symbolic_shapes

# Compiling is spread over this many runs, or over the runs that fit in this lifetime if those
# are fewer. A user who asks for tuning accepts any time to compile.
_RUNS, _LIFETIME, _RUNS_IF_TUNED = 10_000, 100e6, 1e9
# How many different shapes a graph with free lengths is assumed to meet.
_SHAPES = 300
# A step in Python lets the native threads fall asleep, and waking them costs `_INTERRUPTION`. Only
# graphs with `_THREADED_FROM` of native work pay it. NumPy's BLAS costs more: its threads spin on.
_INTERRUPTION, _THREADED_FROM, _BLAS_SPINNING = 30, 20, 500
# The first generated kernel also waits for LLVM to load. A graph that has no loop starts to
# generate only if that takes its time below this share.
_LOADING, _WORTH_STARTING = 55_000, 0.9
# A library's kernel among generated ones splits its work between the cores in another way, and may
# have to scan or reorder its input.
_MIXING, _MIXING_PER_ELEMENT = 10, 1e-4
_CACHE_BYTES = 32 << 20
# In elements. No loop under the first pays. Free sizes from the second on count as the third.
_SMALLEST_LOOP, _SMALL, _LARGE = 256, 1 << 12, 1 << 16


class _Offer(NamedTuple):
    """`prefer` is None for a kernel that the dispatcher would come to by itself."""

    price: float
    prefer: str | None
    compiles: bool


class Costs:
    """The prices in one graph.

    interruption: what a step in Python adds to the native steps around it.
    smallest_loop: the elements below which no loop is worth forming.
    """

    is_inline = False

    def __init__(self, graph: Graph, is_tuned: bool = False) -> None:
        self._flags, self._constants = current_flags(), graph.constants
        layers = [node for node in graph.nodes if node.op.products and is_plain(node)]
        weights = {node.inputs[1] for node in layers} & graph.constants.keys()
        self._is_cold = sum(slot.spec.nbytes for slot in weights if slot) > _CACHE_BYTES
        native = sum(map(self._time_if_native, layers))
        self._runs = _RUNS_IF_TUNED if is_tuned else min(_RUNS, _LIFETIME / (native or 1))
        is_threaded = native >= _THREADED_FROM or (is_tuned and native)
        self.interruption = _INTERRUPTION if is_threaded else 0
        self.smallest_loop = 1 if is_threaded or self._flags.prefer else _SMALLEST_LOOP
        # Free lengths that are all small leave a guard, so that large ones get a graph with loops.
        sizes = [slot.spec.size for node in graph.nodes for slot in (*node.reads(), *node.outputs)]
        largest = max(filter(is_free, sizes), key=example, default=0)
        self._may_grow = bool(is_threaded or example(largest) >= _SMALL or largest >= _SMALL)

    def size(self, shape: Shape) -> int:
        """The count of elements. One that may grow counts as large."""
        size = math.prod(shape)
        return max(example(size), _LARGE * (self._may_grow and is_free(size)))

    def repays(self, kernel: Kernel, work: Work, repeats: int) -> bool:
        """Whether the kernel, which `repeats` calls share, is cheaper than their steps on NumPy."""
        if self._flags.prefer or kernel.cost is None:
            return True
        loading = 0 if self.interruption else _LOADING / repeats / self._runs
        price = self._price(kernel.cost(work), work, repeats) + loading
        return price < self._price(on_numpy(work), work)

    def with_cheapest_kernels(self, graph: Graph, has_loops: bool) -> Graph:
        """Each step prefers the backend of its cheapest kernel, where a direct call would not."""
        if self._flags.prefer:
            return graph
        self._constants = graph.constants
        calls = {node: _call_key(node) for node in graph.nodes if _has_a_choice(node)}
        repeats, known, offers = Counter(calls.values()), dict[Hashable, list[_Offer]](), {}
        for node, call in calls.items():
            key = call, *(example(x.spec) for x in node.reads()), self._work(node)
            if key not in known:
                known[key] = self._offers(node, repeats[call], has_loops)
            offers[node] = known[key]
        cheapest = {node: each[0] for node, each in offers.items()}
        ready = {node: next(x for x in each if not x.compiles) for node, each in offers.items()}
        total, without = (sum(x.price for x in each.values()) for each in (cheapest, ready))
        starts = has_loops or total + _LOADING / self._runs < _WORTH_STARTING * without
        chosen = {node: x.prefer for node, x in (cheapest if starts else ready).items() if x.prefer}
        nodes = [
            attrs.evolve(node, settings=preferring(chosen[node])) if node in chosen else node
            for node in graph.nodes
        ]
        return attrs.evolve(graph, nodes=tuple(nodes))

    def _work(self, node: Node) -> Work:
        slots = *node.reads(), *node.outputs
        if not node.op.products:
            return Work(max(self.size(slot.spec.shape) for slot in slots))
        weights = slots[1].spec.nbytes * (slots[1] in self._constants)
        elements = max(example(slot.spec.size) for slot in slots)
        return Work(elements, 0, products(node), weights, self._is_cold)

    def _price(self, cost: Cost, work: Work, repeats: int = 1) -> float:
        once = cost.compiling / repeats + cost.per_shape * (_SHAPES if symbolic_shapes() else 0)
        price = cost.run + once / self._runs
        if cost.in_python and self.interruption:
            price += _BLAS_SPINNING if work.products else self.interruption
        return price

    def _time_if_native(self, layer: Node) -> float:
        """The time that it would take NumPy, or 0 if no native kernel is faster."""
        work = self._work(layer)
        time = on_numpy(work).run
        faster = (x for x in layer.op.kernels if x.cost and x.cost(work).run < time)
        return time if any(self._can_run(kernel, layer) for kernel in faster) else 0

    def _can_run(self, kernel: Kernel, node: Node) -> bool:
        objection = kernel.unless and kernel.unless(*_specs(node), **example(node.call.attrs))
        return not (objection or backends.why_not(kernel.backend, self._flags))

    def _offers(self, node: Node, repeats: int, has_loops: bool) -> list[_Offer]:
        """Those of the body and of the kernels that can run, from the cheapest on."""
        work, (op, attributes) = self._work(node), node.call
        plain = on_numpy(work)
        offers = [_Offer(self._price(plain, work), None, False)]
        for kernel in op.kernels:
            if not (kernel.cost and self._can_run(kernel, node)):
                continue
            cost = kernel.cost(work)
            is_slower = kernel.slower and kernel.slower(*_specs(node), **example(attributes))
            # A kernel that was measured to be slower than NumPy gains only by sparing the Python.
            if is_slower and not cost.compiling:
                cost = cost._replace(run=max(cost.run, plain.run))
            price = self._price(cost, work, repeats)
            if has_loops and self.interruption and not cost.compiling:
                price += _MIXING + _MIXING_PER_ELEMENT * work.elements
            prefer = kernel.backend if is_slower or cost.compiling else None
            offers.append(_Offer(price, prefer, bool(cost.compiling)))
        return sorted(offers, key=lambda each: each.price)


class InlineCosts(Costs):
    """Those inside a driver."""

    is_inline, interruption, smallest_loop = True, _INTERRUPTION, 0

    def __init__(self) -> None:
        self._may_grow = False

    def repays(self, kernel: Kernel, work: Work, repeats: int) -> bool:
        return True


def preferring(backend: str) -> dict[str, Setting]:
    return {"prefer": Setting(backend, "the lowest estimate of cost")}


def is_plain(node: Node) -> bool:
    """Whether a pass may choose how it runs: it is dense, and no setting or kernel pins it."""
    specs = [slot.spec for slot in (*node.reads(), *node.outputs)]
    is_dense = all(x.stype is DENSE and x.device is Device.CPU and x.size for x in specs)
    # A generated kernel raises no floating-point error.
    may_raise = {"raise", "call"} & set((node.errstate or {}).values())
    is_pinned = node.settings or may_raise or node.call.op.has_own_kernel
    return bool(specs and is_dense and node.op.pure and not is_pinned)


def _has_a_choice(node: Node) -> bool:
    return any(kernel.cost for kernel in node.call.op.kernels) and is_plain(node)


def _specs(node: Node) -> list[Any]:
    return [slot and example(slot.spec) for slot in node.inputs]


def _call_key(node: Node) -> Hashable:
    """Calls that have the same one can share generated code."""
    op, attributes = node.call
    with suppress(TypeError):
        hash(key := (op, value_key([*attributes.values()]), *map(bool, node.inputs)))
        return key
    return node
