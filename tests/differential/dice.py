"""Random choices, values and memory layouts, all from one seed."""

import math
import random
from collections import Counter, deque

import hypothesis
import numpy as np
from hypothesis import strategies as st
from scipy import sparse

import opswitch as osw
from opswitch.storage.layout import channels_last, copy_in_order
from tests import sweeps
from tests.support import stored_as

# Integers would be mostly small, and so the same from one run to the next.
SEEDS = st.binary(min_size=6, max_size=6).map(int.from_bytes)
# On both sides of the vector widths, 8 and 16 floats, and of oneDNN's larger blocks.
CHANNELS = (1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 64, 65)
OTHER_DTYPES = ("float64", "float64", "float16", "int32", "int64", "uint8", "int8", "bool")
REFERENCE = {"onednn": False, "mkl": False, "fallback": "ignore", "prefer": "numpy"}
SETTINGS = (
    *[{}, {"prefer": "onednn"}, {"prefer": "onednn"}, {"prefer": "mkl"}] * 2,
    {"onednn": False},
    {"mkl": False, "prefer": "sparse"},
)


# The cases of the running test, by what became of them.
COUNTS = Counter()
_NOTES = deque(maxlen=100)


def run_cases(check, times, *arguments):
    """Call `check(*arguments, seed)` on `times` as many seeds as the active profile asks for.

    It returns the name of what it has compared, or None if the call was refused.
    """
    count = math.ceil(hypothesis.settings().max_examples * times)
    outcomes = Counter()

    def run(seed):
        note(f"{check.__name__}{(*arguments, seed)}")
        outcomes[check(*arguments, seed)] += 1

    if sweeps.is_full:
        # A smaller seed is no simpler a case, so there is nothing to shrink.
        settings = hypothesis.settings(max_examples=count, phases=[hypothesis.Phase.generate])
        settings(hypothesis.given(SEEDS)(run))()
    else:
        _run_first(run, count)
    COUNTS.update({f"{check.__name__}: {name or 'refused'}": n for name, n in outcomes.items()})
    return outcomes


def _run_first(run, count):
    """What so few cases reach must not change with the seeds that a release of Hypothesis draws."""
    for seed in range(count):
        _NOTES.clear()
        try:
            run(seed)
        except BaseException as error:
            error.add_note("\n".join(_NOTES))
            raise


def note(text):
    """Shown if the case fails."""
    if hypothesis.currently_in_test_context():
        hypothesis.note(text)
    else:
        _NOTES.append(text)


class Dice(random.Random):
    def __init__(self, *seed):
        super().__init__(repr(seed))
        self.numpy = np.random.default_rng(self.getrandbits(64))

    def pick(self, *options):
        return self.choice(options)

    def chance(self, probability):
        return self.random() < probability

    def length(self):
        return 0 if self.chance(0.03) else self.pick(1, 1, 2, 2, 3, 4, 5, 7)

    def channels(self):
        return 0 if self.chance(0.01) else self.choice(CHANNELS)

    def shape(self, least=0, most=5):
        shape = [self.length() for _ in range(self.randint(least, most))]
        if shape:
            long = len(shape) < 4 and self.chance(0.1)
            wide = self.pick(257, 2049, 4100) if long else self.channels()
            shape[self.randrange(len(shape))] = wide
        return tuple(shape)

    def axis(self, ndim):
        return self.randint(-ndim, max(ndim - 1, 0))

    def some(self, **options):
        """Each keyword with one of its options, or left out."""
        return {name: self.choice(each) for name, each in options.items() if self.chance(0.5)}


