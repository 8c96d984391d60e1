"""Check the native libraries, the settings and the plugins. Exits with 1 if there is a problem."""

import os
import platform
import re
from argparse import ArgumentParser, Namespace
from importlib import import_module, metadata, util
from typing import Any, TypeAlias

from opswitch import __version__
from opswitch._tables import aligned
from opswitch.cli import PROBLEM, Report
from opswitch.runtime.cpu import cpu_name
from opswitch.runtime.errors import InvalidOption, NativeError
from opswitch.runtime.memory import format_bytes

# The engine is imported inside the functions, once the variables that would stop it are set aside.

Data: TypeAlias = dict[str, Any]

_NATIVE_VARIABLES = (
    "OPSWITCH_ONEDNN_LIBRARY",
    "OPSWITCH_MKL_LIBRARY",
    "OPSWITCH_LLVM_MAX_ISA",
    "OPSWITCH_CACHE_DIR",
    "OMP_NUM_THREADS",
    "OMP_THREAD_LIMIT",
    "MKL_NUM_THREADS",
    "MKL_THREADING_LAYER",
    "GOMP_SPINCOUNT",
    "OMP_WAIT_POLICY",
    "ONEDNN_MAX_CPU_ISA",
)


def add_arguments(parser: ArgumentParser) -> None:
    """The verb has none."""


def run(arguments: Namespace) -> Report:
    problems: list[Data] = []
    _load_engine(problems)
    data = {
        "opswitch": __version__,
        "python": platform.python_version(),
        "numpy": metadata.version("numpy"),
        "scipy": metadata.version("scipy"),
        "cpu": _cpu(),
        "libraries": {each.name: _library(each.name, problems) for each in _backends()},
        "disk_cache": _disk_cache(),
        "settings": _settings(),
        "environment": {name: os.environ[name] for name in _NATIVE_VARIABLES if name in os.environ},
        "plugins": _plugins(problems),
        "names_taken": _names_taken(),
        "problems": problems,
    }
    return Report(data, _text(data), PROBLEM if problems else 0)


def _load_engine(problems: list[Data]) -> None:
    """Load it without each bad variable in turn, so that all of them are reported."""
    set_aside: dict[str, str] = {}
    try:
        while True:
            try:
                import_module("opswitch._public").reload_flags()
                return
            except InvalidOption as error:
                variable = re.split(r"\W", str(error))[0]
                if variable not in os.environ:
                    raise
                set_aside[variable] = os.environ.pop(variable)
                problems.append({"problem": str(error), "cure": f"correct or unset {variable}"})
    finally:
        os.environ.update(set_aside)


def _cpu() -> Data:
    affinity = getattr(os, "sched_getaffinity", None)
    return {
        "name": cpu_name(),
        "architecture": platform.machine(),
        "cores": len(affinity(0)) if affinity else os.cpu_count(),
    }


def _backends() -> list[Any]:
    from opswitch.registry import backends, plugins

    plugins.load()
    return backends.switchable()


def _library(backend: str, problems: list[Data]) -> Data:
    from opswitch.dispatch.settings import current_flags
    from opswitch.registry import backends

    enabled = getattr(current_flags(), backend)
    try:
        found = backends.probe(backend)
    except NativeError as error:
        # Unlike a missing library, this stops every call that would use it.
        problem = str(error).removesuffix("; correct or unset the variable")
        cure = f"correct or unset OPSWITCH_{backend.upper()}_LIBRARY"
        problems.append({"problem": problem, "cure": cure})
        return {"available": False, "enabled": enabled, "reason": problem}
    if isinstance(found, backends.Library):
        facts = {"path": found.path, "version": found.version, "code_path": found.code_path}
        return {"available": True, "enabled": enabled, **facts, "threads": found.threads()}
    assert found is not None
    # A library that is switched off is not missed, and elsewhere there are no builds to install.
    has_builds = (platform.system(), platform.machine()) == ("Linux", "x86_64")
    if enabled and (has_builds or not backends.find(backend).built_in):
        problems.append({"problem": found.problem, "cure": found.cure})
    return {"available": False, "enabled": enabled, "reason": found.problem}


def _disk_cache() -> Data | None:
    from opswitch.dispatch.settings import current_flags

    if not util.find_spec("opswitch.kernels"):
        return None
    from opswitch.kernels.llvm.jit import disk

    return {"enabled": current_flags().disk_cache, **disk.usage()._asdict()}


def _settings() -> Data:
    from opswitch.dispatch.settings import current_flags, current_settings

    settings = {name: found._asdict() for name, found in current_settings().items()}
    settings["max_fallback_bytes"]["value"] = current_flags().fallback_limit
    return settings


def _plugins(problems: list[Data]) -> list[Data]:
    import attrs

    from opswitch.registry import plugins

    problems += [
        {
            "problem": f"plugin {plugin.name!r} ({plugin.target}) fails to load: {plugin.error}",
            "cure": f"repair or upgrade it, or remove it: pip uninstall {plugin.distribution}",
        }
        for plugin in plugins.found.values()
        if plugin.error
    ]
    return [attrs.asdict(plugin) for plugin in plugins.found.values()]


def _names_taken() -> Data:
    from opswitch.registry import table

    return {name: op.place for name, op in table.names_taken().items()}


def _text(data: Data) -> str:
    titles = {each.name: each.title for each in _backends()}
    cpu = data["cpu"]
    machine = [
        ("opswitch", data["opswitch"]),
        ("Python", f"{data['python']}, NumPy {data['numpy']}, SciPy {data['scipy']}"),
        ("CPU", f"{cpu['name']} ({cpu['architecture']}), {cpu['cores']} cores"),
    ]
    for backend, found in data["libraries"].items():
        off = "" if found["enabled"] else " (switched off)"
        if found["available"] and not found["path"]:
            machine.append((titles[backend], found["version"] + off))
        elif found["available"]:
            facts = f"{found['version']}, {found['code_path']} code, {found['threads']} threads"
            machine += [(titles[backend], facts + off), ("", found["path"])]
        else:
            machine.append((titles[backend], f"not available{off}: {found['reason']}"))
    if kept := data["disk_cache"]:
        off = "" if kept["enabled"] else " (switched off)"
        size = f"{format_bytes(kept['bytes'])}, kernels: {kept['kernels']}"
        facts = f"not used: {kept['reason']}" if kept["reason"] else size
        machine += [("Disk cache", facts + off), ("", kept["folder"])]
    settings = [(f"  {name}", *found.values()) for name, found in data["settings"].items()]
    settings += [(f"  {name}", value, "environment") for name, value in data["environment"].items()]
    plugins = [
        (
            f"  {each['name']}",
            each["target"],
            f"{each['distribution']} {each['version']}",
            "broken" if each["error"] else "loaded",
        )
        for each in data["plugins"]
    ]
    taken = [(f"  {name}", place) for name, place in data["names_taken"].items()]
    problems = [f"  {each['problem']}\n    cure: {each['cure']}" for each in data["problems"]]
    return "\n\n".join(
        [
            aligned(machine),
            f"Settings\n{aligned(settings)}",
            f"Plugins\n{aligned(plugins) or '  none'}",
            *([f"Built-in names that are taken\n{aligned(taken)}"] if taken else []),
            "\n".join(["Problems", *problems]) if problems else "No problems found.",
        ]
    )
