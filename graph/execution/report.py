"""What `plan(x)` returns: every step of a compiled function, as text, HTML, DOT or plain data."""

import html
import os
import textwrap
from collections.abc import Sequence
from functools import partial
from itertools import zip_longest
from typing import Any

import attrs

from opswitch.dispatch.decision import Decision
from opswitch.graph.execution.estimates import estimate
from opswitch.graph.execution.program import Program
from opswitch.graph.ir import Slot
from opswitch.graph.tracing.errors import Break
from opswitch.runtime.memory import format_bytes
from opswitch.storage import DENSE, Spec

_COLUMNS = (
    "#",
    "name",
    "operators",
    "mode",
    "backend",
    "implementation",
    "output",
    "memory",
    "source",
    "note",
)
_PRINTED = ("#", "operators", "mode", "backend", "output", "source")
WIDTH = 100


@attrs.frozen
class Step:
    """One kernel call.

    ops: the operators that it stands for.
    reads: for each input that is not a constant, the number of its step or its argument's name.
    memory: the size of its outputs, and where they live.
    note: why its chain stopped short, or why it stayed float32.
    source: the file and line of the user's code that it comes from.
    estimate: its time in microseconds, from shapes alone, by which steps can be ranked.
    """

    name: str
    ops: tuple[str, ...]
    decision: Decision
    reads: tuple[int | str, ...]
    outputs: tuple[Spec, ...]
    memory: str
    note: str | None
    source: str = ""
    estimate: float = 0.0


