"""Random functions with nested loops, ragged slices, jumps and indices that go out of range.

All their values are small whole numbers, so any order of a sum gives the same bits.
"""

import random

from tests.differential.scripts import MAIN, Call, Script

_HEAD = """\
import math
import numpy as np
from tests.support import fenced

COUNT, LOG = 0, []

class Box:
    pass

def made(seed, shape, dtype, layout):
    values = np.random.default_rng(seed).integers(-3, 6, shape).astype(dtype)
    return fenced(values, layout)

def arguments(seed, n, trips, dtype, layout, shares):
    a, m = made(seed, n, dtype, layout), made(seed + 1, (n, n), dtype, layout)
    b = [made(seed + 2, n, dtype, layout), a, a[::-1], m[0]][shares]
    return (a, b, m, np.abs(made(seed + 3, n, "int64", layout)) % n, trips, float(seed % 3)), {}

def signed(x):
    if x > 2:
        return 1
    return -x if x < 0 else 0

def entry(a, b, m, k, trips, c):
    global COUNT
    n = len(a)
    u, v, w = a * 2, np.zeros(n, a.dtype), np.zeros((n, n), a.dtype)
    box = Box()
    box.x, box.y, pair = b + 1, 0.0, [0, a - 1]
"""
_MOST_LINES = 9
_VECTORS = "a", "b", "u", "v", "u", "v", "box.x", "pair[1]"
_LAYOUTS = "at the end", "at the end", "at the start", "reversed", "transposed", "stepped"


