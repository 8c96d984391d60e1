"""The benchmark's rows as a Markdown table and as a chart."""

import os
import platform
from collections.abc import Mapping, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import matplotlib.figure
import numpy as np

from benchmarks.timing import Figure, Result, duration
from opswitch.registry import backends
from opswitch.runtime.cpu import cpu_name

Suites = Mapping[str, Sequence[Result | Figure]]

MARKER = "<!-- Everything below is written by `make bench ARGS=--publish`. -->"
TITLES = {
    "networks": "Networks in float32",
    "mobileface": "MXNet checkpoints",
    "int8": "int8",
    "training": "Training",
    "formulas": "Users' formulas, on (1024, 1024) float32",
    "loops": "NumPy programs, compiled",
    "calls": "The cost of a call",
    "compiling": "The time to compile",
    "unary": "Unary operators",
    "reductions": "Reductions",
    "sparse": "Sparse kernels",
    "special_values": "Special values",
    "neighbours": "Beside NumPy's BLAS",
}
_PACKAGES = ("numpy", "scipy", "torch", "onnxruntime", "openvino", "jax", "numba")


def machine() -> str:
    import_module("opswitch.ops")
    libraries = [
        f"{backend.title} {found.version} ({found.code_path} code)"
        for backend in backends.switchable()
        if isinstance(found := backends.probe(backend.name), backends.Library)
    ]
    packages = [f"{name} {metadata.version(name)}" for name in _PACKAGES if find_spec(name)]
    versions = ", ".join([f"Python {platform.python_version()}", *libraries, *packages])
    return f"**{cpu_name()}, {len(os.sched_getaffinity(0))} cores.** {versions}."


def _quartiles(row: Result) -> Sequence[float]:
    return np.percentile(row.ratios, [25, 75]).tolist()


def cells(row: Result | Figure) -> list[str]:
    if isinstance(row, Figure):
        return [row.work, row.value]
    low, high = _quartiles(row)
    return [
        row.work,
        duration(row.ours),
        f"{row.peer} {duration(row.theirs)}{f' ({row.note})' if row.note else ''}",
        f"{row.ratio:.2f} ({low:.2f} to {high:.2f})",
        "" if row.goal is None else f"{row.goal:.2f}, {'met' if row.met else '**missed**'}",
    ]


def _markdown(heading: Sequence[str], rows: Sequence[Result | Figure]) -> list[str]:
    lines = [heading, ["---"] * len(heading), *map(cells, rows)] if rows else []
    return [*(f"| {' | '.join(line)} |" for line in lines), *[""] * bool(rows)]


def _in_order(suites: Suites) -> list[tuple[str, Sequence[Result | Figure]]]:
    return [
        (TITLES.get(name, name), suites[name]) for name in {**TITLES, **suites} if name in suites
    ]


def table(suites: Suites) -> str:
    lines = [machine(), "", "![Our time over the peer's](performance.svg)", ""]
    for title, rows in _in_order(suites):
        races = [row for row in rows if isinstance(row, Result)]
        lines += [f"### {title}", ""]
        lines += _markdown(("Work", "opswitch", "Peer", "Ratio", "Goal"), races)
        lines += _markdown(("Measure", "Value"), [row for row in rows if isinstance(row, Figure)])
    return "\n".join(lines)


def chart(suites: Suites, path: Path) -> None:
    rows = [row for _, suite in _in_order(suites) for row in suite if getattr(row, "goal", None)]
    figure = matplotlib.figure.Figure((10, 1.2 + 0.22 * len(rows)), layout="tight")
    axes, places = figure.subplots(), range(len(rows))
    for place, row in zip(places, rows, strict=True):
        colour = "tab:blue" if row.met else "tab:red"
        axes.plot(_quartiles(row), [place] * 2, color=colour)
        axes.plot(row.ratio, place, "o" if row.met else "X", color=colour, markersize=5)
        axes.plot(row.goal, place, "|", color="black", markersize=9)
    ticks = [0.03, 0.1, 0.25, 0.5, 1, 2, 4]
    axes.set_xscale("log", subs=[])
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(places, [row.work.replace("`", "") for row in rows], fontsize=8)
    axes.set_ylim(len(rows), -1)
    axes.set_xlabel("Our time over the peer's. Line: quartiles. Tick: goal. Cross: missed.", size=9)
    axes.set_title(cpu_name(), fontsize=10)
    axes.grid(alpha=0.25)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opswitch"}):
        figure.savefig(path, metadata={"Date": None})


def publish(suites: Suites, docs: Path) -> None:
    page = docs / "performance.md"
    page.write_text(f"{page.read_text().partition(MARKER)[0]}{MARKER}\n\n{table(suites)}")
    chart(suites, docs / "performance.svg")
