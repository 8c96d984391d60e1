from collections import defaultdict

import pytest

import opswitch as osw
from tests.conformance.rows import array, attributes_of, inputs_of, read_rows
from tests.support import BACKENDS, assert_close

ROWS = defaultdict(list)
for _row in read_rows("values.jsonl"):
    ROWS[_row["op"]].append(_row)


@pytest.mark.sweep
@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize("op", ROWS)
def test_operators_give_the_recorded_values(op, settings, subtests):
    for row in ROWS[op]:
        with subtests.test(row["id"]), osw.config(fallback="ignore", **settings):
            inputs, attributes = inputs_of(row), attributes_of(row)
            promised = osw.resolve(op, *inputs, **attributes)
            with osw.record() as calls:
                result = osw.invoke(op, *inputs, **attributes)
            assert calls[0] == promised
            assert (osw.stype(result),) == promised.out_stypes

            expected = array(row["outputs"][0]["key"])
            if result.shape == ():
                # MXNet has no 0-d arrays, and gives (1,).
                expected = expected.reshape(())
            assert result.dtype == expected.dtype
            assert_close(result, expected)
            for moving, key in zip(inputs[3:], row.get("aux_after", ()), strict=False):
                assert_close(moving, array(key))
