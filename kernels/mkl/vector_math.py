"""The unary operators on MKL's vector math (VML), in its high-accuracy mode."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from opswitch.dispatch.operator import definition_of
from opswitch.kernels.mkl.declarations import C
from opswitch.kernels.mkl.functions import VML, Baseline, Vml
from opswitch.kernels.mkl.library import GENERIC, ffi, mkl
from opswitch.operators.arrays.unary import TABLE
from opswitch.registry import table
from opswitch.registry.costs import PER_ELEMENT, Cost, Work
from opswitch.registry.modes import FCOMPUTE
from opswitch.registry.records import BUILT_IN_PRIORITY, Kernel, Prepared
from opswitch.runtime.errors import Unsupported
from opswitch.storage import Array, Spec

_MODE = int(C.VML_HA | C.VML_ERRMODE_IGNORE | C.VML_FTZDAZ_OFF)
_PRECISIONS = {"f": ("s", "float[]"), "d": ("d", "double[]")}

# Even the `_64` functions print an error, and write nothing, for a length of 2**31.
LONGEST_CALL = 1 << 30

NEVER = math.inf
K = 1 << 10

# The element count from which VML beats the reference body, for (float32, float64).
# The generic column is from `python -m benchmarks.crossovers` on an AMD Zen 5, with a margin. The
# other two are cautious estimates: only exp, log, erf and square were timed on Intel (a Skylake
# Xeon), and the rest follow from where NumPy has vector code of its own.
# Nothing starts below 8K: there, handing on special values would cost several times NumPy's time.
_CODE_PATHS = (GENERIC, "AVX2", "AVX-512")
_WINS_FROM: dict[Baseline, tuple[tuple[float, float], ...]] = {
    Baseline.SCALAR: ((8 * K, 8 * K),       (8 * K, 8 * K),      (8 * K, 8 * K)),
    Baseline.GAMMA:  ((32 * K, NEVER),      (32 * K, NEVER),     (32 * K, NEVER)),
    Baseline.TRIG:   ((NEVER, 8 * K),       (NEVER, 8 * K),      (NEVER, 8 * K)),
    Baseline.SVML:   ((NEVER, NEVER),       (16 * K, 16 * K),    (NEVER, NEVER)),
    Baseline.SIMD:   ((NEVER, NEVER),       (64 * K, 64 * K),    (64 * K, 256 * K)),
    Baseline.MEMORY: ((2048 * K, 512 * K),  (512 * K, 512 * K),  (512 * K, 512 * K)),
    Baseline.BEST:   ((NEVER, NEVER),       (NEVER, NEVER),      (NEVER, NEVER)),
}  # fmt: skip

# VML takes a scalar path, up to 25 times slower, on extreme arguments and results and outside the
# domain. It is right there, so a sample that avoids the worst is enough.
_SAMPLE_SIZE = 64
_SAMPLED_FROM = 2 * K
_TOLERATED_IN_SAMPLE = 1
# No function here has a zero this far out, so a zero result there has underflowed.
_UNDERFLOWS_FROM = 30

# SciPy's answers for -inf and for subnormals are not C's, so here every element is looked at.
_DIFFERS_ON_EXTREMES = {"LGamma"}


def _not_float(data: Spec) -> str | None:
    return None if data.dtype.char in _PRECISIONS else f"takes float32 or float64, not {data.dtype}"


def loses(vml: Vml, data: Spec) -> str | None:
    code_path = mkl().code_path
    least = _WINS_FROM[vml.baseline][_CODE_PATHS.index(code_path)][data.dtype.char == "d"]
    if least == NEVER:
        return f"NumPy is faster at every size than MKL's {code_path} code"
    if not data.is_contiguous(data.order):
        return "the input has gaps, and would have to be copied first"
    return f"NumPy is faster below {least} elements" if data.size < least else None


def _slow_values_check(
    compute: Callable[[Array, Array], None], vml: Vml, data: Spec
) -> Callable[[Array], None]:
    """Tries the function on a sample, so that no function has to say where it overflows."""
    limits = np.finfo(data.dtype)
    tiny, huge = limits.smallest_normal, limits.max
    least, most = np.sqrt(tiny), np.sqrt(huge)
    # An odd step does not stay in one column of a matrix whose width is a power of two.
    step = data.size // _SAMPLE_SIZE | 1

    def check(values: Array) -> None:
        x = values.reshape(-1)[::step].copy()
        y = np.empty_like(x)
        compute(x, y)
        x, y = np.abs(x), np.abs(y)
        plain_argument = (x < most) & ((x > least) | (x == 0))
        plain_result = (y <= huge) & ((y >= tiny) | (x < _UNDERFLOWS_FROM))
        if vml.baseline is Baseline.SCALAR:
            # Outside its domain SciPy's erfinv takes microseconds per element, far more than VML.
            plain_result |= np.isnan(y)
        if len(x) - np.count_nonzero(plain_argument & plain_result) > _TOLERATED_IN_SAMPLE:
            raise Unsupported("it is slow on special values, and 'data' holds many")

    return check


def _refuse_extremes(values: Array) -> None:
    tiny = np.abs(values) < np.finfo(values.dtype).smallest_normal
    if values[tiny].any() or (values == -np.inf).any():
        raise Unsupported("'data' holds -inf or subnormal values")


def _prepare(vml: Vml, data: Spec) -> Prepared:
    letter, element = _PRECISIONS[data.dtype.char]
    name = f"vm{letter}{vml.name}_64"
    call, function = mkl().call, getattr(mkl().lib, name)
    from_buffer, order = ffi.from_buffer, data.order

    def compute(values: Array, out: Array) -> None:
        if values.size > LONGEST_CALL:
            values, out = values.reshape(-1), out.reshape(-1)
            for start in range(0, values.size, LONGEST_CALL):
                compute(values[start : start + LONGEST_CALL], out[start : start + LONGEST_CALL])
            return
        call(function, values.size, from_buffer(element, values), from_buffer(element, out), _MODE)

    checks = [_slow_values_check(compute, vml, data)] if data.size >= _SAMPLED_FROM else []
    if vml.name in _DIFFERS_ON_EXTREMES:
        checks.append(_refuse_extremes)

    def run(array: Array, out: Array) -> None:
        values = array.transpose(order)
        flags = values.flags
        if not (flags.c_contiguous and flags.aligned):
            values = values.copy()
        for check in checks:
            check(values)
        compute(values, out.transpose(order))

    return Prepared(run, implementation=name, orders=[order], overwrites=0)


def _cost(work: Work) -> Cost:
    return Cost(PER_ELEMENT * work.elements, in_python=True)


for _name, _vml in VML.items():
    _kernel = Kernel(
        f"mkl_{_name}", partial(_prepare, _vml), FCOMPUTE, "mkl", BUILT_IN_PRIORITY - 1,
        prepared=True, unless=_not_float, slower=partial(loses, _vml), cost=_cost,
    )  # fmt: skip
    table.add_kernel(definition_of(TABLE[_name].op), _kernel)
