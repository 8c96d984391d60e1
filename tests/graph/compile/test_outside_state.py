"""What a compiled function or a derived operator reads and changes outside itself."""

import contextlib
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import ops
from tests.graph.tracing.promise import assert_same
from tests.support import assert_close, normal, one_graph

X = normal(6, 4, dtype=np.float64)


@pytest.fixture
def load(tmp_path):
    """Runs a text as a module with a file, and returns its globals."""

    def load(text):
        path, names = tmp_path / "program.py", {"__name__": "program", "np": np}
        path.write_text(textwrap.dedent(text))
        exec(compile(path.read_text(), str(path), "exec"), names)
        return names

    return load


READER = """
    dt, table, CONFIG = 1, np.arange(4.0), {"k": 1.0}

    def helper(x, by=1.0):
        return x + by

    def scaler(scale):
        return lambda x: x * scale

    class Base:
        gain = 2.0

    class Filter(Base):
        def __call__(self, x):
            return abs(helper(x * dt) * self.gain + table) * CONFIG["k"] + scaled(x)

    fn, scaled = Filter(), scaler(2.0)
"""


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        "dt = 2",
        "table[:] += 4",
        "table = np.ones((6, 1), np.float32)",
        "CONFIG['k'] = 3.0",
        "CONFIG = {'k': 3.0}",
        "def helper(x): return x - 1",
        "helper.__defaults__ = (5.0,)",
        "helper.__code__ = (lambda x, by: x * by).__code__",
        "scaled.__closure__[0].cell_contents = 4.0",
        "Base.gain = 7",
        "Filter.gain = 7",
        "fn.gain = 7",
        "Filter.gain = property(lambda self: 7)",
        "Filter.__call__ = lambda self, x: x * 9",
        "abs = np.square",
    ],
)
def test_a_change_between_calls_is_seen_at_old_and_new_lengths(load, change, fullgraph):
    names = load(READER)
    compiled = osw.compile(fn := names["fn"], fullgraph=fullgraph)
    with osw.config(prefer="numpy"):
        before = compiled(X)
        exec(change, names)
        for x in (X, np.stack([X, X])):
            with osw.record() as calls:
                assert_same(compiled(x), fn(x))
            assert calls
    assert not np.allclose(before, fn(X))


def test_new_contents_and_a_number_that_keeps_changing_need_no_new_traces(load):
    names = load(READER)
    compiled = one_graph(names["fn"])
    for step in range(20):
        names["table"] += 1
        names["dt"] = step / 8
        assert_same(compiled(X), names["fn"](X))
    assert compiled.trace_count <= 2


def test_a_method_keeps_real_values_in_its_object():
    class Average:
        m = 0.0

        def update(self, x):
            self.m = 0.5 * self.m + x
            return self.m

    compiled = one_graph((average := Average()).update)
    for expected in (1, 1.5, 1.75):
        assert compiled(np.ones(3)) is average.m
        assert_same(average.m, np.full(3, float(expected)))


