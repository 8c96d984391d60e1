"""Native backends: whether each can run here, and on how many threads."""

from collections.abc import Callable

import attrs

from opswitch.registry.modes import BackendFlags


@attrs.frozen
class Library:
    """What a loaded native library says of itself."""

    path: str
    version: str
    code_path: str
    threads: Callable[[], int]


@attrs.frozen
class Missing:
    """Why a native library cannot be used, and what cures that."""

    problem: str
    cure: str


Probe = Callable[[], Library | Missing]

BUILT_IN = ("numpy", "sparse", "mkl", "onednn")
TITLES = {"onednn": "oneDNN", "mkl": "MKL"}

_probes: dict[str, Probe] = {}


def register_probe(backend: str, probe: Probe) -> None:
    """`probe` loads the library on its first call and remembers the outcome."""
    _probes[backend] = probe


def probe(backend: str) -> Library | Missing:
    if backend not in _probes:
        return Missing(f"the {TITLES[backend]} kernels are not installed", "reinstall opswitch")
    return _probes[backend]()


def why_not(backend: str, flags: BackendFlags) -> str | None:
    """Why kernels of this backend cannot run now, or None if they can."""
    if backend not in TITLES:
        return None
    if not getattr(flags, backend):
        return f"{TITLES[backend]} is switched off by the {backend} flag"
    found = probe(backend)
    return f"{found.problem} ({found.cure})" if isinstance(found, Missing) else None
