"""Whether kernels can be generated here, and for which CPU and threads. It loads no llvmlite."""

import os
from collections.abc import Callable
from importlib import metadata, util
from typing import NamedTuple

import attrs

from opswitch.kernels import loading
from opswitch.registry.backends import Library, Missing
from opswitch.runtime import locks, openmp
from opswitch.runtime.cpu import cpu_flags
from opswitch.runtime.errors import NativeError

_MAX_ISA = "OPSWITCH_LLVM_MAX_ISA"
_OLDEST = (0, 50)
_VNNI = {64: "avx512_vnni", 32: "avx_vnni"}
_OPENMP = ("GOMP_parallel", "omp_get_thread_num")

# Held around every use of llvmlite. A child forked meanwhile would find llvmlite's own lock taken.
compiling = locks.held_across_forks()


class InstructionSet(NamedTuple):
    """`model` is LLVM's name for a CPU that has no more than this."""

    name: str
    flags: frozenset[str]
    register_bytes: int
    model: str


_INSTRUCTION_SETS = (
    InstructionSet("AVX-512", frozenset(["avx512bw", "avx512dq", "avx512vl"]), 64, "x86-64-v4"),
    InstructionSet("AVX2", frozenset(["avx2", "fma"]), 32, "x86-64-v3"),
    InstructionSet("generic", frozenset(), 16, "x86-64-v2"),
)


@attrs.frozen
class Llvm(Library):
    """`model` is None for this very CPU. `runtime` has the addresses of `_OPENMP`, or zeros.

    has_vnni: one instruction adds four products of bytes to each lane.
    """

    register_bytes: int
    model: str | None
    runtime: tuple[int, ...]
    has_vnni: bool


def _instruction_set() -> tuple[InstructionSet, bool]:
    """The best that the CPU has and the variable allows, and whether the CPU has a better one."""
    names = [each.name for each in _INSTRUCTION_SETS]
    limit = os.environ.get(_MAX_ISA, "").strip() or names[0]
    if limit not in names:
        raise NativeError(f"{_MAX_ISA} must be one of {', '.join(names)}, got {limit!r}")
    present = [each for each in _INSTRUCTION_SETS if each.flags <= cpu_flags()]
    best = next(each for each in present if each.name in names[names.index(limit) :])
    return best, best is not present[0]


def _load() -> Llvm | Missing:
    try:
        found = util.find_spec("llvmlite")
        version = metadata.version("llvmlite") if found else ""
    except ImportError:
        found = None
    if found is None:
        return Missing("llvmlite is not installed", "pip install llvmlite")
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        return Missing(f"llvmlite {version} is too old", "pip install --upgrade llvmlite")
    chosen, is_limited = _instruction_set()
    team = openmp.team_of(openmp.RUNTIME)
    runtime = tuple(team.address_of(name) if team else 0 for name in _OPENMP)
    return Llvm(
        str(found.origin),
        f"llvmlite {version}",
        chosen.name,
        team.size if team and all(runtime) else lambda: 1,
        chosen.register_bytes,
        chosen.model if is_limited else None,
        runtime,
        not is_limited and _VNNI.get(chosen.register_bytes) in cpu_flags(),
    )


llvm: Callable[[], Llvm] = loading.on_first_use("llvm", _load)
