import gc
import os
import platform
import sys
import tempfile
import traceback
from collections import Counter
from types import SimpleNamespace

import hypothesis
import pytest

import opswitch as osw
from opswitch.dispatch.settings import scratch_settings
from opswitch.graph.compile import runner
from opswitch.registry import backends, table
from opswitch.runtime.errors import DispatchError
from tests import sweeps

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
        "--full",
        action="store_true",
        help="run every sweep whole, and not a sample of it; --long implies it",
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
    # Workers and subprocesses inherit the variable. So a run compiles each kernel once, and nothing
    # reaches the user's own kernels.
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="opswitch-kernels-", ignore_cleanup_errors=True)
        config.add_cleanup(folder.cleanup)
        os.environ["OPSWITCH_CACHE_DIR"] = folder.name

    sweeps.is_full = config.getoption("--full") or config.getoption("--long")
    quick = hypothesis.settings(
        max_examples=sweeps.sized(25, 100),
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


# It comes last, so that a sweep is sampled from the cases that `-k` and `-m` have left.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    def deselect(unwanted):
        config.hook.pytest_deselected(items=list(unwanted))
        items[:] = [item for item in items if item not in unwanted]

    # Any `-m` on the command line would replace one in addopts.
    if "slow" not in config.getoption("markexpr"):
        deselect({item for item in items if item.get_closest_marker("slow")})
    if config.getoption("--without-native"):
        deselect({item for item in items if any(map(item.get_closest_marker, NATIVE))})
    if not sweeps.is_full:
        deselect(sweeps.left_out(items))
    if config.getoption("--long"):
        for item in items:
            item.add_marker(pytest.mark.timeout(0))


def pytest_collection_finish():
    # Each full pass of the collector would otherwise visit every module and every test again.
    gc.collect()
    gc.freeze()
    # A trace makes many objects that live on, which frequent passes would visit for nothing.
    gc.set_threshold(20_000, 20, 20)


def pytest_runtest_setup(item):
    for backend in filter(item.get_closest_marker, NATIVE):
        osw.ops  # noqa: B018 - attaches the kernels
        if isinstance(found := backends.probe(backend), backends.Missing):
            pytest.fail(found.problem)


@pytest.fixture(autouse=True)
def _isolated():
    """No test leaves operators, kernels, settings or spent warnings for the next to find."""
    osw.reset_warnings()
    with scratch_settings(), table.scratch():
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


@pytest.fixture
def own_kernels(tmp_path_factory, monkeypatch):
    """For a test that is about compiling, which the kernels of earlier tests would spare it."""
    monkeypatch.setenv("OPSWITCH_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))


def _raised_in(error):
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_globals.get("__name__", "").split(".")
