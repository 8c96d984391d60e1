"""Random Python modules that use NumPy, as source text, each from one integer seed.

A script has a main module with an `entry`, a second module that it may import, and a few calls
with changes to the outside state between them. `script_parts.py` has the templates.
"""

import itertools
import random
import re
import textwrap
from dataclasses import dataclass, field, replace

from tests.differential import script_parts as parts

MAIN, LIBRARY = "script_main", "script_lib"
_SLOT = re.compile(r"\$([a-z]+)(\d?)")
# A word after a dot is an attribute, and names no part.
_WORD = re.compile(r"(?<![\w.])\w+")
_GLOBAL_STORE = re.compile(r"^ *(COUNT|GAIN|STATE) \+?= ", re.M)
_DEEPEST = 2


@dataclass
class Call:
    # Each is a module's name, and the statements to run in it before the call.
    changes: list[tuple[str, str]]
    # An expression in the main module, for the positional and the keyword arguments.
    arguments: str


@dataclass
class Script:
    seed: int
    # By name, in the order in which to run them.
    modules: dict[str, str]
    # The last one repeats the arguments of the one before it, and changes nothing.
    calls: list[Call]
    prefer: str | None
    has_source: bool

    def __str__(self):
        lines = [f"# seed {self.seed}, prefer={self.prefer!r}, has_source={self.has_source}"]
        lines += [f"# module {name}\n{text}" for name, text in self.modules.items()]
        for number, call in enumerate(self.calls, 1):
            lines += [f"# before call {number}, in {name}\n{text}" for name, text in call.changes]
            lines += [f"# call {number}\nargs, kwargs = {call.arguments}"]
        return "\n".join(lines)


@dataclass
class _Scope:
    """What a statement may use at the place where it stands."""

    module: str = MAIN
    own: dict = field(default_factory=dict)
    vectors: tuple = ("x", "y")
    indices: tuple = ()
    depth: int = 0
    in_loop: bool = False
    in_helper: bool = False


