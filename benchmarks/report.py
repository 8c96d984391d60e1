"""The benchmarks' rows as Markdown pages and a chart.

performance.json has every row, so that a suite which has not run again keeps its own. The manual
shows those in `PAGE`. After a change to that, `python -m benchmarks.report` rewrites its page.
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
from typing import Any, NamedTuple, TypedDict

import numpy as np

from benchmarks.timing import Figure, Result, duration
from opswitch.registry import backends
from opswitch.runtime.cpu import cpu_name

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
SUITES = [module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks" / "suites")])]


class Shown(NamedTuple):
    """A suite's rows whose lines start with `pattern`. A line reads "work | our time | peer ...".

    `name` replaces the work's name, for one that is unclear away from its suite.
    """

    suite: str
    pattern: str
    name: str = ""


#: By heading. The chart shows the races under the first.
PAGE = {
    "Overview": (
        Shown("calls", ".*a user's operator", "A call of a user's operator on 16 floats"),
        Shown("formulas", r"These (\d+) formulas", r"\1 formulas as operators"),
        Shown("formulas", r"These \d+ gradients", "Their gradients"),
        Shown("irregular", r"These (\d+) irr", r"\1 scatters, scans and sparse formulas"),
        Shown("pytorch", r"These (\d+) op", r"\1 operators inside PyTorch, with gradients"),
        Shown("unedited", r"(\d+) programs in the style", r"\1 unedited programs"),
        Shown("loops", r"These (\d+) programs", r"\1 stencils and simulations, beside rewrites"),
        Shown("control", r"These (\d+) ragged", r"\1 loops over ragged slices"),
        Shown("networks", "ResNet-50, batch 1, (compiled|tuned)"),
        Shown("lengths", "MiniLM .*: mean", "MiniLM from four threads, on new lengths"),
        Shown("lengths", r"SmolLM2-135M, \d+ tokens"),
        Shown("compiling", "MiniLM's first result", "MiniLM's first result in a new process"),
    ),
    "Operators": (
        Shown("calls", "`ops.elemwise_add`"),
        Shown("unary", "`(exp|square|erf)`|Any unary|Arrays full"),
        Shown("reductions", r"`sum` of \(.* axis (-1|0)|`norm` of CSR with 400,000.* None"),
        Shown("sparse", r"CSR x (dense|vector)|CSR \+ CSR|Dense to CSR|`sgd_update`"),
        Shown(
            "formulas", "`(gelu_by_tanh|rms_norm|snake|laplacian)` \\||.* later formula, the median"
        ),
        Shown("irregular", "`(segment_sum|edge_softmax)`, shuffled|`(bm25|histogram)`|The worst"),
        Shown("pytorch", "Swish", "Swish of 64 elements inside PyTorch, with its gradient"),
        Shown("neighbours", "oneDNN"),
    ),
    "NumPy code": (
        Shown("unedited", "The worst of them, (`.*?`)", r"The worst unedited program, \1"),
        Shown("unedited", "`poisson|`scipy|A window|ResNet-50"),
        Shown("loops", "`(jacobi_1d|heat_2d|recursive_blur|black_scholes|kmeans)` "),
        Shown("control", "`(lu|tridiagonal|time_warping)`|The gradient"),
    ),
    "Training": (
        Shown("training", "Matrix fact|A step of an MLP|ResNet-18, .*, compiled"),
        Shown("irregular", "A step of a graph"),
    ),
    "Models": (
        Shown("networks", "ResNet-50, batch (1, call|16, )|MobileNetV2, batch 1, "),
        Shown(
            "onnx_models", r"MiniLM \(1, (16|128)\)|MiniLM, 300.*(pass|again)|(ViT|Piper).*tuned"
        ),
        Shown("int8", r".* \| ONNX Runtime int8 \d|.*top label"),
        Shown("mobileface", "MobileFace V3"),
        Shown("checkpoints", "BERT|SSD|LSTM language model, 35"),
    ),
    "Files from other tools": (Shown("deployed", "(?!.*peak memory)"),),
    "Starting, and memory": (
        Shown("compiling", "A new process|A derived|A training step of 5,000"),
        Shown("networks", "ResNet-50, batch 1: loading"),
        Shown("onnx_models", "(MiniLM|ResNet-50|Piper).*peak memory"),
        Shown("lengths", "SmolLM2.*peak memory"),
        Shown("deployed", ".*peak memory"),
    ),
}
_PACKAGES = ("numpy", "scipy", "torch", "onnxruntime", "openvino", "jax", "numba")
_COLUMNS = {"races": ["Work", "opswitch", "Peer", "Ratio"], "figures": ["Measure", "Value"]}
_MARKERS = "<!-- figures -->", "<!-- end -->"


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
    ]


def section(rows: Sequence[Result | Figure]) -> Section:
    return {
        "run": f"{machine()} As of commit {_commit()}.",
        "races": [" | ".join(cells(row)) for row in rows if isinstance(row, Result)],
        "figures": [" | ".join(cells(row)) for row in rows if isinstance(row, Figure)],
    }


def _chosen(shown: Sequence[Shown], sections: Mapping[str, Any], kind: str) -> list[list[str]]:
    """The cells of the races or the figures, each with its run as the last."""
    found = []
    for suite, pattern, name in (each for each in shown if each.suite in sections):
        for row in sections[suite][kind]:
            if match := re.match(pattern, row):
                work, *others = row.split(" | ")
                found.append([match.expand(name) or work, *others, sections[suite]["run"]])
    return found


def tables(page: Mapping[str, Sequence[Shown]], sections: Mapping[str, Section]) -> str:
    """Each run is described once. If there are several, the rows name theirs by a letter."""
    runs = dict.fromkeys(each["run"] for each in sections.values())
    letters = dict(zip(runs, ascii_uppercase, strict=False)) if len(runs) > 1 else {}
    blocks = ["\n".join(f"- Run {letters[run]}: {run}" if letters else run for run in runs)]
    for title, shown in page.items():
        blocks.append(f"## {title}")
        for kind, columns in _COLUMNS.items():
            head = [*columns, "Run"] if letters else columns
            rows = [[*row, letters.get(run, "")] for *row, run in _chosen(shown, sections, kind)]
            lines = [head, ["---"] * len(head), *rows] if rows else []
            blocks.append("\n".join(f"| {' | '.join(line[: len(head)])} |" for line in lines))
    return "\n\n".join(filter(None, blocks))


def rendered(page: str, sections: Mapping[str, Section]) -> str:
    """The page with the manual's rows between its markers."""
    before, start, rest = page.partition(_MARKERS[0])
    _, end, after = rest.partition(_MARKERS[1])
    if not end:
        raise ValueError("the page lacks {} or the {} after it".format(*_MARKERS))
    return f"{before}{start}\n\n{tables(PAGE, sections)}\n\n{end}{after}"


def _chart(rows: Sequence[Sequence[str]], path: Path) -> None:
    # Imported here, since the tests run without matplotlib.
    import matplotlib.figure

    figure = matplotlib.figure.Figure((9, 1 + 0.42 * len(rows)), layout="constrained")
    axes, labels = figure.subplots(), []
    for place, row in enumerate(rows):
        work, _, peer_and_time, spread, _ = (cell.replace("`", "") for cell in row)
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
    if folder != DOCS:
        page.write_text(
            tables({suite: [Shown(suite, "")] for suite in sections}, sections), "utf-8"
        )
        return
    page.write_text(rendered(page.read_text("utf-8"), sections), "utf-8")
    _chart(_chosen(next(iter(PAGE.values())), sections, "races"), folder / "performance.svg")


if __name__ == "__main__":
    update(DOCS, {})