EFFECTS = {
    "a write to a global array": """
        state = np.ones(4)
        def fn(x):
            state[:] *= 0.5
            return x * state
    """,
    "a global that is bound again": """
        state = 0
        def fn(x):
            global state
            state = state + x
            return state * 2
    """,
    "an append": """
        state = []
        def fn(x):
            y = x * 2
            state.append(y)
            return y + len(state)
    """,
    "a counter in a dict": """
        state = {}
        def fn(x):
            state["calls"] = state.get("calls", 0) + 1
            return x * state["calls"]
    """,
    "a counter in a class": """
        class Counted:
            calls = 0
        def fn(x):
            Counted.calls += 1
            return x * Counted.calls
    """,
    "buffers that swap": """
        state = [np.ones(4), np.zeros(4)]
        def fn(x):
            state[1][:] = state[0] * 0.5 + x[0]
            state.reverse()
            return state[0] - state[1]
    """,
    "a print": """
        def fn(x):
            y = x * 2
            print(f"{y.sum():.3f}")
            return y + 1
    """,
    "an iterator": """
        batches = iter(np.eye(4))
        def fn(x): return x * next(batches)
    """,
    "an imported draw": """
        from numpy.random import permutation
        def fn(x): return x[permutation(len(x))] * 2
    """,
    "an object's generator": """
        class Dropout:
            def __init__(self): self.rng = np.random.default_rng(0)
            def __call__(self, x): return x * (self.rng.random(x.shape) > 0.5)
        fn = Dropout()
    """,
    "a seeded generator": """
        def fn(x): return x * np.random.default_rng(3).random(4)
    """,
    "a shuffle by a seeded generator": """
        def fn(x):
            y, order, rng = x * 2, [0, 1, 2, 3], np.random.default_rng(0)
            rng.shuffle(y)
            rng.shuffle(order)
            return y[:, order] + 1
    """,
    "a draw by SciPy": """
        from scipy import stats
        def fn(x): return x + stats.norm.rvs(size=4)
    """,
    "weights drawn at the first call": """
        state = {}
        def fn(x):
            if "w" not in state:
                state["w"] = np.random.randn(x.shape[1], 3)
            return np.tanh(x @ state["w"])
    """,
}


@pytest.mark.parametrize("name", EFFECTS)
def test_effects_and_draws_are_those_of_the_plain_calls(load, capsys, name):
    def three_calls(transform):
        names = load(EFFECTS[name])
        fn, results = transform(names["fn"]), []
        np.random.seed(0)
        for step in range(3):
            with osw.config(prefer="numpy"), osw.record() as calls:
                results.append(fn(X + step))
            assert calls or fn is names["fn"]
        return results, names.get("state"), capsys.readouterr().out, np.random.random()

    assert_same(three_calls(osw.compile), three_calls(lambda fn: fn))


def test_a_generator_without_a_seed_draws_anew():
    compiled = osw.compile(lambda x: x * 2 + np.random.default_rng().random(4))
    with osw.config(prefer="numpy"), osw.record() as calls:
        assert len({compiled(X).tobytes() for _ in range(4)}) == 4
    assert calls


@pytest.mark.parametrize("name", ["a write to a global array", "an append", "a print"])
def test_a_plan_has_no_effects(load, capsys, name):
    names = load(EFFECTS[name])
    before = repr(names.get("state"))
    assert osw.compile(names["fn"]).plan(X).steps
    assert (repr(names.get("state")), capsys.readouterr().out) == (before, "")


IMAGES = normal(2, 4, 6, 6)


def network(weight):
    return lambda x: ops.relu(ops.convolution(x, weight, pad=1))


def test_packed_weights_are_checked_on_each_call():
    compiled = one_graph(plain := network(weight := normal(8, 4, 3, 3)))
    assert compiled.plan(IMAGES).checked_bytes == weight.nbytes
    for step in range(10):
        assert_close(compiled(IMAGES), plain(IMAGES))
        weight[step % 8, 1, 1, 1] += 1
    # Weights that keep changing become inputs.
    assert compiled.trace_count <= 4
    assert compiled.plan(IMAGES).checked_bytes == 0


def test_constant_weights_need_no_check():
    compiled = one_graph(plain := network(osw.constant(normal(8, 4, 3, 3))))
    assert compiled.plan(IMAGES).checked_bytes == 0
    assert_close(compiled(IMAGES), plain(IMAGES))


def test_a_quantized_copy_owns_its_weights():
    plain = network(weight := normal(8, 4, 3, 3))
    quantized, wider = osw.quantize(plain, [IMAGES]), np.tile(IMAGES, 2)
    before, expected = quantized(IMAGES), plain(wider)
    weight[:] = 0
    assert quantized.plan(IMAGES).checked_bytes == 0
    np.testing.assert_array_equal(quantized(IMAGES), before)
    assert_close(quantized(wider), expected, 0.05)


