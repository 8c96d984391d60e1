"""The plugin, in test runs of their own."""

import os
import subprocess
import sys
import textwrap

import pytest

from tests.support import run_python


@pytest.fixture
def run_tests(tmp_path):
    def run(source, **environment):
        (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-v", "-p", "opswitch.pytest_plugin", "test_it.py"],
            cwd=tmp_path,
            env={**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **environment},
            capture_output=True,
            text=True,
        ).stdout

    return run


@pytest.mark.parametrize("environment", [{}, {"OPSWITCH_MKL": "perhaps"}])
def test_another_projects_run_loads_no_numpy_and_survives_a_bad_variable(run_tests, environment):
    source = """
        import sys

        def test_unrelated(request):
            assert "opswitch.pytest_plugin" in sys.modules
            assert not {"numpy", "scipy", "cffi", "opswitch.registry"} & sys.modules.keys()
            assert not [name for name in request.fixturenames if "opswitch" in name]
    """
    assert "1 passed" in run_tests(source, **environment)


def test_a_bad_variable_still_fails_a_test_that_uses_opswitch(run_tests):
    output = run_tests("def test_it(): from opswitch import ops", OPSWITCH_MKL="perhaps")
    assert "1 failed" in output and "OPSWITCH_MKL must be" in output


def test_each_fixture_undoes_its_changes(run_tests):
    source = """
        import os
        import numpy as np
        import pytest
        from scipy.sparse import csr_array
        import opswitch as osw

        @pytest.mark.parametrize("again", range(2))
        def test_registry(opswitch_registry, again):
            assert osw.resolve("sign", [1.0]).kernel == "reference"
            twice = osw.compile(lambda x: osw.ops.sign(osw.ops.sign(x)))
            assert len(twice.plan(np.ones(2)).steps) == 2
            osw.operator(lambda x: x + 1, name="mine")
            osw.ops.sign.fcompute(np.sign)
            osw.fusion("sign", "sign")(lambda first, second: osw.ops.sign(first.inputs[0]))
            assert len(twice.plan(np.ones(2)).steps) == 1

        @pytest.mark.parametrize("again", range(2))
        def test_env(opswitch_env, again):
            assert os.environ["OPSWITCH_MKL"] == "0" and "OPSWITCH_FALLBACK" not in os.environ
            osw.ops.cos(csr_array((2, 2)))
            opswitch_env(OPSWITCH_FALLBACK="error", OPSWITCH_MKL=None, OPSWITCH_CACHE_SIZE=5)
            assert "OPSWITCH_MKL" not in os.environ
            with pytest.raises(osw.FallbackError):
                osw.ops.cos(csr_array((2, 2)))
            with pytest.raises(ValueError, match="OPSWITCH_ONEDNN"):
                opswitch_env(OPSWITCH_ONEDNN="perhaps")

        @pytest.mark.parametrize("again", range(2))
        def test_warnings(opswitch_warnings, again):
            assert opswitch_warnings() == []
            osw.ops.cos(csr_array((2, 2))), osw.ops.cos(csr_array((2, 2)))
            (message,) = opswitch_warnings()
            assert "Fallback in cos" in message
    """
    assert "6 passed" in run_tests(source, OPSWITCH_MKL="0")


def test_a_test_repeats_on_each_backend_that_can_run(run_tests):
    source = """
        import pytest
        import opswitch as osw

        op = osw.operator(lambda x: x + 1, name="mine")
        for backend in ("sparse", "extra"):
            op.fcompute(lambda x: x + 1, backend=backend, slower=lambda x: "slow")

        def test_each(opswitch_backend):
            assert osw.resolve(op, [1.0]).backend == opswitch_backend

        @pytest.mark.parametrize("opswitch_backend", ["extra"], indirect=True)
        def test_chosen(opswitch_backend):
            assert osw.resolve(op, [1.0]).backend == "extra"

        def test_afterwards():
            assert osw.resolve(op, [1.0]).backend == "numpy"
    """
    output = run_tests(source, OPSWITCH_MKL="0", OPSWITCH_ONEDNN="0")
    for name in ("each[numpy]", "each[sparse]", "each[extra]", "chosen[extra]", "afterwards"):
        assert f"test_{name} PASSED" in output
    assert "test_each[mkl] SKIPPED" in output and "test_each[onednn] SKIPPED" in output


def test_it_loads_in_a_pytest_without_the_classes_that_its_annotations_name():
    script = """
        import pytest
        del pytest.Metafunc, pytest.FixtureRequest, pytest.LogCaptureFixture, pytest.MonkeyPatch
        import opswitch.pytest_plugin
    """
    assert run_python(script).returncode == 0


@pytest.mark.parametrize(
    ("source", "outcome"),
    [
        (
            """
            @pytest.fixture(params=["numpy", "sparse"])
            def opswitch_backend(request): return request.param
            def test_it(opswitch_backend): assert opswitch_backend in ("numpy", "sparse")
            """,
            "2 passed",
        ),
        (
            """
            @pytest.fixture(params=["sparse"])
            def opswitch_backend(opswitch_backend): return opswitch_backend
            def test_it(opswitch_backend): assert opswitch_backend == "sparse"
            """,
            "1 passed",
        ),
        (
            """
            @pytest.mark.parametrize("my_opswitch_backend_name", [1])
            def test_it(opswitch_backend, my_opswitch_backend_name): pass
            """,
            "collected 5 items",
        ),
        (
            """
            def test_it(request): request.getfixturevalue("opswitch_backend")
            """,
            "name it as an argument",
        ),
    ],
    ids=["overridden", "wrapped", "namesake", "getfixturevalue"],
)
def test_the_backend_fixture_works_or_says_why_not(run_tests, source, outcome):
    assert outcome in run_tests("import pytest" + textwrap.dedent(source))
