"""Fixtures for testing operators, which pytest finds through its entry point.

Every test run on the machine imports this module, so it has no autouse fixture, and it imports
the engine, and with it NumPy, only for a test that asks for one of them.
"""

# Older versions of pytest lack some of the classes that the annotations name.
from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module

import pytest


def _load_built_ins() -> None:
    import_module("opswitch._public")


@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    if "opswitch_backend" not in metafunc.fixturenames:
        return
    from opswitch.registry import table

    _load_built_ins()
    try:
        metafunc.parametrize("opswitch_backend", table.backend_names(), indirect=True)
    except (ValueError, pytest.Collector.CollectError) as error:
        # A mark, a fixture's `params` or another hook has chosen the backends already.
        if "duplicate" not in str(error):
            raise


@pytest.fixture
def opswitch_registry() -> Iterator[None]:
    """Undo, when the test ends, every operator, rule, kernel and fusion that it registers."""
    from opswitch.registry import table

    # Otherwise the plugins would load inside the test, and be undone when it ends.
    _load_built_ins()
    with table.scratch():
        yield


@pytest.fixture
def opswitch_env() -> Iterator[Callable[..., None]]:
    """`opswitch_env(NAME="value")` sets variables (None unsets) and reloads opswitch's flags.

    The variables and all settings are restored when the test ends.
    """
    from opswitch.dispatch import settings

    _load_built_ins()
    with settings.scratch_settings(), pytest.MonkeyPatch.context() as patch:

        def change(**variables: object) -> None:
            for name, value in variables.items():
                if value is None:
                    patch.delenv(name, raising=False)
                else:
                    patch.setenv(name, str(value))
            settings.reload_flags()

        yield change


@pytest.fixture
def opswitch_warnings(caplog: pytest.LogCaptureFixture) -> Iterator[Callable[[], list[str]]]:
    """Rearm the once-only fallback warnings. `opswitch_warnings()` lists those of this test."""
    from opswitch.dispatch.fallback import logger, reset_warnings

    reset_warnings()
    with caplog.at_level("WARNING", logger.name):
        yield lambda: [each.getMessage() for each in caplog.records if each.name == logger.name]
    reset_warnings()


@pytest.fixture
def opswitch_backend(request: pytest.FixtureRequest) -> Iterator[str]:
    """Repeat the test with each backend preferred, skipping any that cannot run. Gives its name."""
    from opswitch.dispatch import settings
    from opswitch.registry import backends

    if not hasattr(request, "param"):
        pytest.fail(
            "opswitch_backend repeats a test, so pytest must see it when it collects the test: "
            "name it as an argument or in usefixtures, and not in getfixturevalue",
            pytrace=False,
        )
    _load_built_ins()
    if reason := backends.why_not(request.param, settings.current_flags()):
        pytest.skip(reason)
    # Process-wide, so that the test's threads and tasks see it too.
    with settings.scratch_settings():
        settings.set_config(prefer=request.param)
        yield request.param
