"""The file of tuned choices: JSON, with one entry for each machine that has used it."""

import json
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from opswitch.registry import backends
from opswitch.runtime.cpu import cpu_name
from opswitch.runtime.errors import InvalidValue

VERSION = 1

logger = logging.getLogger("opswitch.tuning")


def machine() -> dict[str, Any]:
    """All that a choice's speed depends on, apart from the step itself."""
    described = {"cpu": cpu_name(), "numpy": np.__version__}
    for name in (each.name for each in backends.switchable()):
        if isinstance(found := backends.probe(name), backends.Library):
            described[name] = f"{found.version}, {found.code_path}, {found.threads()} threads"
    return described


def _entries(path: Path) -> list[dict[str, Any]]:
    """Raises ValueError or OSError if the file is not one of ours, whole."""
    if not path.exists() or not path.stat().st_size:
        return []
    match json.loads(path.read_bytes()):
        case {"version": int(version), "machines": list(entries)} if version == VERSION:
            for entry in entries:
                match entry:
                    case {"machine": dict(), "choices": dict(choices)} if all(
                        isinstance(choice, str) for choice in choices.values()
                    ):
                        continue
                raise ValueError("an entry lacks its machine or its choices")
            return entries
        case {"version": version} if version != VERSION:
            raise ValueError(f"it has version {version!r}, and this opswitch reads {VERSION}")
    raise ValueError("it is not a file of tuned choices")


def load(path: Path) -> dict[str, str] | None:
    """The choices for this machine. None means that the file must be left as it is."""
    try:
        entries = _entries(path)
    except (ValueError, OSError, RecursionError) as error:
        logger.warning("Ignoring %s: %s. Delete it to have new choices saved there.", path, error)
        return None
    here = machine()
    for entry in entries:
        if entry["machine"] == here:
            return dict(entry["choices"])
    if entries:
        there = entries[-1]["machine"]
        changes = [
            f"{k} was {there.get(k)}" for k in {**here, **there} if here.get(k) != there.get(k)
        ]
        logger.warning("Ignoring the stale choices in %s: %s.", path, "; ".join(changes))
    return {}


def save(path: Path, choices: dict[str, str]) -> None:
    """Add these choices to the file, and keep those of other machines and other models."""
    from filelock import FileLock  # It imports asyncio, which only those who save need wait for.

    here, target = machine(), Path(os.path.realpath(path))
    lock = FileLock(target.with_name(f".{target.name}.lock"))
    try:
        with lock, tempfile.TemporaryDirectory(dir=target.parent) as folder:
            target.touch()
            entries = _entries(target)
            kept: dict[str, str] = next(
                (entry["choices"] for entry in entries if entry["machine"] == here), {}
            )
            entries = [entry for entry in entries if entry["machine"] != here]
            entries.append({"machine": here, "choices": kept | choices})
            draft = Path(folder, target.name)
            draft.write_text(json.dumps({"version": VERSION, "machines": entries}, indent=1))
            shutil.copymode(target, draft)
            os.replace(draft, target)
    except (ValueError, OSError) as error:
        logger.warning("The tuned choices are in use, but not saved to %s: %s", path, error)


def checked_path(path: str | os.PathLike[str]) -> Path:
    found = Path(path).expanduser().absolute()
    if found.is_dir() or not found.parent.is_dir():
        raise InvalidValue(f"tune must name a file in a folder that exists, got {str(path)!r}")
    return found
