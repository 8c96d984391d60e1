"""The namespace of traced arrays, and SciPy and scikit-learn with `SCIPY_ARRAY_API=1`."""

import json
from pathlib import Path

import numpy as np
import pytest
import scipy

import opswitch as osw
from tests.support import assert_close, normal, one_graph, run_python

ROOT = str(Path(__file__).parents[3])
with_lazy_arrays = pytest.mark.skipif(
    np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="older ones take few lazy arrays"
)

PRELUDE = """
import numpy as np, pytest
from scipy import integrate, optimize, special, stats
import opswitch as osw
from tests.graph.tracing import scipy_calls
from tests.support import assert_close

x, y = np.random.default_rng(0).uniform(0.1, 0.9, (2, 400, 300))
"""


def with_the_switch(source):
    return run_python(PRELUDE + source, SCIPY_ARRAY_API="1", PYTHONPATH=ROOT).stdout


def standard(x):
    xp = x.__array_namespace__()
    total = xp.zeros(x.shape[1], dtype=xp.result_type(x, xp.float32), device=x.device)
    total[1:] = xp.sum(xp.pow(x, 2), axis=0)[:-1]
    scaled = xp.astype(xp.asarray([1, 2, 3]), x.dtype) * xp.finfo(x.dtype).eps
    joined = xp.concat([total, scaled, xp.linalg.vector_norm(xp.permute_dims(x, (1, 0)), axis=0)])
    return xp.where(xp.isnan(joined), xp.pi, joined) + xp.std(x, correction=1)


def test_code_for_the_standard_is_one_graph_and_has_a_gradient():
    x = normal(40, 30, dtype="f8")
    assert_close(one_graph(standard)(x), standard(x), 1e-9)
    step, gradient = (
        1e-6 * normal(40, 30, dtype="f8"),
        osw.value_and_grad(lambda x: standard(x).sum()),
    )
    for run in (gradient, one_graph(gradient)):
        wanted = (standard(x + step).sum() - standard(x - step).sum()) / 2
        assert np.isclose((run(x)[1] * step).sum(), wanted, 1e-5)


def test_a_descending_sort_is_stable():
    def descending(x):
        xp = x.__array_namespace__(api_version="2022.12")
        return xp.sort(x, descending=True), xp.argsort(x, descending=True)

    found = one_graph(descending)(np.array([1.0, 3, 1, 3]))
    assert [each.tolist() for each in found] == [[3, 3, 1, 1], [1, 3, 0, 2]]


def test_an_unknown_version_is_refused():
    with pytest.raises(ValueError, match="1999"):
        one_graph(lambda x: x.__array_namespace__(api_version="1999.12").sum(x))(np.ones(2))


@with_lazy_arrays
def test_scipys_functions_are_one_graph_and_have_gradients():
    with_the_switch("""
for module, names in {
    "special": "betainc expn hyp1f1 multigammaln polygamma stdtr",
    "stats": "circmean entropy normaltest pearsonr tmean ttest_ind variation zscore",
    "integrate": "cumulative_trapezoid",
    "optimize": "rosen",
}.items():
    for name in names.split():
        function = next(scipy_calls.callers(module, name))
        arrays = next(scipy_calls.inputs())
        for found, wanted in zip(osw.compile(function, fullgraph=True)(*arrays), function(*arrays)):
            assert_close(np.asarray(found), np.asarray(wanted), 1e-9)
        assert scipy_calls.has_gradient(function), name
""")


@with_lazy_arrays
def test_they_run_as_generated_code_and_keep_their_results_and_their_rules():
    with_the_switch("""
def tested(x, y, **options):
    return stats.ttest_ind(stats.zscore(x), y, **options)

compiled = osw.compile(tested)
with osw.record() as calls:
    found, wanted = compiled(x, y), tested(x, y)
assert "llvm" in {each.backend for each in calls} and not compiled.plan(x, y).breaks
assert type(found) is type(wanted)
for name in ("statistic", "pvalue", "df"):
    assert_close(getattr(found, name), getattr(wanted, name), 1e-9)
assert_close(found.confidence_interval().low, wanted.confidence_interval().low, 1e-9)

def spread(x, policy):
    return stats.tvar(x, nan_policy=policy) + stats.trim_mean(x, 0.1, nan_policy=policy)

x[3, 2] = np.nan
for fullgraph in (False, True):
    assert_close(osw.compile(spread, fullgraph=fullgraph)(x, "propagate"), spread(x, "propagate"))
assert_close(osw.compile(spread)(x, "omit"), spread(x, "omit"))
with pytest.raises(ValueError, match="nan"):
    osw.compile(spread)(x, "raise")
with pytest.raises(ValueError, match="not met"):
    osw.compile(lambda x: special.multigammaln(x, 3))(y)

def iterated(y):
    while y.max() > 0.5:
        y = y * stats.gmean(y, axis=1)[:, None]
    return y

assert_close(osw.compile(iterated)(y), iterated(y), 1e-9)
""")


def test_what_needs_values_or_is_random_is_a_break():
    with_the_switch("""
square = x[:300]
is_marked = ("stats", "f_oneway") in scipy_calls.documented()  # It is from SciPy 1.18 on.
for function in (stats.rankdata, lambda x: stats.f_oneway(x, x * x).pvalue):
    assert_close((compiled := osw.compile(function))(square), function(square), 1e-9)
    assert bool(compiled.plan(square).breaks) == (function is stats.rankdata or not is_marked)
sampled = osw.compile(lambda x: x * integrate.qmc_quad(np.exp, [0], [1], n_points=4).integral)
assert sampled(x)[0, 0] != sampled(x)[0, 0]
""")


def test_scikit_learns_metrics_break_and_are_right():
    with_the_switch("""
import sklearn
from sklearn import metrics

for dispatches in (False, True):
    with sklearn.config_context(array_api_dispatch=dispatches):
        for metric in (
            metrics.mean_squared_error, metrics.mean_absolute_error, metrics.r2_score,
            metrics.pairwise.cosine_similarity, metrics.pairwise.rbf_kernel,
            lambda a, b: metrics.accuracy_score(a > 0.5, b > 0.5),
        ):
            def scored(x, y):
                return metric(np.tanh(x) * 2 + 0.1, y)

            compiled = osw.compile(scored)
            assert_close(np.asarray(compiled(x, y)), np.asarray(scored(x, y)), 1e-9)
            assert "cannot be traced" in compiled.plan(x, y).breaks[0].cause
""")


@pytest.mark.slow
@with_lazy_arrays
def test_every_function_that_works_under_jit():
    source = "import runpy; runpy.run_module(scipy_calls.__name__, run_name='__main__')"
    found = json.loads(with_the_switch(source))
    assert sum(each["whole"] for each in found.values()) >= 76
    assert sum(each["gradient"] for each in found.values()) >= 75
