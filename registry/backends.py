"""Backends: whether each can run here, and the flag that switches it."""

from collections.abc import Callable

import attrs

from opswitch.registry.modes import BackendFlags


@attrs.frozen
class Library:
    """What a loaded library says of itself."""

    path: str
    version: str
    code_path: str
    threads: Callable[[], int]
    #: Whether its 8-bit kernels add two products in 16 bits, which large weights can overflow.
    adds_in_16_bits: bool = attrs.field(default=False, kw_only=True)


@attrs.frozen
class Missing:
    """Why a library cannot be used, and what cures that."""

    problem: str
    cure: str


@attrs.frozen
class Backend:
    """One that has a `probe` also has a flag of its name, a variable, and a line in `doctor`.

    probe: loads the library on its first call, and remembers the outcome.
    canonical: its sparse results are sorted and distinct, so that nothing need check them.
    falls_back: while it is off, the operators that it serves have the mode Fallback.
    """

    name: str
    title: str
    probe: Callable[[], Library | Missing] | None = None
    built_in: bool = False
    canonical: bool = False
    falls_back: bool = False

    @property
    def variable(self) -> str:
        return f"OPSWITCH_{self.name.upper()}"


def _without_kernels() -> Missing:
    return Missing("the native kernels are not installed", "reinstall opswitch")


by_name = {
    each.name: each
    for each in (
        Backend("numpy", "NumPy", built_in=True),
        Backend("sparse", "SciPy", built_in=True, canonical=True),
        Backend("mkl", "MKL", _without_kernels, built_in=True),
        Backend("onednn", "oneDNN", _without_kernels, built_in=True, falls_back=True),
        Backend("llvm", "LLVM", _without_kernels, built_in=True, canonical=True),
    )
}


def find(name: str) -> Backend:
    """A kernel may name a backend that has no record. That one is always on."""
    return by_name.get(name) or Backend(name, name)


def switchable() -> list[Backend]:
    """Those that have a flag, the fastest built-in first and then the plugins'."""
    found = [each for each in by_name.values() if each.probe]
    return sorted(found, key=lambda each: (not each.built_in, not each.falls_back))


def set_probe(name: str, probe: Callable[[], Library | Missing]) -> None:
    by_name[name] = attrs.evolve(by_name[name], probe=probe)


def probe(name: str) -> Library | Missing | None:
    backend = find(name)
    return backend.probe() if backend.probe else None


def why_not(name: str, flags: BackendFlags) -> str | None:
    """Why kernels of this backend cannot run now, or None if they can."""
    if name in flags.switched_off:
        return f"{find(name).title} is switched off by the {name} flag"
    found = probe(name)
    return f"{found.problem} ({found.cure})" if isinstance(found, Missing) else None
