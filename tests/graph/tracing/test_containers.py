"""Containers and objects as arguments and results, and methods."""

import dataclasses
import enum
import functools
import gc
import pickle
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest

import opswitch as osw
from tests.graph.tracing.promise import assert_as_plain, assert_same, cases, function_of, under_vjp
from tests.support import normal, one_graph

X, Y = normal(3), normal(3, seed=1)
TRANSFORMS = pytest.mark.parametrize("transform", [one_graph, under_vjp], ids=["compile", "vjp"])


class Plain:
    def __init__(self, w, gain):
        self.w, self.gain = w, gain

    def scaled(self, x):
        return x * self.w * self.gain


class Allocating(Plain):
    def __new__(cls, w=None, gain=None):
        return super().__new__(cls)


class OwnAttributes(dict):
    def __init__(self, w, gain):
        super().__init__(w=w, gain=gain)
        self.__dict__ = self


class Labelled(Plain):
    def __init__(self, w, gain):
        super().__init__(w, gain)
        self.labels, self.scratch = np.array(["cat", "dog"]), b"ab"


class Empty:
    pass


Data = dataclasses.make_dataclass("Data", ["w", "gain"])
Slotted = dataclasses.make_dataclass("Slotted", ["w", "gain"], slots=True)
Frozen = dataclasses.make_dataclass("Frozen", ["w", "gain"], frozen=True)
MUTABLE = [Plain, Allocating, Labelled, Data, Slotted, SimpleNamespace]
HOLDERS = [*MUTABLE, Frozen, OwnAttributes, namedtuple("Pair", "w gain")]


@pytest.mark.parametrize("holder", HOLDERS)
def test_each_call_reads_what_an_object_holds_now(holder):
    fast, given = one_graph(lambda o: o.w * o.gain), holder(w=X.copy(), gain=2.0)
    assert_same(fast(given), X * 2)
    given.w[:] = Y
    assert_same(fast(given), Y * 2)
    assert_same(fast(holder(w=X, gain=3.0)), X * 3)


@TRANSFORMS
@pytest.mark.parametrize("holder", HOLDERS)
def test_an_object_is_returned_with_real_arrays(holder, transform):
    calls = (X, 2.0), (Y, 3.0)
    assert_as_plain(lambda x, gain: holder(w=x * 2, gain=gain + 1), *calls, transform=transform)


@TRANSFORMS
@pytest.mark.parametrize("holder", [*MUTABLE, OwnAttributes])
def test_changes_to_an_object_reach_the_caller(holder, transform):
    def step(o):
        o.w -= 1
        o.w, o.gain = o.w * o.gain, o.gain + 1
        return o

    given, traced = holder(w=X.copy(), gain=2.0), transform(step)
    first = given.w
    assert traced(given) is traced(given) is given
    assert_same((first, given.w, given.gain), (X - 1, ((X - 1) * 2 - 1) * 3, 4.0))


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_gradient_has_the_class_of_its_argument(holder):
    (gradient,) = osw.vjp(lambda o: o.w * o.gain, holder(w=X, gain=2.0))[1](Y)
    assert type(gradient) is holder
    assert_same(gradient.w, 2 * Y)


@TRANSFORMS
@pytest.mark.parametrize(
    "source",
    cases("""
    d['z'] = d['a'] + 1; None | d.pop('a', 0) | d.clear() | [d, d] | list(d.values())
    d['a'] -= 1; d['b'] | d['l'][0] = d['a'] + 1; None | d['l'].reverse() | d['n'] += 1; d['n']
    d['a'], d['b'] = d['b'], d['a']; None | d['s'].add(len(d['s'])) | slice(d['n'])
    OrderedDict(z=d['a'] + 1, a=1) | defaultdict(list, a=-d['a']) | Counter(a=-d['a'])
    deque([-d['a']], 3) | {d['n']}
    """),
)
def test_containers_are_read_changed_and_returned(source, transform):
    kinds = {each.__name__: each for each in (OrderedDict, defaultdict, Counter, deque)}
    calls = [({"b": X, "a": Y, "l": [X * 2, Y * 2], "n": n, "s": {7}},) for n in (1, 2)]
    assert_as_plain(function_of("d", source, **kinds), *calls, transform=transform)


def test_keywords_keep_their_order():
    fast = one_graph(lambda **parts: np.concatenate(list(parts.values())))
    assert_same((fast(b=X, a=Y), fast(a=Y, b=X)), (np.append(X, Y), np.append(Y, X)))


