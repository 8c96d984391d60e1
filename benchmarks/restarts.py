"""Timing code in new processes, which find the kernels that an earlier one left on disk."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping

TIMED = """
{start}
import time
began = time.perf_counter()
{work}
print(time.perf_counter() - began)
"""


def seconds(start: str, contenders: Mapping[str, str], rounds: int = 9) -> dict[str, list[float]]:
    """Of each contender's code, once per round. Each process first runs `start`, untimed."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    with tempfile.TemporaryDirectory() as folder:
        # With cached bytecode, as after an install.
        own = {"PYTHONDONTWRITEBYTECODE": "", "OPSWITCH_DISK_CACHE": "1"}
        environment = {**os.environ, **own, "OPSWITCH_CACHE_DIR": folder}
        for _ in range(1 + rounds):
            for name, work in contenders.items():
                command = [sys.executable, "-c", TIMED.format(start=start, work=work)]
                times[name].append(float(subprocess.check_output(command, env=environment)))
    # The first round filled the folder.
    return {name: each[1:] for name, each in times.items()}
