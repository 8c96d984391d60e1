"""Packages that register operators through the `opswitch.plugins` entry-point group."""

import logging
import threading
from importlib.metadata import entry_points

import attrs

GROUP = "opswitch.plugins"


@attrs.frozen
class Plugin:
    name: str
    target: str
    error: str | None


found: list[Plugin] = []

_lock = threading.RLock()
_started = _finished = False


def load() -> None:
    """Import every plugin, once. An entry point names a module, or a function to call."""
    global _started, _finished
    if _finished:
        return
    with _lock:
        # A plugin that calls an operator while it loads comes back here on the same thread.
        if _started:
            return
        _started = True
        try:
            for entry in entry_points(group=GROUP):
                error = None
                try:
                    loaded = entry.load()
                    if callable(loaded):
                        loaded()
                except Exception as failure:
                    error = f"{type(failure).__name__}: {failure}"
                    logging.getLogger(GROUP).warning(
                        "opswitch plugin %r (%s) failed to load: %s", entry.name, entry.value, error
                    )
                found.append(Plugin(entry.name, entry.value, error))
        finally:
            _finished = True