BODY = """
    from types import SimpleNamespace

    K, CONFIG, cfg = 1.0, {"k": 1.0}, SimpleNamespace(k=1.0)

    class Filter:
        gain = 1.0

    def helper(x, k=1.0):
        return x * k

    def body(x):
        return np.tanh(helper(x) * K * CONFIG["k"] * cfg.k * Filter().gain)
"""
CHANGES = [
    "K = 3.0",
    "Filter.gain = 3.0",
    "CONFIG['k'] = 3.0",
    "helper.__defaults__ = (3.0,)",
    "cfg.k = 3.0",
]
SMALL, LARGE = normal(3, 4, dtype=np.float64), normal(400, 400, dtype=np.float64)


@pytest.fixture
def body(load):
    names = load(BODY)
    return osw.operator(names["body"], derive=True), names


@pytest.mark.parametrize("change", CHANGES)
def test_a_derived_operator_sees_a_change_at_every_size_and_storage_type(body, change):
    op, names = body
    inputs = SMALL, LARGE, csr_array(SMALL), csr_array(np.triu(LARGE))
    for k in (1, 3):
        for x in inputs:
            for fn in (op, one_graph(lambda x: op(x))):
                assert_close(found := fn(x), np.tanh(k * osw.to_dense(x)))
                assert type(found) is type(x)
        with osw.record() as calls:
            op(LARGE)
        assert [each.backend for each in calls] == ["llvm"]
        exec(change, names)


@pytest.mark.parametrize("change", CHANGES)
def test_a_derived_operator_sees_a_change_inside_a_graph_and_under_gradients(body, change):
    op, names = body
    gradient = osw.value_and_grad(lambda x: op(x).sum())
    inside, compiled = one_graph(lambda x: op(x)), one_graph(gradient)
    for k in (1, 3):
        for x in (SMALL, LARGE):
            assert_close(inside(x), np.tanh(k * x))
            for fn in (gradient, compiled):
                assert_close(fn(x)[1], k / np.cosh(k * x) ** 2)
        assert [each.decision.backend for each in inside.plan(LARGE).steps] == ["llvm"]
        exec(change, names)


def test_a_derived_operator_sees_a_change_in_an_object_that_is_its_attribute():
    class Settings:
        def __init__(self):
            self.inner = SimpleNamespace(k=1.0)

    @osw.operator(derive=True)
    def squash(x, *, settings):
        return np.tanh(x * settings.inner.k)

    settings = Settings()
    compiled = one_graph(lambda x: squash(x, settings=settings))
    gradient = osw.value_and_grad(lambda x: squash(x, settings=settings).sum())
    for k in (1.0, 3.0):
        settings.inner.k = k
        for x in (SMALL, csr_array(SMALL), LARGE):
            with osw.record() as calls:
                assert_close(squash(x, settings=settings), expected := np.tanh(k * osw.to_dense(x)))
            assert_close(compiled(x), expected)
        assert [each.backend for each in calls] == ["llvm"]
        assert_close(gradient(LARGE)[1], k / np.cosh(k * LARGE) ** 2)


def test_an_array_whose_contents_were_read_is_still_written_under_a_handler():
    def fn(x):
        x = x * int(table[0])
        with contextlib.suppress(ValueError):
            table[:] += 1
        return x

    table, fast = np.ones(2), osw.compile(fn)
    with osw.config(prefer="numpy"), osw.record() as calls:
        assert [fast(np.ones(1)).item() for _ in range(3)] == [1, 2, 3]
    assert calls and table.tolist() == [4, 4]


def test_weights_that_were_packed_may_be_changed_in_another_branch():
    def fn(x, learns):
        if learns:
            weight[:] *= 2
        return x @ weight

    weight, x, fast = np.eye(4), np.ones((32, 4)), one_graph(fn)
    assert fast.plan(x, False).checked_bytes == weight.nbytes
    assert [fast(x, learns)[0, 0] for learns in (False, True, False)] == [1, 2, 2]
