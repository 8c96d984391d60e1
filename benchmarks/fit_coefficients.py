"""Fit the polynomials of the llvm backend's math, and write them to its `coefficients.py`.

    python -m benchmarks.fit_coefficients           # rewrite the file
    python -m benchmarks.fit_coefficients --check   # fail if the file differs

It needs mpmath, whose arithmetic gives the same digits on every machine.
"""

import argparse
import itertools
import sys
import textwrap
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from mpmath import mp

Real: TypeAlias = Any

OUTPUT = Path(__file__).parents[1] / "kernels/llvm/ir/math/coefficients.py"
PRECISION = {32: 24, 64: 53}
GRID_POINTS = 300
# Rounding a later coefficient moves the polynomial too little to be worth another fit.
REFITTED_TERMS = 4

ERF_LIMIT = {32: 4.0, 64: 6.0}
TAIL_CENTER = 3.0
INVERSE_TURN_BITS = 1168


class Sample(NamedTuple):
    """At `point`, the polynomial should be `target`. Its error there counts `weight` times."""

    point: Real
    target: Real
    weight: Real


class Fit(NamedTuple):
    """A polynomial P. `sample` maps an argument from `low` to `high` to what P must do there."""

    name: str
    formula: str
    terms: int
    low: Real
    high: Real
    sample: Callable[[Real], Sample]


def fits(width: int) -> Iterator[Fit]:
    """Each weight turns the polynomial's error into the relative error of the function."""

    def terms(single: int, double: int) -> int:
        return single if width == 32 else double

    def odd(function: Callable[[Real], Real]) -> Callable[[Real], Sample]:
        return lambda x: Sample(x**2, (function(x) - x) / x**3, x**3 / function(x))

    def even(function: Callable[[Real], Real]) -> Callable[[Real], Sample]:
        return lambda x: Sample(x**2, (function(x) - 1) / x**2, x**2 / function(x))

    def exp(x: Real) -> Sample:
        return Sample(x, (mp.expm1(x) - x) / x**2, x**2 / mp.expm1(x))

    def exp2(x: Real) -> Sample:
        return Sample(x, (2**x - 1) / x, x / 2**x)

    def log(s: Real) -> Sample:
        return Sample(s**2, 2 * (mp.atanh(s) - s) / s**3, s**2 / 2)

    def precise_log(t: Real) -> Sample:
        return Sample(t**2, (2 * mp.atanh(t / 2) - t - t**3 / 12) / t**5, t**4)

    def erf(x: Real) -> Sample:
        return Sample(x, mp.log(mp.erfc(x)) / x + 1, x * mp.erfc(x) / mp.erf(x))

    def tail(name: str, count: int, rate: float) -> Fit:
        def sample(t: Real) -> Sample:
            x = TAIL_CENTER * (1 + t) / (1 - t)
            divisor = mp.exp(-rate * x**2) / mp.erfc(x * mp.sqrt(rate))
            return Sample(t, (divisor - 1) / x, x / divisor)

        formula = f"erfc(x sqrt({rate})) = exp(-{rate} x**2) / (1 + x P((x - c) / (x + c)))"
        end = mp.sqrt(terms(104, 746) / rate)
        return Fit(name, formula, count, -1, (end - TAIL_CENTER) / (end + TAIL_CENTER), sample)

    # A reduction picks its integer from a rounded product, so a remainder can overshoot.
    half_ln2, eighth_turn = mp.ln2 / 2 * 1.001, mp.pi / 4 * 1.02
    largest_s = (mp.sqrt(2) - 1) / (mp.sqrt(2) + 1)

    yield Fit("EXP", "exp(x) = 1 + x + x**2 P(x)", terms(5, 11), -half_ln2, half_ln2, exp)
    yield Fit("EXP2", "2**x = 1 + x P(x)", terms(6, 11), -0.5, 0.5, exp2)
    yield Fit("SINH", "sinh(x) = x + x**3 P(x**2)", terms(3, 7), 0, 1, odd(mp.sinh))
    yield Fit("LOG", "2 artanh(s) = 2s + s**3 P(s**2)", terms(3, 7), 0, largest_s, log)
    formula = "2 artanh(t / 2) = t + t**3 / 12 + t**5 P(t**2)"
    yield Fit("PRECISE_LOG", formula, terms(3, 7), 0, 2 * largest_s, precise_log)
    yield Fit("SIN", "sin(x) = x + x**3 P(x**2)", terms(3, 6), 0, eighth_turn, odd(mp.sin))
    yield Fit("COS", "cos(x) = 1 + x**2 P(x**2)", terms(4, 7), 0, eighth_turn, even(mp.cos))
    formula = "x cot(x) = 1 + x**2 P(x**2)"
    yield Fit("COT", formula, terms(4, 9), 0, eighth_turn, even(lambda x: x * mp.cot(x)))
    yield Fit("ARCSIN", "arcsin(x) = x + x**3 P(x**2)", terms(5, 12), 0, 0.5, odd(mp.asin))
    yield Fit("ARCTAN", "arctan(x) = x + x**3 P(x**2)", terms(8, 19), 0, 1, odd(mp.atan))
    yield Fit("ERF", "log(erfc(x)) = x P(x) - x", terms(8, 24), 0, ERF_LIMIT[width], erf)
    yield tail("ERFC", terms(10, 26), 1)
    yield tail("NDTR", terms(10, 26), 0.5)


def rounded(number: Real, bits: int) -> Real:
    with mp.workprec(bits):
        return +number


def errors(samples: Sequence[Sample], polynomial: Sequence[Real]) -> list[Real]:
    descending = list(polynomial[::-1])
    return [(s.target - mp.polyval(descending, s.point)) * abs(s.weight) for s in samples]


