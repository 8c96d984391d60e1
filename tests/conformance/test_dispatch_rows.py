from collections import defaultdict

import pytest

import opswitch as osw
from opswitch import ops
from tests.conformance.rows import attributes_of, read_rows

ROWS = defaultdict(list)
for _row in read_rows("dispatch.jsonl"):
    if hasattr(ops, _row["op"]) and set(_row["stypes"]) == {"default"}:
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
