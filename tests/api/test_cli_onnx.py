import json

import numpy as np
import onnx
import pytest

import opswitch as osw
from tests.api.test_cli_explain_and_run import GRAPHS, checkpoint
from tests.formats.onnx.fallbacks import on_the_reference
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
    assert command("run", lookup, ids, "--node", "found")[1].startswith("found: float32[1, 2, 3]")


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


def test_convert_says_what_it_expects(command, lookup):
    status, _, message = command("convert", lookup)
    assert status == 2 and "MXNet checkpoint" in message and "-symbol.json" in message
    assert "needs -o" in command("convert", *checkpoint("conv_bn"), "1x3x8x8")[2]


def test_run_takes_an_archive_and_a_file_of_choices(command, lookup, tmp_path):
    np.savez(inputs := tmp_path / "in.npz", shift=np.ones(3), ids=[[4, 0]])
    words = "run", lookup, inputs, "--tune", tmp_path / "tuned.json", "-o", tmp_path / "y.npz"
    assert "--tune must name a file" in command(*words)[2]
    (tmp_path / "tuned.json").write_text(json.dumps({"version": 1, "machines": []}))
    assert command(*words)[0] == 0
    with np.load(tmp_path / "y.npz") as saved:
        assert_close(saved["rows"], normal(5, 3)[[[4, 0]]] + 1)


def test_run_reads_the_file_of_choices(command, tmp_path, caplog):
    model = parsed("g (float[8, 64] x) => (y) { y = MatMul(x, w) }", w=normal(64, 64))
    onnx.save(model, path := tmp_path / "layer.onnx")
    np.save(x := tmp_path / "x.npy", normal(8, 64))
    (choices := tmp_path / "tuned.json").write_text("[]")
    assert command("run", path, x, "--tune", choices)[0] == 0
    assert "not a file of tuned choices" in caplog.text and choices.read_text() == "[]"


def test_a_run_that_fails_says_why_and_keeps_the_old_output(command, lookup, tmp_path):
    (old := tmp_path / "old.npz").write_bytes(b"old")
    np.save(ids := tmp_path / "ids.npy", [[4, 0]])
    inputs, shift = tmp_path / "in.npz", np.ones(3)
    for arrays, words, clue in [
        ({"ids": [[4, 0]]}, [], "'shift' (float32[3])"),
        ({"ids": [[4, 0]], "shif": shift}, [], "Did you mean 'shift'?"),
        ({"ids": [[4, 0]], "shift": shift}, [f"ids={ids}"], "given twice"),
        ({"ids": [[4, 0]], "shift": shift}, [inputs], "one .npz file"),
        ({"ids": [[9, 0]], "shift": shift}, [], "out of"),
        ({"ids": [{}], "shift": shift}, [], "without objects"),
    ]:
        np.savez(inputs, **arrays)
        status, _, message = command("run", lookup, inputs, *words, "-o", old)
        assert status and clue in message and old.read_bytes() == b"old"
    inputs.write_bytes(inputs.read_bytes()[:-30])
    assert "as numpy.savez writes" in command("run", lookup, inputs)[2]


def test_run_saves_strings_dicts_and_lists_under_their_names(command, tmp_path):
    model = parsed("""g (string[n] words, float[n, 2] x) => (file, "/a/b", both) {
        file = Identity(words)
        "/a/b" = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (x)
        both = SequenceConstruct(x, x) }""")
    onnx.save(model, path := tmp_path / "text.onnx")
    np.savez(inputs := tmp_path / "in.npz", words=["é"], x=[[0.25, 0.75]])
    assert command("run", path, inputs, "-o", tmp_path / "y.npz")[0] == 0
    row = [[0.25, 0.75]]
    wanted = {
        "file": ["é"],
        "/a/b": row,
        "/a/b.labels": ["no", "yes"],
        "both.0": row,
        "both.1": row,
    }
    with np.load(tmp_path / "y.npz") as saved:
        assert {name: saved[name].tolist() for name in saved} == wanted
    printed = command("run", path, inputs, "--json")[1]["outputs"]
    assert {each["name"]: each["values"] for each in printed} == wanted
    assert command("explain", path, "x=3x2")[0] == 0


def test_explain_opens_with_the_heaviest_steps(command, tmp_path):
    model = parsed(
        """g (int64[64] ids) => (y) { rows = Gather(table, ids) small = MatMul(rows, v)
        large = MatMul(small, w) y = Neg(large) }""",
        table=normal(50_000, 16), v=normal(16, 64), w=normal(64, 1024),
    )  # fmt: skip
    onnx.save(model, path := tmp_path / "net.onnx")
    summary = (data := command("explain", path, "--json")[1])["summary"]
    assert summary["heaviest"][0]["name"] == "large" and not summary["later_stages"]
    assert sum(summary["backends"].values()) == len(data["steps"])
    lines = command("explain", path)[1].partition("\n\n")[0].splitlines()
    assert len(lines) < 24 and max(map(len, lines)) <= 100 and "Fallbacks: none" in lines


@pytest.mark.parametrize("before", ["x = Identity(given)", "x = Unique(given)"])
def test_explain_names_a_fallback_in_any_stage(command, tmp_path, before):
    onnx.save(on_the_reference(before), path := tmp_path / "slow.onnx")
    summary = command("explain", path, "9")[1].partition("\n\n")[0]
    assert "Fallbacks: 'half' (Momentum on onnx.reference)\n" in summary
    assert ("Stages:    one" in summary) == ("Identity" in before)
