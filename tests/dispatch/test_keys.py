"""Attributes that compare equal and are not the same get plans of their own."""

import dataclasses
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pytest

import opswitch as osw
from opswitch.dispatch import keys
from tests.support import one_graph


class Gain(NamedTuple):
    value: Any


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: Any


class Unpicklable(Frozen):
    def __reduce_ex__(self, protocol):
        raise TypeError


WRAPPERS = {
    "named tuple": (Gain, lambda gain: gain.value),
    "dataclass": (Frozen, lambda gain: gain.value),
    "unpicklable": (Unpicklable, lambda gain: gain.value),
    "nested": (lambda x: Gain((Frozen(x),)), lambda gain: gain.value[0].value),
    "frozenset": (lambda x: frozenset([x]), min),
}


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("kind", WRAPPERS)
def test_three_is_not_three_point_zero(kind, compiled):
    wrap, unwrap = WRAPPERS[kind]

    @osw.operator
    def amplified(x, *, gain):
        return x * unwrap(gain)

    def call(x, gain):
        return amplified(x, gain=gain)

    call = one_graph(call) if compiled else call
    x = np.uint8([100])
    assert [call(x, wrap(gain)).item() for gain in (3, 3.0, 3)] == [44, 300, 44]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Gain(0.0), Gain(-0.0)),
        (Gain(1), Gain(True)),
        (Decimal("1.0"), Decimal("1.00")),
        (range(0), range(1, 1)),
        (np.ma.array([1], mask=False), np.ma.array([1], mask=True, fill_value=1)),
    ],
)
def test_values_that_a_body_can_tell_apart_have_other_keys(first, second):
    assert keys.value_key(first) != keys.value_key(second)


def test_an_equal_value_of_a_local_class_finds_its_plan():
    class Local(NamedTuple):
        function: Any
        value: float

    assert keys.value_key(Local(np.sin, 1.5)) == keys.value_key(Local(np.sin, 1.5))
    assert keys.value_key(Local(np.sin, 1.5)) != keys.value_key(Local(np.cos, 1.5))


def test_the_keys_of_a_dict_argument_keep_their_types():
    scaled = one_graph(lambda terms: next(x * key for key, x in terms.items()))
    assert [scaled({key: np.uint8([100])}).item() for key in (3, 3.0)] == [44, 300]
