"""The NumPy functions that can be saved, at values where a formula or an engine goes wrong.

The tests run a sample. `python -m tests.formats.onnx.writer.sweep [WORD]` runs all the cases,
or those with the word in their name, and prints the ones that fail.
"""

import itertools
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator
from scipy import special

import opswitch as osw
from opswitch import ops
from tests.formats.onnx.models import as_tuple, on_onnx_runtime
from tests.support import one_graph

DTYPES = [
    np.dtype(each)
    for each in ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"]
]
_ORDINARY = [0, 1, 2, 3, 5, 7, 8, 12, 27, 100, 125]


def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        near = [high, high - 1, high // 2 + 1, high // 4 * 3, high // 256 + 2]
        values = [*_ORDINARY, *near, low, low + 1, *(-x for x in (1, 2, 7, *near))]
        return np.array(sorted({x for x in values if low <= x}), dtype)
    limits = np.finfo(dtype)
    sizes = [*_ORDINARY, 1e-10, 1e-3, 0.1, 0.3, 0.4999, 0.5, 0.999, 1.5, 2.5, 4, 6, 9, 20, 26, 37]
    sizes += [88.5, 710, 1000, 2.0**29, 1e15, limits.tiny, limits.max, limits.max / 3, np.inf]
    with np.errstate(over="ignore"):
        return np.array([*sizes, *(-float(x) for x in sizes), np.nan], dtype)


def pairs(first, second):
    return [each.ravel() for each in np.meshgrid(awkward(first), awkward(second))]


def table(dtype, rows=12, seed=0):
    """Of six columns. Most rows have few awkward values, so that those do not hide the rest."""
    rng = np.random.default_rng(seed)
    values = rng.choice(awkward(dtype), (rows, 6))
    if dtype.kind != "f":
        return values
    plain = rng.integers(-8, 9, values.shape).astype(dtype) / 4
    rare = rng.choice(np.array([np.nan, np.inf, -np.inf], dtype), values.shape)
    return np.where(rng.random(values.shape) < 0.1, rare, plain)


def _named(names):
    owners = {name: special if name.startswith("special.") else np for name in names.split()}
    return {name: getattr(owner, name.rpartition(".")[2]) for name, owner in owners.items()}


UNARY = _named(
    """negative positive absolute fabs sign conjugate floor ceil rint trunc sqrt cbrt square exp
    exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh
    arctanh deg2rad rad2deg isnan isinf isfinite signbit logical_not invert modf sinc round
    nan_to_num special.erf special.erfc special.ndtr special.expit special.logit special.log_expit
    special.entr special.exp10 special.exp2 special.cbrt special.log1p special.expm1"""
) | {
    "x ** 3": lambda x: x**3,
    "x ** 41": lambda x: x**41,
    "2 ** x": lambda x: 2 ** np.abs(x // 2),
    "1 / x": lambda x: 1 / x,
    "by numbers": lambda x: (x // 7, x % 7, np.fmod(x, 7), x // 0, x % 0),
    "by negative numbers": lambda x: (x // -7, x % -7, x // -1, x % -1, np.fmod(x, -1)),
    "shifts": lambda x: tuple(
        f(x, n) for f in (np.left_shift, np.right_shift) for n in (0, 7, 63, 70)
    ),
    "far numbers": lambda x: (x < 300, x > -1, x == 2**63, x > -(2**70), x != 2**40),
    "clip": lambda x: (np.clip(x, 1, 100), np.clip(x, 5, 2), np.clip(x, np.nan, 2)),
    "with NaN": lambda x: (np.maximum(x, np.nan), np.minimum(3, x), np.fmax(x, np.nan)),
    "round to digits": lambda x: (np.round(x, 1), np.round(x // 4, -1)),
    "replaced": lambda x: np.nan_to_num(x, nan=np.inf, posinf=-np.inf, neginf=3),
    "casts": lambda x: (x.astype(bool), x.astype("f4"), x.astype("f2").astype("f4")),
    "chain": lambda x: ((x + x) * x - x) / 2,
    "sigmoid": lambda x: ops.activation(x, act_type="sigmoid"),
    "log of tails": lambda x: (np.log(special.ndtr(x / 8 - 6)), np.log(special.expit(x / 8 - 20))),
}
BINARY = _named(
    """add subtract multiply divide floor_divide remainder fmod divmod float_power maximum minimum
    fmax fmin hypot arctan2 copysign heaviside logaddexp logaddexp2 less less_equal greater
    greater_equal equal not_equal logical_and logical_or logical_xor bitwise_and bitwise_or
    bitwise_xor isclose special.xlogy special.xlog1py"""
) | {
    "power": lambda a, b: a ** (np.maximum(b, 0) if np.result_type(a, b).kind == "i" else b),
    "where": lambda a, b: (np.where(a > 1, b, a), np.where(b, a, 1), np.where(b, 1, a)),
    "clip between": lambda a, b: (np.clip(a, b, 100), np.clip(a, b[-1], b[3 % b.shape[0]])),
    "isclose with NaN": partial(np.isclose, rtol=0.1, equal_nan=True),
}


def _on_each_axis(function, **options):
    return lambda x: tuple(function(x, axis=axis, **options) for axis in (0, -1, None))


def _at(ufunc):
    def combined(x):
        result = x.copy()
        ufunc.at(result, (slice(None), [0, 0, -1, 2, 2, 2]), x[::-1])
        return result

    return combined


def _shifted(x):
    x = x.copy()
    x[:-1] += x[1:]
    x[2::2, 1] = x[2::2, 0]
    return x


def _softmax(x):
    e = np.exp(x - x.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True)


_ENDS = None, -9, -2, -1, 0, 1, 9
_ALONG_AXES = """sum prod mean var std max min ptp any all argmax argmin cumsum sort median average
    nanmax nanmin nansum nanmean count_nonzero linalg.norm"""
#: Of a `table`, with any number of rows.
OF_TABLES = {
    name: _on_each_axis(np.linalg.norm if "." in name else getattr(np, name))
    for name in _ALONG_AXES.split()
} | {
    **{f"{f.__name__}.at": _at(f) for f in (np.add, np.multiply, np.maximum, np.minimum)},
    **{
        f"{f.__name__} scans": lambda x, f=f: (f.accumulate(x, 1), f.reduce(x, 1, keepdims=True))
        for f in (
            np.add,
            np.subtract,
            np.fmax,
            np.hypot,
            np.logaddexp,
            np.logical_xor,
            np.bitwise_and,
        )
    },
    "pad": lambda x: np.pad(x, ((2, 3), (0, 7)), constant_values=1),
    "argsort": _on_each_axis(np.argsort, stable=True),
    "kept axes": lambda x: tuple(f(x, 1, keepdims=True) for f in (np.median, np.argmax, np.nanmax)),
    "with a start": lambda x: (x.max(0, initial=1), x.min(0, initial=1), x.sum(0, initial=1)),
    "in its own dtype": lambda x: (x.sum(0, x.dtype), x.prod(0, x.dtype), x.cumsum(0, x.dtype)),
    "cumprod": lambda x: np.cumprod(x, 1),
    "weighted": lambda x: (
        np.average(x, 1, np.uint8([200, 100, 3, 0, 1, 9])),
        np.average(x, 1, x == x),
    ),
    "trapezoid": lambda x: (np.trapezoid(x, axis=0), np.trapezoid(x, np.arange(6) ** 2)),
    "products": lambda x: (x @ x.T, x.T @ x, np.vecdot(x, x), np.linalg.multi_dot([x.T, x, x.T])),
    "einsum": lambda x: (
        np.einsum("ij->j", x),
        np.einsum("ij,kj", x, x),
        np.einsum("...j->...", x),
    ),
    "cross": lambda x: np.cross(x[:, :3], x[:, 3:]),
    "kron": lambda x: np.kron(x, np.uint8([[1, 200]])),
    "polyval": lambda x: (np.polyval([2, 0, 1], x), np.polyval(np.float32([0.5, 1]), x)),
    "diff": lambda x: (np.diff(x + 0, axis=0), np.diff(x + 0, 2, 0)),
    "allclose": lambda x: np.allclose(x, x[::-1]),
    "joined": lambda x: (np.block([[x, x], [x, x]]), np.stack([x, x], 1), np.append(x, x[1:])),
    "repeated": lambda x: (np.tile(x, (2, 1, 2)), np.repeat(x, 2, 0), np.repeat(x, 2)),
    "moved": lambda x: (
        np.tril(x),
        np.triu(x, 1),
        np.flipud(x),
        np.roll(x, 1, 1),
        np.take(x, [-1], 1),
    ),
    "forward slices": lambda x: tuple(x[a:b:2] for a in _ENDS for b in _ENDS),
    "backward slices": lambda x: tuple(x[a:b:-1] for a in _ENDS for b in _ENDS),
    "slices by the length": lambda x: (x[: x.shape[0] // 2], x[x.shape[0] // 2 :: -2], x[1:][1:]),
    "lengths of slices": lambda x: (x[1:].reshape(-1), np.ones_like(x[:2]), x[2:].mean(0)),
    "writes": _shifted,
    "rolled rows": lambda x: np.roll(x, 2, 0),
    "softmax": _softmax,
    "max pooling": lambda x: (
        ops.pooling(x[:, None], kernel=3, stride=2, pad=1, pool_type="max"),
        ops.pooling(x[:, None], global_pool=True, pool_type="max"),
    ),
}
#: These need every length to be fixed.
OF_FIXED_TABLES = {
    "trace": lambda x: (np.trace(x), np.trace(x, 1)),
    "long scans": lambda x: (np.cumprod(x), np.fmin.accumulate(x.ravel()), np.fmax.reduce(x, None)),
    "other moves": lambda x: (np.diag(x), np.rot90(x), np.resize(x, 80), np.delete(x, 1, 0)),
    "pad by its elements": lambda x: tuple(
        np.pad(x, ((2, 3), (0, 7)), mode) for mode in ("edge", "reflect", "symmetric", "wrap")
    ),
    "ravelled": lambda x: (x.T.ravel(), x.ravel("F"), np.roll(x, 2)),
}


def on_reference(path, *inputs):
    evaluator = ReferenceEvaluator(onnx.load(path))
    return evaluator.run(None, dict(zip(evaluator.input_names, inputs, strict=True)))


def with_notes(path, *inputs):
    return as_tuple(osw.load_onnx(path)(*inputs))


def without_notes(path, *inputs):
    model = onnx.load(path)
    del model.metadata_props[:]
    return as_tuple(osw.load_onnx(model)(*inputs))


ENGINES = on_reference, without_notes, with_notes, on_onnx_runtime


def quietly(function, *inputs):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return function(*inputs)


def answer(function, *inputs):
    """NumPy's, or None if it refuses these inputs."""
    try:
        return [*map(np.asarray, as_tuple(quietly(function, *inputs)))]
    except (TypeError, ValueError, OverflowError, ZeroDivisionError):
        return None


def assert_same(found, expected, slack=0):
    """Floats to rounding, however small they are. `slack` is for sums whose terms cancel."""
    for ours, wanted in zip(map(np.asarray, found), expected, strict=True):
        assert (ours.dtype, ours.shape) == (wanted.dtype, wanted.shape)
        if wanted.dtype.kind != "f":
            np.testing.assert_array_equal(ours, wanted)
            continue
        limits = np.finfo(wanted.dtype)
        rtol = {2: 4e-3, 4: 4e-6, 8: 1e-12}[wanted.itemsize]
        atol = float(limits.tiny) + slack * rtol
        quietly(partial(np.testing.assert_allclose, rtol=rtol, atol=atol), ours, wanted)


# Terms near 2**63 cancel, so the order of the sum shows in its last bits.
_SUMMED_IN_FLOATS = "mean", "nanmean", "average", "weighted", "trapezoid"


class Case(NamedTuple):
    """`kind` says which inputs the function gets. A "free" one is saved for any number of rows."""

    kind: str
    name: str
    function: Callable
    dtypes: tuple

    def __str__(self):
        return f"{self.kind}: {self.name} of {', '.join(map(str, self.dtypes))}"

    def calls(self):
        if self.kind == "unary":
            return [[awkward(*self.dtypes)]]
        if self.kind == "binary":
            return [pairs(*self.dtypes)]
        lengths = (12, 7, 1, 0) if self.kind == "free" else (12, 12)
        return [[table(*self.dtypes, rows, seed)] for seed, rows in enumerate(lengths)]

    def check(self, path, engines):
        """Gives how many calls NumPy answered. Each engine must then answer the same."""
        calls = [(x, found) for x in self.calls() if (found := answer(self.function, *x))]
        if not calls:
            return 0
        examples = calls[0][0]
        if self.kind == "free":
            examples = [osw.Spec(("rows", 6), *self.dtypes)]
        quietly(osw.save_onnx, one_graph(self.function), path, *examples)
        onnx.checker.check_model(path, full_check=True)
        slack = 0 if self.kind in ("unary", "binary") else 1
        if self.dtypes[0] == np.int64 and self.name in _SUMMED_IN_FLOATS:
            slack = 2.0**53
        for engine, (inputs, expected) in itertools.product(engines, calls):
            try:
                assert_same(quietly(engine, path, *inputs), expected, slack)
            except Exception as error:
                error.add_note(f"{engine.__name__}, at the shape {inputs[0].shape}")
                raise
        return len(calls)


_ALONE = [(each,) for each in DTYPES]
_MIXED = [tuple(map(np.dtype, each.split())) for each in ("i8 u8", "u1 i1", "i4 f4", "f2 f8")]
CASES = [
    Case(kind, name, function, dtypes)
    for kind, functions, choices in (
        ("unary", UNARY, _ALONE),
        ("binary", BINARY, [each * 2 for each in _ALONE] + _MIXED),
        ("free", OF_TABLES, _ALONE),
        ("fixed", OF_TABLES | OF_FIXED_TABLES, _ALONE),
    )
    for name, function in functions.items()
    for dtypes in choices
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for case in (each for each in CASES if " ".join(sys.argv[1:]) in str(each)):
            try:
                case.check(Path(folder, "case.onnx"), ENGINES)
            except Exception as error:
                print(case, *getattr(error, "__notes__", ()), " ".join(str(error).split())[:400])
