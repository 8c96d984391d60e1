import numpy as np
import pytest

import opswitch as osw
from tests.conformance.rows import DATA, read_rows
from tests.support import assert_close

ROWS = {row["name"]: row for row in read_rows("graphs.jsonl")}
SWITCHES = list(next(iter(ROWS.values()))["fusion"])
MEMBERS = {"Convolution": "conv", "BatchNorm": "bn", "elemwise_add": "add", "broadcast_add": "add"}


def load(name):
    stem = DATA / "graphs" / name
    params = {}
    for file in ROWS[name]["params"]:
        params |= osw.load_params(stem.parent / file)
    model = osw.load_mxnet(f"{stem}-symbol.json", params)
    with np.load(f"{stem}.npz") as arrays:
        inputs = {each: arrays[each] for each in ROWS[name]["inputs"]}
        return model, inputs, [arrays[each] for each in ROWS[name]["outputs"]]


def assert_outputs(model, inputs, expected):
    for _ in range(2):
        results = model(**inputs)
        for pair in zip(results if len(expected) > 1 else [results], expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("name", ROWS)
def test_each_switch_gives_the_recorded_outputs_and_fuses_as_much_as_mxnet(name, monkeypatch):
    model, inputs, expected = load(name)
    for switch in SWITCHES:
        with monkeypatch.context() as environment:
            environment.setenv(switch, "1")
            osw.reload_flags()
        assert_outputs(model, inputs, expected)

        steps = [step for step in model.plan(**inputs).steps if step.ops[0] == "Convolution"]
        chains = [[MEMBERS.get(op, "act") for op in step.ops] for step in steps]
        recorded = ROWS[name]["fusion"][switch]
        for member, variable in (("bn", "BN"), ("add", "SUM"), ("act", "RELU")):
            count = sum(member in chain for chain in chains)
            if switch.endswith((variable, "OPT")):
                assert count == 0, switch
            elif recorded["fused_ok"]:
                assert count >= sum(member in chain for chain in recorded["conv_chains"]), switch


@pytest.mark.parametrize("name", ROWS)
def test_the_outputs_are_the_same_with_both_libraries_off(name):
    with osw.config(onednn=False, mkl=False, llvm=False):
        assert_outputs(*load(name))
