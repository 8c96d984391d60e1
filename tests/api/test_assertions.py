import numpy as np
import pytest
from scipy.sparse import csr_array

import opswitch as osw
from opswitch import Spec, Tensor, ops
from opswitch.testing import assert_dispatch, assert_no_fallback
from tests.support import one_graph

HUGE = Spec((10**6, 10**6), "float32", "csr")
SMALL = csr_array(np.eye(3, dtype=np.float32))


@pytest.mark.parametrize("out_stypes", ["csr", ["csr"], (osw.StorageType.CSR,)])
@pytest.mark.parametrize("given", [HUGE, SMALL])
def test_a_true_claim_about_arrays_or_specs_returns_the_decision(given, out_stypes):
    claim = {"mode": "FComputeEx", "backend": "sparse", "out_stypes": out_stypes}
    assert assert_dispatch("sqrt", given, **claim) == osw.resolve(ops.sqrt, given)


@pytest.mark.parametrize(
    ("claim", "first_line"),
    [
        ({"mode": "FCompute"}, "expected mode FCompute, got FComputeEx"),
        ({"backend": "numpy"}, "expected backend numpy, got sparse"),
        ({"out_stypes": "default"}, "expected out_stypes (default), got (csr)"),
        ({"out_stypes": []}, "expected out_stypes (), got (csr)"),
    ],
)
def test_a_false_claim_prints_the_whole_decision(claim, first_line):
    ops.sqrt.fcompute_ex(lambda x: x, name="shy", unless=lambda x: "not today")
    with pytest.raises(AssertionError) as caught:
        assert_dispatch(ops.sqrt, HUGE, **claim)
    assert str(caught.value) == f"sqrt: {first_line}\n{osw.resolve(ops.sqrt, HUGE)}"
    assert "shy: not today" in str(caught.value)


def test_a_misspelt_mode_is_an_error_with_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'FComputeEx'"):
        assert_dispatch(ops.sqrt, HUGE, mode="fcompute_ex")


def test_attrs_takes_a_name_that_collides():
    @osw.operator
    def padded(x: Tensor, *, mode: str) -> Tensor:
        return x

    padded.fcompute(np.copy, backend="mine", unless=lambda x, *, mode: mode != "edge" and "no")
    decision = assert_dispatch(padded, [1.0], mode="FCompute", attrs={"mode": "edge"})
    assert decision.backend == "mine"


def test_a_block_fails_on_fallbacks_even_when_they_are_silenced():
    def work():
        with osw.config(fallback="ignore"), assert_no_fallback():
            ops.sqrt(SMALL), ops.cos(SMALL), ops.cos(SMALL)

    with pytest.raises(AssertionError, match=r"2 of \d calls fell back:\n2 x cos\(csr"):
        work()


def test_a_block_sees_a_fallback_in_a_compiled_function():
    with pytest.raises(AssertionError, match="cos"), assert_no_fallback():
        one_graph(lambda x: ops.cos(x))(SMALL)


def test_a_block_without_fallbacks_gives_its_calls():
    with assert_no_fallback() as calls:
        ops.sqrt(SMALL)
    assert (calls[0].op, calls[0].backend) == ("sqrt", "sparse")
