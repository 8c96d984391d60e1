"""The benchmark's rows as a Markdown page and a chart.

The rows are kept in performance.json, so that a suite which has not run again keeps its own.
After a change to `HEADLINES` or `TITLES`, `python -m benchmarks.report` rewrites the page in docs/.
"""

import json
import os
import pkgutil
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path
from string import ascii_uppercase
from typing import NamedTuple, TypedDict

import numpy as np

from benchmarks.timing import Figure, Result, duration
from opswitch.registry import backends
from opswitch.runtime.cpu import cpu_name

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
SUITES = [module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks" / "suites")])]


class Headline(NamedTuple):
    """Moves a suite's rows to the top of the page.

    `pattern` must match the start of a row's line, which reads "work | our time | peer ...".
    `name` replaces the work's name, for one that is unclear away from its suite.
    """

    suite: str
    pattern: str
    name: str = ""


HEADLINES = (
    Headline("formulas", r"These (\d+) formulas", r"\1 formulas as operators, geometric mean"),
    Headline("formulas", r"These (\d+) gradients", r"Their gradients, geometric mean"),
    Headline("irregular", r"These (\d+) irregular", r"\1 irregular operators, geometric mean"),
    Headline("pytorch", r"These (\d+) operators", r"\1 operators inside PyTorch, with gradients"),
    Headline(
        "loops", r"These (\d+) programs", r"\1 NumPy programs beside JAX and Numba, geometric mean"
    ),
    Headline("unedited", r"\d+ programs in the style"),
    Headline("control", r"These (\d+) ragged", r"\1 ragged loops beside Numba, geometric mean"),
    Headline("onnx_models", r"MiniLM \(1, 128\), tuned", "MiniLM, 128 tokens, tuned"),
    Headline("lengths", r"MiniLM .*: mean", "MiniLM from four threads, on new lengths"),
    Headline("lengths", r"SmolLM2-135M, \d+ tokens"),
    Headline("networks", r"ResNet-50, batch 1, tuned"),
    Headline("int8", r"ResNet-50, int8, batch 1 .* \| ONNX Runtime"),
    Headline("checkpoints", r"BERT for questions", "BERT from an MXNet checkpoint"),
    Headline("training", r"Matrix factorization"),
    Headline("calls", r".*a user's operator", "A call of a user's operator on 16 floats"),
)
TITLES = {
    "networks": "Networks in float32",
    "onnx_models": "ONNX models",
    "deployed": "Quantized, optimized and converted ONNX files",
    "mobileface": "MobileFace, from MXNet checkpoints",
    "checkpoints": "Published MXNet graphs",
    "int8": "int8",
    "training": "Training",
    "formulas": "Users' formulas, on (1024, 1024) float32",
    "irregular": "Scatters, scans and sparse values",
    "pytorch": "Operators inside PyTorch, forward and backward",
    "loops": "NumPy programs, compiled",
    "control": "Loops with ragged slices, and gradients of loops",
    "lengths": "Lengths that change with every call",
    "unedited": "Unedited code, against the plain call",
    "calls": "The cost of a call",
    "compiling": "The time to start and to compile",
    "unary": "Unary operators",
    "reductions": "Reductions",
    "sparse": "Sparse kernels",
    "special_values": "Special values",
    "neighbours": "Beside NumPy's BLAS",
}
_PACKAGES = ("numpy", "scipy", "torch", "onnxruntime", "openvino", "jax", "numba")
_RACE_COLUMNS = ["Work", "opswitch", "Peer", "Ratio", "Goal"]
_BLANK_PAGE = "<!-- headlines -->\n<!-- end -->\n\n<!-- suites -->\n<!-- end -->\n"


class Section(TypedDict):
    """A suite's rows, each as its cells joined by " | ", and the run that gave them."""

    run: str
    races: list[str]
    figures: list[str]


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
        command = ["git", "-C", str(ROOT), *arguments]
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


def section(rows: Sequence[Result | Figure]) -> Section:
    return {
        "run": f"{machine()} As of commit {_commit()}.",
        "races": [" | ".join(cells(row)) for row in rows if isinstance(row, Result)],
        "figures": [" | ".join(cells(row)) for row in rows if isinstance(row, Figure)],
    }


def split(sections: Mapping[str, Section]) -> tuple[list[tuple[str, str]], dict[str, Section]]:
    """The headline rows, each with its run, and the sections without them."""
    top, rest = [], {suite: each.copy() for suite, each in sections.items()}
    for suite, pattern, name in (each for each in HEADLINES if each.suite in rest):
        rows, rest[suite]["races"] = rest[suite]["races"], []
        for row in rows:
            if match := re.match(pattern, row):
                work, others = row.split(" | ", 1)
                top.append((f"{match.expand(name) or work} | {others}", rest[suite]["run"]))
            else:
                rest[suite]["races"].append(row)
    return top, rest


def _table(columns: Sequence[str], rows: Sequence[str]) -> str:
    lines = [" | ".join(columns), " | ".join(["---"] * len(columns)), *rows] if rows else []
    return "\n".join(f"| {line} |" for line in lines)


def _filled(page: str, marker: str, blocks: Sequence[str]) -> str:
    """The page with these blocks between a marker and its end."""
    before, start, rest = page.partition(f"<!-- {marker} -->")
    _, end, after = rest.partition("<!-- end -->")
    if not end:
        raise ValueError(f"the page lacks <!-- {marker} --> or the <!-- end --> after it")
    return before + "\n\n".join(filter(None, [start, *blocks, end])) + after


def rendered(page: str, sections: Mapping[str, Section]) -> str:
    """Each run is described once. If there are several, the rows name theirs by a letter."""
    top, rest = split(sections)
    runs = dict.fromkeys([*(run for _, run in top), *(each["run"] for each in rest.values())])
    letters = dict(zip(runs, ascii_uppercase, strict=False)) if len(runs) > 1 else {}
    rows = [f"{row} | {letters[run]}" if letters else row for row, run in top]
    opening = [
        "![Our time over the peer's](performance.svg)" * bool(top),
        _table(_RACE_COLUMNS + ["Run"] * bool(letters), rows),
        "\n".join(f"- Run {letters[run]}: {run}" if letters else run for run in runs),
    ]
    below = []
    for suite in dict.fromkeys([*TITLES, *rest]):
        if (each := rest.get(suite)) and (each["races"] or each["figures"]):
            below += [
                f"### {TITLES.get(suite, suite)}",
                f"From run {letters[each['run']]}." if letters else "",
                _table(_RACE_COLUMNS, each["races"]),
                _table(["Measure", "Value"], each["figures"]),
            ]
    return _filled(_filled(page, "headlines", opening), "suites", below)


def _chart(rows: Sequence[str], path: Path) -> None:
    # Imported here, since the tests run without matplotlib.
    import matplotlib.figure

    figure = matplotlib.figure.Figure((9, 1 + 0.42 * len(rows)), layout="constrained")
    axes, labels = figure.subplots(), []
    for place, row in enumerate(rows):
        work, _, peer_and_time, spread, _ = row.replace("`", "").split(" | ")
        peer = re.split(r" [\d.]+ [mµ]?s\b", peer_and_time)[0]
        labels.append(f"{work}\nagainst {peer}")
        # A ratio that rounds to zero has no place on a logarithmic axis.
        ratio, low, high = (max(float(each), 0.01) for each in re.findall(r"[\d.]+", spread))
        colour = "tab:blue" if ratio <= 1 else "tab:orange"
        axes.barh(place, ratio - 1, 0.55, left=1, color=colour)
        axes.plot([low, high], [place] * 2, color="black", linewidth=1)
        axes.text(1.02, place, spread.split()[0], transform=axes.get_yaxis_transform(), va="center")
    ticks = [0.03, 0.1, 0.25, 0.5, 1, 2, 4]
    axes.set_xscale("log", subs=[])
    limits = axes.get_xlim()
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_xlim(limits[0] / 1.1, limits[1] * 1.1)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), labels, fontsize=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.set_xlabel("Our time over the peer's: left of 1 is faster. Lines span the quartiles.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "opswitch"}):
        figure.savefig(path, metadata={"Date": None})


def update(folder: Path, new: Mapping[str, Section]) -> None:
    """Put these suites' rows into a folder's page and chart, and keep those of the other suites."""
    page, data = folder / "performance.md", folder / "performance.json"
    stored = json.loads(data.read_text("utf-8")) if data.exists() else {}
    sections = {suite: stored[suite] for suite in SUITES if suite in stored} | dict(new)
    written = json.dumps(sections, ensure_ascii=False, indent=1, sort_keys=True)
    data.write_text(f"{written}\n", "utf-8")
    text = page.read_text("utf-8") if folder == DOCS else _BLANK_PAGE
    page.write_text(rendered(text, sections), "utf-8")
    if top := split(sections)[0]:
        _chart([row for row, _ in top], folder / "performance.svg")


if __name__ == "__main__":
    update(DOCS, {})
