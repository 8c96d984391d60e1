"""The templates that `scripts.py` fills.

`$NAME` is a slot. Slots with the same name and digit in one template get the same text.

    $v      a variable that holds a vector as long as `x`
    $l      such a variable, or a writable view of that length
    $r      a vector that may be large, and so is never stored
    $b      a vector within small, fixed bounds
    $e      a vector that is no larger than those which exist
    $s $c   a number; a condition
    $i      an index from 0 to 2
    $new    a variable that later statements may read
    $t      a variable of this template only
    $j $row an index and a vector that the body of the template's loop may read

Every value is a small whole number, so each sum is exact in any order. What may raise is added to
`total`, which each return includes.
"""

import re


def _forms(text):
    """Templates are separated by an empty line."""
    return tuple(text.strip().split("\n\n"))


def _lines(text):
    """Templates are separated by a line's end, or by ` | `."""
    return tuple(form for line in text.strip().splitlines() for form in line.split(" | "))


VIEWS = _lines("""
$v[::-1] | $v[:] | m[$i] | m[-1] | m.T[:, $i] | np.asarray($v) | $v.reshape(-1) | $v[None][0]
TABLE[: len(x)] | TABLE[-x.size :] | GRID[: len(x)] | WINDOW[: x.shape[0]] | lib.TABLE[: len(x)]
CONFIG["w"][: len(x)] | LEFT.shared["w"][: len(x)] | UNIT.m[: len(x)] | STATE[: len(x)]
""")

RAW = _lines("""
$l + $l | $l - $l | $l * $l | $l * $s | $l + $s | $s - $l | $l * $s + $l | $l * $l - $s
$l + ($r) | ($r) - $l | 2 * ($r) | $l ** 2 | np.add($l, $s) | np.where($l > $s, $r, $l)
$l.cumsum() | m.sum(axis=0) + $l | (m * $l).max(axis=0) | $l[:3] @ m | (m @ $l) @ m
($l[:, None] * $l).sum(axis=1) | $l - $l.min() | $l * ($l > 0) | np.array([$l, $l]).sum(axis=0)
np.stack([$l, $l])[$i] + $s | $l + np.arange(len(x)) | $l + np.array([$s, $s]).max()
$l + np.asarray([1, 2, 3])[$i] | $l + asarray($l)
""")

# These leave the function's own text, or need Python.
RAW_WITH_CALLS = _lines("""
scaled($l) | scaled($l, $s) | scaled(v=$l, shift=$s) | lib.scaled($l, by=$s) | added($l, $l, $l)
added(*[$l, $l], **{"start": $s}) | folded($l) | lib.folded($l) | noisy($l) | twice($l)
UNIT.apply($l) | UNIT($l) | Base.flipped($l) + $s | Unit.offset($l) | STEPS[$i]($l) | HALF($l)
(lambda u, z=$s: u * z)($l) | sum(u * $s for u in ($l, $l)) | sum([$l * z for z in range(3)])
{z: $l + z for z in range(3)}[$i] | $l + np.array([z % 3 for z in $l]) | sum(shifts($l, 2))
sum(map(scaled, [$l, $l])) | ($l if $c else $l + 1) | repeated($l, $i) | Unit($s).apply($l)
$l + RNG.integers(-3, 4, len(x)) | $l + UNIT.rng.integers(0, 3) | $l + permutation(len(x))
RNG.permutation($l) | $l * DICE.randint(0, 2) | $l + tick()
""")

BOUNDED = _lines("""
np.clip($r, -9, 9) | ($r).clip(-5, 6) | ($r) % 7 - 3 | np.minimum(abs($r), 8) | np.mod($r, 5)
""")

NO_LARGER = _lines("""
-$l | np.abs($l) | np.maximum($l, $l) | np.where($l > $l, $l, $l) | np.roll($l, 1) | np.sort($l)
$l.copy() | np.array($l) | $l // 2 | np.concatenate([$l[1:], $l[:1]]) | m.min(axis=0) | $l
""")

