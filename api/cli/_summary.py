"""What `explain` says of a model before its table of steps."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from opswitch.graph.execution.report import WIDTH, GraphPlan, printable
from opswitch.registry.modes import FALLBACK
from opswitch.runtime.memory import format_bytes

_MOST_NAMED = 5


def summary_of(plan: GraphPlan, on_reference: Sequence[tuple[str, str]]) -> dict[str, Any]:
    """`on_reference` are the names and operators of the nodes, of any stage, that it runs."""
    steps = plan.steps
    total = sum(step.estimate for step in steps) or 1
    heaviest = sorted(range(len(steps)), key=lambda at: -steps[at].estimate)[:_MOST_NAMED]
    fallbacks = {x.name: " + ".join(x.ops) for x in steps if x.decision.mode is FALLBACK}
    fallbacks |= {name: f"{op_type} on onnx.reference" for name, op_type in on_reference}
    on_numpy = [step for step in steps if step.decision.backend == "numpy"]
    computing = [step for step in on_numpy if not step.memory.endswith("view")]
    return {
        "backends": _counted(step.decision.backend for step in steps),
        "on_numpy": _counted(" + ".join(step.ops) for step in computing),
        "views": len(on_numpy) - len(computing),
        "share_on_numpy": sum(step.estimate for step in on_numpy) / total,
        "fallbacks": fallbacks,
        "later_stages": plan.rest,
        "heaviest": [
            {
                "step": at,
                "name": steps[at].name,
                "ops": list(steps[at].ops),
                "backend": steps[at].decision.backend,
                "share": steps[at].estimate / total,
            }
            for at in heaviest
        ],
    }


def as_text(summary: dict[str, Any], plan: GraphPlan) -> str:
    backends = ", ".join(f"{count} on {name}" for name, count in summary["backends"].items())
    on_numpy = [f"{ops} ({count})" for ops, count in summary["on_numpy"].items()]
    on_numpy += [f"views ({summary['views']})"] * bool(summary["views"])
    share = f"{summary['share_on_numpy']:.0%} of the estimate: " * bool(on_numpy)
    rows = {
        "Steps": f"{len(plan.steps)}{backends and ': '}{backends}",
        "On NumPy": share + _first(on_numpy),
        "Fallbacks": _first([f"{name!r} ({ops})" for name, ops in summary["fallbacks"].items()]),
        "Stages": f"only the first is shown. {plan.rest}" if plan.rest else "one",
        "Memory": f"{format_bytes(plan.arena_bytes)} planned",
    }
    lines = [
        textwrap.fill(
            printable(f"{title + ':':11}{text}"), WIDTH, subsequent_indent=" " * 11, max_lines=3
        )
        for title, text in rows.items()
    ]
    lines += ["Heaviest steps, by an estimate from shapes:"] * bool(plan.steps)
    for each in summary["heaviest"]:
        row = "  {share:4.0%}  #{step:<5}{backend:8}{name:.45}  ".format(**each)
        row = printable(row + " + ".join(each["ops"]))
        lines.append(row if len(row) <= WIDTH else f"{row[: WIDTH - 3]}...")
    return "\n".join(lines)


def _counted(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())


def _first(items: Sequence[str]) -> str:
    more = f", and {len(items) - _MOST_NAMED} more" * (len(items) > _MOST_NAMED)
    return ", ".join(items[:_MOST_NAMED]) + more or "none"
