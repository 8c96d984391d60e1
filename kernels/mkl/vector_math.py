"""The unary operators on MKL's vector math (VML), in its high-accuracy mode."""

import math
from functools import partial

from opswitch.kernels.mkl.declarations import C
from opswitch.kernels.mkl.library import ffi, mkl
from opswitch.operators.unary import TABLE, Row
from opswitch.registry.records import BUILT_IN_PRIORITY, Prepared
from opswitch.storage.layout import Array
from opswitch.storage.spec import Spec

_MODE = C.VML_HA | C.VML_ERRMODE_IGNORE | C.VML_FTZDAZ_OFF
_PRECISIONS = {"f": ("s", "float[]"), "d": ("d", "double[]")}

NEVER = math.inf
K = 1 << 10

# The element count from which VML beats NumPy, for (float32, float64). A function that is not
# listed always declines; `python -m benchmarks.crossovers` prints these tables for a machine.
_WINS_FROM_TUNED: dict[str, tuple[float, float]] = {}
_WINS_FROM_GENERIC: dict[str, tuple[float, float]] = {}

# VML takes a scalar path, up to 25 times slower, on results that overflow or underflow and on
# arguments outside the domain. It is right there, so a sample that avoids the worst is enough.
_SAMPLE_SIZE = 64
_SAMPLED_FROM = 2 * K


def _not_float(data: Spec) -> str | None:
    return None if data.dtype.char in _PRECISIONS else f"takes float32 or float64, not {data.dtype}"


def _loses(row: Row, data: Spec) -> str | None:
    table = _WINS_FROM_TUNED if mkl().tuned else _WINS_FROM_GENERIC
    least = table.get(row.op.name, (NEVER, NEVER))[data.dtype.char == "d"]
    if least == NEVER:
        return f"NumPy is faster at every size than MKL's {mkl().code_path} code"
    if not data.is_contiguous(data.order):
        return "the input has gaps, and would have to be copied first"
    return f"NumPy is faster below {least} elements" if data.size < least else None


def _prepare(row: Row, data: Spec) -> Prepared:
    letter, element = _PRECISIONS[data.dtype.char]
    name = f"vm{letter}{row.vml}_64"
    function, from_buffer = getattr(mkl().lib, name), ffi.from_buffer
    order, count = data.order, data.size

    def run(array: Array, out: Array) -> None:
        values = array.transpose(order)
        flags = values.flags
        if not (flags.c_contiguous and flags.aligned):
            values = values.copy()
        source, target = from_buffer(element, values), from_buffer(element, out.transpose(order))
        function(count, source, target, _MODE)

    return Prepared(run, implementation=name, orders=[order], overwrites=0)


for _row in TABLE.values():
    if _row.vml:
        _row.op.fcompute(
            partial(_prepare, _row),
            name=f"mkl_{_row.op.name}",
            backend="mkl",
            priority=BUILT_IN_PRIORITY - 1,
            prepared=True,
            unless=_not_float,
            slower=partial(_loses, _row),
        )
