"""What cannot be compiled runs in Python, and the statements around it are still compiled."""

import ast
import copy
import linecache
import logging
import re
import sys
import textwrap
import traceback

import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

import opswitch as osw
from tests.graph.tracing.promise import assert_same
from tests.support import normal, one_graph

X = normal(4, 4, dtype=np.float64)


@pytest.fixture(autouse=True)
def _compile_at_any_size():
    with osw.config(prefer="numpy"):
        yield


@pytest.fixture
def load(tmp_path):
    """The function `fn` of a text that is run as a module with a file."""

    def load(text):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(text).lstrip())
        names = {"__name__": "program", "np": np, "sparse": sparse, "spsolve": spsolve}
        exec(compile(path.read_text(), str(path), "exec"), names)
        return names["fn"]

    return load


def steps_run(compiled, fn, *arguments):
    """Holds one call to the plain one, and returns the names of the steps that it ran."""
    ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
    with osw.record() as calls:
        found = compiled(*ours)
    assert_same(found, fn(*theirs))
    assert_same(ours, theirs)
    return [each.op for each in calls]


# Each has a product with a number, which must be compiled whatever else runs in Python.
PROGRAMS = {
    "a handler": """
        def fn(x):
            try:
                y = np.linalg.solve(np.maximum(x, 0), x[0])
            except np.linalg.LinAlgError:
                y = x[0]
            print(end="")
            return y * 2
    """,
    "a handler after a write": """
        def fn(x):
            x += 1
            try:
                y = x[(x[0] * 2).astype(int)]
            except IndexError:
                y = x
            finally:
                x -= 3
            return y * 2
    """,
    "a with block": """
        import contextlib
        def fn(x):
            y = x * 2
            print(end="")
            with contextlib.suppress(FloatingPointError), np.errstate(invalid="raise"):
                y = np.sqrt(x)
            return y
    """,
    "an exit": """
        def stop(log):
            log.append(1)
            raise SystemExit(1)
        def fn(x):
            log, y = [], x * 2
            print(end="")
            try:
                y = y + 1
                stop(log)
            except SystemExit:
                return y * 2, log
    """,
    "a shape from values": """
        def fn(x):
            y = x * 2
            print(end="")
            return np.setdiff1d(np.abs(y), y).sum(), y[y > 0]
    """,
    "a while": """
        def fn(x):
            while (error := np.abs(x).max()) > 0.1:
                x = x * 0.5
            else:
                return x * 3, error
    """,
    "an assert": """
        def fn(x):
            assert np.all(np.isfinite(x))
            return x * 2
    """,
    "a library": """
        def fn(x):
            return spsolve(sparse.eye_array(4, format="csr"), x[0] * 2) + 1
    """,
    "objects that share a dict": """
        class Part:
            def __init__(self, shared): self.shared = shared
        first = Part({})
        second = Part(first.shared)
        def fn(x):
            first.shared["y"] = x * 2
            return second.shared["y"] + 1
    """,
    "super and private names": """
        class Base:
            def __call__(self, x):
                print(end="")
                return x * 2
        class Layer(Base):
            __shift = 1
            def __finish(self, y): return y + self.__shift
            def __call__(self, x):
                return self.__finish(super().__call__(x))
        fn = Layer()
    """,
    "a method and properties": """
        class Box:
            @property
            def value(self): return self._value + 1
            @value.setter
            def value(self, new): self._value = new - float(new.sum())
            @classmethod
            def run(cls, x):
                box = cls()
                box.value = x * 2
                return box.value
        fn = Box.run
    """,
    "lambdas on one line": """
        other, fn = lambda x: x + float(x.min()), lambda x: x * 2 + float(x.max())
    """,
    "comprehensions": """
        def fn(x):
            y = x * 2
            rows = [row for row in y if row.sum() > 0]
            return {at: row + 1 for at, row in enumerate(rows)}, sum(row for row in rows)
    """,
    "a generator": """
        def halves(x):
            while np.abs(x).max() > 0.5:
                x = x / 2
                yield x
        def fn(x):
            total = x
            for each in halves(x):
                total = total + each * 2
            return total
    """,
    "a decorator": """
        import functools
        def noisy(inner):
            @functools.wraps(inner)
            def wrapper(*args, **kwargs):
                print(end="")
                return inner(*args, **kwargs)
            return wrapper
        @noisy
        def fn(x, *, by=2):
            y = x * by
            return y if y.sum() > 0 else x
    """,
    "nonlocal and a late closure": """
        def fn(x):
            def add(by):
                nonlocal y
                y = y + by
            later = lambda: y
            y = x * 2
            add(float(y.sum()))
            y = y - 1
            return later()
    """,
    "del and a name bound on one path": """
        def fn(x):
            y = x * 2
            if y.sum() > 0:
                z = y + 1
            del y
            try:
                return z
            except UnboundLocalError:
                return x
    """,
    "match": """
        def fn(x):
            doubled = x * 2
            match [float(x.sum()), doubled]:
                case [total, y] if total > 0:
                    return y + 1
                case [_, *rest]:
                    return rest[0] - 1
    """,
    "a pullback across a break": """
        import opswitch as osw
        def fn(x):
            y, pull = osw.vjp(np.tanh, x * 2)
            print(end="")
            return pull(y)
    """,
    "views across a break": """
        def fn(x):
            y, same = x * 2, x * 2
            row = y[0]
            print(end="")
            row += 1
            x[1] = row
            return y, same
    """,
    "the order of evaluation": """
        def bump(x):
            print(end="")
            x += 1
            return x
        def fn(x):
            return x * 2 + bump(x) * x
    """,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_python_as_people_write_it_gives_the_plain_answer_in_compiled_parts(load, name):
    compiled, steps = osw.compile(fn := load(PROGRAMS[name])), []
    for x in (np.abs(X), -np.abs(X), X, np.abs(X)):
        steps += steps_run(compiled, fn, x)
    assert "_mul_scalar" in steps


def test_a_dtype_may_depend_on_values():
    compiled = osw.compile(fn := lambda a: abs(np.linalg.eigvals(a * 2)).max())
    for a in (np.eye(2), np.array([[0.0, 1], [-1, 0]])) * 2:
        assert "_mul_scalar" in steps_run(compiled, fn, a)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize(
    ("scale", "factor"), [(1.0, np.inf), (1.0, np.nan), (1.0, np.full((4, 4), np.inf)), (1j, 2.0)]
)
def test_sparse_arrays_follow_scipys_rules(scale, factor):
    def fn(a, x):
        y = x * 2
        print(end="")
        return (a * factor).toarray(), y

    a = sparse.csr_array(np.triu(X) * scale)
    assert "_mul_scalar" in steps_run(osw.compile(fn), fn, a, X)


def test_the_values_of_a_sparse_array_may_be_replaced():
    def fn(a, x):
        pattern = a.copy()
        pattern.data = np.ones(pattern.nnz)
        return pattern @ x * 2

    assert "_mul_scalar" in steps_run(osw.compile(fn), fn, sparse.csr_array(np.triu(X)), X)


class Length:
    """An array with a unit, which NumPy's own addition would ignore."""

    def __init__(self, values, metres):
        self.values, self.metres = values, metres

    def __array__(self, dtype=None, copy=None):
        return self.values

    def __add__(self, other):
        return Length(self.values + other.values * other.metres / self.metres, self.metres)


@pytest.mark.parametrize(
    "pair",
    [
        (Length(X, 1), Length(X, 1000)),
        (np.ma.masked_less(X, 0), X),
        (X.view(np.matrix), X),
        (X.astype(object), X),
    ],
    ids=["units", "masked", "matrix", "objects"],
)
def test_other_arrays_keep_their_own_rules(pair):
    def fn(a, b, x):
        total = a + b
        return total, np.asarray(total, float).sum(axis=0) + x * 2

    assert "_mul_scalar" in steps_run(osw.compile(fn), fn, *pair, X)


@pytest.mark.peers
def test_a_torch_tensor_keeps_its_own_rules():
    import torch

    tensor = torch.from_numpy(X)
    compiled = osw.compile(fn := lambda t, x: x * 2 + t.var().item())
    with osw.record() as calls:
        assert_same(compiled(tensor, X), fn(tensor, X))
    assert calls


@pytest.mark.parametrize(
    "statement", ["y[y > 0] = np.log(y[y > 0])", "y[x > 0] *= 2", "m = x > 0; y[m] += x[m] ** 2"]
)
def test_an_assignment_through_a_mask_is_no_break(load, statement):
    fn = load(f"def fn(x):\n    y = x * 2\n    {statement}\n    return y - 1")
    compiled, x = osw.compile(fn), normal(300, 300, dtype=np.float64)
    with osw.config(prefer="llvm"):
        assert steps_run(compiled, fn, x) == ["_loop"]
        assert not compiled.plan(x).breaks


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("if y.sum() > 0: y = y[1:]", "branches on a traced value"),
        ("while y.sum() > 99: y = y[1:]", "branches on a traced value"),
        ("total = float(y.sum())", "makes a Python number"),
        ("y = y[y > 0]", "shape .*depends on values"),
        ("z = {}; z[0] = y[y > 0] * 2; y = z[0]", "shape .*depends on values"),
        ("print(end='')", "calls print"),
        ("noise = np.random.rand(4)", "calls rand"),
        ("z = spsolve(sparse.eye_array(4, format='csr'), y)", "calls spsolve"),
        ("log.append(y)", "changes the length of 'log'"),
    ],
)
def test_a_break_has_one_line_and_one_cause(load, statement, cause):
    fn = load(f"log = []\ndef fn(x):\n    y = x * 2\n    {statement}\n    return y, x - 1")
    compiled, line = osw.compile(fn), f"{fn.__code__.co_filename}:4"
    for _ in range(2):
        plan = compiled.plan(X)
        assert [each.source for each in plan.breaks] == [line]
        assert re.search(cause, plan.breaks[0].cause)
        assert {"_mul_scalar", "_minus_scalar"} <= {op for step in plan.steps for op in step.ops}
        assert {"_mul_scalar", "_minus_scalar"} <= {*steps_run(compiled, fn, X)}
    with pytest.raises(osw.OpswitchError, match=cause) as error:
        one_graph(fn)(X)
    assert str(error.value).splitlines()[1:] == [f"  at {line}: {statement}"]