NUMBERS = _lines("""
$n | $n | $n | k | k | total | $v.sum() | $l.max() | np.min($l) | $l[$i] | m[$i, $i] | len(x)
GAIN | lib.GAIN | CONFIG["k"] | RIGHT.shared["k"] | Base.gain | UNIT.gain | UNIT.level | TAPS[$i]
""")

NUMBERS_WITH_CALLS = _lines("""
$py($v.sum()) | $v[$i].item() | len(LOG) | CONFIG.get("extra", 1) | COUNT | len($v[$v > 0])
max($v.tolist()) | int(np.argmax($l)) | getattr(UNIT, "extra", 2)
""")

CONDITIONS = _lines("""
flag | not flag | k > $n | DEBUG | CONFIG["k"] > 1 | len(x) > 4 | x.shape[0] % 2 | m.ndim == 2
$v.sum() > $n | $l[$i] < $l[$i] | np.any($l > 3) | ($l >= $l).all() | $s > $s | total % 2
flag and $v.max() > 2 | $v.min() < -2 or k == 1 | -3 < $v[0] < 3 | x is y | "extra" in CONFIG
isinstance(k, int) | np.array_equal($l, $l)
""")

ARRAY_STATEMENTS = _forms("""
$new = $e

$new, $new = $e, $e

$new = $l

total = (total + ($r).sum()) % 11

total = (total + $l @ $l) % 13

$v += $b

$l[...] = $e

$l[1:] = $l[:-1]

$l[$i] = $s % 5

$l[::2] -= 1

$v1[$v1 > $n] = $n

np.negative($l, out=$l)

m[$i] = $e

m[:, $i] += 1

m = (m + $l) % 5

$t1 = np.zeros(len(x)$dtype)
$t1[1:] = ($e)[1:]
$t1[$i] += $s % 3
$new = $t1

$t1 = zeros((2, len(x))$dtype)
$t2 = $t1[1]
$t2[:] = $e
$t1[0, :2] = $l[1:3]
$new = $t1.max(axis=0)
$new = $t2

$t1 = $l.copy()
$t2 = $t1[::-1]
$t2[$i] = $s % 7
$new = $t1

$t1 = np.empty_like($v)
$t1[:2] = $n
$t1[2:] = $l[2:]
$new = $t1

$t1 = np.zeros(3, int)
$t1[1] = 2
$new = np.roll($l, int($t1[1]))
total = (total + $l[$t1].sum() + len($t1.tolist())) % 11

$t1 = np.ones(len(x)$dtype)
$t2 = $t1 * 2
$t1[0] = $s % 5
$new = np.maximum($t1, $t2)

$t1 = np.arange(3)
if $t1.sum() == 3:
    total = (total + $l[$t1[2]]) % 11

$t1 = np.array([$s, $s, $s])
total = (total + $t1 @ $l[:3]) % 11
""")

