"""The benchmark's rows as a Markdown table and as a chart."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import matplotlib.figure
import numpy as np

from benchmarks.timing import Figure, Result, duration
from opswitch.registry import backends
from opswitch.runtime.cpu import cpu_name

MARKER = "<!-- Everything below is written by `make bench ARGS=--publish`. -->"
TITLES = {
    "networks": "Networks in float32",
    "onnx_models": "ONNX models",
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
_ROW_WITH_GOAL = re.compile(
    r"^\| (?P<work>[^|]+) \|.* \| (?P<ratio>[\d.]+) \((?P<low>[\d.]+) to (?P<high>[\d.]+)\)"
    r" \| (?P<goal>[\d.]+), (?P<verdict>\S+) \|$",
    re.MULTILINE,
)
_NUMBERS = ("ratio", "low", "high", "goal")
_HEADING = {"size": 8, "weight": "bold"}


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


def _commit() -> str:
    def git(*arguments: str) -> str:
        command = ["git", "-C", str(Path(__file__).parents[1]), *arguments]
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()

    if not shutil.which("git") or not (head := git("rev-parse", "--short", "HEAD")):
        return "unknown"
    is_changed = git("status", "--porcelain", "--", "*.py")
    return f"`{head}`, with uncommitted changes" if is_changed else f"`{head}`"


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


def section(rows: Sequence[Result | Figure]) -> str:
    """A suite's tables, under the machine and the commit that gave them."""
    races = [row for row in rows if isinstance(row, Result)]
    lines = [f"{machine()} As of commit {_commit()}.", ""]
    lines += _markdown(("Work", "opswitch", "Peer", "Ratio", "Goal"), races)
    lines += _markdown(("Measure", "Value"), [row for row in rows if isinstance(row, Figure)])
    return "\n".join(lines)


def _chart(sections: Mapping[str, str], path: Path) -> None:
    """It is drawn from the text, so that suites which have not run again keep their rows."""
    rows: list[str | re.Match[str]] = []
    for title, text in sections.items():
        if with_goals := list(_ROW_WITH_GOAL.finditer(text)):
            rows += [f"{title}: {text.split('**')[1].rstrip('.')}", *with_goals]
    figure = matplotlib.figure.Figure((10, 1.2 + 0.22 * len(rows)), layout="tight")
    axes, labels = figure.subplots(), {}
    for place, row in enumerate(rows):
        if isinstance(row, str):
            where = axes.get_yaxis_transform()
            axes.text(1, place, f"{row} ", transform=where, ha="right", va="center", **_HEADING)
            continue
        labels[place] = row["work"].replace("`", "")
        # A ratio that rounds to zero has no place on a logarithmic axis.
        ratio, low, high, goal = (max(float(row[name]), 0.01) for name in _NUMBERS)
        colour, marker = ("tab:blue", "o") if row["verdict"] == "met" else ("tab:red", "X")
        axes.plot([low, high], [place] * 2, color=colour)
        axes.plot(ratio, place, marker, color=colour, markersize=5)
        axes.plot(goal, place, "|", color="black", markersize=9)
    ticks = [0.03, 0.1, 0.25, 0.5, 1, 2, 4]
    axes.set_xscale("log", subs=[])
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_yticks(list(labels), labels.values(), fontsize=8)
    axes.set_ylim(len(rows), -1)
    axes.set_xlabel("Our time over the peer's. Line: quartiles. Tick: goal. Cross: missed.", size=9)
    axes.grid(alpha=0.25)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opswitch"}):
        figure.savefig(path, metadata={"Date": None})


def update(folder: Path, suites: Mapping[str, str]) -> None:
    """Put these suites' sections into a folder's page and chart, and keep the other sections."""
    page = folder / "performance.md"
    before, _, written = (page.read_text("utf-8") if page.exists() else "").partition(MARKER)
    _, *parts = re.split(r"^### (.*)\n", written, flags=re.MULTILINE)
    found = dict(zip(parts[::2], parts[1::2], strict=True))
    found |= {TITLES.get(name, name): text for name, text in suites.items()}
    order = dict.fromkeys([*TITLES.values(), *found])
    sections = {title: found[title].strip() for title in order if title in found}
    blocks = [MARKER, "![Our time over the peer's](performance.svg)"]
    blocks += [f"### {title}\n\n{text}" for title, text in sections.items()]
    page.write_text(before + "\n\n".join(blocks) + "\n", "utf-8")
    _chart(sections, folder / "performance.svg")
