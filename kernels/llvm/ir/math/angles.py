"""The reduction of an angle to a number of quarter turns and a remainder within about pi / 4."""

import math

from llvmlite import ir

from opswitch.kernels.llvm.ir.math import coefficients
from opswitch.kernels.llvm.ir.math.vector import Builder, Floats, Integers, Value

# A float64 comes within 2**-62 of a quarter turn. This many bits hold those zeros, the 53 digits
# after them, and the 60 that the multiplication leaves inexact.
_WINDOW = 192
_TABLE = "opswitch.inverse_turn"


def reduce_angle(x: Floats) -> tuple[Integers, Floats]:
    """The quadrant, in the two low bits, and the remainder of an angle that is not negative."""
    n, quadrant = x.round_product(2 / math.pi)
    remainder = x
    for part in coefficients.HALF_PI_PARTS[x.width]:
        remainder = n.fma(-part, remainder)
    huge = (x > 2.0 ** (x.info.nmant - 6)) & (x < math.inf)
    return _redo_lanes(huge, x, quadrant, remainder)


def _redo_lanes(
    mask: Integers, x: Floats, quadrant: Integers, remainder: Floats
) -> tuple[Integers, Floats]:
    """Reduce the lanes in `mask` again, in a scalar loop that keeps this rare path small."""
    builder = x.builder
    start = builder.block
    loop, done = (builder.append_basic_block(name) for name in ("huge_angle", "reduced_angle"))
    lanes = Integers(builder, builder.bitcast(mask.value, ir.IntType(x.value.type.count)))
    lanes = lanes.resize(64)
    builder.cbranch(lanes.compare("!=", 0).value, loop, done).set_weights([1, 1000])

    builder.position_at_end(loop)
    initial = (lanes.value, quadrant.value, remainder.value)
    carried = [builder.phi(value.type) for value in initial]
    pending = Integers(builder, carried[0])
    lane = builder.cttz(pending.value, ir.IntType(1)(1))
    angle = builder.fpext(builder.extract_element(x.value, lane), ir.DoubleType())
    lane_quadrant, lane_remainder = _payne_hanek(Floats(builder, angle))
    pending &= pending - 1
    updated = (
        pending.value,
        builder.insert_element(carried[1], lane_quadrant.resize(x.width).value, lane),
        builder.insert_element(carried[2], builder.fptrunc(lane_remainder.value, x.element), lane),
    )
    builder.cbranch(pending.compare("!=", 0).value, loop, done)

    builder.position_at_end(done)
    merged = [builder.phi(value.type) for value in initial]
    for phis in (carried, merged):
        for phi, before, after in zip(phis, initial, updated, strict=True):
            phi.add_incoming(before, start)
            phi.add_incoming(after, loop)
    return Integers(builder, merged[1]), Floats(builder, merged[2])


def _payne_hanek(x: Floats) -> tuple[Integers, Floats]:
    """Reduce one float64 of at least 1, by a fixed-point multiplication with 1 / (2 pi).

    The leading bits of that constant give only whole turns, so the exponent picks a window of it.
    """
    builder, bits = x.builder, x.bits
    mantissa = bits & (1 << 52) - 1 | 1 << 52
    # x is mantissa * 2**(field - 1075). The window starts at a byte, and a shift does the rest.
    position = bits.like(coefficients.INVERSE_TURN_BITS - _WINDOW + 1075 + 7) - (bits >> 52)
    window = Integers(builder, _load_window(builder, (position >> 3).value))
    turns = (mantissa << (~position & 7)).resize(_WINDOW) * window

    # Each piece is signed and rounded to nearest, so that adding the pieces cancels nothing.
    quadrant = (turns >> _WINDOW - 2) + (turns >> _WINDOW - 3 & 1)
    first = (turns >> _WINDOW - 66).resize(64) & -(1 << 11)
    second = (turns >> _WINDOW - 119).resize(64)
    high = _to_float(first) * 2.0**-64 + _to_float(second >> 63) * 2.0**-53
    low = _to_float(second) * 2.0**-117
    leading, trailing, _ = coefficients.HALF_PI_PARTS[64]
    return quadrant, high.muladd(leading, high.muladd(trailing, low * leading))


def _load_window(builder: Builder, byte: Value) -> Value:
    if _TABLE not in builder.module.globals:
        size = (coefficients.INVERSE_TURN_BITS + _WINDOW) // 8
        content = bytearray(coefficients.INVERSE_TURN.to_bytes(size, "little"))
        table = ir.GlobalVariable(builder.module, ir.ArrayType(ir.IntType(8), size), _TABLE)
        table.initializer = table.value_type(content)
        table.global_constant, table.linkage = True, "private"
    address = builder.gep(builder.module.globals[_TABLE], [byte.type(0), byte])
    return builder.load(builder.bitcast(address, ir.IntType(_WINDOW).as_pointer()), align=1)


def _to_float(signed: Integers) -> Floats:
    return Floats(signed.builder, signed.builder.sitofp(signed.value, ir.DoubleType()))
