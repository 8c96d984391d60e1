from collections import defaultdict

import numpy as np
import pytest

import opswitch as osw
from tests.conformance.rows import attributes_of, read_rows
from tests.support import assert_close, normal, reference, stored_as

ROWS = defaultdict(list)
for _row in read_rows("dispatch.jsonl"):
    ROWS[_row["op"]].append(_row)


@pytest.mark.onednn
@pytest.mark.parametrize("op", ROWS)
def test_storage_rules_give_the_recorded_modes(op):
    for row in ROWS[op]:
        has_sparse_input = set(row["stypes"]) != {"default"}
        for onednn in (True, False) if has_sparse_input else (row["onednn"],):
            with osw.config(onednn=onednn):
                mode, out_stypes = osw.infer_storage(op, row["stypes"], attrs=attributes_of(row))
            assert mode in row["accept"], row
            if row["accept"] == ["FComputeEx"]:
                assert list(out_stypes) == row["out_stypes"], row


def _call_for(row):
    """Square inputs that fit the row's attributes."""
    inputs = [normal(4, 4, seed=position) for position in range(len(row["stypes"]))]
    if row["op"] == "FullyConnected":
        inputs[2:] = [bias[0] for bias in inputs[2:]]
    elif row["op"] == "_sparse_retain":
        inputs[1] = np.array([0, 2])
    return list(map(stored_as, inputs, row["stypes"]))


SPARSE_ROWS = {
    op: found
    for op, rows in ROWS.items()
    if not op.startswith("_backward_")
    and (
        found := [
            row
            for row in rows
            if row["accept"] == ["FComputeEx"] and set(row["stypes"]) != {"default"}
        ]
    )
}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("native", [True, False])
@pytest.mark.parametrize("op", SPARSE_ROWS)
def test_sparse_rows_that_must_be_fcompute_ex_really_run_so(op, native):
    for row in SPARSE_ROWS[op]:
        inputs, attributes = _call_for(row), attributes_of(row)
        with osw.config(fallback="error", onednn=native, mkl=native), osw.record() as calls:
            result = osw.invoke(op, *inputs, **attributes)
        assert calls[0].mode == "FComputeEx", row
        assert [osw.stype(result)] == row["out_stypes"], row
        assert_close(result, reference(op, *map(osw.to_dense, inputs), **attributes))
