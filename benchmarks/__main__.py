"""Rerun the project's speed goals: `python -m benchmarks [SUITE ...]`."""

import argparse
import importlib
import pkgutil
from pathlib import Path

from benchmarks.timing import Figure, cpu_name, duration

SUITES = [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent / "suites")])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES)
    print(cpu_name())
    for suite in parser.parse_args().suites:
        for row in importlib.import_module(f"benchmarks.suites.{suite}").run():
            if isinstance(row, Figure):
                print(f"{row.work}: {row.value}", flush=True)
            else:
                print(
                    f"{row.work}: {duration(row.ours)}, {row.peer} {duration(row.theirs)}, "
                    f"ratio {row.ratio:.2f}, goal {row.goal}"
                    f"{'' if row.met else ' MISSED'} {row.note}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