@TRANSFORMS
@pytest.mark.parametrize("holder", [Empty, SimpleNamespace, lambda: Plain(1, 2)])
def test_an_object_without_arrays_can_be_given_one(holder, transform):
    given, store = holder(), transform(lambda o, x: setattr(o, "last", -x))
    for x in (X, Y):
        store(given, x)
        assert_same(given.last, -x)


def test_a_loss_may_store_values_in_what_is_not_differentiated():
    class Model:
        def loss(self, w, state, *, log):
            self.last, state["mean"] = -w, w.mean()
            log.append(w * 2)
            return w.sum()

    model, state, log = Model(), {}, []
    osw.value_and_grad(model.loss)(X, state, log=log)
    assert_same((model.last, state, log), (-X, {"mean": X.mean()}, [X * 2]))


@pytest.mark.parametrize("before", [0, 1000])
def test_a_loss_leaves_real_values_in_what_it_closes_over(before):
    history, holder, latest = [0] * before, Slotted(None, None), None

    def loss(w):
        nonlocal latest
        total = latest = (w * w).sum()
        history.append(total)
        print(end="")
        holder.w, holder.gain = {"pair": (-w, 1)}, Plain(w * 2, 3)
        return total

    osw.value_and_grad(loss)(X)
    assert_same((history[before:], latest), ([(X * X).sum()], (X * X).sum()))
    assert_same((holder.w, holder.gain), ({"pair": (-X, 1)}, Plain(X * 2, 3)))


def test_tokens_and_members_of_an_enum_keep_their_identity():
    missing, mode = Empty(), enum.Enum("Mode", "UP DOWN")
    fast = one_graph(lambda x, token: x if token is missing or token is mode.UP else -x)
    found = [fast(X, each) for each in (missing, Empty(), mode.UP, mode.DOWN)]
    assert_same(found, [X, -X, X, -X])


@pytest.mark.parametrize("bind", [lambda o: o.scaled, lambda o: functools.partial(Plain.scaled, o)])
def test_a_callable_argument_reads_its_object_anew(bind):
    fast, given = one_graph(lambda call, x: call(x)), Plain(X, 2.0)
    fast(bind(given), X)
    given.w, given.gain = Y, 3.0
    assert_same(fast(bind(given), X), X * Y * 3)


def test_a_returned_function_holds_real_arrays_but_has_no_gradient():
    def closing(x):
        y = -x
        return lambda: y

    made = one_graph(closing)
    assert_same([each() for each in (made(X), made(Y))], [-X, -Y])
    with pytest.raises(osw.OpswitchError, match="holds a traced value"):
        osw.vjp(closing, X)


@pytest.mark.parametrize("wrap", [lambda y: MappingProxyType({0: y})[0], lambda y: next(iter([y]))])
def test_an_object_that_cannot_be_made_again_is_made_by_python(wrap):
    with osw.config(prefer="numpy"):
        assert_same(osw.compile(lambda x: wrap(-x))(X), -X)
    with pytest.raises(osw.OpswitchError, match="(?s)gives a list_iterator.*test_containers.py"):
        one_graph(lambda x: iter([-x]))(X)


def test_an_object_with_a_finalizer_is_read_and_finalized_once():
    closed = []
    closing = type("Closing", (Plain,), {"__del__": lambda self: closed.append(1)})
    assert_same(one_graph(lambda o: -o.w)(closing(X, 1.0)), -X)
    gc.collect()
    assert closed == [1]


class Optimizer:
    def __init__(self):
        self.w, self.steps = np.ones(3, np.float32), 0

    @one_graph
    def step(self, gradient):
        self.steps += 1
        self.w -= gradient / self.steps

    @one_graph
    def twice(this, gradient):
        this.step(gradient)
        this.step(gradient)


def test_a_compiled_method_changes_its_own_object():
    first, second = Optimizer(), Optimizer()
    first.step(X)
    first.twice(X)
    second.step(Y)
    assert_same((first.w, first.steps), (1 - X - X / 2 - X / 3, 3))
    assert_same((second.w, second.steps), (1 - Y, 1))


def test_a_compiled_method_has_a_name_and_a_plan_and_pickles():
    method = Optimizer().step
    assert method.__name__ == "step" and method.plan(X).steps
    assert method.args[0].steps == 0
    received = pickle.loads(pickle.dumps(method))
    received(X)
    assert_same(received.args[0].w, 1 - X)