CONTROL = _forms("""
if $c:
    $block

if $c:
    $block
else:
    $block

if $c:
    $new1 = $e
elif $c:
    $new1 = $e
    $effect
else:
    $new1 = $l

if $c:
    $return

for $j in range($count):
    $loop

for $j in range($count):
    $loop
else:
    $block

for $row in m:
    $loop

for $j, $row in enumerate([$e, $l]):
    $loop

for $row in shifts($l, $count):
    $loop

for $t1, $t2 in zip($l, TAPS):
    total = (total + $t1 * $t2) % 11

$t1 = 0
while $t1 < 3 and ($c):
    $t1 += 1
    $loop
else:
    $block

$t1 = np.abs($b)
while $t1.max() > 1:
    $t1 = $t1 // 2
    $loop

$t1 = np.zeros(len(x)$dtype)
for $t2 in range(1, len(x)):
    $t1[$t2] = ($t1[$t2 - 1] + $l[$t2]) % 5
$new = $t1

$t1 = []
for $j1 in range(3):
    $t1.append(($r) % 5 + $j1)
$new = np.array($t1)[$i]

try:
    $block
    $risk
    $block
except (ArithmeticError, LookupError, ValueError, AssertionError):
    $block

try:
    $risk
except (IndexError, np.linalg.LinAlgError, ZeroDivisionError) as error:
    LOG.append(isinstance(error, IndexError))
except (KeyError, AssertionError, ValueError):
    $block
else:
    $block
finally:
    $effect

try:
    $block
finally:
    $effect

try:
    $new1 = $b
    $risk
except Exception:
    $new1 = $e

with contextlib.suppress(LookupError, ValueError, ArithmeticError, AssertionError):
    $risk
    $block

with np.errstate(all="ignore"):
    $block

with Scope() as $t1:
    $block
    total = (total + $t1) % 11

with raised_gain():
    $new = ($l * GAIN) % 7

if $c:
    $t1 = $e
$array
try:
    total = (total + $t1.sum()) % 11
except NameError:
    total = total + 1

if $t2 := bool($c):
    $t1 = $e
$effect
if $t2:
    total = (total + $t1[0]) % 11

$t1 = $e
$new = np.maximum($t1, $l)
del $t1

def $t1(u, z=$s):
    nonlocal total
    total = (total + u.sum() + z) % 11
    return (u + $l) % 5
$new = $t1($l)
$array
$new = $t1($e, 1)

$t1 = $e
$t2 = lambda: ($t1 + $l) % 7
$t1 = $e
$new = $t2()

$t1 = shifts($l, 3)
$new = next($t1)
$array
$new = next($t1)

$t1 = {"u": $e, "z": $l}
$t2 = $t1
$t2["u"] = $e
$new = $t1["u"]

$t1 = $l
total = (total + $t1[$t1 > $n].sum()) % 11

$t1 = np.unique($l)
total = (total + len($t1) + ($t1 * 2).max()) % 11

total = (total + np.setdiff1d($l, $l).sum() + np.nonzero($l)[0].size) % 11

$t1 = np.ones(int(abs($l[0])) % 3 + 1$dtype)
total = (total + ($t1 * $s).sum() + $l[: len($t1)].max()) % 11
""")

HELPER_CALLS = _lines("""
$helper($l, $e, m) | $helper($e, $l, m, k, flag=flag) | $helper($v1, $v1, m=m, k=$n)
$helper($l, $l, m, $n, $l, $s) | $helper(*($e, $l), m, flag=bool($c))
""")

EFFECTS = _lines("""
print("at", $s) | print($l) | print(f"{$v.sum()} of {len(x)}") | LOG.append($e) | LOG.append($s % 5)
CONFIG["k"] = $s % 4 | CONFIG["extra"] = $n | CONFIG.pop("extra", None) | CONFIG["last"] = $l
LEFT.shared["k"] = $n | UNIT.extra = $s % 3 | UNIT.level = $s % 3 | Base.gain = $s % 3
UNIT.m = (UNIT.m + $s) % 7 | UNIT.update($l) | GRID[:] = (GRID + $s) % 5 | WINDOW[: len(x)] += $b
GRID[1:] = GRID[:-1] | TABLE[$i] = $s % 5 | lib.GAIN = $s % 3 | COUNT += 1 | GAIN = $s % 3
STATE = (STATE + $s) % 7 | STATE += 1 | TAPS[$i] = $n | RNG.shuffle($l) | bump($l) | $v.sort()
""")

RISKS = _forms("""
total = (total + $l[k + 2 if isinstance(k, int) else 7]) % 11

total = (total + $l[int(abs($v[0])) % 9]) % 11

total = (total + $l[np.abs($l).astype(int) % 6].sum()) % 11

total = (total + np.linalg.solve(np.diag(1 - ($l[:2] > 2)), $l[:2]).astype(int).sum()) % 11

total = (total + CONFIG["extra"]) % 11

total = (total + {0: 1, 1: 2}[int($v.sum()) % 3]) % 11

total = (total + 6 // k) % 11

total = (total + 6 // int($v.sum() % 3)) % 11

total = (total + $v1[$v1 > 2].max()) % 11

total = (total + checked($l).sum()) % 11

assert np.all($l > -4), "too low"

if $c:
    raise ValueError("refused")
""")

