from collections import defaultdict

import pytest

import opswitch as osw
from tests.conformance.rows import array, attributes_of, inputs_of, read_rows
from tests.support import BACKENDS, assert_close

ROWS = defaultdict(list)
for _row in read_rows("values.jsonl"):
    if "in_grads" in _row:
        ROWS[_row["op"]].append(_row)


@pytest.mark.sweep
@pytest.mark.parametrize("settings", BACKENDS)
@pytest.mark.parametrize("op", ROWS)
def test_pullbacks_give_the_recorded_gradients(op, settings, subtests):
    for row in ROWS[op]:
        with subtests.test(row["id"]), osw.config(fallback="ignore", **settings):
            inputs = inputs_of(row)
            y, pullback = osw.vjp(op, *inputs, **attributes_of(row))
            gradients = pullback(array(row["out_grads"][0]).reshape(y.shape))
            for gradient, given, key in zip(gradients, inputs, row["in_grads"], strict=True):
                assert gradient.dtype == given.dtype
                if key is not None:
                    assert_close(gradient, array(key))
