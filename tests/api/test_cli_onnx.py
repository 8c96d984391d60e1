import numpy as np
import pytest

import opswitch as osw
from tests.api.test_cli_explain_and_run import GRAPHS, checkpoint
from tests.formats.onnx.models import parsed
from tests.support import assert_close, normal


@pytest.fixture
def lookup(tmp_path):
    text = "g (int64[batch, 2] ids, float[3] shift) => (float[batch, 2, 3] rows) {\n"
    model = parsed(
        text + "found = Gather(table, ids) rows = Add(found, shift) }", table=normal(5, 3)
    )
    (path := tmp_path / "lookup.ONNX").write_bytes(model.SerializeToString())
    return path


def test_run_takes_an_onnx_file_and_names_its_outputs(command, lookup, tmp_path):
    np.save(ids := tmp_path / "ids.npy", [[4, 0]])
    np.save(shift := tmp_path / "shift.npy", np.ones(3))
    status, data, _ = command(
        "run", lookup, f"shift={shift}", ids, "-o", tmp_path / "y.npy", "--json"
    )
    assert (status, data["outputs"][0]["name"]) == (0, "rows")
    assert_close(np.load(tmp_path / "y.npy"), normal(5, 3)[[[4, 0]]] + 1)
    assert command("run", lookup, ids, "--node", "found")[1].startswith(
        "output0: float32[1, 2, 3] 'found'"
    )


@pytest.mark.parametrize("verb", ["explain", "tune"])
def test_inputs_have_the_declared_dtype_and_fixed_ones_can_be_left_out(command, lookup, verb):
    status, data, _ = command(verb, lookup, "ids=7x2", "--json")
    assert (status, data["steps"][-1]["outputs"][0]["shape"]) == (0, [7, 2, 3])
    status, _, message = command(verb, lookup)
    assert status == 2 and "'ids' (int64[batch, 2])" in message


@pytest.mark.parametrize("form", ["data=Nx{}x{}x{}", "max_batch,{},{},{}"])
def test_convert_writes_a_checkpoint_with_a_free_batch(command, tmp_path, form):
    with np.load(GRAPHS / "conv_bn.npz") as recorded:
        x = recorded["data"].repeat(3, 0)
    words = *checkpoint("conv_bn"), form.format(*x.shape[1:]), "-o", tmp_path / "net.onnx"
    assert command("convert", *words)[0] == 0
    expected = osw.load_mxnet(*checkpoint("conv_bn"))(x)
    np.testing.assert_array_equal(osw.load_onnx(tmp_path / "net.onnx")(x), expected)


def test_convert_reports_a_wrong_shape_and_writes_nothing(command, tmp_path):
    status, _, message = command(
        "convert", *checkpoint("conv_bn"), "Nx99x8x8", "-o", tmp_path / "n.onnx"
    )
    assert status == 2 and "channels" in message and not list(tmp_path.iterdir())
