"""The generated kernel of a derived operator: its body's graph, fused into loops."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.derivation.body import body_of
from opswitch.graph.execution.frames import UnexpectedShape
from opswitch.graph.execution.program import Program
from opswitch.graph.execution.schedule import Scheduled, schedule
from opswitch.graph.ir import Graph, Node
from opswitch.graph.passes.loops.forms import may_be_elementwise, reduction_of
from opswitch.graph.passes.loops.fusion import fuse_loops
from opswitch.graph.passes.regions.scripts import with_scripts
from opswitch.graph.passes.regions.trimming import trim_regions
from opswitch.graph.passes.writes import settle_writes, without_needless_writes
from opswitch.graph.regions import region_of
from opswitch.graph.tracing.arguments import validated
from opswitch.graph.tracing.hazards import may_fail
from opswitch.operators.fused.loop import WORTH_COMPILING, uninitialised
from opswitch.operators.primitives.control import Abandoned
from opswitch.operators.primitives.elementwise import numpy_full_like, numpy_number
from opswitch.operators.primitives.indexing import numpy_write
from opswitch.registry.records import Attrs, Definition, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Spec
from opswitch.storage.lengths import example

_CALL, _NEGLIGIBLE = 1000, 4
# Starting a generated scatter takes as long as generated code saves on this many elements.
_SCATTER = 7 << 15


def expansion(op: Definition, specs: Sequence[Spec | None], attributes: Attrs) -> Graph:
    """The body's graph, with the values of these attributes in it."""
    body = body_of(op)
    graph = (recording := body.traced(specs, attributes)).graph
    if recording.form.outside or recording.results.has_stores:
        raise Unsupported("the body reads or changes something outside on each call")
    arguments = graph.with_numbers([*specs, *body.attributes(attributes)])
    constants, nodes = dict(graph.constants), []
    for node in graph.nodes:
        values = node.runtime_values(arguments)
        if node.op.operator is numpy_number:
            constants[node.outputs[0]] = node.op.body(**node.attrs, **values)
        else:
            nodes.append(attrs.evolve(node, runtime=values))
    graph = attrs.evolve(graph, nodes=tuple(nodes), constants=constants, numbers=())
    return graph if graph.exact_layouts else without_needless_writes(graph)


def too_small(op: Definition, /, *specs: Spec | None, **attributes: Any) -> str | None:
    nodes = body_of(op).traced(specs, attributes).graph.nodes
    least = WORTH_COMPILING + _SCATTER * sum(map(_scatters_elements, nodes))
    return "the call is too small to repay compiling it" if _work(nodes) < least else None


def _scatters_elements(node: Node) -> bool:
    """Whether it is a `ufunc.at` into a vector, which NumPy runs as fast as generated code does."""
    is_scatter = node.op.operator is numpy_write and node.attrs.get("function")
    return bool(is_scatter and node.reads()[0].spec.ndim == 1)


def _work(nodes: Sequence[Node], least: int = 0) -> int:
    """In a loop, a call of NumPy counts as the elements that would take as long."""
    total = 0
    for node in nodes:
        sizes = (example(slot.spec).size for slot in (*node.reads(), *node.outputs))
        body = region_of(node)
        total += body.trips * _work(body.flat.nodes, _CALL) if body else max(least, 0, *sizes)
    return total


def prepare(op: Definition, /, *specs: Spec | None, **attributes: Any) -> Prepared:
    body = body_of(op)
    if op.schema.runtime and body.depends_on_runtime_values(specs, attributes):
        raise Unsupported("the body needs the value of a Runtime attribute to be traced")
    recording = body.traced(specs, attributes)
    if recording.results.has_stores:
        raise Unsupported("the body changes something outside")
    is_open = op.schema.runtime or recording.form.outside
    traced = recording.graph if is_open else expansion(op, specs, attributes)
    rest = body.attributes(attributes)
    examples = validated([*specs, *rest, *body.outside(recording)], dry_run=True)
    fused = fuse_loops(settle_writes(trim_regions(traced)), is_body=True)
    program = Program(schedule(with_scripts(fused), examples))
    loops = [step.plan.prepared for step in program.schedule.steps if step.plan.decision.code]
    if not (loops and loops[0]):
        raise Unsupported("no part of the body makes a loop that repays compiling it")
    graph = program.schedule.graph
    steps = [x for x in program.schedule.steps if not _computes_nothing(x.node)]
    if not set(graph.inputs.values()).isdisjoint(graph.owners().get(x, x) for x in graph.outputs):
        raise Unsupported("the body gives a view of its input")

    def run(*arrays: Any, **runtime: Any) -> None:
        *inputs, out = arrays
        targets = out if op.returns_tuple else [out] * len(graph.outputs)
        arguments = [*inputs, *(body.attributes({**attributes, **runtime}) if runtime else rest)]
        if recording.form.outside:
            arguments += validated(body.outside(recording))
        with hooks.unwatched() if hooks.watch.get() else nullcontext():
            try:
                results = program.run(arguments, arguments, into=targets)
            except (Abandoned, IndexError, UnexpectedShape) as why:
                if op.mutates and type(why) is not Abandoned:
                    raise
                # The body has NumPy's own answer, which for `bincount` need be no error.
                raise Unsupported(str(why)) from None
        for target, result in zip(targets, results, strict=True):
            if result is not target:
                np.copyto(target, result)

    return Prepared(
        run,
        implementation=loops[0].implementation,
        orders=[program.schedule.specs[slot].order for slot in graph.outputs],
        code=loops[0].code,
        nbytes=program.memory.arena_bytes,
        steps=tuple(attrs.evolve(x.plan.decision, op=_title(x.node)) for x in steps),
        on_numpy=_on_numpy(steps),
        may_fail=any(may_fail(x) for x in traced.nodes if x.op.primitive),
    )


def _computes_nothing(node: Node) -> bool:
    """It takes a view, or makes an array that holds one number."""
    is_blank = node.op.operator is numpy_full_like and not any(
        slot and slot.spec.ndim for slot in node.inputs[1:]
    )
    return is_blank or node.op.returns_view or node.op.operator in (numpy_number, uninitialised)


def _title(node: Node) -> str:
    return f"{', '.join(node.members)} ({node.source})"


def _on_numpy(steps: Sequence[Scheduled]) -> str | None:
    """Plain arithmetic on the few elements beside the large arrays does not count."""
    largest = max((_work([step.node]) for step in steps), default=0)
    for step in (each for each in steps if each.plan.decision.backend == "numpy"):
        is_plain = may_be_elementwise(node := step.node) or reduction_of(node)
        if not (is_plain and _work([node]) * _NEGLIGIBLE <= largest):
            return f"{_title(node)} computes on NumPy"
    return None