def _sprinkled(*specials):
    def spoil(dice, array):
        for _ in range(dice.pick(1, 1, 2, 1 + array.size // 4 % 50)):
            array.flat[dice.randrange(array.size)] = dice.choice(specials)

    return spoil


def _one_extreme(dice, array):
    limits = np.finfo(array.dtype)
    sizes = limits.max**0.55, limits.smallest_normal, limits.smallest_subnormal, 100
    array.flat[dice.randrange(array.size)] = dice.choice(sizes) * dice.pick(1, -1)


def _scaled(dice, array):
    array *= np.finfo(array.dtype).max ** dice.pick(-1.03, -0.8, -0.3, -0.1, 0.05, 0.3, 0.55, 0.8)


def one_at_the_limit(dice, array):
    array.flat[dice.randrange(array.size)] = np.finfo(array.dtype).max * dice.pick(1, -1)


def near_the_limit(dice, array):
    """All of one sign, since with both the order of a sum decides between NaN and infinity."""
    array[...] = (
        dice.numpy.uniform(0.3, 1, array.shape) * np.finfo(array.dtype).max * dice.pick(1, -1)
    )


def _filled(dice, array):
    array[...] = dice.pick(np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0)


def _tied(dice, array):
    np.round(array, out=array)


def _shifted(dice, array):
    array += dice.pick(-100, -10, 10, 1000)


NOT_FINITE = _sprinkled(np.nan), _sprinkled(np.inf, -np.inf), _sprinkled(np.nan, np.inf, -np.inf, 0)
SPOILERS = (*NOT_FINITE, _one_extreme, _scaled, _scaled, _filled, _tied, _shifted)


def spoil(dice, array, spoilers=SPOILERS):
    """Put special or extreme values into a float array."""
    if array.size and array.dtype.kind == "f":
        with np.errstate(all="ignore"):
            dice.choice(spoilers)(dice, array)


def without_subnormals(array, margin=1):
    """For weights, since docs/accuracy.md lets kernels read the subnormal ones as zero."""
    if array.dtype == np.float32:
        array[np.abs(array) < np.finfo(np.float32).smallest_normal * margin] = 0


def _stepped(array):
    roomy = np.zeros([2 * length for length in array.shape[:2]] + [*array.shape[2:]], array.dtype)
    view = roomy[(*[slice(None, None, 2)] * min(array.ndim, 2), ...)]
    view[...] = array
    return view


def _reversed(array):
    return np.flip(np.flip(array).copy()) if array.ndim else array.copy()


def _shuffled(array):
    """Any order of the axes in memory, chosen by the shape."""
    order = np.random.default_rng(array.shape).permutation(array.ndim)
    return copy_in_order(array, tuple(order.tolist()))


def _unaligned(array):
    view = np.ndarray(array.shape, array.dtype, np.empty(array.nbytes + 1, np.uint8), 1)
    view[...] = array
    return view


def _offset(array):
    """Aligned for its elements, and not for a vector register."""
    view = np.empty(array.size + 1, array.dtype)[1:].reshape(array.shape)
    view[...] = array
    return view


def _offset_channels_last(array):
    order = channels_last(array.ndim)
    return _offset(array.transpose(order)).transpose(np.argsort(order)) if order else _offset(array)


def _read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy


def _unsorted_csr(array):
    """Each row backwards, and each entry twice: once with its value and once as zero."""
    entries = stored_as(array, "csr")
    rows = np.repeat(np.arange(len(array)), np.diff(entries.indptr))
    order = np.lexsort((-entries.indices, rows))
    values = np.stack([entries.data[order], np.zeros_like(entries.data)], 1).ravel()
    parts = values, entries.indices[order].repeat(2), 2 * entries.indptr
    return sparse.csr_array(parts, shape=array.shape)


def _unsorted_rows(array):
    rows = stored_as(array, "row_sparse")
    values = np.concatenate([np.zeros_like(rows.values), rows.values[::-1]])
    return osw.RowSparse(values, np.concatenate([rows.indices, rows.indices[::-1]]), array.shape)


# Each form makes a new array with the values of a dense one.
WRITABLE_FORMS = {
    "plain": np.copy,
    "channels last": lambda array: copy_in_order(array, channels_last(array.ndim)),
    "transposed": lambda array: array.copy("F"),
    "rotated": lambda array: copy_in_order(array, (*range(1, array.ndim), 0)[: array.ndim]),
    "shuffled": _shuffled,
    "stepped": _stepped,
    "reversed": _reversed,
    "unaligned": _unaligned,
    "offset": _offset,
    "offset channels last": _offset_channels_last,
}
DENSE_FORMS = {
    **WRITABLE_FORMS,
    "read-only": _read_only,
    "byte-swapped": lambda array: array.astype(array.dtype.newbyteorder()),
    "constant": osw.constant,
}
SPARSE_FORMS = {
    "csr": lambda array: stored_as(array, "csr"),
    "unsorted csr": _unsorted_csr,
    "coo": sparse.coo_matrix,
    "row_sparse": lambda array: stored_as(array, "row_sparse"),
    "unsorted row_sparse": _unsorted_rows,
}
FORMS = {
    **DENSE_FORMS,
    **SPARSE_FORMS,
    # Only for values that are the same all along the first axis.
    "broadcast": lambda array: np.broadcast_to(array[:1].copy(), array.shape),
}
