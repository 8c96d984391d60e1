import os
import platform
import sys
import tempfile
import traceback
import uuid
from collections import Counter
from types import SimpleNamespace

import hypothesis
import pytest

import opswitch as osw
from opswitch.dispatch.settings import scratch_settings
from opswitch.graph.compile import runner
from opswitch.registry import backends, table
from opswitch.runtime.errors import DispatchError

NATIVE = ("onednn", "mkl")
FAULTS = (AssertionError, AttributeError, KeyError, NameError, DispatchError)


def pytest_addoption(parser):
    parser.addoption(
        "--without-native",
        action="store_true",
        default=platform.machine() != "x86_64",
        help="neither oneDNN nor MKL is installed: leave out the tests that need them",
    )
    parser.addoption(
        "--long",
        action="store_true",
        help="run the Hypothesis tests on many new cases; --hypothesis-seed repeats a run",
    )
    parser.addoption(
        "--long-factor",
        type=float,
        default=50,
        help="how many times as many cases --long runs (default: %(default)s)",
    )


def pytest_configure(config):
    # Subprocesses inherit the variable, so nothing reaches the user's own kernels.
    kernels = tempfile.TemporaryDirectory(prefix="opswitch-kernels-", ignore_cleanup_errors=True)
    config.add_cleanup(kernels.cleanup)
    os.environ["OPSWITCH_CACHE_DIR"] = kernels.name

    quick = hypothesis.settings(
        max_examples=100,
        derandomize=True,
        database=None,
        deadline=None,
        print_blob=True,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    count = max(round(quick.max_examples * config.getoption("--long-factor")), 1)
    hypothesis.settings.register_profile("quick", quick)
    hypothesis.settings.register_profile("long", quick, max_examples=count, derandomize=False)
    hypothesis.settings.load_profile("long" if config.getoption("--long") else "quick")


def pytest_terminal_summary(terminalreporter):
    """What the random tests have counted, gathered from every worker."""
    counts = Counter()
    for reports in terminalreporter.stats.values():
        for report in reports:
            if getattr(report, "when", None) == "teardown":
                counts.update(dict(report.user_properties).get("cases", {}))
    if counts and terminalreporter.config.getoption("--long"):
        terminalreporter.section(f"{counts.total():,} random cases")
        for name, count in sorted(counts.items()):
            terminalreporter.line(f"{count:>9,} {name}")


def pytest_collection_modifyitems(config, items):
    # Any `-m` on the command line would replace one in addopts.
    if "slow" not in config.getoption("markexpr"):
        slow = {item for item in items if item.get_closest_marker("slow")}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]
    if config.getoption("--without-native"):
        needy = {item for item in items if any(map(item.get_closest_marker, NATIVE))}
        config.hook.pytest_deselected(items=list(needy))
        items[:] = [item for item in items if item not in needy]
    if config.getoption("--long"):
        for item in items:
            item.add_marker(pytest.mark.timeout(0))


def pytest_runtest_setup(item):
    for backend in filter(item.get_closest_marker, NATIVE):
        osw.ops  # noqa: B018 - attaches the kernels
        if isinstance(found := backends.probe(backend), backends.Missing):
            pytest.fail(found.problem)


@pytest.fixture(autouse=True)
def _isolated():
    """No test leaves operators, kernels, settings or spent warnings for the next to find."""
    osw.reset_warnings()
    with scratch_settings(), table.scratch(), pytest.MonkeyPatch.context() as patch:
        own = os.path.join(os.environ["OPSWITCH_CACHE_DIR"], uuid.uuid4().hex)
        patch.setenv("OPSWITCH_CACHE_DIR", own)
        yield


@pytest.fixture(autouse=True)
def _no_hidden_faults():
    """A graph that raises is run again as written, which would hide a fault in the engine."""
    faults = []

    def note(*_, **__):
        error = sys.exception()
        if type(error) in FAULTS and "opswitch" in _raised_in(error):
            faults.append(traceback.format_exc())

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "logger", SimpleNamespace(debug=note))
        yield
    assert not faults, faults[0]


def _raised_in(error):
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").split(".")