def test_statements_around_breaks_are_generated_inside_loops_and_helpers(
    load, monkeypatch, tmp_path
):
    helper = "def relax(x):\n    y = x * x + 1\n    print(end='')\n    return y / 4 - x\n"
    (tmp_path / "relaxing.py").write_text(helper)
    monkeypatch.syspath_prepend(tmp_path)
    fn = load("""
        import relaxing
        def fn(x):
            for _ in range(5):
                x = np.tanh(x) * 2
                x = relaxing.relax(x)
            return x
    """)
    del sys.modules["relaxing"]
    compiled = osw.compile(fn)
    with osw.config(prefer="llvm"):
        compiled(X)
        traces = compiled.trace_count
        with osw.record() as calls:
            assert_same(compiled(X + 1), fn(X + 1))
        assert f"{tmp_path / 'relaxing.py'}:3" in [each.source for each in compiled.plan(X).breaks]
    assert [each.backend for each in calls] == ["llvm"] * 15
    assert compiled.trace_count == traces


@pytest.mark.parametrize("kind", [int, np.int64])
def test_an_offset_that_keeps_changing_stops_causing_traces(kind):
    def fn(x, at):
        window = x[at : at + 3]
        return window * 2 + 1

    compiled, x = osw.compile(fn), np.arange(80.0)
    for at in range(30):
        steps_run(compiled, fn, x, kind(at))
    traces = compiled.trace_count
    for at in range(30, 60):
        assert "_mul_scalar" in steps_run(compiled, fn, x, kind(at))
    assert compiled.trace_count == traces < 30


