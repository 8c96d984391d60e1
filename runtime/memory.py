"""How much memory this process may use."""

import mmap
import os
import sys
from functools import cache
from pathlib import Path

try:
    import resource
except ImportError:  # Windows sets a process no such limits.
    resource = None  # type: ignore[assignment]

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_USAGE = Path("/proc/self/statm")


@cache
def _machine_memory() -> int:
    if not hasattr(os, "sysconf"):
        return sys.maxsize  # Windows promises no memory that it lacks, so NumPy will raise.
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.is_file()]
    installed = mmap.PAGESIZE * os.sysconf("SC_PHYS_PAGES")
    return min([installed, *(int(limit) for limit in limits if limit.isdigit())])


def available_memory() -> int:
    """The least of the machine's memory, the container's limit and the address space left."""
    if not resource or (cap := resource.getrlimit(resource.RLIMIT_AS)[0]) == resource.RLIM_INFINITY:
        return _machine_memory()
    mapped = int(_USAGE.read_text().split()[0]) if _USAGE.exists() else 0
    return min(max(cap - mapped * mmap.PAGESIZE, 0), _machine_memory())


def format_bytes(count: int) -> str:
    for unit, size in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count} B"
