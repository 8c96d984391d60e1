import numpy as np
import pytest

import opswitch as osw
from tests.formats.onnx.standard import cases, is_plain, run

SHARES = 4
ON_THE_REFERENCE = {"Adagrad", "Adam", "Momentum", "DequantizePacked", "ImageDecoder"}


def share(number):
    """Bernoulli's expected values are draws that no seed in the model gives."""
    return [case for name, case in cases().items() if "bernoulli" not in name][number::SHARES]


@pytest.mark.parametrize("number", range(SHARES))
def test_the_standards_node_tests_pass_on_our_own_operators_or_are_refused(number, subtests):
    passed = 0
    for case in share(number):
        with subtests.test(case.name), osw.config(fallback="error"):
            try:
                run(case)
                passed += is_plain(case)
            except osw.FallbackError:
                assert ON_THE_REFERENCE & {node.op_type for node in case.model.graph.node}
            except osw.OpswitchError:
                # A later `onnx` may bring nodes with attributes that are new.
                assert not is_plain(case) or case.model.opset_import[0].version > 29
    assert passed > 1900 / SHARES


def test_the_nodes_that_we_lack_pass_on_the_reference():
    lacking = ON_THE_REFERENCE - {"ImageDecoder"}
    chosen = [
        x for x in cases().values() if is_plain(x) and x.model.graph.node[0].op_type in lacking
    ]
    assert {x.model.graph.node[0].op_type for x in chosen} == lacking
    with osw.config(fallback="ignore"):
        for case in chosen:
            run(case)


def test_bernoulli_draws_ones_with_the_given_chances():
    model = osw.load_onnx(cases()["test_bernoulli"].model)
    chances = np.linspace(0, 1, 10)
    draws = np.array([model(chances) for _ in range(2000)])
    assert set(draws.ravel()) == {0, 1}
    np.testing.assert_allclose(draws.mean(0), chances, atol=0.07)
