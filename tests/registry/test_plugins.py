"""Plugins load once per process, so each test has an interpreter of its own."""

import ast
import json
import os
import textwrap
from pathlib import Path

import pytest

import opswitch as osw
from tests.support import run_python

GOOD = """
    import opswitch as osw

    @osw.operator
    def {name}(x):
        return x + 1
"""


@pytest.fixture
def install(tmp_path):
    """Lay out a package as pip would. Gives the environment in which Python finds it."""

    def lay_out(name, source, attribute=""):
        (tmp_path / f"{name}.py").write_text(textwrap.dedent(source.format(name=name)))
        info = tmp_path / f"{name}-1.5.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.5\n")
        (info / "entry_points.txt").write_text(f"[opswitch.plugins]\n{name} = {name}{attribute}\n")
        paths = [str(tmp_path), *filter(None, [os.environ.get("PYTHONPATH")])]
        return {"PYTHONPATH": os.pathsep.join(paths)}

    return lay_out


def test_a_plugin_loads_at_the_first_lookup_and_outside_the_callers_block(install):
    plugin = """
        import numpy as np
        from opswitch import ops

        def register():
            ops.negative(np.ones(2))
            ops.sign.fcompute(np.sign, backend="plugged")
    """
    source = """
        import sys
        import opswitch as osw
        osw.ops, osw.compile, osw.testing
        assert "late" not in sys.modules
        with osw.record() as calls:
            osw.ops.sign([1.0])
        print([(call.op, call.backend) for call in calls])
    """
    done = run_python(source, **install("late", plugin, ":register"))
    assert done.stdout == "[('sign', 'plugged')]\n"


def test_broken_plugins_are_reported_once_and_stop_no_other(install):
    install("a_raises", "raise RuntimeError('no licence')")
    install("b_exits", "import sys; sys.exit(3)")
    install("c_lacks", "", ":register")
    install("d_module", GOOD)
    environment = install("e_operator", GOOD, ":e_operator")
    source = """
        from concurrent.futures import ThreadPoolExecutor
        from opswitch import ops
        with ThreadPoolExecutor(4) as pool:
            print(*pool.map(lambda _: ops.e_operator(ops.d_module([1]))[0], range(4)))
    """
    done = run_python(source, **environment)
    assert done.stdout == "3 3 3 3\n"
    reports = done.stderr.splitlines()
    assert [line.split("'")[1] for line in reports] == ["a_raises", "b_exits", "c_lacks"]
    assert "RuntimeError: no licence" in reports[0]


def test_loading_goes_on_after_an_interrupt(install):
    slow = """
        import os
        if os.environ.pop("INTERRUPT", None):
            raise KeyboardInterrupt
    """
    install("a_slow", slow)
    source = """
        import contextlib, opswitch as osw
        with contextlib.suppress(KeyboardInterrupt):
            osw.invoke("sign", [1])
        print(osw.invoke("b_good", [1]))
    """
    assert run_python(source, INTERRUPT="1", **install("b_good", GOOD)).stdout == "[2]\n"


def test_a_scratch_registry_keeps_the_plugins_and_built_ins_that_load_in_it(install, tmp_path):
    (tmp_path / "test_it.py").write_text(
        "import opswitch as osw\n"
        "def test_first(opswitch_registry): osw.operator(lambda x: x, name='mine')\n"
        "def test_second(): assert osw.invoke('kept', osw.invoke('sign', [5])) == 2\n"
    )
    source = f"import pytest; pytest.main(['-p', 'opswitch.pytest_plugin', {str(tmp_path)!r}])"
    environment = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", **install("kept", GOOD)}
    assert "2 passed" in run_python(source, **environment).stdout


def test_doctor_lists_plugins_with_the_cure_for_a_broken_one(install):
    install("sound", GOOD)
    source = "from opswitch.cli import main; raise SystemExit(main(['doctor', '--json']))"
    done = run_python(source, check=False, **install("broken", "import nowhere"))
    report = json.loads(done.stdout)
    listed = {each["name"]: (each["version"], bool(each["error"])) for each in report["plugins"]}
    assert (listed["sound"], listed["broken"]) == (("1.5", False), ("1.5", True))
    assert done.returncode == 1 and "pip uninstall broken" in report["problems"][-1]["cure"]


def test_the_example_plugin_uses_public_names_only():
    public = {"opswitch": osw.__all__, "opswitch.testing": osw.testing.__all__}
    example = Path(__file__).parents[2] / "examples" / "plugin"
    used = set()
    for path in example.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("opswitch"):
                used |= {(node.module, alias.name) for alias in node.names}
            elif isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "osw":
                used.add(("opswitch", node.attr))
    assert ("opswitch", "fusion") in used
    assert not [(module, name) for module, name in used if name not in public.get(module, ())]


def test_a_plugin_that_the_user_imports_may_look_up_a_built_in_as_it_loads(install):
    plugin = """
        import numpy as np
        from opswitch.ops import sign

        def register():
            sign.fcompute(np.sign, backend="plugged")
    """
    source = """
        import early, opswitch as osw
        print(osw.resolve("sign", [1.0]).backend)
    """
    done = run_python(source, **install("early", plugin, ":register"))
    assert (done.stdout, done.stderr) == ("plugged\n", "")