class _Writer:
    """With `is_smooth`, the function returns one number, and a gradient can follow all of it."""

    def __init__(self, dice, is_smooth):
        self.dice, self.is_smooth, self.lines = dice, is_smooth, []
        self.indices, self.items, self.names = [], [], 0
        self.is_wild = not is_smooth and dice.random() < 0.3

    def pick(self, *options):
        found = self.dice.choice(options)
        return found() if callable(found) else found

    def integer(self):
        return self.pick(*self.indices * 3, "j", "trips", str(self.dice.randint(0, 3)))

    def index(self):
        if self.is_wild and self.dice.random() < 0.15:
            return self.pick(
                self.integer, lambda: f"{self.integer()} - 4", lambda: f"-{self.integer()}"
            )
        return self.pick(
            lambda: f"{self.integer()} % n",
            lambda: f"({self.integer()} * 3 + 1) % n",
            lambda: f"{self.integer()} % n - n",
            lambda: f"k[{self.integer()} % n]",
            "0",
            "-1",
        )

    def span(self):
        first, second = self.integer(), self.integer()
        return self.pick(
            f":{first}", f"{first}:", f"{first} + 1:", f"{first}:{second} + 2", f"{first}::2",
            f"{first} - 3:{second}", f"{first}::-1", f":{first} - 2:-1", f"-{first}:", "1:", ":",
            f"k[{first} % n]:",
        )  # fmt: skip

    def vector(self):
        return self.pick(
            *_VECTORS, lambda: self.pick(f"m[{self.index()}]", f"w[:, {self.index()}]")
        )

    def target(self):
        return self.pick("u", "v", "v", "box.x", self.vector if not self.is_smooth else "u")

    def matrix(self):
        return self.pick("w", "w", "w" if self.is_smooth else "m")

    def scalar(self, depth=2):
        if not depth:
            return self.pick(
                "s", "t", "c", "box.y", "2", self.integer, *self.items,
                *[lambda: f"{self.vector()}[{self.index()}]"] * 3,
                lambda: f"m[{self.index()}, {self.index()}]",
            )  # fmt: skip

        def part():
            return self.scalar(self.dice.randrange(depth))

        span = self.span()
        smooth = [
            *[lambda: f"({part()} {self.pick('+', '-', '*')} {part()})"] * 3,
            lambda: f"{self.array(span, 1)}.sum()",
            lambda: f"({self.array(span, 0)} @ {self.array(span, 0)})",
            lambda: f"({part()} if {self.test(0)} else {part()})",
            lambda: f"{self.pick('min', 'max')}({part()}, {part()})",
            lambda: f"signed({part()})",
            lambda: f"len({self.array(span, 0)})",
            part,
        ]
        others = [
            lambda: f"{self.pick('float', 'int', 'abs', 'math.floor')}({part()})",
            lambda: f"({part()} // {self.pick('2', '-3', part if self.is_wild else '4')})",
            lambda: (
                f"{self.array(span if self.is_wild else ':', 1)}.{self.pick('max', 'argmin')}()"
            ),
        ]
        return self.pick(*smooth, *others * (not self.is_smooth))

    def array(self, span, depth=2):
        if not depth:
            own = self.span() if self.is_wild and self.dice.random() < 0.05 else span
            return f"{self.vector()}[{own}]"

        def part():
            return self.array(span, self.dice.randrange(depth))

        return self.pick(
            *[lambda: f"({part()} {self.pick('+', '-', '*')} {part()})"] * 2,
            lambda: f"({part()} * {self.scalar(0)})",
            lambda: f"np.where({part()} > 1, {part()}, -1)",
            lambda: f"({self.matrix()}[{span}, {span}] @ {part()})",
            lambda: f"m[{span}].sum(1)",
            lambda: f"m[:, {span}].sum(0)",
            lambda: f"{self.vector()}[k[{span}]]",
            lambda: f"np.roll({self.vector()}, 2)[{span}]",
            lambda: f"{part()}[::-1]",
            part,
        )

    def test(self, depth=1):
        def compared():
            return f"{self.scalar(depth)} {self.pick('<', '>', '==', '!=', '>=')} {self.scalar(0)}"

        if not depth:
            return compared()
        return self.pick(
            compared,
            compared,
            lambda: f"{self.test(0)} {self.pick('and', 'or')} {self.test(0)}",
            lambda: f"({self.array(self.span(), 0)} > 4).any()",
            lambda: f"not {self.integer()} % 3",
        )

    def simple(self):
        span, target, matrix = self.span(), self.target(), self.matrix()
        usual = [
            *[lambda: f"{self.pick('s', 't', 'box.y')} = {self.scalar()} % 7"] * 3,
            lambda: f"s += {self.scalar(0)} % 3",
            lambda: f"j = (j + {self.integer()}) % 5",
            *[lambda: f"{target}[{self.index()}] = {self.scalar()} % 7"] * 2,
            lambda: f"{matrix}[{self.index()}, {self.index()}] += {self.scalar(1)} % 2",
            *[lambda: f"{target}[{span}] = {self.array(span)} % 7"] * 2,
            lambda: f"{target}[{span}] -= {self.array(span, 1)} % 2",
            lambda: f"{matrix}[{span}, {self.index()}] = {self.array(span)} % 5",
            lambda: f"{matrix}[{span}, :] = np.outer({self.array(span, 1)}, {self.vector()}) % 3",
            lambda: f"{target}[1:] = {target}[:-1]",
            *[lambda: f"{self.pick('u', 'v', 'box.x', 'pair[1]')} = {self.array(':')} % 7"] * 2,
            lambda: self.pick("u, v = v, u", "u = v.copy()", "v = u", "pair[0] += 1"),
            lambda: f"np.add.at({target}, k[{span}], {self.array(span, 0)} % 2)",
        ]
        others = [
            lambda: self.pick("u = a", "v = b[::-1]", "COUNT += 1", "late = s", "late = u + 1"),
            lambda: f"{matrix}[[{self.index()}, 0]] = {matrix}[[0, {self.index()}]]",
            lambda: self.pick("LOG.append(j)", f"assert {self.scalar(0)} < 6", "t = t", "pass"),
        ]
        return self.pick(*usual, *others * (not self.is_smooth))

    def header(self, name):
        ranges = "n", "trips", "13", "3", "1, n", "n - 1, -1, -1", "0, trips, 2", "k[0]", "0"
        inner = [x for i in self.indices for x in (i, f"{i} + 1, n", f"{i}, 0, -2")]
        if (roll := self.dice.random()) < 0.7:
            return f"for {name} in range({self.pick(*ranges, *inner)}):", None
        vector, item = self.vector(), f"{name}x"
        if roll < 0.85:
            return f"for {name}, {item} in enumerate({vector}[{self.span()}]):", item
        return f"for {name}, {item} in zip(range(trips), reversed({vector})):", item

    def loop(self, indent, depth):
        self.names += 1
        name, item = f"i{self.names}", None
        if self.dice.random() < 0.2:
            limit = self.pick("trips", "14", "2")
            test = f" and {self.test(0)}" * (self.dice.random() < 0.5)
            self.lines += [f"{indent}{name} = 0", f"{indent}while {name} < {limit}{test}:"]
            self.lines.append(f"{indent}    {name} += 1")
        else:
            header, item = self.header(name)
            self.lines.append(indent + header)
        self.indices.append(name)
        self.items += [item] if item else []
        self.block(indent + "    ", depth - 1, in_loop=True)
        self.indices.pop()
        self.items = [each for each in self.items if each != item]
        if self.dice.random() < 0.1:
            self.lines += [f"{indent}else:", f"{indent}    {self.simple()}"]

    def block(self, indent, depth, in_loop):
        for _ in range(self.dice.randint(1, 3) if len(self.lines) < _MOST_LINES else 1):
            roll = self.dice.random() if depth and len(self.lines) < _MOST_LINES else 1
            if roll < (0.2 if in_loop else 0.75):
                self.loop(indent, depth)
            elif roll < (0.45 if in_loop else 0.85):
                self.lines.append(f"{indent}if {self.test()}:")
                self.block(indent + "    ", depth - 1, in_loop)
                jumps = ["break", "continue"] * 2 * in_loop + [f"return {self.result()}"]
                jumps += ["raise ValueError(f'at {s}')"] * self.is_wild
                if self.dice.random() < 0.5:
                    self.lines.append(f"{indent}    {self.pick(*jumps)}")
                elif self.dice.random() < 0.5:
                    self.lines.append(f"{indent}else:")
                    self.block(indent + "    ", depth - 1, in_loop)
            else:
                self.lines.append(indent + self.simple())

    def result(self):
        if self.is_smooth:
            return "(u * v).sum() + (w * m).sum() + box.x @ pair[1] + (s + t + box.y) * a[0]"
        return "u, v, w, s, t, j, box.x, box.y, pair[0], pair[1]"