# A module holds those that it names, in this order.
PARTS = {
    "contextlib": "import contextlib",
    "functools": "import functools",
    "random": "import random",
    "types": "import types",
    "asarray": "from numpy import asarray",
    "zeros": "from numpy import zeros",
    "permutation": "from numpy.random import permutation",
    "GAIN": "GAIN = $n",
    "COUNT": "COUNT = 0",
    "DEBUG": "DEBUG = $flag",
    "LOG": "LOG = []",
    "TAPS": "TAPS = [$n, $n, $n]",
    "TABLE": "TABLE = $data",
    "STATE": "STATE = $data",
    "HELD": "HELD = $data",
    "GRID": "GRID = np.tile($data, 2)[:10].copy()",
    "WINDOW": "WINDOW = GRID[2:]",
    "CONFIG": 'CONFIG = {"k": $n, "w": $data}',
    "LEFT": "LEFT = types.SimpleNamespace(shared=CONFIG)",
    "RIGHT": "RIGHT = types.SimpleNamespace(shared=CONFIG)",
    "RNG": "RNG = np.random.default_rng(5)",
    "DICE": "DICE = random.Random(5)",
}
_DEFINITIONS = _forms("""
def scaled(v, by=2, *, shift=0):
    return v * by + shift

def added(*vs, start=0):
    for v in vs:
        start = start + v
    return start

def folded(v):
    if v.sum() > 0:
        return v - GAIN
    return -v

def noisy(v):
    doubled = v * 2
    print("noisy", doubled.max())
    return doubled - 1

def repeated(v, times):
    return v + 0 if times <= 0 else repeated(v[::-1] + 1, times - 1)

def checked(v):
    if v.max() > 4:
        raise ValueError("too high")
    return v + 1

def bump(v):
    v[1:] += 1

def shifts(v, count):
    for step in range(count):
        yield (v + step) % 5

def counter():
    ticks = 0
    def advance():
        nonlocal ticks
        ticks = (ticks + 1) % 5
        return ticks
    return advance

tick = counter()

def passing(fn):
    @functools.wraps(fn)
    def wrapper(*args, **kwargs):
        return fn(*args, **kwargs)
    return wrapper

def counted(fn):
    def wrapper(*args, **kwargs):
        wrapper.calls += 1
        result = fn(*args, **kwargs)
        LOG.append(wrapper.calls)
        return result
    wrapper.calls = 0
    return wrapper

@passing
def twice(v):
    return v + v

HALF = functools.partial(scaled, by=-1)

STEPS = [np.negative, scaled, lambda v: v + GAIN]

@contextlib.contextmanager
def raised_gain():
    global GAIN
    GAIN += 1
    try:
        yield
    finally:
        GAIN -= 1

class Scope:
    def __enter__(self):
        LOG.append("enter")
        return 2
    def __exit__(self, kind, error, traceback):
        LOG.append(kind is None)

class Base:
    gain = 2
    def __init__(self, bias=1):
        self.bias = bias
        self.m = $data
    def apply(self, v):
        return v * self.gain + self.bias
    def update(self, v):
        self.m = (self.m + v.sum()) % 7
    @property
    def level(self):
        return self.bias + self.gain
    @level.setter
    def level(self, value):
        self.bias = value
    @staticmethod
    def flipped(v):
        return v[::-1]
    @classmethod
    def offset(cls, v):
        return v + cls.gain

class Unit(Base):
    def apply(self, v):
        return super().apply(v) - 1
    def __call__(self, v):
        return self.apply(v[::-1])

UNIT = Unit()
UNIT.rng = np.random.default_rng(6)
""")
PARTS |= {re.search(r"^(?:def |class )?(\w+)", text, re.M)[1]: text for text in _DEFINITIONS}

