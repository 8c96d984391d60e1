"""Valid calls with one thing made wrong: each works after all, or raises one of our errors."""

import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import sparse

import opswitch as osw
from tests.differential.agreement import contents
from tests.differential.calls import declared_outputs, random_call, some_name
from tests.differential.dice import SETTINGS, Dice, note, run_cases

ODD_ATTRIBUTES = (
    *(None, True, 0, 1, -1, 2, 7, -7, 300, 2**31 - 1, 2**31, 2**63, -(2**63) - 1, 10**400),
    *(0.0, -0.0, 2.5, -1.5, 1e-320, 1e39, -1e300, math.inf, -math.inf, math.nan, 1j),
    *((), (0,), (0, 0), (-1, -1), (1, 2, 3, 4, 5, 6, 7), (2**62, 2**62), (1.5,), ((1,),), [None]),
    *("", "3", "max", "csr", "row_sparse", "bool", "int8", "complex64", "longdouble", "object"),
    *(b"x", {}, {1}, np.float16(2), np.int8(-3), np.uint64(2**63), np.arange(2), Fraction(1, 3)),
)
ODD_INPUTS = (
    *(None, "text", 3, 2.5, True, [], [[1, 2], [3]], {}, object(), 10**30, np.float32(1)),
    *(np.array(["a"]), np.array([None]), np.zeros(2, "M8[s]"), np.zeros(2, "f4,f4")),
    *(np.ma.zeros(3), np.zeros((1,) * 33), sparse.coo_array(np.ones(3)), osw.Spec((2,), "f4")),
)
ODD_DTYPES = ("bool", "int8", "uint64", "float16", "float64", "longdouble", "complex64")


def reshaped(dice, array):
    shape = list(array.shape)
    at = dice.randint(0, len(shape))
    shape[at : at + dice.pick(0, 1, 1, 9)] = dice.pick([], [0], [1], [dice.randint(2, 9)])
    return np.ones(shape, array.dtype)


def make_wrong(dice, call):
    inputs, keywords = call.inputs(), dict(call.attrs)
    at = dice.choice([at for at, each in enumerate(inputs) if each is not None])
    value, fault = call.values[at], dice.randrange(12)
    if fault < 5 and call.op.schema.attributes:
        name = dice.choice(list(call.op.schema.attributes))
        odd, old = dice.choice(ODD_ATTRIBUTES), keywords.get(name)
        keywords[name] = (*old[:-1], odd) if type(old) is tuple and dice.chance(0.5) else odd
    elif fault < 7:
        inputs[at] = reshaped(dice, value)
    elif fault == 7:
        inputs[at] = dice.choice(ODD_INPUTS)
    elif fault == 8:
        dtype = dice.choice(ODD_DTYPES)
        for each in dice.pick([at], range(len(inputs))):
            inputs[each] = None if inputs[each] is None else call.values[each].astype(dtype)
    elif fault == 9:
        inputs = dice.pick(inputs[:at], [*inputs, value], inputs[::-1])
    else:
        arrays = reshaped(dice, value), value.copy(), (value.copy(),) * 2, osw.constant(value)
        keywords["out"] = dice.pick(*arrays, dice.choice(ODD_INPUTS))
        keywords |= dice.some(req=["add", "null", "inplace", None, ("add",), 1])
    return inputs, keywords


def result_bytes(op, inputs, keywords):
    attributes = {name: value for name, value in keywords.items() if name not in ("out", "req")}
    try:
        return sum(spec.nbytes for spec in declared_outputs(op, inputs, attributes))
    except osw.OpswitchError:
        return 0


def describe(value):
    return f"{value.dtype}{list(value.shape)}" if hasattr(value, "ndim") else repr(value)[:40]


def wrong_call(seed):
    dice = Dice(name := some_name(seed), seed)
    call = random_call(dice, name, spoiled=0.1)
    with np.errstate(all="ignore"), osw.config(fallback="ignore", **dice.choice(SETTINGS)):
        inputs, keywords = make_wrong(dice, call)
        named = [f"{key}={describe(value)}" for key, value in keywords.items()]
        note(f"{name}({', '.join([*map(describe, inputs), *named])})")
        if 2**24 < result_bytes(call.op, inputs, keywords) < 2**42:
            return "too large"  # It is valid, and a large machine would compute it.
        arrays = [each for each in (*inputs, keywords.get("out")) if type(each) is np.ndarray]
        before = [contents(each) for each in arrays]
        try:
            call.op.operator(*inputs, **keywords)
        except osw.OpswitchError as refusal:
            message = str(refusal)
        else:
            assert osw.resolve(name, *inputs, **keywords).op == name
            return "works"
    assert message.startswith(f"{name}: ")
    assert [contents(each) for each in arrays] == before, "a refusal comes before any write"
    return None


def test_a_call_works_or_is_refused_with_one_of_our_errors():
    outcomes = run_cases(wrong_call, 10)
    assert min(outcomes["works"], outcomes[None]) > 0.1 * outcomes.total()


def test_resolve_refuses_a_csr_result_of_float16_as_the_call_does():
    with pytest.raises(osw.OpswitchError, match="no float16 CSR"):
        osw.resolve("sin", sparse.csr_array(np.eye(2, dtype=np.int8)))


def test_gelu_refuses_a_float_that_scipy_cannot_take():
    with pytest.raises(osw.OpswitchError, match="at most float64"):
        osw.invoke("LeakyReLU", np.ones(3, np.longdouble), act_type="gelu")
