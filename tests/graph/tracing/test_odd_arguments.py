"""Arguments that are rare but right, numbers that grow, and in-place operators on sparse arrays."""

import numpy as np
import pytest
from scipy import sparse

import opswitch as osw
from tests.graph.tracing.promise import assert_as_plain, assert_same, cases, function_of, under_vjp
from tests.support import one_graph

TRANSFORMS = pytest.mark.parametrize("transform", [one_graph, under_vjp], ids=["compile", "vjp"])
X = np.array([[1.5, -2, 0], [4, -0.25, 6]])
INTEGERS = np.array([[2, -1, 0], [3, -2, 1]])
MASK = X > 0

# Any warning fails these, as the elements outside a mask are not computed.
KEYWORDS = """
np.clip(x, 0, 1, out=x[::-1].copy(), where=MASK) | x.clip(0, 1, x, where=x > 2)
np.add.outer(x[0], x[1], out=np.ones_like(x, shape=(3, 3)), where=x[0] > 0)
np.power(i, i, out=i.copy(), where=i >= 0) | np.log(x, out=-x, where=x > 0)
np.divide(1, x, out=x, where=x != 0) | np.divmod(7, x, out=(x, -x), where=x != 0)
np.add(x[x == x].sum(), x, out=x, where=MASK) | np.sum(x, 1, None, x[:, :1].copy(), True)
"""
METHODS = """
(i > 0).conj() | y = x.conj(); y += 1; x
x.compress([1, 0], 0, x[1:]) | x.dot(x[0], x[:, 1].copy())
"""
try:
    np.zeros(0).any(dtype=bool)
    METHODS += "i.any(0, None, None, True) | i.all(1, bool)\n"
except TypeError:  # NumPy 2.6 has no dtype before `out`.
    METHODS += "i.any(0, None, True) | i.all(1, None, True)\n"
ODD = """
x.flat[MASK.ravel()] | x.flat[MASK.ravel()] = 7; x | x.flat[(x > 0).ravel()].sum()
x.flat[(x > 0).ravel()] = 7; x | x.flat[:5] = [1, 2]; x | x.T.flat[[-1, 0, 2]] = -x[0, :2]; x
x.flat[...] | x.flat[i] | x.flat[-1] | x.flat[[]] | x.flat = [1, 2]; x | x.flat[1:] = []; x
x.flat == 0 | len(x.flat) | x.flat[(1,)] | x.sum().flat[0] | x.flat[:] = x[::-1].flat; x
np.full_like(x, None) | np.full_like(i, None, bool) | np.full_like(x, '2') | x[0] = None; x
np.full_like(x, 2**70) | np.full_like(i, [1.5, 2, -3]) | x.fill(None)
x + 2**70 | i < 2**70 | i != -2**70 | i / 2**70 | np.maximum(x, -2**70) | np.clip(x, -2**70, 2**70)
x[0] = 2**70; x | np.roll(x, 2**70 + 1, 1) | x[:2**70] | x[::-2**70] | x.sum(initial=2**70)
x[[True, False]] | x[:, [False, True, True]] | x[[]] | x[None, ..., None] | x[True]
x[(0, 1), (1, 2)] | x[:, ()] | np.full_like(x, x[:1], shape=3)
x + [1, 2, 3] | x @ [1, 2, 3] | x * range(3) | np.where([1, 0, 2], x, [[1], [2]]) | x == None
np.concatenate([x, [[1, 2, 3]]], -2) | np.take(x, [True, False]) | np.take(x, [[-1]], -2)
x.sum((-1, 0)) | np.flip(x, (-1, 0)) | np.squeeze(x[None, :, None], (0, -2)) | x.max((), initial=1)
np.diff(x, 1, -2, [[0, 0, 1]]) | np.pad(x, [(1, 0), (0, 2)], constant_values=None)
np.take_along_axis(x, i[0], None) | np.split(x, [-1, 9], -1)
"""
LAYOUTS = """
x.T.ravel('K') | (x.T * 2).ravel('K') | np.exp(x.T).reshape(-1, order='A') | (x.T + 1).flatten('A')
x[::-1].T.flatten('K') | (x.T + x.T[::-1]).ravel('k') | np.where(x.T > 0, x.T, 1).ravel('A')
y = x.T * 2; y.ravel('K')[1] = 9; y | (x.T @ x).T.ravel('K') | np.concatenate([x.T, x.T]).ravel('K')
(x.T[..., None] * x.T[:, None]).sum(2).ravel('K') | (x.T + X.T).ravel('K')
(x.T + x.T.copy()).ravel('K') | np.select([x > 0], [x]).ravel('K') | x.ravel('K') | x.flatten('A')
np.nansum(np.broadcast_to(x, (2, *x.shape)), 1).ravel('K') | x.reshape(4, -1, order='F')
x.copy('A').ravel('K') | np.reshape(x, (-1, 4), 'A') | np.pad(x, 1).ravel('K')
"""


@TRANSFORMS
@pytest.mark.parametrize("source", [*cases(KEYWORDS), *cases(METHODS), *cases(ODD)])
@pytest.mark.filterwarnings("error")
def test_a_rare_call_gives_what_it_gives_for_arrays(source, transform):
    fn = function_of("x, i", source, X=X, MASK=MASK)
    assert_as_plain(fn, (X, INTEGERS), transform=transform)


@pytest.mark.parametrize(
    "source",
    cases("""
    (i > 0).choose(x, -x) | (i % 3).choose(x, 1, 2 * x) | x.put(indices=[0], values=9)
    x.flat[(x > 0).ravel()] = [7, 8]; x | np.sqrt(x, out=i, where=MASK, casting='unsafe')
    np.copyto(i, x * np.where(MASK, 1, np.nan), 'unsafe', MASK) | x[[i[0, 2], 1]]
    """),
)
@pytest.mark.filterwarnings("error")
def test_a_rare_call_that_writes_or_reads_traced_integers(source):
    assert_as_plain(function_of("x, i", source, MASK=MASK), (X, INTEGERS))