@attrs.frozen(repr=False)
class GraphPlan:
    """`arena_bytes` is the planned memory; `live_bytes` is the most that is live at once.

    `rest` says what runs after these steps, if that cannot be planned before values are known.
    `breaks` are the places that run in Python, each with a `source` and a `cause`.
    `checked_bytes` is what each call reads to see that the weights which it packed are the same.
    `as_written` says why the call would run in Python and not as these steps, if it would.
    """

    steps: tuple[Step, ...]
    arena_bytes: int
    live_bytes: int
    rest: str | None = None
    breaks: tuple[Break, ...] = ()
    checked_bytes: int = 0
    as_written: str | None = None

    def _remarks(self) -> list[str]:
        checked = (
            f"Each call reads {format_bytes(self.checked_bytes)} ({self.checked_bytes} bytes) to "
            "check arrays from outside the function; osw.constant avoids that."
        )
        return [
            *filter(None, [self.rest, checked * bool(self.checked_bytes)]),
            *(f"Break at {each.source}: {each.cause}." for each in self.breaks),
            *([f"The call runs as written: {self.as_written}."] if self.as_written else []),
        ]

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            (
                str(number),
                step.name,
                " + ".join(step.ops),
                step.decision.mode,
                step.decision.backend,
                step.decision.implementation or step.decision.kernel,
                ", ".join(map(str, step.outputs)),
                step.memory,
                os.path.basename(step.source),
                step.note or "",
            )
            for number, step in enumerate(self.steps)
        ]

    def _summary(self) -> str:
        on_numpy = sum(step.decision.backend == "numpy" for step in self.steps)
        return (
            f"{len(self.steps)} step{'s' * (len(self.steps) != 1)}, {on_numpy} on NumPy. "
            f"Planned memory: {format_bytes(self.arena_bytes)}. "
            f"Most live at once: {format_bytes(self.live_bytes)}."
        )

    def __repr__(self) -> str:
        """Each step has a row, and under it its name, implementation, memory and note."""
        rows = [tuple(map(printable, row)) for row in (_COLUMNS, *self._rows())]
        table = [[row[_COLUMNS.index(name)] for name in _PRINTED] for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        while sum(widths) + 2 * (len(widths) - 1) > WIDTH:
            widths[widths.index(max(widths))] -= 1
        lines, indent = [], " " * (widths[0] + 4)
        for number, (cells, row) in enumerate(zip(table, rows, strict=True)):
            for parts in zip_longest(*map(textwrap.wrap, cells, widths), fillvalue=""):
                lines.append("  ".join(map(str.ljust, parts, widths)).rstrip())
            _, name, _, _, _, implementation, _, memory, _, note = row
            details = f"{name}  {'; '.join(filter(None, (implementation, memory, note)))}"
            wrapped = textwrap.wrap(details, WIDTH - len(indent)) if number else ()
            lines += [indent + line for line in wrapped]
        wrap = partial(textwrap.wrap, width=WIDTH, break_long_words=False, break_on_hyphens=False)
        rest = [line for each in self._remarks() for line in wrap(printable(each))]
        return "\n".join([*lines, self._summary(), *rest])

    def _repr_html_(self) -> str:
        def line(cells: tuple[str, ...], tag: str) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        body = "".join(line(row, "td") for row in self._rows())
        summary = html.escape(" ".join([self._summary(), *self._remarks()]))
        return f"<table>{line(_COLUMNS, 'th')}{body}</table><p>{summary}</p>"

    def to_dot(self) -> str:
        """The steps and what flows between them, in Graphviz's language."""
        lines = ["digraph plan {", "  node [shape=box];"]
        reads = [source for step in self.steps for source in step.reads]
        arguments = list(dict.fromkeys(source for source in reads if isinstance(source, str)))
        for number, name in enumerate(arguments):
            lines.append(f"  argument{number} [shape=ellipse, label={_dot_label(name)}];")
        for number, (step, row) in enumerate(zip(self.steps, self._rows(), strict=True)):
            _, name, ops, mode, backend, implementation, output, _, line, note = row
            kernel = f"{mode} on {backend}: {implementation}"
            label = _dot_label(name, ops, kernel, output, line, note)
            lines.append(f"  step{number} [label={label}];")
            for source in step.reads:
                tail = (
                    f"argument{arguments.index(source)}"
                    if isinstance(source, str)
                    else f"step{source}"
                )
                lines.append(f"  {tail} -> step{number};")
        return "\n".join([*lines, "}", ""])

    def to_dict(self) -> dict[str, Any]:
        """The plan as data that `json.dumps` takes."""
        steps = [
            {
                "name": step.name,
                "ops": list(step.ops),
                "mode": step.decision.mode.value,
                "backend": step.decision.backend,
                "kernel": step.decision.kernel,
                "implementation": step.decision.implementation,
                "rejected": dict(step.decision.rejected),
                "reads": list(step.reads),
                "outputs": [
                    {"shape": list(spec.shape), "dtype": spec.dtype.name, "stype": spec.stype.value}
                    for spec in step.outputs
                ],
                "memory": step.memory,
                "note": step.note,
                "source": step.source,
            }
            for step in self.steps
        ]
        sizes = {"arena_bytes": self.arena_bytes, "live_bytes": self.live_bytes}
        more = {
            "rest": self.rest,
            "breaks": [each._asdict() for each in self.breaks],
            "checked_bytes": self.checked_bytes,
            "as_written": self.as_written,
        }
        return {"version": 1, "steps": steps, **sizes, **{k: v for k, v in more.items() if v}}


def printable(text: str) -> str:
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def _dot_label(*lines: str) -> str:
    # Graphviz reads backslash escapes and HTML entities even inside quotes.
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(printable(line).translate(escapes) for line in lines if line) + '"'


def joined(plans: Sequence[GraphPlan], breaks: Sequence[Break]) -> GraphPlan:
    """The plan of a function that runs in parts."""
    steps: list[Step] = []
    for plan in plans:
        first = len(steps)
        for step in plan.steps:
            reads = tuple(x if isinstance(x, str) else first + x for x in step.reads)
            note = "; ".join(filter(None, [step.note, plan.as_written and "runs as written"]))
            steps.append(attrs.evolve(step, reads=reads, note=note or None))
    is_compiled = any(not each.as_written for each in plans)
    return GraphPlan(
        tuple(steps),
        sum(each.arena_bytes for each in plans),
        max((each.live_bytes for each in plans), default=0),
        breaks=tuple(breaks),
        checked_bytes=sum(each.checked_bytes for each in plans),
        as_written=None
        if is_compiled
        else "no part between its breaks is known to gain by compiling",
    )


def report(program: Program, argument_names: Sequence[str], **more: Any) -> GraphPlan:
    schedule, memory = program.schedule, program.memory
    sources: dict[Slot, int | str] = {
        slot: argument_names[position] for position, slot in schedule.graph.inputs.items()
    }
    views = schedule.owners

    def place(slot: Slot) -> str:
        spec = schedule.specs[slot]
        if taken := memory.reused.get(slot) or memory.recycled.get(slot):
            where = f"over step {sources[taken]}"
        elif slot in memory.blocks:
            where = f"at {memory.blocks[slot].offset:#x}"
        else:
            where = "view" if slot in views else "new"
        return f"{format_bytes(spec.nbytes)} {where}" if spec.stype is DENSE else "sparse"

    steps = []
    for number, scheduled in enumerate(schedule.steps):
        node = scheduled.node
        steps.append(
            Step(
                name=node.name,
                ops=node.members,
                decision=scheduled.plan.decision,
                reads=tuple(sources[slot] for slot in node.reads() if slot in sources),
                outputs=tuple(schedule.specs[slot] for slot in node.outputs),
                memory="in place"
                if node.written or not node.outputs
                else ", ".join(map(place, node.outputs)),
                note=node.note
                or (
                    "runs on NumPy as one step"
                    if "calls" in node.attrs and node.op.primitive
                    else None
                ),
                source=node.source,
                estimate=estimate(node),
            )
        )
        sources |= dict.fromkeys((*node.outputs, *node.written), number)
    return GraphPlan(tuple(steps), memory.arena_bytes, memory.live_bytes, **more)
