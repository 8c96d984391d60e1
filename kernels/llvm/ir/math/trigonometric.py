"""Trigonometric functions and their inverses."""

import math

from opswitch.kernels.llvm.ir.math import coefficients
from opswitch.kernels.llvm.ir.math.angles import reduce_angle
from opswitch.kernels.llvm.ir.math.vector import Floats, Integers


def sin(x: Floats) -> Floats:
    return _sine(*reduce_angle(abs(x))).flip_sign(x.sign)


def cos(x: Floats) -> Floats:
    quadrant, r = reduce_angle(abs(x))
    return _sine(quadrant + 1, r)


def tan(x: Floats) -> Floats:
    quadrant, r = reduce_angle(abs(x))
    # r / tan(r) has no pole nearby, so its polynomial is half as long as that of tan(r).
    ratio = r.squared().polynomial((1, *coefficients.COT[x.width]))
    odd = (quadrant & 1).compare("!=", 0)
    return (r.where(odd, -ratio) / ratio.where(odd, r)).flip_sign(x.sign)


def arcsin(x: Floats) -> Floats:
    steep, angle = _arcsin_reduced(abs(x))
    return angle.where(steep, angle.muladd(-2, math.pi / 2)).copysign(x)


def arccos(x: Floats) -> Floats:
    steep, angle = _arcsin_reduced(abs(x))
    angle = angle.copysign(x)
    return (math.pi / 2 - angle).where(steep, angle.muladd(2, x.like(0).where(x < 0, math.pi)))


def arctan(x: Floats) -> Floats:
    magnitude = abs(x)
    steep = magnitude > 1
    return _arctan_reduced(magnitude.where(steep, 1 / magnitude), steep).copysign(x)


def arctan2(y: Floats, x: Floats) -> Floats:
    rise, run = abs(y), abs(x)
    smaller, larger = rise.at_most(run), run.at_least(rise)
    # Two infinities lie on a diagonal, and two zeros on the x axis.
    slope = (smaller / larger).where(rise.equals(run), 1).where((rise + run).equals(0), 0)
    angle = _arctan_reduced(slope, rise > run)
    return angle.where(x.bits.compare("<", 0), math.pi - angle).copysign(y)


def _sine(quadrant: Integers, r: Floats) -> Floats:
    square = r.squared()
    sine = r.odd_polynomial(square, coefficients.SIN[r.width])
    cosine = square.polynomial((1, *coefficients.COS[r.width]))
    result = sine.where((quadrant & 1).compare("!=", 0), cosine)
    return result.flip_sign((quadrant << r.width - 2).as_floats().sign)


def _arcsin_reduced(x: Floats) -> tuple[Integers, Floats]:
    """Whether x is above 1/2, and then arccos(x) / 2, or else arcsin(x)."""
    steep = x > 0.5
    square = x.squared().where(steep, x.muladd(-0.5, 0.5))
    return steep, x.where(steep, square.sqrt()).odd_polynomial(square, coefficients.ARCSIN[x.width])


def _arctan_reduced(slope: Floats, steep: Integers) -> Floats:
    """The angle of a slope of at most 1, which is measured from the y axis where `steep` holds."""
    angle = slope.odd_polynomial(slope.squared(), coefficients.ARCTAN[slope.width])
    return angle.where(steep, math.pi / 2 - angle)
