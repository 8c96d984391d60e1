"""Conversions of traced values, and stores into arrays that the function has made."""

import numpy as np
import pytest
from scipy import special

import opswitch as osw
from tests.graph.tracing.promise import assert_as_plain, assert_same, cases, function_of, under_vjp
from tests.support import assert_close, normal, one_graph

X, START = normal(3, 4, dtype=np.float64), np.arange(12.0).reshape(3, 4)
NAMES = {"START": START, "zeros": np.zeros, "convert": np.asarray, "makers": {"new": np.ones}}

PROGRAMS = cases("""
    np.asarray(x) * x | convert(x, dtype=float) ** 2 | np.array(x, ndmin=3) * x
    np.ascontiguousarray(x.T) ** 2 | np.asanyarray(x[0]) * x
    np.array([x[0], x[1] * x[2]]) | np.asarray((x.sum(), 1.0, x[0, 0] ** 2))
    np.array([[x[0, 0], 0], [2, x[1, 1]]]) ** 2 | np.array([START[0], x[1]]) * x[0]
    y = np.array(x); y[0] = 0; y * x
    y = np.zeros((3, 4)); y[1:] = x[:-1] ** 2; y
    y = zeros(4); y[2] = x.sum(); y[0] = y[2] * x[0, 0]; y
    y = makers['new']((3, 4)); y *= x; y += x * x; y
    y = np.empty((2, 4)); y[0] = x[0]; y[1] = y[0] * x[1]; y
    y = np.full(4, 2.0); y[[0, 3]] = x[0, :2]; y * y
    y = np.eye(4); y[np.arange(4) > 0] = x; y @ y
    y = np.zeros((3, 4)); np.multiply(x, x, out=y); y
    y = START.copy(); y[:, 1] = x[:, 0]; y * x
    y = np.zeros_like(START); y[0] = x[1]; y * x
    y = np.zeros((3, 4)); row = y[1]; row[:] = x[0] ** 2; y
    y = np.zeros((3, 4)); column = y.T[2]; y[...] = x * x; column + 1
    y = np.ones(12); grid = y.reshape(3, 4); head = y[:6]; grid[1] *= x[0]; head * head
    y = np.ones(4); before = y.copy(); y[:] = x[0]; before + y * y
    y = np.zeros(4); y[1] = 3; x * (2 if y.sum() > 1 else 5) * int(y[1])
    n = np.arange(4); x[:, n[n % 2 == 0]] * len(np.unique(n // 2).tolist())
    y = np.ones(4); k = float(y.sum()); y[0] = x[0, 0]; y * y * k
""")


def slopes(fn, x):
    """Of the sum of its result, by central differences."""
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(fn(x + h) - fn(x - h)).sum() / 2e-6 for h in steps], x.shape)


def gradient_of(fn):
    return lambda x: osw.value_and_grad(lambda x: fn(x).sum())(x)[1]


@pytest.mark.parametrize("source", PROGRAMS)
def test_it_is_one_graph(source):
    assert assert_as_plain(function_of("x", source, **NAMES), [X], [X + 1]) == 1
    assert_same(START, np.arange(12.0).reshape(3, 4))


@pytest.mark.parametrize("source", PROGRAMS)
def test_it_has_its_gradient_eagerly_and_in_a_graph(source):
    fn = function_of("x", source, **NAMES)
    assert_as_plain(fn, [X], transform=under_vjp)
    compiled = one_graph(gradient_of(fn))
    for x in (X, X + 1):
        assert_close(gradient_of(fn)(x), expected := slopes(fn, x), 1e-6)
        assert_close(compiled(x), expected, 1e-6)


@pytest.mark.parametrize("source", PROGRAMS)
def test_it_may_be_the_body_of_a_derived_operator(source):
    op = osw.operator(fn := function_of("x", source, **NAMES), derive=True)
    for call in (op, one_graph(lambda x: op(x))):
        assert_same(call(X), fn(X))
    assert_close(gradient_of(op)(X), slopes(fn, X), 1e-6)


@pytest.mark.parametrize("transform", [one_graph, under_vjp])
def test_a_store_is_cast_to_the_arrays_dtype(transform):
    fn = function_of("x", "y = np.zeros((2, 4), np.float32); y[0] = x[0]; y")
    assert_as_plain(fn, [X], transform=transform)


@pytest.mark.parametrize("transform", [one_graph, under_vjp])
def test_an_empty_array_of_objects_holds_none(transform):
    fn = function_of("x", "x * (2 if np.empty(1, object)[0] is None else 3)")
    assert_as_plain(fn, [X], transform=transform)


def test_asarray_shares_memory_and_array_copies():
    assert_as_plain(function_of("x", "np.asarray(x)[0] = 1; np.array(x)[1] = 2; x * 2"), [X])


def test_each_call_returns_arrays_of_its_own():
    compiled = one_graph(fn := function_of("x", "y = np.ones(4); y[0] = x[0, 0]; y, np.zeros(2)"))
    for _ in range(3):
        assert_same(results := compiled(X), fn(X))
        for each in results:
            each += 1


def test_contents_are_no_longer_known_after_a_traced_store():
    fn = function_of("x", "y = np.zeros(4); view = y[:2]; y[0] = x[0, 0]; float(view[0])")
    with pytest.raises(osw.OpswitchError, match="Python number of a traced value"):
        one_graph(fn)(X)


SOFTMAXES = ["softmax", "log_softmax", "logsumexp"]
INF = np.inf
ODD = np.array([
    [0, 1, -INF], [-INF, -INF, -INF], [INF, 0, 1],
    [INF, INF, -INF], [np.nan, 0, INF], [800, 0, -800],
])  # fmt: skip


@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("prefer", ["numpy", "llvm"])
@pytest.mark.parametrize("axis", [None, 0, -1, (0, 1)])
@pytest.mark.parametrize("name", SOFTMAXES)
def test_scipys_softmaxes_are_one_graph_for_all_values(name, axis, prefer):
    fn = function_of("x", f"special.{name}(x, axis={axis})", special=special)
    with osw.config(prefer=prefer):
        assert_as_plain(fn, [ODD], [normal(6, 3, dtype=np.float64)], [ODD[[0, 5]].astype("f")])


@pytest.mark.parametrize(
    "call",
    [
        *(f"{name}(x, axis={axis})" for name in SOFTMAXES for axis in (None, 0, -1)),
        "logsumexp(x, 1, keepdims=True)",
    ],
)
def test_scipys_softmaxes_have_their_gradients(call):
    fn = function_of("x", f"np.sin(special.{call})", special=special)
    op = osw.operator(fn, derive=True)
    # Ties for the largest value must not count twice.
    for x in (X, np.round(X)):
        for gradient in (gradient_of(fn), one_graph(gradient_of(fn)), gradient_of(op)):
            assert_close(gradient(x), slopes(fn, x), 1e-6)


def test_a_masked_entry_has_no_share_in_the_gradient_of_logsumexp():
    x = ODD[[0, 5]]
    gradient = gradient_of(lambda x: special.logsumexp(x, axis=1))
    for fn in (gradient, one_graph(gradient)):
        assert_close(fn(x), special.softmax(x, axis=1))
