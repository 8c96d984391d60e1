"""Running test code in other processes."""

import os
import signal
import traceback
import warnings
from pathlib import Path

from tests.support import run_python

ROOT = Path(__file__).parents[2]
PATIENCE = 30


def run_script(source, **environment):
    """Run a script that may import `tests.robustness.workloads`, and return what it printed."""
    return run_python(source, PYTHONPATH=str(ROOT), **environment).stdout


def in_a_fork(function, *arguments):
    """Require that a forked child gets through `function`."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
        child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(PATIENCE)
            function(*arguments)
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status != -signal.SIGALRM, "the child hangs"
    assert status == 0