class _Writer(random.Random):
    def __init__(self, seed):
        super().__init__(f"script {seed}")
        self.integers = self.chance(0.2)
        # Some scripts have only array statements, so that whole graphs are tested too.
        self.python = self.choice((0, 0.3, 0.3, 0.5, 0.5, 0.7))
        self.serial = itertools.count(1)
        self.left = 0
        self.helpers = {MAIN: [], LIBRARY: []}
        self.helper_changes = []

    def chance(self, probability):
        return self.random() < probability

    def data(self, *shape):
        def numbers(length, *rest):
            return [numbers(*rest) if rest else self.randint(-4, 5) for _ in range(length)]

        return f"np.array({numbers(*shape)}, np.{'int64' if self.integers else 'float64'})"

    def fill(self, template, scope):
        """The text of a template. The variables that it binds are added to `scope`."""
        chosen, bound, inner = {}, [], replace(scope, depth=scope.depth + 1)

        def slot(match):
            kind, digit = match.groups()
            if digit and match[0] in chosen:
                return chosen[match[0]]
            if kind == "new":
                text = self.choice("aabbccdxy")
                bound.append(text)
            elif kind in ("t", "j", "row"):
                text = f"{kind}{next(self.serial)}"
                inner.indices += (text,) * (kind == "j")
                inner.vectors += (text,) * (kind == "row")
            elif kind == "loop":
                text = self.block(replace(inner, in_loop=True))
            elif kind == "block":
                text = self.block(replace(scope, depth=inner.depth))
            else:
                text = self.slot(kind, scope)
            chosen[match[0]] = text
            return text

        lines = []
        for line in template.splitlines():
            code = line.lstrip()
            lines.append(textwrap.indent(_SLOT.sub(slot, code), line[: -len(code)]))
        scope.vectors = tuple(dict.fromkeys([*scope.vectors, *bound]))
        return "\n".join(lines)

    def one_of(self, forms, scope, own=None):
        if own in scope.own and self.chance(0.3):
            forms = scope.own[own]
        form = self.choice(forms)
        return self.fill(form if scope.module == MAIN else re.sub(r"\blib\.", "", form), scope)

    def slot(self, kind, scope):
        match kind:
            case "v":
                return self.choice(scope.vectors)
            case "l":
                return self.one_of(parts.VIEWS if self.chance(0.3) else ["$v"], scope, "l")
            case "r":
                calls = self.chance(self.python / 2)
                return self.one_of(parts.RAW_WITH_CALLS if calls else parts.RAW, scope, "r")
            case "b":
                return self.one_of(parts.BOUNDED, scope)
            case "e":
                return self.one_of(parts.BOUNDED if self.chance(0.7) else parts.NO_LARGER, scope)
            case "s":
                calls = self.chance(self.python / 4)
                return self.one_of(parts.NUMBERS_WITH_CALLS if calls else parts.NUMBERS, scope, "s")
            case "c":
                return self.one_of(parts.CONDITIONS, scope)
            case "i":
                return self.choice([*"012", *scope.indices * 4])
            case "n":
                return self.choice("0112233")
            case "count":
                return self.choice(("2", "3", "3", "int(k) % 4", "len(x) % 3"))
            case "flag":
                return str(self.chance(0.5))
            case "data":
                return self.data(8)
            case "dtype":
                return ", np.int64" if self.integers else ""
            case "py":
                return "int" if self.integers else "float"
            case "array":
                return self.one_of(parts.ARRAY_STATEMENTS, replace(scope))
            case "effect":
                return self.one_of(parts.EFFECTS, scope, "effect")
            case "risk":
                return self.one_of(parts.RISKS, scope)
            case "return":
                return self.ending(scope)
            case "helper":
                return self.helper()
            case "body":
                return self.body(scope, self.randint(1, self.choice((3, 3, 4, 4, 14))))
        raise KeyError(kind)

    def statement(self, scope):
        self.left -= 1
        if not self.chance(self.python):
            if self.chance(0.3):
                return self.fill("$new = $e", scope)
            return self.one_of(parts.ARRAY_STATEMENTS, scope)
        roll = self.random()
        if roll < 0.03:
            return self.slot("risk", scope)
        if roll < 0.15 and not scope.in_helper:
            call = self.choice(parts.HELPER_CALLS)
            return self.fill(f"$new1 = {call}\ntotal = (total + $new1.sum()) % 11", scope)
        if roll < 0.4 or scope.depth >= _DEEPEST:
            return self.slot("effect", scope)
        return self.one_of(parts.CONTROL, scope)

    def block(self, scope):
        lines = []
        for _ in range(self.choice((1, 1, 2)) if self.left > 0 else 1):
            lines += [*self.way_out(scope), self.statement(scope)]
        return "\n".join([*lines, *self.way_out(scope)])

    def way_out(self, scope):
        if not (scope.in_loop and self.chance(0.2)):
            return []
        leave = self.choice(("break", "break", "continue", "continue", "$return"))
        return [self.fill(f"if $c:\n    {leave}", scope)]

    def ending(self, scope):
        if scope.in_helper:
            return self.fill("return ($r + total + len(rest)) % 7", scope)
        # Most variables are returned, so that few statements are dead code.
        values = ["total", *(name for name in scope.vectors if self.chance(0.85))]
        values += [self.one_of(("$e", "$l", "$s", "m"), scope) for _ in range(self.randint(0, 2))]
        listed = ", ".join(values)
        named = ", ".join(f'"r{place}": {value}' for place, value in enumerate(values))
        alone = self.fill(f"({' + '.join(scope.vectors)}) * 16 + total", scope)
        return "return " + self.choice((listed, listed, f"[{listed}]", f"{{{named}}}", alone))

    def body(self, scope, size):
        outer, self.left = self.left, size
        lines = ["total = 0"]
        while self.left > 0:
            lines.append(self.statement(scope))
        self.left = outer
        text = "\n".join([*lines, self.ending(scope)])
        stored = sorted(set(_GLOBAL_STORE.findall(text)))
        return f"global {', '.join(stored)}\n{text}" if stored else text

    def helper(self):
        module, name = self.choice((MAIN, MAIN, LIBRARY)), f"helper{next(self.serial)}"

        def definition():
            body = self.body(_Scope(module, depth=1, in_helper=True), self.randint(1, 3))
            head = f"def {name}(x, y, m, k=1, *rest, flag=False):\n"
            return head + textwrap.indent(body, "    ")

        self.helpers[module].append(definition())
        defaults = f"{name}.__defaults__ = (3,)\n{name}.__kwdefaults__ = {{'flag': True}}"
        self.helper_changes.append((module, definition() if self.chance(0.6) else defaults))
        return name if module == MAIN else f"lib.{name}"

    def arguments(self, length, tail):
        x, y, m = self.data(length), self.data(length), self.data(3, length)
        arrays = self.choice(
            (
                *[f"({x}, {y}, {m})"] * 8,
                f"(lambda v: (v, v, {m}))({x})",
                f"(lambda v: (v, v[::-1], {m}))({x})",
                f"(lambda v: (v[1:], v[:-1], {m}))({self.data(length + 1)})",
                f"(lambda m: (m[1], {y}, m))({m})",
                f"({self.data(2 * length)}[::2], {y}, np.asfortranarray({m}))",
                f"(TABLE[:{length}], {y}, {m})",
                f"({x}, GRID[1:{length + 1}], {m})",
                f"(HELD[:{length}], {y}, {m})",
            )
        )
        return arrays + tail

    def tail(self):
        """The arguments after the arrays."""
        k = self.choice((0, 1, 2, 2, 3, 5) if self.integers else (0, 1, 2, 2, 3, 5, 2.0, 1.0))
        flag = self.chance(0.5)
        return self.choice(
            (f" + ({k}, {flag}), {{}}", f" + ({k},), {{}}", f", dict(flag={flag}, k={k})", ", {}")
        )