@pytest.mark.sweep
@TRANSFORMS
@pytest.mark.parametrize("source", cases(LAYOUTS))
@pytest.mark.parametrize("rows", [2, 300])
def test_the_order_in_memory_is_that_of_the_plain_call(rows, source, transform):
    values = np.random.default_rng(0).normal(size=(rows, 40)).astype("f4")
    fn = function_of("x", source, X=values)
    traced = transform(fn)
    for step in (1, -1):
        for order in "CF":
            x = values.copy(order)[::step, ::step]
            assert_same(traced(x), fn(x))


def test_the_gradient_passes_only_through_the_elements_that_a_mask_selects():
    def fn(x):
        return np.clip(np.log(x, out=2 * x, where=MASK), -1, 1, out=3 * x, where=x < 2).sum()

    assert_same(osw.value_and_grad(fn)(X)[1], np.array([[1 / 1.5, 0, 2], [3, 2, 3]]))


# NumPy 2.4 itself can crash on `where=` in a comparison with an integer that the dtype cannot hold.
GROWING = [3, 2**32 + 1, -(2**32), 3037000500, 2**32 - 1, 0, 12]


@pytest.mark.parametrize("dtype", ["i8", "u8", "i1", "u4", "f4"])
@pytest.mark.parametrize(
    "source",
    cases("""
    x < k * k | k * k <= x | x == k * k | x != -k * k | x > -k * k | x >= k**3 | x[0] < k * k - 1
    np.less(x, k * k, out=x > 0) | np.equal(k * k % 9, x, out=x > 0, where=x > 1)
    x * 1.0 + k * k | np.full_like(x, k * k, float) | x < k * k % 5 | k * k
    np.less(x, k * k, dtype=bool) | x / (k * k + 1)
    """),
)
def test_a_number_may_outgrow_every_dtype_without_a_new_trace(source, dtype):
    top = np.iinfo(dtype).max if dtype != "f4" else 2.0**64
    x = np.array([0, 1, 9, top - 1, top], dtype)
    assert assert_as_plain(function_of("x, k", source), *[(x, k) for k in GROWING]) == 1


@pytest.mark.parametrize("source", cases("x * np.abs(k * k) | x < np.sign(k * k) | x * k**-1"))
def test_a_number_whose_size_decides_a_dtype(source):
    assert_as_plain(function_of("x, k", source), *[(X, k) for k in GROWING[:5]])


FORMATS = [
    getattr(sparse, f"{name}_{kind}")
    for name in ("csr", "csc", "coo", "bsr", "dia", "lil", "dok")
    for kind in ("array", "matrix")
]
A, B = np.array([[1.0, 2], [0, 3]]), np.array([[0.0, 5], [7, 0]])
IN_PLACE = """
a *= b | a *= 2 | a /= 4 | a += b | a -= b | a @= b | a *= x | a += x | a *= x.sum() | a *= k
a *= np.float64(2) | a /= x[1, 0] | c = a; c *= 2; a = a + b | c = a.tocsr(); c *= 2 | a *= x[0]
c = a.copy(); d = c; c += b; a = d | a *= 2; a *= b; a *= 3 | a @= x | a *= x[:1, :1]
"""


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.filterwarnings("ignore::scipy.sparse.SparseEfficiencyWarning")
@pytest.mark.filterwarnings("ignore:the matrix subclass:PendingDeprecationWarning")
def test_an_in_place_operator_changes_a_sparse_array_only_where_scipy_does(kind, subtests):
    for source in cases(IN_PLACE):
        with subtests.test(source):
            fn, given = (
                function_of("a, b, x, k", f"{source}; a"),
                (kind(A.astype("f4")), kind(B), B, 3),
            )
            try:
                fn(kind(A), *given[1:])
            except ValueError:
                continue  # A matrix multiplies by `*`, and these shapes do not fit.
            with osw.config(prefer="numpy"):
                assert_as_plain(fn, given, transform=osw.compile)


@pytest.mark.parametrize("kind", FORMATS)
def test_scaling_a_sparse_argument_is_left_to_scipy(kind):
    def scaled(a, x):
        a *= 2
        return np.exp(x) * 2

    stored = (a := kind(A)).T
    with osw.config(prefer="llvm"), osw.record() as calls:
        osw.compile(scaled)(a, X)
    (plain := kind(A)), (wanted := plain.T), scaled(plain, X)
    assert_same((a, stored), (plain, wanted))
    assert [each.backend for each in calls] == ["llvm"]
    with pytest.raises(osw.OpswitchError, match="changes a sparse array from outside"):
        one_graph(scaled)(a, X)


@pytest.mark.parametrize("source", cases("a * k | k * a | a / k | a * np.float32(k)"))
@pytest.mark.parametrize("k", [np.inf, np.nan, 0, 0.0])
def test_a_sparse_array_is_scaled_as_scipy_does_it_or_not_at_all(source, k):
    fn, a = function_of("a, k", source), sparse.csr_array(A)
    for compiled in (osw.compile(fn), one_graph(fn)):
        with osw.config(prefer="numpy"):
            compiled(a, type(k)(2))
            if k == 0 and "/" in source:
                with pytest.raises(ZeroDivisionError):
                    compiled(a, k)
            elif np.isfinite(1 / k if "/" in source else k) or not compiled.plan(a, 2.0).steps:
                assert_same(compiled(a, k), fn(a, k))
            else:
                with pytest.raises(osw.OpswitchError, match="only SciPy can"):
                    compiled(a, k)
