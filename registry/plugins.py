"""Packages that register operators through the `opswitch.plugins` entry-point group."""

import contextvars
import inspect
import logging
import sys
from importlib.metadata import EntryPoint, entry_points

import attrs

from opswitch.runtime import locks

GROUP = "opswitch.plugins"

logger = logging.getLogger(GROUP)


@attrs.frozen
class Plugin:
    """An entry point, and the `error` with which it failed to load, if it did."""

    name: str
    target: str
    distribution: str | None
    version: str | None
    error: str | None


found: dict[str, Plugin] = {}

_lock = locks.held_across_forks()
_loading = _finished = False


def load(skip_half_imported: bool = False) -> None:
    """Import every plugin, once. An entry point names a module, or a function to call."""
    global _loading, _finished
    if _finished:
        return
    with _lock:
        # A plugin that calls an operator while it loads comes back here on the same thread.
        if _loading or _finished:
            return
        _loading = True
        try:
            entries = sorted(entry_points(group=GROUP), key=lambda each: each.name)
            for entry in entries:
                # After an interrupt, the next call goes on from the plugin that it cut short.
                if entry.value not in found and not (skip_half_imported and _is_importing(entry)):
                    # The first call may be traced, recorded or configured; the plugin is not.
                    found[entry.value] = contextvars.Context().run(_loaded, entry)
            _finished = all(entry.value in found for entry in entries)
        finally:
            _loading = False


def _is_importing(entry: EntryPoint) -> bool:
    """Whether its package may be part of the way through an import that the user began."""
    return entry.module.partition(".")[0] in sys.modules


def _loaded(entry: EntryPoint) -> Plugin:
    error = None
    try:
        target = entry.load()
        if inspect.isfunction(target) or inspect.ismethod(target):
            target()
    except (Exception, SystemExit) as failure:
        error = f"{type(failure).__name__}: {failure}"
        logger.warning(
            "opswitch plugin %r (%s) failed to load: %s. Repair or uninstall it.",
            entry.name,
            entry.value,
            error,
        )
    package = entry.dist
    name, version = (package.name, package.version) if package else (None, None)
    return Plugin(entry.name, entry.value, name, version, error)
