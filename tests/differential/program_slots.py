"""Source text for values and arguments, and for the slots of a statement's form."""

import math
import re

import numpy as np

DTYPES = {"bool": 6, "int8": 6, "uint8": 6, "int32": 8, "int64": 12, "float16": 2}
DTYPES |= {"float32": 26, "float64": 30, "complex64": 1, "complex128": 1}
LAYOUTS = {
    "{}": 6,
    "{}.copy('F')": 2,
    "{}.repeat(2, axis=-1)[..., ::2]": 1,
    "{}[::-1]": 1,
    "{}.copy('F')[..., ::-1]": 0.5,
}


def weighted(rng, weights):
    return rng.choices(list(weights), list(weights.values()))[0]


def element(rng, dtype, special=0.0):
    """Small integers and halves, whose sums and products need no rounding."""
    kind = np.dtype(dtype).kind
    if kind == "b":
        return rng.random() < 0.5
    if kind == "c":
        return complex(rng.randint(-3, 3), rng.randint(-4, 4) / 2)
    if kind == "f":
        is_special = rng.random() < special
        return rng.choice([np.nan, np.inf, -np.inf, -0.0]) if is_special else rng.randint(-8, 8) / 2
    if rng.random() < special:
        return rng.choice([np.iinfo(dtype).min, np.iinfo(dtype).max])
    return rng.randint(0 if kind == "u" else -3, 5)


def array_text(rng, shape, dtype, smooth=False):
    special = rng.choice([0, 0, 0, 0.25])
    values = [
        round(rng.uniform(-1.5, 1.5), 6) if smooth else element(rng, dtype, special)
        for _ in range(math.prod(shape))
    ]
    if not values:
        return f"np.zeros({shape}, '{dtype}')"
    return f"np.array({np.array(values, object).reshape(shape).tolist()}, '{dtype}')"


def number_text(rng, kind):
    """`kind` is a dtype, or the name of a Python type in capitals."""
    if kind == "INT":
        return repr(rng.choice([300, -200, 2**40]) if rng.random() < 0.06 else rng.randint(-2, 5))
    if kind.isupper():
        return repr(element(rng, kind.lower(), 0.06))
    return f"np.{kind}({element(rng, kind, 0.06)})"