def _needed(text):
    """The names of the parts that `text` uses, directly or through other parts."""
    found, waiting = set(), [text]
    while waiting:
        names = set(_WORD.findall(waiting.pop())) & parts.PARTS.keys() - found
        found |= names
        waiting += [parts.PARTS[name] for name in names]
    return found


_CHANGES = {text: _needed(text) for text in parts.CHANGES}


def generate(seed):
    writer = _Writer(seed)
    template, own = parts.ENTRIES[writer.choice([*parts.ENTRIES, "function", "function"])]
    entry = writer.fill(template, _Scope(own=own))

    length, tail, arguments = writer.randint(3, 8), writer.tail(), []
    for _ in range(writer.randint(2, 3)):
        # With equal arguments, only a check of the outside state can notice a change.
        same = arguments and writer.chance(0.4)
        arguments.append(arguments[-1] if same else writer.arguments(length, tail))
        length = writer.randint(3, 8) if writer.chance(0.3) else length
        tail = writer.tail() if writer.chance(0.4) else tail

    def uses(module):
        later = [text for name, text in writer.helper_changes if name == module]
        return "\n".join([*writer.helpers[module], *later])

    main = "\n".join([uses(MAIN), entry, *arguments])
    borrowed = re.findall(r"\blib\.(\w+)", main)
    needed = {LIBRARY: _needed(" ".join([uses(LIBRARY), *borrowed])), MAIN: _needed(main)}
    modules, changes = {}, [*writer.helper_changes * 2]
    changes += [(MAIN, change) for change in own.get("change", ())]
    for module in (LIBRARY, MAIN) if borrowed else (MAIN,):
        pieces = ["import numpy as np"]
        pieces += [f"import {LIBRARY} as lib"] if borrowed and module == MAIN else []
        pieces += [
            writer.fill(text, _Scope())
            for name, text in parts.PARTS.items()
            if name in needed[module]
        ]
        pieces += writer.helpers[module] + [entry] * (module == MAIN)
        modules[module] = "\n".join(pieces) + "\n"
        changes += [(module, text) for text, names in _CHANGES.items() if names <= needed[module]]

    calls = [Call([], arguments[0])]
    for each in arguments[1:]:
        picked = writer.sample(changes, min(len(changes), writer.choice((0, 1, 1, 2, 3, 5))))
        calls.append(Call([(name, writer.fill(text, _Scope())) for name, text in picked], each))
    calls.append(Call([], arguments[-1]))
    (prefer,) = writer.choices(("numpy", "llvm", None), (87, 3, 10))
    return Script(seed, modules, calls, prefer, has_source=not writer.chance(0.1))