# Run between calls, in a module that has every part which the change names.
CHANGES = _lines("""
GAIN = $n | GAIN = $py($n) | COUNT = $n | DEBUG = not DEBUG | LOG.clear() | LOG = [] | TAPS[1] = $n
TAPS = [$n, $n, $n] | TABLE[:] = $data | TABLE[1] += 1 | TABLE = $data | STATE = $data | STATE += 1
GRID[2:] = $data | WINDOW = GRID[:8] | WINDOW = WINDOW.copy() | HELD[:] = $data | CONFIG["k"] = $n
CONFIG["w"] = $data | CONFIG["w"][:] = $data | CONFIG["extra"] = $n | CONFIG.pop("extra", None)
CONFIG = {"k": $n, "w": $data} | LEFT.shared = dict(CONFIG) | RNG = np.random.default_rng(7)
CONFIG["w"] = TABLE | STATE = TABLE | scaled.__defaults__ = ($n,) | STEPS.reverse()
scaled.__kwdefaults__["shift"] = $n | def scaled(v, by=3, *, shift=1): return v * by - shift
scaled.__code__ = (lambda v, by, *, shift: v + by + shift).__code__ | def folded(v): return v + $n
twice = lambda v: v * $n | tick = counter() | Base.gain = $n | Unit.gain = $n | UNIT.gain = $n
UNIT.bias = $n | UNIT.m[:] = $data | UNIT.m = $data | UNIT.extra = $n
Base.apply = lambda self, v: v - self.gain | UNIT.apply = lambda v: v + $n
Base.level = property(lambda self: $n, Base.level.fset) | UNIT.__dict__.pop("gain", 0)
""")

_SIGNATURE = "x, y, m, k=1, flag=False"
_METHOD = {
    "l": _lines("self.m[: len(x)]"),
    "s": _lines("self.gain | self.bias | self.level | type(self).gain"),
    "r": _lines("self.apply($l) | super().apply($l) | self.offset($l)"),
    "effect": _lines("""
self.m = (self.m + $s) % 7 | self.m[: len(x)] = $e | self.last = $e | self.level = $s % 3
self.update($l) | self.bias = $s % 4
"""),
    "change": _lines("""
model.bias = $n | model.gain = $n | Model.gain = $n | model.m[:] = $data | model.m = $data
"""),
}
_FUNCTION = {"change": _lines("body.__defaults__ = ($n, $flag)")}
_CLOSURE = {
    "l": _lines("memory[: len(x)]"),
    "s": _lines("rate"),
    "effect": _lines("rate = $s % 3 | memory = (memory + $s) % 7 | memory[: len(x)] = $e"),
    "change": _lines("adjust($n, $data) | kept[:] = $data"),
}
_MODEL = (
    "class Model(Unit):\n    def {0}(self, {1}):\n        $body\nmodel = Model()\nentry = model"
)
_BODY = f"def body({_SIGNATURE}):\n    $body\n"

# The text that defines `entry`, and the templates that only it can use.
ENTRIES = {
    "function": (_BODY + "entry = body", _FUNCTION),
    "lambda": (
        _BODY + f"entry = lambda {_SIGNATURE}: body(np.abs(x), y, m, k + 1, flag=flag)",
        _FUNCTION,
    ),
    "decorated": ("@passing\n" + _BODY + "entry = body", {}),
    "decorated with effects": ("@counted\n" + _BODY + "entry = body", {}),
    "method": (_MODEL.format("run", _SIGNATURE) + ".run", _METHOD),
    "object": (_MODEL.format("__call__", _SIGNATURE), _METHOD),
    "closure": (
        f"""def make(rate, memory):
    def body({_SIGNATURE}):
        nonlocal rate, memory
        $body
    def adjust(*values):
        nonlocal rate, memory
        rate, memory = values
    return body, adjust
kept = $data
entry, adjust = make($n, kept)""",
        _CLOSURE,
    ),
}
