import numpy as np
import pytest

import opswitch as osw
from tests.support import BACKENDS

ONE = np.ones(1, np.float32)
DATA, WEIGHT = np.ones((1, 2, 3), np.uint8), np.ones((1, 2, 3), np.int8)


@pytest.mark.parametrize("settings", BACKENDS)
def test_results_round_to_even_and_saturate(settings):
    x = np.float32([[-300, -1.5, -0.5, 0.5, 1.5, 2.5, 300]])
    with osw.config(fallback="ignore", **settings):
        signed, unsigned = (
            osw.invoke("_int8_quantize", x, ONE, dtype=d) for d in ("int8", "uint8")
        )
    assert signed.tolist() == [[-128, -2, 0, 0, 2, 2, 127]]
    assert unsigned.tolist() == [[0, 0, 0, 0, 2, 2, 255]]


@pytest.mark.parametrize("settings", BACKENDS)
def test_a_nan_addend_reaches_a_float_result(settings):
    addend = np.full((1, 1, 1), np.nan, np.float32)
    with osw.config(fallback="ignore", **settings):
        y = osw.invoke("_int8_Convolution", DATA, WEIGHT, ONE, ONE, None, None, addend, act="relu")
    assert np.isnan(y).all()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((DATA.astype("f"), WEIGHT, ONE, ONE), "'data' must have dtype uint8 or int8"),
        ((DATA, DATA, ONE, ONE), "'weight' must have dtype int8"),
        ((DATA, WEIGHT, ONE.repeat(2), ONE), r"'scale' must have shape \(1,\)"),
        ((DATA, WEIGHT, ONE, ONE.astype(float)), "'bias' must have dtype float32"),
        ((DATA, WEIGHT, ONE, ONE, None, None, DATA), "'addend' must have shape"),
    ],
)
def test_bad_input_is_refused_by_name(inputs, message):
    with pytest.raises(osw.OpswitchError, match=message):
        osw.invoke("_int8_Convolution", *inputs)