def remez(samples: Sequence[Sample], terms: int) -> list[Real]:
    """The polynomial whose largest weighted error on the samples is smallest."""
    reference = [(2 * i + 1) * len(samples) // (2 * terms + 2) for i in range(terms + 1)]
    for _ in range(100):
        chosen = [samples[i] for i in reference]
        rows = [
            [*(s.point**power for power in range(terms)), (-1) ** i / abs(s.weight)]
            for i, s in enumerate(chosen)
        ]
        *polynomial, level = mp.lu_solve(rows, [s.target for s in chosen])
        error = errors(samples, polynomial)
        size = [abs(e) for e in error]
        if max(size) < abs(level) * 1.001:
            return polynomial
        # The next reference is the peak of each run of one sign, among errors that reach the level.
        large = [i for i in range(len(samples)) if size[i] > abs(level) * (1 - 1e-12)]
        runs = itertools.groupby(large, key=[e > 0 for e in error].__getitem__)
        reference = [max(run, key=size.__getitem__) for _, run in runs]
        while len(reference) > terms + 1:
            reference.pop(0 if size[reference[0]] < size[reference[-1]] else -1)
    raise ArithmeticError("The Remez exchange did not converge.")


def solve(fit: Fit, width: int) -> list[Real]:
    """Round the leading coefficients one at a time, and let the others make up for each."""
    nodes = (mp.cospi(mp.mpf(2 * i + 1) / (2 * GRID_POINTS)) for i in range(GRID_POINTS))
    samples = [fit.sample(fit.low + (fit.high - fit.low) * (1 - node) / 2) for node in nodes]
    polynomial: list[Real] = []
    rest = samples
    for _ in range(min(REFITTED_TERMS, fit.terms - 1)):
        term = rounded(remez(rest, fit.terms - len(polynomial))[0], PRECISION[width])
        polynomial.append(term)
        rest = [Sample(s.point, (s.target - term) / s.point, s.weight * s.point) for s in rest]
    polynomial += [rounded(c, PRECISION[width]) for c in remez(rest, fit.terms - len(polynomial))]
    worst = max(map(abs, errors(samples, polynomial))) * 2 ** PRECISION[width]
    print(f"{fit.name} in float{width}: {fit.terms} terms, within {float(worst):.3f} ulp")
    return polynomial


def split(number: Real, count: int) -> dict[int, list[Real]]:
    """For each width, `count` floats that add up to nearly `number`."""
    rows: dict[int, list[Real]] = {width: [] for width in PRECISION}
    for width, parts in rows.items():
        for _ in range(count):
            parts.append(rounded(number - sum(parts), PRECISION[width]))
    return rows


def split_short(number: Real) -> dict[int, list[Real]]:
    """Two positive parts of a number below 1. The first leaves room for a factor of 11 bits."""
    rows = {}
    for width, bits in PRECISION.items():
        high = mp.floor(number * 2 ** (bits - 11)) / 2 ** (bits - 11)
        rows[width] = [high, rounded(number - high, bits)]
    return rows


def table(name: str, comment: str, rows: dict[int, list[Real]]) -> str:
    lines = [f"# {comment}", f"{name}: Table = {{"]
    for width, numbers in rows.items():
        text = ", ".join(str(np.dtype(f"float{width}").type(float(n))) for n in numbers)
        lines += textwrap.wrap(
            f"{width}: ({text}),", 100, initial_indent=" " * 4, subsequent_indent=" " * 9
        )
    return "\n".join([*lines, "}"])


def constants() -> Iterator[str]:
    comment = "in positive parts. The first is short, so its product with an exponent is exact."
    yield table("LN2_PARTS", f"ln 2 {comment}", split_short(mp.ln2))
    yield table("LOG10_2_PARTS", f"log10(2) {comment}", split_short(mp.log10(2)))
    yield table("HALF_PI_PARTS", "pi / 2", split(mp.pi / 2, 3))
    yield table("TWELFTH_PARTS", "1 / 12", split(mp.mpf(1) / 12, 2))
    yield f"# From here on, erf rounds to 1.\nERF_LIMIT = {ERF_LIMIT}"
    yield f"# The c of ERFC and NDTR.\nTAIL_CENTER = {TAIL_CENTER}"
    with mp.workprec(2 * INVERSE_TURN_BITS):
        digits = f"{int(mp.ldexp(1 / (2 * mp.pi), INVERSE_TURN_BITS)):x}"
    lines = "\n".join(f'    "{line}"' for line in textwrap.wrap(digits, 80))
    yield (
        f"# 1 / (2 pi) in fixed point.\nINVERSE_TURN_BITS = {INVERSE_TURN_BITS}\n"
        f"INVERSE_TURN = int(\n{lines},\n    16,\n)"
    )


def source() -> str:
    header = (
        '"""Constants and minimax polynomials, by float width, with the constant term first.\n\n'
        'Written by `python -m benchmarks.fit_coefficients`. Do not edit.\n"""\n\n'
        "Table = dict[int, tuple[float, ...]]\n\n# fmt: off"
    )
    with mp.workprec(256):
        polynomials = [
            table(single.name, single.formula, {32: solve(single, 32), 64: solve(double, 64)})
            for single, double in zip(fits(32), fits(64), strict=True)
        ]
        return "\n\n".join([header, *constants(), *polynomials]) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the polynomials of the llvm backend.")
    parser.add_argument("--check", action="store_true", help="compare with the file, and keep it")
    if not parser.parse_args().check:
        OUTPUT.write_text(source())
    elif OUTPUT.read_text() != source():
        sys.exit(f"{OUTPUT} differs from what this script writes.")


if __name__ == "__main__":
    main()