def generate(seed, is_smooth=False):
    dice = random.Random(seed)
    writer = _Writer(dice, is_smooth)
    first = (
        writer.pick("0", "0.0", "a[0]"),
        writer.pick("1", "c", "b[-1]"),
        writer.pick("0", "trips"),
    )
    writer.lines.append(f"    s, t, j, late = {', '.join(first)}, None")
    writer.block("    ", 3, in_loop=False)
    writer.lines.append(
        f"    return {writer.result()}" + ", late" * (dice.random() < 0.2 and not is_smooth)
    )
    dtype = "float64" if is_smooth else writer.pick("float64", "float64", "float32", "int64")
    layout, n, calls = writer.pick(*_LAYOUTS), writer.pick(2, 5, 13, 19, 37), []
    for _ in range(3):
        n = writer.pick(n, n, n, 1, 17, 21)
        trips, shares = (
            writer.pick(0, 1, 12, 14, 15),
            0 if is_smooth else writer.pick(*[0] * 9, 1, 2, 3),
        )
        given = dice.randrange(1000), n, trips, dtype, layout, shares
        calls.append(Call([], f"arguments{given}"))
    prefer = writer.pick("llvm", "llvm", "llvm", "numpy", None)
    return Script(seed, {MAIN: _HEAD + "\n".join(writer.lines)}, calls, prefer, True)
