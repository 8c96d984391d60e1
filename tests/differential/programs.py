"""Random NumPy programs, as source text, each from one integer seed.

A statement is kept only if it runs in plain NumPy and has one right answer on the arguments of
both calls. Most values are exact, whatever the order of a sum. For the others the generator keeps
a bound on the relative error, and gives them to no function that could enlarge it.
"""

import contextlib
import copy
import random
import textwrap
import warnings
from dataclasses import dataclass

import numpy as np

from tests.differential.program_forms import GENERAL, SMOOTH
from tests.differential.program_slots import (
    DTYPES,
    LAYOUTS,
    Slots,
    array_text,
    number_text,
    weighted,
)

HEADER = "import numpy as np\nfrom numpy import inf, nan\n"
MOST_ELEMENTS = 64
# By bits of precision: the largest operand and the finest fraction with which a sum of
# MOST_ELEMENTS products is exact. float16 has room for plain sums only.
FEW_BITS = {10: (16, 2), 23: (64, 8), 52: (2**14, 2**8)}
# The error that one statement may add, in units of the dtype's epsilon.
ULPS = {10: 4, 23: 32, 52: 32}
# What NumPy raises at a statement that does not fit its operands.
REJECTED = ArithmeticError, AttributeError, LookupError, TypeError, ValueError, Warning
NUMBERS = {"FLOAT": 8, "INT": 6, "BOOL": 1, "COMPLEX": 0.3}
NUMBERS |= {"float32": 1, "float64": 1, "int64": 1, "uint8": 0.5, "int8": 0.5, "bool": 0.3}


@contextlib.contextmanager
def quietly():
    """Infinities and means of nothing are wanted here."""
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def _scope(*sources):
    scope = {"np": np, "inf": np.inf, "nan": np.nan, "copied": copy.copy}
    for source in sources:
        exec(source, scope)
    return scope


@dataclass
class Program:
    seed: int
    source: str
    parameters: list[str]
    results: list[str]
    # For each call, the source that makes its arguments.
    calls: list[str]
    # The relative error allowed in each variable. One that is not here must be exact.
    errors: dict[str, float]

    def function(self):
        scope = {"__name__": "program"}
        exec(compile(self.source, f"<program {self.seed}>", "exec"), scope)
        return scope["f"]

    def arguments(self, call=0):
        scope = _scope(self.calls[call])
        return [scope[name] for name in self.parameters]

    def __str__(self):
        calls = [f"{setup}\nprint(f({', '.join(self.parameters)}))\n" for setup in self.calls]
        return "\n".join([f"# seed {self.seed}", self.source, *calls])


class _Unsuitable(Exception):
    """The statement has more than one right answer, or is of no use."""


def _require(condition):
    if not condition:
        raise _Unsuitable


def _is_float(value):
    return value.dtype.kind in "fc"


def _has_few_bits(value, precision):
    largest, grain = FEW_BITS[precision]
    parts = np.array([value.real, value.imag], float)
    parts = parts[np.isfinite(parts)]
    return (np.abs(parts) <= largest).all() and not (parts * grain % 1).any()


def _fits(value, dtype):
    limits = np.iinfo(dtype)
    value = value.real.astype(float)
    return ((value >= limits.min) & (value < limits.max)).all()


def _error_of(family, text, operands, result, inherited, is_pristine):
    """The relative error of a statement's result, if it has one right answer."""
    floats = [each for each in (*operands, result) if _is_float(each)]
    is_arithmetic = family.kind in ("sum", "round", "scale")
    is_complex = any(each.dtype.kind == "c" for each in floats)
    _require(not inherited or (family.kind in ("move", "scale") and _is_float(result)))
    if family.signed and not is_pristine:
        given = [each for each in operands if _is_float(each)]
        _require(not any(((each == 0) | np.isnan(each)).any() for each in given))
    if not _is_float(result):
        # `a[0] /= 2` and `a[0] += 0.5` cast a float to the array's integers, unseen from here.
        _require(not is_arithmetic or not (floats or " /= " in text))
        if result.dtype.kind != "b" and "arg" not in text:
            _require(all(_fits(each, result.dtype) for each in floats))
        return 0
    precision = min(np.finfo(each.dtype).nmant for each in floats)
    if is_complex:
        # Moduli round, and the other functions have branch cuts that the sign of a zero decides.
        _require(family.kind in ("move", "exact", "sum") and "abs" not in text)
        _require("sign" not in text)
    if family.products or (is_complex and is_arithmetic):
        _require(precision > 10 and all(np.isfinite(each).all() for each in floats))
    if family.kind in ("sum", "round"):
        _require(all(_has_few_bits(each, precision) for each in operands))
    if family.kind not in ("round", "scale") and not inherited:
        return 0
    # Near the ends of a dtype's range, the error is no longer relative.
    limits = np.finfo(f"float{ {10: 16, 23: 32, 52: 64}[precision] }")
    sizes = np.abs(result[np.isfinite(result) & (result != 0)])
    _require(((sizes > 4 * limits.smallest_normal) & (sizes < limits.max / 4)).all())
    return inherited + float(limits.eps) * (ULPS[precision] if is_arithmetic else 1)


