"""Loops whose rows do not depend on each other run a strip of rows at a time."""

import itertools
import linecache
import random
import signal

import numpy as np
import pytest
from threadpoolctl import threadpool_limits

import opswitch as osw
from tests.graph.control.checks import assert_same, regions_run
from tests.support import fenced, normal, one_graph, run_python
from tests.sweeps import sized

ROWS, STEPS = 9001, 20

APART = [
    "a[:, t] = 0.5 * a[:, t - 1] + v",
    "b[t] = 0.5 * b[t - 1] - v * w[t]",
    "a[:, t] += np.tanh(b[t]) * t",
    "v = 0.9 * v + a[:, t]",
    "v *= 0.5 + 0.1 * w[t]",
    "v = np.where(v > 0, v - b[-t], a[:, 0] * s)",
    "a[:, 1:] = 0.25 * (a[:, 1:] + a[:, :-1])",
    "a = 0.5 * a + v[:, None] * w",
    "v = 0.5 * v + a.mean(axis=1)",
    "v = 0.5 * v + 0.1 * (a @ w)",
    "v = 0.5 * v + w[(abs(v) > 1) * t]",
    "v = 0.5 * v + s * t; s = 0.5 * s + w[t]",
    "a[:, t], v = 0.5 * v + t, a[:, t - 1] * 2 - v",
    "v = 0.5 * v + np.arange(len(v)) * t",
]
TOGETHER = [
    "v = 0.5 * v + a[:, t].mean()",
    "a[1:, t] = 0.5 * a[:-1, t - 1] + v[1:]",
    "v = 0.5 * v + a[::-1, t]",
    "v = 0.5 * v + v[0] * 0.25",
    "v = 0.5 * v + v[(abs(v) > 1) * t] * 0.25",
    "v = 0.5 * v + s * t; w[0] += 1",
    "v = 0.5 * v + s * t; a[t, 0] = s",
    "s = 0.5 * s + (v * a[:, t]).max()",
    "w = 0.5 * w + (a * v[:, None]).mean(axis=0)",
]


def loop_of(*lines, first="pass"):
    body = "".join(f"        {line}\n" for line in lines)
    loop = f"    for t in range(1, len(w)):\n{body}"
    text = f"def fn(a, b, v, w, s):\n    {first}\n{loop}    return a, v, w, s\n"
    name, names = f"strips_{abs(hash(text))}.py", {"np": np, "__name__": "strips"}
    linecache.cache[name] = len(text), None, text.splitlines(True), name
    exec(compile(text, name, "exec"), names)
    return names["fn"]


def arguments(rows=ROWS):
    shapes = (rows, STEPS), (STEPS, rows), (rows,), (STEPS,)
    return *(normal(*x, dtype=np.float64, seed=at) for at, x in enumerate(shapes)), np.float64(0.5)


def is_in_strips(compiled, *given):
    with osw.config(prefer="llvm"):
        (step,) = [x for x in compiled.plan(*given).steps if x.decision.op == "_region"]
    # That is how a thread takes its next strip.
    return "atomicrmw add" in step.decision.code.ir()


@pytest.mark.sweep(one_in=2)
@pytest.mark.parametrize("line", APART + TOGETHER)
def test_a_loop_is_cut_only_if_its_rows_keep_apart(line):
    compiled = one_graph(fn := loop_of(line))
    assert regions_run(compiled, fn, *arguments()) == ["llvm"]
    assert is_in_strips(compiled, *arguments()) == (line in APART)


@pytest.mark.parametrize("seed", range(sized(3, 60)))
def test_statements_in_any_order_and_under_a_branch(seed):
    dice = random.Random(seed)
    lines = [*dice.choices(APART, k=2), dice.choice(APART * 3 + TOGETHER)]
    lines += [dice.choice(["if w[t] > 1.5: break", f"if t % 3: {dice.choice(APART)}", "pass"])]
    dice.shuffle(lines)
    # A region cannot both change an argument and bind its name anew.
    fn = loop_of(*lines, first="a, v, w = a.copy(), v.copy(), w.copy()")
    layout = dice.choice(["at the end", "at the start", "reversed"])

    def place(given):
        return fenced(given, layout) if given.ndim else given

    assert set(regions_run(one_graph(fn), fn, *arguments(), place=place)) == {"llvm"}


def test_one_driver_serves_any_count_of_rows_and_threads():
    compiled = one_graph(fn := loop_of(*APART[:4]))
    for rows in (ROWS, 9002, 9003, 9004):
        regions_run(compiled, fn, *arguments(rows))
    traces = compiled.trace_count
    for rows, threads in itertools.product((4100, 4608, 30_001), (1, 3)):
        with threadpool_limits(threads):
            assert regions_run(compiled, fn, *arguments(rows)) == ["llvm"]
    assert compiled.trace_count == traces
    assert is_in_strips(compiled, *arguments(30_001))


def test_a_square_array_is_not_cut():
    def crossed(a):
        for t in range(1, 20):
            a[:, t] = 0.5 * a[t - 1] + 0.25 * a[:, t - 1] * t - 1

    a = normal(2100, 2100, dtype=np.float64)
    assert regions_run(one_graph(crossed), crossed, a) == ["llvm"]
    assert not is_in_strips(one_graph(crossed), a)


@pytest.mark.parametrize("shift", [-STEPS, -1, 0, 1, 700 * STEPS])
def test_arguments_that_overlap_are_not_cut(shift):
    def fn(x, y):
        for t in range(1, STEPS):
            y[:, t] = 0.5 * x[:, t - 1] + 0.25 * y[:, t - 1]

    ours, theirs = (normal(2 * ROWS * STEPS, dtype=np.float64, seed=1) for _ in range(2))
    with osw.config(prefer="llvm"), osw.record() as calls:
        for function, memory in ((one_graph(fn), ours), (fn, theirs)):
            function(*(memory[50 + x :][: ROWS * STEPS].reshape(ROWS, STEPS) for x in (0, shift)))
    assert_same(ours, theirs)
    assert [each.backend for each in calls if each.op == "_region"] == ["llvm"]


def test_a_bad_index_in_one_strip_gives_the_plain_error_and_writes():
    fn = loop_of("a[:, t] = a[:, t - 1] + w[(v > 50) * t * 2]")
    ours, theirs = arguments(), arguments()
    for function, given in ((osw.compile(fn), ours), (fn, theirs)):
        given[2][-5] = 99
        with pytest.raises(IndexError, match="index 20"), osw.config(prefer="llvm"):
            function(*given)
    assert_same(ours, theirs)
    assert is_in_strips(one_graph(fn), *ours)


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_stops_every_thread():
    done = run_python("""
        import signal, numpy as np, opswitch as osw
        from tests.graph.control.test_loops import relax
        from tests.graph.control.test_strips import is_in_strips
        compiled, x = osw.compile(relax, fullgraph=True), np.ones(50_000)
        compiled(x, 50), compiled(x, 51)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            compiled(x, 10**15)
        except KeyboardInterrupt:
            print(is_in_strips(compiled, x, 50))
    """)
    assert done.stdout.split() == ["True"]
