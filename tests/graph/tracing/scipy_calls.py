"""Tries each function that SciPy's docs mark as working under `jax.jit`.

Run it with SCIPY_ARRAY_API=1. It prints as JSON which are one graph, and which have a gradient.
"""

import inspect
import json
import re
import warnings

import numpy as np
from scipy import integrate, optimize, special, stats

import opswitch as osw
from tests.support import assert_close

# Any other function takes `x` for each positional parameter that it needs, and then `y` and `z`.
CALLS = {
    **dict.fromkeys(("alexandergovern", "bartlett", "levene"), "x, y, z"),
    **dict.fromkeys(("betainc", "betaincc", "hyp1f1"), "y, z, x"),
    **dict.fromkeys(("chdtr", "chdtrc", "gammainc", "gammaincc", "stdtr", "poch"), "y, x"),
    **dict.fromkeys(
        ("boxcox_llf", "yeojohnson_llf"), "0.5, x + np.arange(x.size).reshape(x.shape) / 9"
    ),
    **dict.fromkeys(("expn", "polygamma"), "np.arange(x.shape[-1]) % 3, x"),
    **dict.fromkeys(("rosen", "rosen_hess"), "x.ravel()[:7]"),
    # With ten bins a sample lies on an edge, where a finite difference is no derivative.
    **dict.fromkeys(("cumfreq", "relfreq"), "x, 7"),
    # SciPy's own float32 result has only three digits.
    "epps_singleton_2samp": "x.astype(float), y.astype(float)",
    "bws_test": "x, y, method=stats.PermutationMethod(99, rng=0)",
    "trim_mean": "x, 0.2",
    "zeta": "y + 1, x",
    "multigammaln": "x + 2, 3",
    "ttest_ind_from_stats": "x, y, 20, z, y, 30",
    "monte_carlo_test": "x.ravel(), np.random.default_rng(0).normal, np.mean, n_resamples=9",
    "permutation_test": "(x.ravel()[:3], y.ravel()[:3]), lambda a, b: a.sum() - b.sum()",
    "tmean": "x, (0.2, 0.8)",
    "entropy": "x, y, base=2",
    "cumulative_trapezoid": "x, y, initial=0",
}
# Each is also given to a function that has its parameter.
OPTIONS = ("axis=1", "axis=-1", "axis=None", "axis=(0, 1)", "keepdims=True", "nan_policy='omit'")


def documented():
    for module in (special, stats, integrate, optimize):
        for name in sorted(set(module.__all__)):
            if re.search("JAX +✅", getattr(module, name).__doc__ or ""):
                yield module.__name__.removeprefix("scipy."), name


def callers(module, name):
    """The plain call first."""
    function = inspect.unwrap(public := getattr(globals()[module], name))
    count, options = getattr(function, "nin", 0), []
    if not count:
        parameters = inspect.signature(public).parameters
        count = sum(x.default is x.empty for x in parameters.values())
        options = [each for each in OPTIONS if each.partition("=")[0] in parameters]
    arguments = CALLS.get(name, ", ".join("xyz"[:count]))
    for option in ["", *options]:
        yield eval(f"lambda x, y, z: arrays_of({module}.{name}({arguments}, {option}))")


def arrays_of(result):
    if isinstance(result, tuple):
        return [part for each in result for part in arrays_of(each)]
    for names in (("statistic", "pvalue"), ("mean_direction", "mean_resultant_length")):
        if hasattr(result, names[0]):
            return [getattr(result, each) for each in names]
    return [result]


def inputs():
    """Ordinary values, other lengths, float32, few samples, and ties with a NaN among them."""
    rng = np.random.default_rng(0)
    yield (usual := rng.uniform(0.1, 0.9, (3, 24, 9)))
    yield from (rng.uniform(0.1, 0.9, (3, rows, 9)) for rows in (27, 31))
    yield from (usual.astype("f4"), usual[:, :9], usual[:, :, 0])
    yield from (usual[:, :rows] for rows in (7, 4, 2, 1, 0))
    odd = np.round(usual, 1)
    odd[:, :, 1], odd[0, 3, 2] = 0.5, np.nan
    yield odd


def agrees(function, compiled):
    for arrays in inputs():
        try:
            expected = function(*arrays)
        except (ValueError, TypeError, IndexError, ZeroDivisionError):
            continue
        for found, wanted in zip(compiled(*arrays), expected, strict=True):
            found, wanted = np.asarray(found), np.asarray(wanted)
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), arrays.shape
            assert_close(found, wanted, 1e-4 if arrays.itemsize == 4 else 1e-9)


def has_gradient(function):
    def total(x, y, z):
        return np.sum(np.sin(function(x, y, z)[0]))

    x, y, z = next(inputs())
    step = 1e-6 * np.random.default_rng(1).standard_normal(x.shape)
    wanted = (total(x + step, y, z) - total(x - step, y, z)) / 2
    for gradient in (osw.value_and_grad(total), osw.compile(osw.value_and_grad(total))):
        try:
            found = (gradient(x, y, z)[1] * step).sum()
        except osw.OpswitchError:
            return False
        assert np.isclose(found, wanted, 1e-4, 1e-12), "another gradient"
    return True


def tried(module, name):
    first, *others = callers(module, name)
    with osw.config(prefer="llvm"):
        for function in (first, *others):
            agrees(function, osw.compile(function))
    if osw.compile(first).plan(*next(inputs())).breaks:
        return {"whole": False, "gradient": False}
    return {"whole": True, "gradient": has_gradient(first)}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps({name: tried(module, name) for module, name in documented()}))