class _Builder:
    def __init__(self, seed, smooth):
        self.seed, self.smooth = seed, smooth
        self.rng = random.Random(f"{seed} {smooth}")
        self.arrays, self.numbers, self.constants, self.lines = [], [], [], []
        self.errors, self.has_written = {}, False
        # Of the statement on trial: whether it may have written, and may give an empty array.
        self.is_dirty = self.keeps_empty = False
        self.calls = self._arguments()
        self.parameters = self.arrays + self.numbers
        self.code = [[compile(setup, "", "exec")] for setup in self.calls]
        # One for each call that has not raised.
        self.scopes = [_scope(*code) for code in self.code]

    def _arguments(self):
        rng, calls = self.rng, [[] for _ in range(1 if self.smooth else 2)]
        lengths = [rng.randint(2, 4), rng.randint(2, 4), rng.randint(1, 3)]
        for name in "abc"[: rng.randint(1, 3)]:
            ndim = weighted(rng, {0: 1, 1: 6, 2: 9, 3: 2})
            shape = tuple(rng.choice(lengths) for _ in range(ndim))
            if ndim == 1 and rng.random() < 0.4:
                shape = (rng.choice([5, 6, 8, 9, 17]),)
            if ndim and not self.smooth and rng.random() < 0.04:
                shape = tuple(rng.sample([0, *shape[1:]], ndim))
            dtype = "float64" if self.smooth else weighted(rng, DTYPES)
            layout = weighted(rng, LAYOUTS) if ndim else "{}"
            texts = [layout.format(array_text(rng, shape, dtype, self.smooth)) for _ in calls]
            if self.arrays and not self.smooth and rng.random() < 0.1:
                views = ["", ".T", "[...]"]
                if _scope(*calls[0])["a"].ndim:
                    views += ["[1:]", "[::-1]", "[..., :-1]"]
                texts = ["a" + rng.choice(views)] * 2
                if rng.random() < 0.4:
                    # What was traced for separate arrays must not be used for overlapping ones.
                    texts[rng.randrange(2)] += ".copy('K')"
            for call, text in zip(calls, texts, strict=True):
                call.append(f"{name} = {text}")
            self.arrays.append(name)
        for name in "st"[: rng.randint(0, 2)]:
            kind = weighted(rng, NUMBERS)
            for call in calls:
                text = rng.randint(1, 8) / 4 if self.smooth else number_text(rng, kind)
                call.append(f"{name} = {text}")
            self.numbers.append(name)
        return ["\n".join(call) for call in calls]

    def _error_in(self, expressions):
        names = {name for each in expressions for name in compile(each, "", "eval").co_names}
        return sum(self.errors.get(name, 0) for name in names)

    def _run(self, call, family, slots, name, statement, on_copies):
        """Run a statement for one call, and return its error."""
        scope = self.scopes[call]
        for constant in slots.constants:
            exec(constant, scope)
        given = [eval(each, scope) for each in slots.operands]
        operands = [np.array(each) for each in given]
        if family.writes and isinstance(scope[name], np.ndarray):
            # Some versions of `ufunc.at` write to a read-only array.
            _require(scope[name].flags.writeable)

        def any_overlaps(expressions):
            reads = (eval(each, scope) for each in expressions if f"copied({each})" in on_copies)
            return family.writes and any(np.may_share_memory(each, scope[name]) for each in reads)

        # NumPy reads stray memory if a store changes its own mask on the way.
        _require(not any_overlaps(slots.selectors))
        overlaps = any_overlaps(slots.operands)
        # NumPy 2.4 crashes on a masked comparison with an integer that the array cannot hold.
        is_masked_comparison = statement.startswith("np.greater(") and "where=" in statement
        integers = [each for each in given if type(each) is int]
        for dtype in [each.dtype for each in operands if is_masked_comparison]:
            limits = np.iinfo(dtype if dtype.kind in "iu" else int)
            _require(all(limits.min <= each <= limits.max for each in integers))
        self.is_dirty |= family.writes
        exec(statement, scope)
        result = np.asarray(scope[name])
        _require(result.size <= MOST_ELEMENTS and result.ndim <= 4 and result.dtype != object)
        _require(result.size or self.keeps_empty)
        if overlaps:
            # NumPy guards most overlapping writes, and the rest depend on its order of copying.
            other = _scope(*self.code[call], *slots.constants, on_copies)
            _require(np.array_equal(other[name], result, equal_nan=True))
        if self.smooth:
            _require(result.dtype == np.float64 and (np.abs(result) < 30).all())
            return 0
        _require(not self._error_in(slots.selectors))
        is_pristine = not self.has_written and set(slots.operands) <= set(self.parameters)
        inherited = self._error_in(slots.operands)
        return _error_of(family, statement, operands, result, inherited, is_pristine)

    def _attempt(self, family):
        slots = Slots(self.rng, self.scopes[0], self.arrays, self.numbers, self.smooth)
        statement, on_copies = slots.fill(self.rng.choice(family.forms))
        name = slots.root if family.writes else f"v{len(self.lines)}"
        if not family.writes:
            statement = f"{name} = {statement}"
        self.keeps_empty = not self.smooth and self.rng.random() < 0.25
        error = self._run(0, family, slots, name, statement, on_copies)
        if len(self.scopes) > 1:
            try:
                error = max(error, self._run(1, family, slots, name, statement, on_copies))
            except (IndexError, OverflowError, ValueError, ZeroDivisionError):
                # An index or a number that is out of range only in the second call.
                _require(self.rng.random() < 0.3)
                del self.scopes[1], self.code[1]
        self._keep(family, slots, name, statement, error)

    def _keep(self, family, slots, name, statement, error):
        self.constants += slots.constants
        self.lines.append(statement)
        compiled = compile("\n".join([*slots.constants, statement]), "", "exec")
        for code in self.code:
            code.append(compiled)
        self.has_written |= family.writes
        if not family.writes:
            is_array = isinstance(self.scopes[0][name], np.ndarray | np.generic)
            (self.arrays if is_array else self.numbers).append(name)
        for other in [*self.arrays, name] if error else ():
            shares = any(np.may_share_memory(each[other], each[name]) for each in self.scopes)
            if other == name or (family.writes and shares):
                self.errors[other] = max(self.errors.get(other, 0), error)

    def add_statement(self):
        families = SMOOTH if self.smooth else GENERAL
        weights = [family.weight for family in families]
        while True:
            family = self.rng.choices(families, weights)[0]
            for _ in range(3):
                self.is_dirty, known = False, [set(scope) for scope in self.scopes]
                try:
                    return self._attempt(family)
                except (_Unsuitable, *REJECTED):
                    if self.is_dirty:
                        self.scopes = [_scope(*code) for code in self.code]
                    for scope, names in zip(self.scopes, known, strict=True):
                        for name in set(scope) - names:
                            del scope[name]

    def program(self):
        made = [name for name in self.arrays + self.numbers if name not in self.parameters]
        if self.smooth:
            # The sine makes the second derivative depend on every step, and the weights tell
            # the elements apart.
            terms = []
            for name in [*self.arrays[:1], *made[-4:]]:
                weights = array_text(self.rng, self.scopes[0][name].shape, "float64", smooth=True)
                self.constants.append(f"W{name} = {weights}")
                terms.append(f"np.sum(W{name} * np.sin({name}))")
            results, returned = ["value"], " + ".join(terms)
        else:
            # Returning only some leaves the others free to be fused away or overwritten. A call
            # that raises must not have its failing statement dropped as unused.
            share = self.rng.choice([0.3, 1]) if len(self.scopes) == len(self.calls) else 1
            results = [name for name in made[:-1] if self.rng.random() < share] + made[-1:]
            if self.rng.random() < 0.1:
                results.append(self.rng.choice(self.parameters))
            returned = f"[{', '.join(results)}]"
        body = textwrap.indent("\n".join([*self.lines, f"return {returned}"]), "    ")
        head = f"\ndef f({', '.join(self.parameters)}):"
        source = "\n".join([HEADER, *self.constants, head, body, ""])
        return Program(self.seed, source, self.parameters, results, self.calls, self.errors)


def generate(seed, smooth=False):
    """With `smooth`, a function of float64 arrays that returns one number."""
    with warnings.catch_warnings():
        # What NumPy deprecates, or warns that it discards, is not asked of the tracer.
        warnings.simplefilter("error")
        with quietly():
            builder = _Builder(seed, smooth)
            for _ in range(builder.rng.randint(3, 14)):
                builder.add_statement()
            return builder.program()
