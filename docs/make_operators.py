"""Write docs/operators.md from the registry: `python -m docs.make_operators`."""

from collections import defaultdict
from pathlib import Path

import opswitch as osw
from opswitch.cli._storage import served
from opswitch.dispatch.settings import current_flags
from opswitch.registry import backends, table
from opswitch.registry.modes import FCOMPUTE, FCOMPUTE_EX
from opswitch.registry.records import Definition

PAGE = Path(__file__).with_name("operators.md")

_INTRODUCTION = """\
# Operators

Every built-in operator, as resolved on the CPU with oneDNN installed and on. `opswitch ops NAME`
and `help(ops.NAME)` give the attributes. `python -m docs.make_operators` writes this page from the
registry.

A combination such as `C D → R` gives the storage types of the inputs and outputs: `D` is dense,
`C` CSR and `R` row-sparse. `*` marks one that holds for some attributes only. Any other falls back:
its sparse inputs are densified. An operator with any number of inputs is shown with two.

| Operator | Other names | FCompute | FComputeEx | Backends | Gradient |
| --- | --- | --- | --- | --- | --- |
"""


def _row(op: Definition) -> str:
    by_mode = defaultdict(list)
    for each in served(op):
        inputs, outputs = (
            " ".join(s[0].upper() for s in side) for side in (each.inputs, each.outputs)
        )
        by_mode[each.mode].append(f"`{inputs} → {outputs or 'none'}{'' if each.always else '*'}`")
    used = {kernel.backend for kernel in op.kernels}
    cells = [
        f"`{op.name}`",
        ", ".join(f"`{alias}`" for alias in op.aliases),
        ", ".join(by_mode[FCOMPUTE]),
        ", ".join(by_mode[FCOMPUTE_EX]),
        ", ".join(backend for backend in backends.by_name if backend in used),
        "yes" if op.gradient else "",
    ]
    return f"| {' | '.join(cells)} |\n"


def render() -> str:
    with osw.config(onednn=True):
        if reason := backends.why_not("onednn", current_flags()):
            raise SystemExit(f"the page describes an installation with oneDNN, and {reason}")
        built_in = sorted(table.built_ins(), key=table.alphabetical)
        return _INTRODUCTION + "".join(map(_row, built_in))


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
