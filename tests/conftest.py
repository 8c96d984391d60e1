import platform

import pytest

import opswitch as osw
from opswitch.dispatch.settings import scratch_settings
from opswitch.registry import backends, table

NATIVE = ("onednn", "mkl")


def pytest_addoption(parser):
    parser.addoption(
        "--without-native",
        action="store_true",
        default=platform.machine() != "x86_64",
        help="neither oneDNN nor MKL is installed: leave out the tests that need them",
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--without-native"):
        needy = {item for item in items if any(map(item.get_closest_marker, NATIVE))}
        config.hook.pytest_deselected(items=list(needy))
        items[:] = [item for item in items if item not in needy]


def pytest_runtest_setup(item):
    for backend in filter(item.get_closest_marker, NATIVE):
        osw.ops  # noqa: B018 - attaches the kernels
        if isinstance(found := backends.probe(backend), backends.Missing):
            pytest.fail(found.problem)


@pytest.fixture(autouse=True)
def _isolated():
    """No test leaves operators, kernels, settings or spent warnings behind."""
    osw.reset_warnings()
    with scratch_settings(), table.scratch():
        yield
