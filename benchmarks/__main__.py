"""Run the benchmarks, and write all their rows to build/bench."""

import argparse
import importlib
import os
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from unittest.mock import patch

from benchmarks import report
from benchmarks.report import DOCS, ROOT, SUITES

RESULTS = ROOT / "build" / "bench"
# glibc hands large blocks back to the system, and JAX and PyTorch then spend most of a small step
# on page faults. These suites run with that turned off, for all their contenders.
WITH_KEPT_MEMORY = {"control", "formulas", "irregular", "loops", "pytorch", "training"}
KEEP_MEMORY = {"MALLOC_TOP_PAD_": str(256 << 20), "MALLOC_TRIM_THRESHOLD_": str(1 << 30)}
# Either setting alone would have glibc map every block of over 128 KiB anew.
KEEP_MEMORY["MALLOC_MMAP_MAX_"] = "0"


def run_suite(name: str) -> report.Section:
    rows = []
    for row in importlib.import_module(f"benchmarks.suites.{name}").run():
        print(" | ".join(report.cells(row)), flush=True)
        rows.append(row)
    return report.section(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; by default all")
    parser.add_argument("--publish", action="store_true", help="also replace their rows in docs/")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(SUITES):
        parser.error(f"there is no suite {', '.join(unknown)}")
    # First calls are to include compiling, and the user's own kernels are to be left alone.
    os.environ["OPSWITCH_DISK_CACHE"] = "0"
    RESULTS.mkdir(parents=True, exist_ok=True)
    worker = importlib.import_module("benchmarks.__main__").run_suite
    for name in arguments.suites or SUITES:
        # A process each, so that one suite's libraries and threads do not reach the next.
        with (
            patch.dict(os.environ, KEEP_MEMORY if name in WITH_KEPT_MEMORY else {}),
            ProcessPoolExecutor(1, get_context("spawn")) as pool,
        ):
            section = pool.submit(worker, name).result()
        report.update(RESULTS, {name: section})
        if arguments.publish:
            report.update(DOCS, {name: section})
    print(f"All rows are in {RESULTS}")


if __name__ == "__main__":
    main()
