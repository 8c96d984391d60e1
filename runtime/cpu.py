"""What this machine's processor is called, and what it can do."""

import platform
from functools import cache
from pathlib import Path


@cache
def _description() -> dict[str, str]:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}


def cpu_flags() -> set[str]:
    """Its instruction sets, under Linux's names."""
    return set(_description().get("flags", "").split())


def cpu_name() -> str:
    """With its family and model, since virtual machines give many generations one name."""
    fields = _description()
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )
