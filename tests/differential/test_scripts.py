"""Random modules with control flow, effects and changing state: `compile` is the plain call.

To run one seed, or those from FIRST up to STOP:

    python -m tests.differential.test_scripts FIRST [STOP] [--show] [--full] [--identity]
"""

import argparse
import contextlib
import functools
import io
import itertools
import linecache
import random
import re
import sys
import traceback
import types
from collections import Counter

import numpy as np
import pytest

import opswitch as osw
from tests.differential.dice import COUNTS
from tests.differential.programs import quietly
from tests.differential.scripts import LIBRARY, MAIN, generate
from tests.differential.seeds import seeds_of
from tests.sweeps import sized

_PREFIX = "script_file_"
_FILES = itertools.count()
_NUMPY_FOLDER = np.__path__[0]
_MEANT = ArithmeticError, AssertionError, LookupError, ValueError
_NEGATIVE_ZERO = re.compile(r"-(?=0\.0?(?!\d))")


@contextlib.contextmanager
def files(has_source):
    """Gives a function that compiles a text as a file of its own."""
    names = []

    @functools.cache
    def build(text, mode="exec"):
        names.append(name := f"{_PREFIX}{next(_FILES)}.py")
        if has_source:
            linecache.cache[name] = len(text), None, (text + "\n").splitlines(True), name
        return compile(text, name, mode)

    try:
        yield build
    finally:
        for name in names:
            linecache.cache.pop(name, None)


class _NumPyCalls:
    """Counts the NumPy functions and array methods that the script's own frames call.

    Python reports no operators, subscripts or ufuncs to a profiler, so this is a sample of the
    array calls. It is the same sample in both copies, whatever the compiler fuses or removes.
    """

    count = 0

    def __enter__(self):
        self.previous = sys.getprofile()
        sys.setprofile(self.notice)

    def __exit__(self, *_):
        sys.setprofile(self.previous)

    def notice(self, frame, event, called):
        if event == "c_call" and frame.f_code.co_filename.startswith(_PREFIX):
            method = isinstance(called.__self__, np.ndarray | np.generic)
            self.count += method or (called.__module__ or "").startswith("numpy")
        elif event == "call" and frame.f_code.co_filename.startswith(_NUMPY_FOLDER):
            # A method such as `sum` goes on in Python, and a function has a dispatcher.
            private = frame.f_code.co_name.startswith("_")
            self.count += not private and frame.f_back.f_code.co_filename.startswith(_PREFIX)


class _Copy:
    """One run of a script, in modules of its own."""

    def __init__(self, script, build, wrap):
        self.build = build
        self.modules = {name: types.ModuleType(name) for name in script.modules}
        with self.imported():
            for name, text in script.modules.items():
                code = build(text)
                self.modules[name].__file__ = code.co_filename
                exec(code, vars(self.modules[name]))
            self.entry = wrap(self.modules[MAIN].entry)
        # Those of earlier calls are compared again, as a later call may have reused their memory.
        self.kept = {}
        self.error = None

    @contextlib.contextmanager
    def imported(self):
        sys.modules.update(self.modules)
        try:
            yield
        finally:
            for name in self.modules:
                del sys.modules[name]

    def call(self, number, call, watch=None):
        """Everything that can be observed after the call, by the path to it."""
        for name, text in call.changes:
            exec(self.build(text), vars(self.modules[name]))
        args, kwargs = eval(self.build(call.arguments, "eval"), vars(self.modules[MAIN]))
        np.random.seed(number)
        result = self.error = None
        with self.imported(), contextlib.redirect_stdout(io.StringIO()) as output:
            try:
                with watch or contextlib.nullcontext():
                    result = self.entry(*args, **kwargs)
            except Exception as error:
                self.error = error
        self.kept |= {f"arguments{number}": args, f"result{number}": result}
        classes = type(self.error).__mro__ if self.error else ()
        return {
            "the exception": next((c for c in classes if c.__module__ == "builtins"), None),
            # A maximum or a sum may give either zero, which also changes the padding.
            "the output": _NEGATIVE_ZERO.sub("", output.getvalue()).replace(" ", ""),
            "NumPy's next draw": np.random.random(),
            **_describe(self.modules | self.kept),
        }


def _members(value):
    """What a mutable object holds, or None if the object is not the script's own."""
    if isinstance(value, list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, functools.partial):
        return {"func": value.func, **value.keywords}
    if isinstance(value, types.FunctionType):
        cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
        held = {name: cell.cell_contents for name, cell in cells}
        fields = "__code__", "__defaults__", "__kwdefaults__"
        return held | vars(value) | {name: getattr(value, name) for name in fields}
    home = value.__name__ if isinstance(value, types.ModuleType) else None
    home = home or getattr(value, "__module__", None)
    if home in (MAIN, LIBRARY) or isinstance(value, types.SimpleNamespace):
        ignored = "__builtins__", "__warningregistry__", "__dict__", "__weakref__"
        return {name: each for name, each in sorted(vars(value).items()) if name not in ignored}
    return None


def _describe(roots):
    facts, paths, arrays = {}, {}, {}

    def visit(path, value):
        kind, members = type(value), {}
        if id(value) in paths:
            fact = f"the object at {paths[id(value)]}"
        elif kind is np.ndarray:
            paths[id(value)], arrays[path] = path, value
            items = [each if each == each else "NaN" for each in value.ravel().tolist()]
            fact = value.dtype, value.shape, items, value.flags.writeable
        elif kind in (bool, int, float, str, types.CodeType) or issubclass(kind, np.generic):
            fact = kind, value if value == value else "NaN"
        elif kind is tuple:
            fact, members = (kind, len(value)), dict(enumerate(value))
        elif kind is types.MethodType:
            fact, members = kind, {"__self__": value.__self__, "__func__": value.__func__}
        elif kind is np.random.Generator:
            fact = value.bit_generator.state
        elif kind is random.Random:
            fact = hash(value.getstate()[1])
        elif (found := _members(value)) is not None:
            paths[id(value)] = path
            fact, members = (kind.__name__, list(found)), found
        else:
            # A stand-in ends here, and differs from what the plain copy holds.
            fact = f"a {kind.__module__}.{kind.__qualname__}"
        facts[path] = fact
        for name, member in members.items():
            visit(f"{path}.{name}", member)

    for name, root in roots.items():
        visit(name, root)
    for (first, one), (second, other) in itertools.combinations(arrays.items(), 2):
        if np.shares_memory(one, other):
            facts[f"whether {first} shares memory with {second}"] = True
    return facts


def _assert_same(found, expected, number, error):
    for path in expected | found:
        ours, theirs = found.get(path), expected.get(path)
        if ours != theirs:
            raise AssertionError(f"call {number}: {path} is {ours}, not {theirs}") from error


def regions_in(steps):
    backends = {step.backend for step in steps if step.op == "_region"}
    return {
        "calls with a region": int(bool(backends)),
        "calls with a driver": int("llvm" in backends),
    }


def _compare(script, build, wrap):
    plain, compiled = _Copy(script, build, lambda fn: fn), _Copy(script, build, wrap)
    counts = Counter(scripts=1)
    for number, call in enumerate(script.calls, 1):
        measured = number == len(script.calls) and script.prefer == "numpy" and script.has_source
        theirs, ours = (_NumPyCalls(), _NumPyCalls()) if measured else (None, None)
        expected = plain.call(number, call, theirs)
        if plain.error and not isinstance(plain.error, _MEANT):
            raise RuntimeError("the generator has written a wrong script") from plain.error
        traces = getattr(compiled.entry, "trace_count", 0)
        # A watched call runs step by step, and any other by its driver.
        with osw.record() if measured or number % 2 else contextlib.nullcontext([]) as steps:
            found = compiled.call(number, call, ours)
        _assert_same(found, expected, number, compiled.error)
        counts.update({"calls": 1, "calls that raised": int(plain.error is not None)})
        counts.update(regions_in(steps))
        if measured:
            counts["repeated calls"] += 1
            counts["repeats traced again"] += getattr(compiled.entry, "trace_count", 0) > traces
            counts["array calls"] += theirs.count
            # A call that left the script's frames is compiled only if a step ran in its place.
            counts["array calls compiled"] += min(max(theirs.count - ours.count, 0), len(steps))
    return counts


def check(seed, wrap=None, generate=generate):
    """Compare one script with its compiled copy, and count what was compared and compiled."""
    script = generate(seed)
    settings = {"prefer": script.prefer} if script.prefer else {}
    with files(script.has_source) as build, quietly(), osw.config(fallback="ignore", **settings):
        try:
            return _compare(script, build, wrap or osw.compile)
        except Exception as error:
            raise AssertionError(f"seed {seed}: {error}\n{script}") from error


def run_seeds(seeds, wrap=None, report=None):
    counts, failures = Counter(), []
    for seed in seeds:
        try:
            counts.update(check(seed, wrap))
        except AssertionError as error:
            failures.append("".join(traceback.format_exception(error, limit=-4)))
            if report:
                report(error, failures[-1])
    return counts, failures


def compiled_share(counts):
    return counts["array calls compiled"] / max(counts["array calls"], 1)


def _identity(fn):
    return fn


def _memoised(fn):
    results = {}

    def wrapper(*args, **kwargs):
        key = repr((args, kwargs))
        if key not in results:
            results[key] = fn(*args, **kwargs)
        return results[key]

    return wrapper


@pytest.mark.parametrize("batch", range(sized(1, 4)))
def test_a_compiled_script_does_what_the_plain_call_does(batch, pytestconfig):
    size = sized(40, 75)
    seeds = seeds_of(pytestconfig, batch, size)
    counts, failures = run_seeds(seeds)
    COUNTS["scripts: compared"] += counts["scripts"]
    if failures:
        shortest = min(failures, key=len)
        pytest.fail(f"{len(failures)} failed; the shortest:\n{shortest}", pytrace=False)
    assert compiled_share(counts) > 0.5, counts


def test_two_plain_copies_agree_and_count_as_not_compiled():
    counts, failures = run_seeds(range(60), _identity)
    assert not failures, failures[0]
    assert counts["calls that raised"] < 0.15 * counts["calls"]
    assert counts["array calls"] > 0 == counts["array calls compiled"]


def test_a_wrapper_that_remembers_results_is_caught():
    _, failures = run_seeds(range(30), _memoised)
    assert len(failures) > 20


def test_a_seed_always_gives_the_same_script():
    assert str(generate(7)) == str(generate(7)) != str(generate(8))


def main():
    parser = argparse.ArgumentParser(description="Check random modules under osw.compile.")
    parser.add_argument("first", type=int)
    parser.add_argument("stop", type=int, nargs="?")
    parser.add_argument("--show", action="store_true", help="only print the scripts")
    parser.add_argument("--full", action="store_true", help="print each traceback and script")
    parser.add_argument("--identity", action="store_true", help="check the harness: no compile")
    options = parser.parse_args()
    seeds = range(options.first, options.stop or options.first + 1)
    if options.show:
        print(*map(generate, seeds), sep="\n")
        return 0

    def report(error, details):
        whole = options.full or len(seeds) == 1
        print(details if whole else str(error).partition("\n")[0][:200], flush=True)

    # Kernels that are used once would push the user's own out of the cache.
    with osw.config(disk_cache=False):
        counts, failures = run_seeds(seeds, _identity if options.identity else None, report)
    print(dict(counts))
    print(f"{len(failures)} of {len(seeds)} failed; {compiled_share(counts):.1%} compiled")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
