"""What editors, mypy and `help` see."""

import inspect
import pydoc
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import opswitch as osw
from opswitch import ops
from opswitch.dispatch.operator import OperatorOptions

FOLDERS = "runtime storage registry dispatch operators kernels graph formats"
OPERATORS = {
    name: op
    for name in dir(ops)
    if isinstance(op := getattr(ops, name), osw.Operator)
    and not re.match("_(fused|fold|int8)", op.name)
}

USES = """
@osw.operator
def mine(x: osw.Tensor, *, level: float = 0.5) -> osw.Tensor: ...
@osw.operator(name="Other")
def other(x: osw.Tensor, *, count: int) -> osw.Tensor: ...

mine(1, level=2.0)
mine(1, out=1, req="add")
osw.testing.check_op(mine, osw.Spec((1,), "float32"))
ops.log(data=1)
ops.convolution(1, 1, stride=[2, 2])
mine(1, levle=2.0)  # refused
other(1, count="2")  # refused
ops.log(x=1)  # refused
ops.elemwise_add(lhs=1)  # refused
ops.plus_scalar(1, scalar="2")  # refused
ops.convolution(1, 1, num_group=1.5)  # refused
ops.backward_pooling(out_grad=1, data=1, kernel=2)
ops.backward_pooling(1, 1, kernle=2)  # refused
ops.tile(1, reps="2")  # refused
ops.of_a_plugin(1, level=2.0)

@osw.compile
def scaled(x: list[float], *, by: int) -> str: return ""
@osw.compile(fullgraph=True)
def whole(x: int) -> int: return x

scaled([1.0], by=2).upper()
scaled.plan(osw.Spec((1,), "float32"), by=2)
any_function: osw.Compiled = scaled
osw.load_onnx("model.onnx")(1, mask=2)
scaled([1.0], by="2")  # refused
scaled([1.0], by=2) + 1  # refused
whole(1, 2)  # refused
"""


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    """The lines of a program that uses every operator, each with what mypy says of it."""
    root = tmp_path_factory.mktemp("typing")
    # mypy cannot follow an editable install's mapping of folders, so lay them out as in the wheel.
    for name in ("opswitch", *(f"opswitch.{folder}" for folder in FOLDERS.split())):
        source = Path(import_module(name).__file__).parent
        shutil.copytree(source, root.joinpath(*name.split(".")), dirs_exist_ok=True)
    lines = ["import opswitch as osw", "from opswitch import ops", *USES.splitlines()]
    lines += [f"reveal_type(ops.{name})" for name in OPERATORS]
    (root / "use.py").write_text("\n".join(lines))
    options = ["--follow-imports=silent", "--no-site-packages", "--ignore-missing-imports"]
    done = subprocess.run(
        [sys.executable, "-m", "mypy", *options, "use.py"], cwd=root, capture_output=True, text=True
    )
    assert "use.py" in done.stdout, done.stderr
    said = dict.fromkeys(lines, "")
    for number, message in re.findall(r"^use.py:(\d+): (.*)", done.stdout, re.MULTILINE):
        said[lines[int(number) - 1]] += message
    return said


def test_mypy_refuses_the_wrong_calls_and_no_other(checked):
    refused = {line for line, said in checked.items() if "error:" in said}
    assert refused == {line for line in checked if line.endswith("# refused")}


def test_mypy_sees_the_parameter_names_of_every_built_in(checked):
    assert {"log", "broadcast_add", "mul_scalar", "convolution"} <= OPERATORS.keys()
    unseen = {
        name
        for name, op in OPERATORS.items()
        for parameter in list(inspect.signature(op).parameters)[:-2]
        # The type of a twin lists the forward operator's parameters. `USES` checks the one before.
        if not (
            parameter == "out_grad" and "BackwardOperator[" in checked[f"reveal_type(ops.{name})"]
        )
        and not re.search(rf"\b{parameter}: ", checked[f"reveal_type(ops.{name})"])
    }
    assert not unseen


def test_the_package_is_marked_as_typed():
    assert Path(osw.__file__).with_name("py.typed").is_file()


def test_help_shows_plain_types_and_the_docstring():
    text = pydoc.render_doc(ops.convolution, renderer=pydoc.plaintext)
    for part in ("bias: Tensor | None = None", "stride: int | Sequence[int] = ()", "Correlate"):
        assert part in text
    for op in OPERATORS.values():
        assert not re.search(r"Annotated|Must|typing\.|0x", str(inspect.signature(op)))


def test_a_decorated_operator_keeps_its_name_docstring_and_signature():
    @osw.operator(num_outputs=2)
    def mine(*xs: osw.Tensor, rate: "osw.Runtime[float]", pair: tuple[int, ...] = (), free=1):
        """Mine."""

    assert (mine.__name__, mine.__doc__) == ("mine", "Mine.")
    assert str(inspect.signature(mine)) == (
        "(*xs: Tensor, rate: float, pair: tuple[int, ...] = (), free=1, out=None, req='write')"
        " -> tuple[Tensor, ...]"
    )


@pytest.mark.parametrize(
    ("slip", "meant"),
    [
        (lambda: ops.sofmax, "softmax"),
        (lambda: osw.invoke("Poolng", [1.0]), "[Pp]ooling"),
        (lambda: ops.softmax([1.0], axsi=0), "axis"),
        (lambda: osw.resolv, "resolve"),
        (lambda: ops.log.fcompute(priorty=1), "priority"),
    ],
)
def test_a_misspelt_name_suggests_the_nearest(slip, meant):
    with pytest.raises((AttributeError, TypeError), match=f"Did you mean '{meant}'"):
        slip()


def test_help_describes_each_option_of_operator_with_derive_first():
    described = re.findall(r"^\s+(\w+): ", osw.operator.__doc__, re.MULTILINE)
    assert described == [*OperatorOptions.__annotations__] and described[0] == "derive"


def test_an_operator_shows_its_body():
    def halved(x):
        return x / 2

    assert (op := osw.operator(halved)).__wrapped__ is halved
    assert "x / 2" in inspect.getsource(op) and "out" in inspect.signature(op).parameters
