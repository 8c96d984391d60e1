import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import DispatchMode, Spec, StorageType, Tensor, ops
from opswitch.dispatch import cache
from tests.support import normal

DENSE = np.float32([[0, 1], [2, 0]])
SPARSE = csr_array(DENSE)


@pytest.fixture
def double():
    @osw.operator
    def double(x: Tensor) -> Tensor:
        return 2 * x

    @double.infer_storage
    def rule(query):
        return DispatchMode.FCOMPUTE_EX, query.stypes[0]

    return double


def ran(op, *inputs, **attributes):
    promised = osw.resolve(op, *inputs, **attributes)
    with osw.record() as calls:
        osw.invoke(op, *inputs, **attributes)
    assert calls[0] == promised
    return promised


def test_the_highest_priority_that_does_not_decline_wins(double):
    double.fcompute_ex(lambda x: 2 * x, name="low", backend="low", priority=1)
    double.fcompute_ex(lambda x: 2 * x, name="high", backend="high", priority=2)
    double.fcompute_ex(lambda x: 1 / 0, name="shy", priority=3, unless=lambda x: "too shy")
    decision = ran(double, DENSE)
    assert (decision.backend, decision.rejected) == ("high", {"shy": "too shy"})
    assert "passed over: shy: too shy" in str(decision)


def test_an_extension_comes_before_the_built_in_kernels_and_clears_the_cache():
    x = normal(1 << 18)
    ops.exp(x)
    ops.exp.fcompute(lambda data: np.zeros_like(data), backend="mine")
    assert not ops.exp(x).any()


def test_prefer_sets_aside_should_not_but_never_cannot(double):
    double.fcompute_ex(lambda x: 2 * x, backend="slow", slower=lambda x: "too small")
    double.fcompute_ex(lambda x: 2 * x, backend="unable", unless=lambda x: "wrong dtype")
    decision = ran(double, DENSE)
    assert (decision.mode, decision.backend) == ("FComputeEx", "numpy")
    for prefer, backend in (("slow", "slow"), ("unable", "numpy")):
        with osw.config(prefer=prefer):
            assert ran(double, DENSE).backend == backend


def test_only_a_cannot_densifies_a_sparse_input(double):
    double.fcompute_ex(lambda x: 2 * x, name="unable", unless=lambda x: "wrong dtype")
    decision = ran(double, SPARSE)
    assert (decision.mode, decision.densified_bytes) == ("Fallback", 16)
    assert osw.stype(double(SPARSE)) is StorageType.CSR

    double.fcompute_ex(lambda x: 2 * x, backend="slow", slower=lambda x: "too small")
    decision = ran(double, SPARSE)
    assert (decision.mode, decision.backend) == ("FComputeEx", "slow")


@pytest.mark.parametrize("prepared", [False, True])
def test_a_kernel_hands_values_on_and_record_shows_what_really_ran(double, prepared):
    def picky(x, out=None):
        if np.isnan(x).any():
            raise osw.Unsupported("there is a NaN")
        return np.multiply(x, 2, out=out)

    double.fcompute_ex((lambda x: picky) if prepared else picky, name="picky", prepared=prepared)
    spoilt = np.float32([[np.nan, 1], [2, 3]])
    for _ in range(3):
        np.testing.assert_array_equal(double(spoilt), 2 * spoilt)
    with osw.record() as calls:
        double(DENSE), double(spoilt)
    assert [call.backend for call in calls] == ["custom", "numpy"]
    assert calls[1].rejected == {"picky": "there is a NaN"}
    assert osw.resolve(double, spoilt).backend == "custom"


def test_a_kernel_that_breaks_its_rules_promise_is_named(double):
    double.fcompute_ex(lambda x: x.toarray(), name="careless")
    with pytest.raises(osw.OpswitchError, match="double: kernel careless .* promised csr"):
        double(SPARSE)


def test_a_dry_run_takes_specs_of_any_size_and_runs_nothing(double):
    huge = Spec((10**6, 10**6), "float32", "csr")
    with osw.record() as calls:
        assert osw.resolve("exp", huge).densified_bytes == 4 * 10**12
    assert calls == []


def test_calls_made_by_a_kernel_are_recorded_after_it_and_in_every_open_record():
    @osw.operator
    def negated_twice(x: Tensor) -> Tensor:
        return ops.negative(ops.negative(x))

    with osw.record() as outer:
        with osw.record() as inner:
            negated_twice(DENSE)
        ops.sign(DENSE)
    assert [call.op for call in inner] == ["negated_twice", "negative", "negative"]
    assert outer[:3] == inner and outer[3].op == "sign"


def test_a_kernel_is_prepared_once_per_signature(double):
    prepared = []

    @double.fcompute_ex(prepared=True)
    def counting(x):
        prepared.append(x)
        return lambda x, out: np.multiply(x, 2, out=out)

    variants = [DENSE, DENSE.T, DENSE.astype("f8"), DENSE[:1], osw.constant(DENSE)]
    for x in variants * 3:
        np.testing.assert_array_equal(double(x), 2 * x)
    assert len(set(prepared)) == len(prepared) == len(variants)
    assert [spec.constant for spec in prepared] == [False] * 4 + [True]


def test_the_key_tells_zeros_apart_and_finds_nan_again():
    for scalar, sign in ((0.0, 1), (-0.0, -1)) * 2:
        assert np.copysign(1, ops.mul_scalar(DENSE, scalar=scalar))[0, 1] == sign
    ops.mul_scalar(DENSE, scalar=float("nan"))
    newest = next(reversed(cache.plans.values()))
    ops.mul_scalar(DENSE, scalar=float("nan"))
    assert next(reversed(cache.plans.values())) is newest


@pytest.mark.parametrize("size", [0, 5])
def test_the_cache_keeps_at_most_cache_size_plans(size):
    cache.clear()
    with osw.config(cache_size=size):
        for length in range(20):
            assert ops.negative(np.ones(length)).sum() == -length
    assert len(cache.plans) == size


def test_the_cache_is_bounded_in_bytes(double):
    heavy = osw.Prepared(lambda x, out: np.multiply(x, 2, out=out), nbytes=cache.MAX_BYTES // 3)
    double.fcompute_ex(lambda x: heavy, prepared=True)
    for length in range(10):
        double(np.ones(length))
    assert len(cache.plans) == 3
