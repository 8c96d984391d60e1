import pytest

import opswitch as osw
from examples import digits


@pytest.mark.full
@pytest.mark.parametrize("onednn", [pytest.param(True, marks=pytest.mark.onednn), False])
def test_the_network_learns_the_digits_with_onednn_on_and_off(onednn, capsys):
    with osw.config(onednn=onednn), osw.record() as calls:
        assert digits.held_out_accuracy() >= 0.97
    backends = {call.backend for call in calls if call.op == "_backward_Convolution"}
    assert backends == {"onednn" if onednn else "numpy"}
    assert "training: 100%" in capsys.readouterr().err
