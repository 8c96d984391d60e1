import copy
import enum
import inspect
import pickle
from typing import Literal

import numpy as np
import pytest

import opswitch as osw
from opswitch import Spec, Tensor, ops

X = np.float32([1, -2, 3])


class Side(enum.Enum):
    LEFT = "left"
    RIGHT = "right"


def test_three_lines_make_an_operator_with_out_and_req():
    @osw.operator
    def triple(x: Tensor) -> Tensor:
        return 3 * x

    out = np.ones(3, np.float32)
    assert triple(X, out=out, req="add") is out
    assert out.tolist() == [4, -5, 10]
    assert osw.invoke("triple", x=X).tolist() == ops.triple(X).tolist() == [3, -6, 9]
    assert list(inspect.signature(triple).parameters) == ["x", "out", "req"]
    assert pickle.loads(pickle.dumps(triple)) is copy.deepcopy(triple) is triple


def test_a_second_registration_cites_both_places_unless_it_replaces():
    def first(x):
        return x + 1

    def second(x):
        return x + 2

    osw.operator(first, name="Bump", aliases=["bump_up"])
    with pytest.raises(osw.OpswitchError) as refusal:
        osw.operator(second, name="bump_up")
    for function in (first, second):
        assert f"{__file__}:{function.__code__.co_firstlineno}" in str(refusal.value)
    assert osw.invoke("bump_up", X)[0] == 2

    osw.operator(second, name="Bump", replace=True)
    assert osw.invoke("Bump", X)[0] == osw.invoke("bump_up", X)[0] == 3


def test_a_rule_is_never_overwritten_silently():
    with pytest.raises(osw.OpswitchError, match="replace=True"):
        ops.sqrt.infer_storage(lambda query: "Fallback")
    ops.sqrt.infer_storage(replace=True)(lambda query: "Fallback")
    assert osw.infer_storage("sqrt", ["csr"])[0] == "Fallback"


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(osw.OpswitchError, match="Did you mean 'convolution'"):
        osw.invoke("Convolutoin", X)
    with pytest.raises(AttributeError, match="Did you mean 'softmax'"):
        _ = ops.sofmax


@pytest.mark.parametrize(
    ("body", "options", "message"),
    [
        (lambda x, *, out=None: x, {}, "cannot be named 'out'"),
        (lambda x, *, req="write": x, {}, "cannot be named 'req'"),
        (lambda x, level=0.5: x, {}, "put a `\\*` before it"),
        (lambda x, **rest: x, {}, "list each attribute"),
        (lambda x: x, {"mutates": ("y",)}, "mutates must name inputs"),
        (lambda x: x, {"num_outputs": -1}, "num_outputs must be"),
        (lambda x: x, {"outputs": 2}, "no option 'outputs'"),
    ],
)
def test_a_wrong_declaration_is_refused_at_once(body, options, message):
    with pytest.raises(osw.OpswitchError, match=message):
        osw.operator(body, name="Wrong", **options)


@pytest.fixture
def seen():
    attributes = {}

    @osw.operator
    def typed(
        x: Tensor,
        *,
        count: int = 1,
        level: float = 0.5,
        flag: bool = False,
        mode: Literal["up", "down"] = "up",
        sizes: tuple[int, ...] = (),
        pair: tuple[int, float] | None = None,
        side: Side = Side.LEFT,
        table: dict | None = None,
    ) -> Tensor:
        attributes.update(locals())
        return x.copy()

    return attributes


@pytest.mark.parametrize(
    ("name", "given", "received"),
    [
        ("count", np.int64(3), 3),
        ("level", 2, 2.0),
        ("level", np.float32(0.25), 0.25),
        ("flag", np.True_, True),
        ("sizes", [1, np.int32(2)], (1, 2)),
        ("sizes", np.arange(2), (0, 1)),
        ("pair", [1, 2], (1, 2.0)),
        ("side", "right", Side.RIGHT),
        ("table", {"a": 1}, {"a": 1}),
    ],
)
def test_attributes_arrive_in_the_type_of_their_hint(seen, name, given, received):
    osw.invoke("typed", X, **{name: given})
    assert repr(seen[name]) == repr(received)


@pytest.mark.parametrize(
    ("name", "good", "bad", "accepted"),
    [
        ("count", 1, 1.0, "an integer"),
        ("count", 1, True, "an integer"),
        ("level", 1.0, "1", "a number"),
        ("flag", True, 1, "True or False"),
        ("mode", "down", "dwon", "one of 'up', 'down'.*Did you mean 'down'"),
        ("sizes", (1, 1), (1, 1.0), "each item an integer"),
        ("pair", (1, 2), (1, 2, 3), "a tuple \\(an integer, a number\\) or None"),
    ],
)
def test_a_wrong_attribute_is_refused_even_after_an_equal_good_one(seen, name, good, bad, accepted):
    for _ in range(2):
        osw.invoke("typed", X, **{name: good})
    with pytest.raises(osw.OpswitchError, match=f"typed: attribute '{name}' must be .*{accepted}"):
        osw.invoke("typed", X, **{name: bad})


def test_an_unknown_attribute_suggests_the_nearest_even_on_a_cached_plan(seen):
    osw.invoke("typed", X)
    with pytest.raises(TypeError, match="typed: .*no attribute 'levle'.*Did you mean 'level'"):
        osw.invoke("typed", X, levle=1.0)


def test_optional_and_variadic_inputs_reach_the_rule_only_when_present():
    queries = []

    @osw.operator(num_outputs=lambda attrs, count: count)
    def each_doubled(first: Tensor, second: Tensor | None = None, *rest: Tensor):
        return [2 * x for x in (first, second, *rest) if x is not None]

    each_doubled.infer_storage(lambda query: queries.append(query.stypes) or "FCompute")
    assert [len(each_doubled(*inputs)) for inputs in ([X], [X, None, X, X], [X, X])] == [1, 3, 2]
    assert list(map(len, queries)) == [1, 3, 2]
    with pytest.raises(TypeError, match="input 'first' is required"):
        each_doubled()


def test_a_runtime_attribute_shares_one_plan_and_is_hidden_from_rules():
    prepared = []

    @osw.operator
    def scaled(x: Tensor, *, factor: osw.Runtime[float]) -> Tensor:
        return x * factor

    @scaled.fcompute(prepared=True, unless=lambda x: None)
    def scaled_natively(x):
        prepared.append(x)
        return lambda x, out, *, factor: np.multiply(x, factor, out=out)

    assert [scaled(X, factor=factor)[0] for factor in (2, 3.0)] == [2, 3]
    assert prepared == [Spec((3,), "float32")]
    with pytest.raises(osw.OpswitchError, match="'factor' must be a number"):
        scaled(X, factor="2")
    with pytest.raises(osw.OpswitchError, match="'factor' is required"):
        scaled(X)