def test_small_work_runs_as_written_and_one_line_says_why(caplog):
    def shifted(x):
        return np.tanh(x) * 2 + 1

    compiled, large = osw.compile(shifted), normal(600, 600)
    with osw.config(prefer=None), caplog.at_level(logging.INFO, "opswitch.compile"):
        assert not any(steps_run(compiled, shifted, X) for _ in range(20))
        plan = compiled.plan(X)
        assert plan.steps and "would not pay" in plan.as_written
        assert steps_run(compiled, shifted, large) and compiled.plan(large).as_written is None
        assert steps_run(one_graph(shifted), shifted, X)
    assert caplog.messages == [f"shifted runs as written: {plan.as_written}"]


CELL = "def fn(x):\n    y = x * {}\n    print(end='')\n    return y + 1\n"


def test_a_notebook_cell_may_be_run_again(monkeypatch):
    names = {"__name__": "__main__"}

    def run_cell(path, text):
        monkeypatch.setitem(linecache.cache, path, (len(text), None, text.splitlines(True), path))
        for statement in ast.parse(text).body:
            exec(compile(ast.Module([statement], []), path, "exec"), names)

    run_cell("<cell 0>", "import numpy as np\ndef outer(x):\n    return np.abs(fn(x))\n")
    compiled = osw.compile(names["outer"])
    for path, factor in [("<cell 1>", 2), ("<cell 2>", 3), ("<cell 2>", 4)]:
        run_cell(path, CELL.format(factor))
        assert {"_mul_scalar", "_plus_scalar"} <= {*steps_run(compiled, names["outer"], X)}


def test_a_file_that_was_edited_is_believed_only_once_it_is_loaded_again(load):
    old, new = load(CELL.format(2)), load(CELL.format(30))
    assert not steps_run(osw.compile(old), old, X)
    assert steps_run(osw.compile(new), new, X)
    newest = load(CELL.format(400))
    assert steps_run(osw.compile(newest), newest, X)


def test_without_source_a_function_is_one_graph_or_runs_as_written(caplog):
    exec(CELL.format(2) + "def whole(x): return x * 2", names := {})
    assert steps_run(osw.compile(names["whole"]), names["whole"], X) == ["_mul_scalar"]
    with caplog.at_level(logging.INFO, "opswitch.compile"):
        assert not steps_run(osw.compile(names["fn"]), names["fn"], X)
    (message,) = caplog.messages
    assert message.startswith("fn runs as written: it calls print")


@pytest.mark.parametrize(
    "statement", ["np.linalg.inv(y * 0)", "y + np.ones(3)", "y[np.array([9])]", "{}['key']"]
)
def test_a_traceback_shows_the_users_own_lines(load, statement):
    fn = load(f"""
        def helper(y):
            y = y + 1
            return {statement}
        def fn(x):
            print(end="")
            y = x * 2
            return helper(y) - 1
    """)

    def failure(function):
        with pytest.raises((ValueError, LookupError)) as error:
            function(X)
        frames = traceback.extract_tb(error.tb)
        own = [(x.name, x.lineno, x.line) for x in frames if x.filename == fn.__code__.co_filename]
        return error.type, str(error.value), own

    compiled = osw.compile(fn)
    assert failure(compiled) == failure(compiled) == failure(fn)
