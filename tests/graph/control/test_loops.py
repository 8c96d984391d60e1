"""Python loops that become one step, whose generated driver runs all their passes."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import opswitch as osw
from tests.graph.control.checks import assert_same, regions_run
from tests.graph.control.programs import RAGGED, cholesky, forward_substitution
from tests.support import fenced, normal, one_graph, run_python


def doubles(*shape, seed=None):
    return normal(*shape, dtype=np.float64, seed=seed)


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["at the end", "at the start", "reversed"])
@pytest.mark.parametrize("fn", RAGGED)
def test_a_textbook_loop_runs_in_a_driver_and_stays_inside_its_arrays(fn, layout):
    found = regions_run(one_graph(fn), fn, *RAGGED[fn](17), place=lambda x: fenced(x, layout))
    assert set(found) == {"llvm"}


@pytest.mark.parametrize("fn", RAGGED)
def test_without_llvm_numpy_runs_the_same_region(fn):
    arguments = RAGGED[fn](14)
    with osw.config(llvm=False), osw.record() as calls:
        assert_same(one_graph(fn)(*arguments), fn(*arguments))
    assert {each.backend for each in calls if each.op == "_region"} == {"numpy"}


@pytest.mark.parametrize("fn", [cholesky, forward_substitution])
def test_one_trace_serves_loops_of_every_size(fn):
    compiled = one_graph(fn)
    for size in (13, 14, 45):
        regions_run(compiled, fn, *RAGGED[fn](size))
    traces = compiled.trace_count
    for size in (15, 31, 16, 40):
        assert regions_run(compiled, fn, *RAGGED[fn](size)) == ["llvm"]
    assert compiled.trace_count == traces


def relax(x, steps):
    for _ in range(steps):
        x = 0.99 * x + 0.01 * np.sin(x)
    return x


def test_the_count_of_trips_may_be_anything():
    compiled, x = one_graph(relax), doubles(5)
    assert regions_run(compiled, relax, x, 20) == ["llvm"]
    traces = compiled.trace_count
    for steps in (21, 12, 3000):
        assert regions_run(compiled, relax, x, steps) == ["llvm"]
    assert compiled.trace_count == traces
    assert regions_run(compiled, relax, x, 1) == []
    assert compiled(x, 0) is x and compiled(x, -3) is x


def test_a_loop_has_no_limit_on_its_calls():
    assert abs(one_graph(relax)(doubles(5), 1_000_000)).max() < 0.03


def sweep(x, y, w):
    for j in range(2, y.shape[1]):
        y[:, j] = x[:, j] + 0.5 * y[:, j - 1] - w[0, 0] / 9 * y[:, j - 2]


def shifted(x, y, w):
    for j in range(-1, -40, -1):
        y[j, 1:-1] = 0.5 * (y[j, 2:] + y[j - 1, :-2]) + x[j, 0]


def crossed(x, y, w):
    for j in range(40):
        y[j] = 0.5 * y[:, j] + x[j, ::-1]


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("fn", [sweep, shifted, crossed])
def test_each_pass_sees_the_writes_before_it(fn, order):
    arrays = [doubles(40, 40, seed=seed).copy(order) for seed in range(3)]
    assert regions_run(one_graph(fn), fn, *arrays) == ["llvm"]


@pytest.mark.sweep
@pytest.mark.parametrize("shift", [-41, -40, -39, -1, 0, 1, 2, 39, 40])
@pytest.mark.parametrize("fn", [sweep, crossed])
def test_arguments_that_overlap_give_what_the_plain_call_gives(fn, shift):
    ours, theirs = doubles(1700), doubles(1700)
    with osw.config(prefer="llvm"), osw.record() as calls:
        for function, memory in ((one_graph(fn), ours), (fn, theirs)):
            x, y = (memory[50 + at :][:1600].reshape(40, 40) for at in (0, shift))
            function(x, y, x)
    assert_same(ours, theirs)
    assert [each.backend for each in calls if each.op == "_region"] == ["llvm"]


@pytest.mark.sweep
@pytest.mark.parametrize("step", [1, -1, 2])
@pytest.mark.parametrize("shift", [-41, -40, -38, -3, -2, -1, 0, 1, 2, 3, 38, 39, 40, 43])
def test_columns_that_interleave_or_collide(shift, step):
    def fn(x, y):
        for j in range(30):
            y[:, j : j + 3] = 0.5 * x[:, j : j + 3] + j

    ours, theirs = doubles(1700), doubles(1700)
    with osw.config(prefer="llvm"), osw.record() as calls:
        for function, memory in ((one_graph(fn), ours), (fn, theirs)):
            x, y = (memory[50 + at :][:1600].reshape(40, 40) for at in (0, shift))
            function(x[::step][:20], y[:20])
    assert_same(ours, theirs)
    assert [each.backend for each in calls if each.op == "_region"] == ["llvm"]


def solver(source, tolerance):
    u, change, count = np.zeros(source.shape), np.inf, 0
    while change > tolerance:
        new = np.zeros(source.shape)
        new[1:-1] = 0.5 * (u[2:] + u[:-2]) + source[1:-1]
        change, u, count = np.abs(new - u).max(), new, count + 1
    return u, count


def swapping(first, steps):
    u, v = first.copy(), first.copy()
    for _ in range(int(steps)):
        v[1:-1] = 0.5 * (u[2:] + u[:-2])
        u, v = v, u
    return u


def skipping(x, most):
    total, seen = 0.0, 0
    for at, value in enumerate(x):
        if value < 0:
            continue
        if total > most:
            break
        total, seen = total + value, at
    else:
        seen = -1
    return total, seen


def first_over(x, level):
    for at in range(len(x)):
        if x[at] > level:
            return at
    return -1


@pytest.mark.parametrize(
    ("fn", "numbers"),
    [
        (solver, (1e-3, 1e-6, 100.0)),
        (swapping, (20, 21)),
        (skipping, (0.0, 3.0, 99.0)),
        (first_over, (-9.0, 1.0, 9.0)),
    ],
)
def test_loops_end_where_their_values_say(fn, numbers):
    compiled = one_graph(fn)
    for number in numbers:
        assert set(regions_run(compiled, fn, doubles(30), number)) == {"llvm"}


def chasing(table, marks):
    at = 0
    for step in range(50):
        at = table[at]
        marks[at] = step


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("bad", [9, -10, 2**62])
def test_an_index_that_leaves_its_array_gives_the_plain_error_and_writes(bad, fullgraph):
    compiled, table = osw.compile(chasing, fullgraph=fullgraph), np.array([*range(1, 9), -7])
    assert regions_run(compiled, chasing, table, np.zeros(9), place=fenced) == ["llvm"]
    table[5], marks = bad, fenced(np.zeros(9))
    with osw.config(prefer="llvm"), pytest.raises(IndexError, match=f"{bad} is out") as error:
        compiled(fenced(table), marks)
    assert str(error.traceback[-1].statement).strip() == "marks[at] = step"
    assert marks.tolist() == [0, 0, 1, 2, 3, 4, 0, 0, 0]


def test_attributes_that_a_loop_changes_are_stored():
    class Clock:
        def __init__(self):
            self.u, self.time, self.ticks = np.ones(5), 0.0, 0

        def run(self):
            for _ in range(100):
                self.u = self.u + 0.1 * np.cos(self.u + self.time)
                self.time += 0.1
                self.ticks += 1

    ours, theirs, compiled = Clock(), Clock(), one_graph(Clock.run)
    with osw.record() as calls:
        for _ in range(2):
            compiled(ours)
            theirs.run()
    assert_same([*vars(ours).values()], [*vars(theirs).values()])
    assert [each.backend for each in calls if each.op == "_region"] == ["llvm"] * 2


def test_threads_run_one_driver_at_once():
    compiled, given = one_graph(cholesky), [RAGGED[cholesky](20 + at % 5)[0] for at in range(40)]
    with ThreadPoolExecutor(4) as pool:
        assert_same([*pool.map(compiled, given)], [*map(np.linalg.cholesky, given)])


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")
def test_ctrl_c_stops_a_loop_that_would_not_end():
    done = run_python("""
        import signal, numpy as np, opswitch as osw
        from tests.graph.control.test_loops import relax
        compiled = osw.compile(relax, fullgraph=True)
        first = compiled(np.ones(4), 50)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            compiled(np.ones(4), 10**15)
        except KeyboardInterrupt:
            print((compiled(np.ones(4), 50) == first).all(), compiled.trace_count < 9)
    """)
    assert done.stdout.split() == ["True", "True"]


def test_a_loop_of_any_count_may_always_leave_in_its_first_pass():
    def once(x):
        for _ in range(len(x) % 3):
            x = x + 1
            break
        return x * 2

    compiled = one_graph(once)
    for length in (20, 22, 23, 24):
        assert regions_run(compiled, once, doubles(length)) == ["llvm"] * (length != 20)


def test_an_inner_while_that_cannot_be_a_region_is_refused_before_the_limit_of_calls():
    def halvings(rows):
        seen = []
        for row in rows:
            while row.max() > 1:
                row = row // 2
                seen.append(row)
        return seen

    rows = np.full((20, 3), 9.0)
    with pytest.raises(osw.OpswitchError, match="it branches on a traced value"):
        one_graph(halvings)(rows)
    assert_same(osw.compile(halvings)(rows), halvings(rows))


def test_a_view_beside_its_array_shares_with_the_argument_after_no_trips():
    def halved(x):
        while x.max() > 1:
            x = x / 2
        return x, x[:3]

    compiled, small = osw.compile(halved), np.full(8, 0.5)
    assert regions_run(compiled, halved, small + 4) == ["llvm"]
    with osw.config(prefer="llvm"):
        whole, part = compiled(small)
    assert whole is small and np.shares_memory(part, small)


def test_llvms_own_loader_takes_a_driver():
    done = run_python("""
        import numpy as np
        from opswitch.kernels.llvm.jit import linker
        from tests.graph.control.checks import regions_run
        from tests.graph.control.test_loops import relax, solver
        from tests.support import one_graph
        linker.WORKS_HERE = False
        for fn, size, last in ((relax, 50, 20), (relax, 50_000, 20), (solver, 50_000, 0.9)):
            print(*regions_run(one_graph(fn), fn, np.linspace(0, 0.5, size), last))
    """)
    assert done.stdout.split() == ["llvm"] * 3
