import numpy as np
import pytest

import opswitch as osw
from tests.formats.onnx.standard import cases, is_plain, run
from tests.sweeps import sized

SHARES = 4
ON_THE_REFERENCE = {"Adagrad", "Adam", "Momentum", "DequantizePacked", "ImageDecoder"}


def share(number):
    """Bernoulli's expected values are draws that no seed in the model gives."""
    return [case for name, case in cases().items() if "bernoulli" not in name][number::SHARES]


def count_passed(chosen, subtests):
    passed = 0
    for case in chosen:
        with subtests.test(case.name), osw.config(fallback="error"):
            try:
                run(case)
                passed += is_plain(case)
            except osw.FallbackError:
                assert ON_THE_REFERENCE & {node.op_type for node in case.model.graph.node}
            except osw.OpswitchError:
                # A later `onnx` may bring nodes with attributes that are new.
                assert not is_plain(case) or case.model.opset_import[0].version > 29
    return passed


@pytest.mark.parametrize("number", range(sized(1, SHARES)))
def test_the_standards_node_tests_pass_on_our_own_operators_or_are_refused(number, subtests):
    assert count_passed(share(number), subtests) > 1900 / SHARES


def test_each_node_that_the_first_share_lacks_passes_one_of_its_tests(subtests):
    def node_of(case):
        return case.model.graph.node[0].op_type

    others = [case for number in range(1, SHARES) for case in share(number) if is_plain(case)]
    by_node = {node_of(case): case for case in others}
    for case in filter(is_plain, share(0)):
        by_node.pop(node_of(case), None)
    assert count_passed(by_node.values(), subtests)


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
