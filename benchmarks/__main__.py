"""Rerun the project's speed goals, and write the table and the chart to build/bench."""

import argparse
import importlib
import json
import pkgutil
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from multiprocessing import get_context
from pathlib import Path

from benchmarks import report
from benchmarks.timing import Figure, Result

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "build" / "bench"
SUITES = [module.name for module in pkgutil.iter_modules([str(ROOT / "benchmarks" / "suites")])]


def run_suite(name: str) -> None:
    rows = []
    for row in importlib.import_module(f"benchmarks.suites.{name}").run():
        print(" | ".join(report.cells(row)), flush=True)
        rows.append(asdict(row))
    (RESULTS / f"{name}.json").write_text(json.dumps({"machine": report.machine(), "rows": rows}))


def load(machine: str) -> dict[str, list[Result | Figure]]:
    """The latest rows of each suite that has run on this machine."""
    saved = {path.stem: json.loads(path.read_text()) for path in sorted(RESULTS.glob("*.json"))}
    return {
        name: [(Result if "ratios" in row else Figure)(**row) for row in suite["rows"]]
        for name, suite in saved.items()
        if suite["machine"] == machine
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--publish", action="store_true", help="also update docs/performance.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in arguments.suites or SUITES:
        # A process each, so that one suite's libraries and threads do not reach the next.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(importlib.import_module("benchmarks.__main__").run_suite, name).result()
    suites = load(report.machine())
    (RESULTS / "performance.md").write_text(report.table(suites))
    report.chart(suites, RESULTS / "performance.svg")
    print(f"The table and the chart are in {RESULTS}")
    if arguments.publish:
        report.publish(suites, ROOT / "docs")


if __name__ == "__main__":
    main()
