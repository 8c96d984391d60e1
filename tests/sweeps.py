"""A plain run takes a sample of each sweep, and `--full` takes all of it."""

import random
from collections import Counter, defaultdict

# `pytest_configure` sets it, before any test is collected.
is_full = False


def sized(quick, full):
    return full if is_full else quick


def sample(cases, count, seed=0):
    """`count` of the cases, in their order and the same in every run, or all with `--full`."""
    cases = list(cases)
    if is_full or len(cases) <= count:
        return cases
    chosen = random.Random(repr(seed)).sample(range(len(cases)), count)
    return [cases[at] for at in sorted(chosen)]


def left_out(items):
    """What a plain run does without: tests marked `full`, and most of those marked `sweep`."""
    by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sweep") and hasattr(item, "callspec"):
            by_test[item.parent, item.originalname].append(item)
    spare = {item for cases in by_test.values() for item in _spare(cases)}
    return spare | {item for item in items if item.get_closest_marker("full")}


def _spare(cases):
    """The cases left when each value of each parameter has had its turns, spread at random.

    `one_in` is for a single long list, in which every case has a value of its own.
    """
    options = cases[0].get_closest_marker("sweep").kwargs
    if "one_in" in options:
        return {*cases} - {*cases[:: options["one_in"]]}
    turns = options.get("turns", 1)
    values, had = {item: _values(item) for item in cases}, Counter()
    random.Random(cases[0].originalname).shuffle(cases)
    for least in range(len(values[cases[0]]), 0, -1):
        for item in cases:
            if item in values and sum(had[each] < turns for each in values[item]) >= least:
                had.update(values.pop(item))
    return values.keys()


def _values(item):
    """One for each `parametrize` and each fixture, so that a row of a table counts as a whole."""
    given, rows = dict(item.callspec.params), []
    for mark in item.iter_markers("parametrize"):
        names = mark.args[0]
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        rows.append(tuple((name, id(given.pop(name))) for name in names))
    return [*rows, *((name, id(value)) for name, value in given.items())]
