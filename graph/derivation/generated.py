"""The generated kernel of a derived operator: its body's graph, fused into loops."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import attrs
import numpy as np

from opswitch.dispatch import hooks
from opswitch.graph.derivation.body import body_of
from opswitch.graph.execution.program import Program
from opswitch.graph.execution.schedule import schedule
from opswitch.graph.ir import Graph
from opswitch.graph.passes.loops.fusion import fuse_loops
from opswitch.graph.passes.writes import settle_writes, without_needless_writes
from opswitch.operators.fused.loop import WORTH_COMPILING
from opswitch.operators.primitives.elementwise import numpy_number
from opswitch.registry.records import Attrs, Definition, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Spec


def expansion(op: Definition, specs: Sequence[Spec | None], attributes: Attrs) -> Graph:
    """The body's graph, with the values of these attributes in it."""
    body = body_of(op)
    graph = body.traced(specs, attributes).graph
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
    work = sum(max(x.spec.size for x in (*node.reads(), *node.outputs)) for node in nodes)
    return "the call is too small to repay compiling it" if work < WORTH_COMPILING else None


def prepare(op: Definition, /, *specs: Spec | None, **attributes: Any) -> Prepared:
    body = body_of(op)
    if op.schema.runtime and body.depends_on_runtime_values(specs, attributes):
        raise Unsupported("the body needs the value of a Runtime attribute to be traced")
    traced = (
        body.traced(specs, attributes).graph
        if op.schema.runtime
        else expansion(op, specs, attributes)
    )
    program = Program(schedule(fuse_loops(settle_writes(traced)), specs))
    loops = [step.plan.prepared for step in program.schedule.steps if step.plan.decision.code]
    if not (loops and loops[0]):
        raise Unsupported("no part of the body makes a loop that repays compiling it")
    graph, rest = program.schedule.graph, body.attributes(attributes)
    if not set(graph.inputs.values()).isdisjoint(graph.owners().get(x, x) for x in graph.outputs):
        raise Unsupported("the body gives a view of its input")

    def run(*arrays: Any, **runtime: Any) -> None:
        if body.closure.has_changed():
            raise Unsupported("a value that the body closes over has changed")
        *inputs, out = arrays
        targets = out if op.returns_tuple else [out] * len(graph.outputs)
        arguments = [*inputs, *(body.attributes({**attributes, **runtime}) if runtime else rest)]
        with hooks.unwatched() if hooks.watch.get() else nullcontext():
            results = program.run(arguments, arguments, into=targets)
        for target, result in zip(targets, results, strict=True):
            if result is not target:
                np.copyto(target, result)

    return Prepared(
        run,
        implementation=loops[0].implementation,
        orders=[program.schedule.specs[slot].order for slot in graph.outputs],
        code=loops[0].code,
        nbytes=program.memory.arena_bytes,
    )