class Slots:
    """Fills one form. `subject` is the array that the statement is about, and may write."""

    def __init__(self, rng, scope, arrays, numbers, smooth):
        self.rng, self.scope, self.smooth = rng, scope, smooth
        self.arrays, self.numbers = arrays, numbers
        self.constants = []
        # Expressions whose values enter the result, and those that only select.
        self.operands, self.selectors = [], []
        self.subject = self.root = self._variable()
        if rng.random() < 0.15 and np.ndim(scope[self.root]):
            self.subject += f"[{self._index(np.shape(scope[self.root]))}]"
        # `shape` is what `$y` has to broadcast to, and follows the indexing done so far.
        self.full = self.shape = np.shape(eval(self.subject, scope))
        self._mask = None

    def fill(self, form):
        """The statement, and one that reads copies of all but its subject."""
        while (chosen := re.sub(r"\{([^{}]*)\}", self._choose, form)) != form:
            form = chosen
        text = re.sub(r"\$([a-z]+)", lambda found: getattr(self, found[1])(), form)
        text = text.replace("\\n", "\n")
        # `_read` has put what is read between a backquote and a question mark.
        return re.sub("[`?]", "", text), text.replace("`", "copied(").replace("?", ")")

    def _choose(self, found):
        return self.rng.choice(found[1].split(";"))

    def _variable(self):
        # Recent variables are preferred, so that statements build on each other.
        return self.rng.choice(self.arrays + self.arrays[-2:])

    def _read(self, text, among=None):
        (self.operands if among is None else among).append(text)
        return f"`{text}?"

    def _constant(self, text):
        name = f"K{sum(each.startswith('K') for each in self.scope) + len(self.constants)}"
        self.constants.append(f"{name} = {text}")
        return name

    def _index(self, shape):
        rng, parts = self.rng, []
        for length in shape:
            start, stop = rng.choice(["", "", 1, -2]), rng.choice(["", "", "", -1, 2, 9])
            options = [":", "1:", ":-1", "::-1", f"{start}:{stop}", f"{start}::2", "::-2"]
            parts.append(str(rng.choice(options + [rng.randrange(-length, length or 1)] * 3)))
        kept = rng.randint(min(1, len(parts)), len(parts))
        parts = rng.choice([parts, parts[:kept], [*parts[:kept], "..."], ["...", *parts[-kept:]]])
        if rng.random() < 0.12:
            parts.insert(rng.randint(0, len(parts)), "None")
        return ", ".join(parts) or "()"

    def _window(self, length, wanted):
        if length == wanted:
            return self.rng.choice([":", ":", ":", "::-1"])
        if length >= 2 * wanted - 1 > 1 and self.rng.random() < 0.3:
            return f":{2 * wanted - 1}:2"
        start = self.rng.randint(0, length - wanted)
        return f"{start}:{start + wanted}"

    def _fitted(self, shape, broadcast):
        """A variable, or a view of one, of this shape. Failing that, a constant."""
        for _ in range(5 if self.rng.random() < 0.9 else 0):
            name = self._variable() + self.rng.choice(["", "", "", ".T"])
            has = np.shape(eval(name, self.scope))
            extra, wanted = max(len(has) - len(shape), 0), shape[max(len(shape) - len(has), 0) :]
            pairs = list(zip(has[extra:], wanted, strict=True))
            if broadcast:
                pairs = [(n, 1 if n < k or self.rng.random() < 0.1 else k) for n, k in pairs]
            if 0 in has[:extra] or any(n < k for n, k in pairs):
                continue
            if broadcast or wanted == shape:
                parts = [str(self.rng.randrange(n)) for n in has[:extra]]
                parts += [self._window(*pair) for pair in pairs]
                return name if set(parts) <= {":"} else f"{name}[{', '.join(parts)}]"
        dtype = "float64" if self.smooth else weighted(self.rng, DTYPES)
        return self._constant(array_text(self.rng, shape, dtype, self.smooth))

    def _positions(self, length, count):
        """One axis of indices, since with more NumPy does not say which repeated store wins."""
        for name in self.rng.sample(self.arrays, len(self.arrays)):
            value = self.scope[name]
            if value.dtype.kind in "iu" and value.size >= count and self.rng.random() < 0.7:
                text = f"{name}.ravel()[:{count}]" + self.rng.choice(["", *[f" % {length}"] * 3])
                return self._read(text, self.selectors)
        listed = str([self.rng.randrange(-length, length) for _ in range(count)])
        return listed if self.rng.random() < 0.5 else self._constant(f"np.array({listed})")

    def x(self):
        self.operands.append(self.subject)
        return self.subject

    def w(self):
        """The subject, where it is read by a statement that writes it."""
        return self._read(self.subject)

    def t(self):
        """A part of the subject, as the target of an assignment."""
        target = f"{self.subject}[{self.index()}]"
        self.shape = np.shape(eval(target, self.scope))
        self.operands.append(target)
        return target

    def y(self):
        if self.rng.random() < 0.3:
            return self.n()
        return self._read(self._fitted(self.shape, broadcast=True))

    def same(self):
        return self._read(self._fitted(self.full, broadcast=False))

    def vector(self):
        return self._read(self._fitted((self.rng.randint(1, 3),), broadcast=False))

    def right(self):
        shape = self.full[-1], *self.rng.choice([(), (1,), (2,), (3,)])
        return self._read(self._fitted(shape, broadcast=False))

    def square(self):
        return self._read(self._fitted((self.full[-1],) * 2, broadcast=False))

    def s(self):
        return self._read(self.rng.choice(self.numbers))

    def n(self):
        if self.numbers and self.rng.random() < 0.5:
            return self.s()
        options = ["2", "3", "0.5", "(-1.5)", "(-1)", "1", "0", "np.float64(2)"]
        if not self.smooth:
            options += ["2", "2.0", "True", "np.float32(0.5)", "np.int64(3)", "np.uint8(2)"]
        return self._read(self.rng.choice(options))

    def mask(self):
        if self._mask is None:
            # No arithmetic on the literals gives these thresholds, so no value sits on one.
            tests = ["> 0.137", "< -0.291"] if self.smooth else ["> 0", "< 1", "!= 2", ">= 1.5"]
            self._mask = self._fitted(self.full, broadcast=False)
            is_new = any(line.startswith(f"{self._mask} =") for line in self.constants)
            if is_new or eval(self._mask, self.scope).dtype != bool:
                self._mask += f" {self.rng.choice(tests)}"
        return self._read(self._mask, self.selectors)

    def index(self):
        return self._index(self.full)

    def rows(self):
        self.shape = self.rng.randint(1, 4), *self.full[1:]
        return self._positions(self.full[0], self.shape[0])

    def columns(self):
        self.shape = *self.full[:-1], self.rng.randint(1, 4)
        return self._positions(self.full[-1], self.shape[-1])

    def pairs(self):
        self.shape = self.rng.randint(1, 4), *self.full[2:]
        return ", ".join(self._positions(self.full[axis], self.shape[0]) for axis in (0, 1))

    def axis(self):
        return str(self.rng.randrange(-len(self.full), len(self.full) or 1))

    def along(self):
        """An axis that exists, since `cumsum` of a 0-d array into `out` crashes NumPy."""
        return str(self.rng.randrange(len(self.full)))

    def corner(self):
        """A square part, since `einsum` takes a diagonal of shape (0, 2) from stray memory."""
        side = min(self.full[:2])
        return f"{self.x()}[:{side}, :{side}]"

    def order(self):
        return str(tuple(self.rng.sample(range(len(self.full)), len(self.full))))

    def over(self):
        ndim = len(self.full)
        several = tuple(self.rng.sample(range(ndim), self.rng.randint(0, ndim)))
        axis = self.rng.choice([None, self.axis(), self.axis(), several])
        return f"axis={axis}" + self.rng.choice(["", "", ", keepdims=True"])

    def reshaped(self):
        size = math.prod(self.full)
        first = self.rng.choice([n for n in range(1, 7) if size % n == 0])
        shapes = [(first, -1), (-1, first), (first, 1, size // first), self.full[::-1]]
        return str(self.rng.choice(shapes))

    def few(self):
        return str(min(self.full[0], 4))

    def dtype(self):
        return f"np.{weighted(self.rng, DTYPES)}"
