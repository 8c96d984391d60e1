import io
from pathlib import Path

import numpy as np
import pytest

import opswitch as osw
from opswitch import Spec
from tests.support import assert_close, run_python

GRAPHS = Path(__file__).parents[1] / "conformance" / "data" / "graphs"


def checkpoint(name):
    return GRAPHS / f"{name}-symbol.json", GRAPHS / f"{name}-0000.params"


@pytest.fixture
def image(tmp_path):
    """The path of an input for the checkpoints here, with an equals sign in it."""
    with np.load(GRAPHS / "conv_bn.npz") as recorded:
        np.save(tmp_path / "size=1.npy", recorded["data"])
    return tmp_path / "size=1.npy"


def test_explain_prints_the_decision_for_a_described_call(command):
    lhs, rhs = Spec((1000, 500), "float64", "csr"), Spec((1000, 8), "float64")
    decision = osw.resolve("dot", lhs, rhs, transpose_a=True)
    words = "explain", "dot", "1000x500:csr:float64", "rhs=(1000, 8):float64", "transpose_a=True"
    assert command(*words) == (0, f"{decision}\n", "")
    data = command(*words, "--json")[1]
    assert (data["mode"], data["out_stypes"]) == ("FComputeEx", ["row_sparse"])
    assert (data["backend"], data["rejected"]) == (decision.backend, decision.rejected)


@pytest.mark.parametrize(
    "words",
    [
        "Convolution 1x3x9x9 4,3,3,3:constant none stride=2,2 pad=(1,1) dilate=1x1 no_bias=true",
        "Activation scalar act_type=relu",
        "clip 0x3 a_min=-inf a_max=1e-3",
        "sum 2X3:ROW_SPARSE axis=None dtype=float64",
    ],
)
def test_explain_reads_shapes_and_values_as_people_type_them(command, words):
    status, data, _ = command("explain", "--json", *words.split())
    assert (status, data["op"]) == (0, words.split()[0])


@pytest.mark.parametrize(
    ("words", "status", "clue"),
    [
        ("log 2by3", 2, "such as 2x3"),
        ("log 2x3:flaot32", 2, "Did you mean 'float32'?"),
        ("log 2x3:csr:dense", 2, "stype twice"),
        ("log 2x3x4:csr", 2, "must have 2 axes"),
        ("log", 2, "'data' is required"),
        ("log 2 --node a", 2, "--node is for a checkpoint"),
        ("softmax 2x3 axsi=1", 2, "Did you mean 'axis'?"),
        ("softmax 2x3 axis=1 axis=0", 2, "given twice"),
        ("softmax 2x3 axis=print(1)", 2, "must be an integer"),
        ("absent-symbol.json 2x3", 2, "absent-symbol.json"),
        ("log 2x3:gpu", 1, "on the GPU"),
    ],
)
def test_explain_names_what_it_cannot_take(command, words, status, clue):
    found, out, err = command("explain", *words.split())
    assert (found, out) == (status, "") and clue in err


def test_explain_prints_a_checkpoints_plan(command, image):
    x = np.load(image)
    plan, shape = osw.load_mxnet(*checkpoint("conv_bn")).plan(x), "x".join(map(str, x.shape))
    status, text, err = command("explain", *checkpoint("conv_bn"), shape)
    assert (status, text.partition("\n\n")[2], err) == (0, f"{plan}\n", "")
    data = command("explain", *checkpoint("conv_bn"), f"data={shape}", "--json")[1]
    assert data.pop("summary")["fallbacks"] == {} and data == plan.to_dict()


def test_a_fresh_process_has_the_kernels_that_a_program_has(command, image):
    shape = "x".join(map(str, np.load(image).shape))
    for words in (
        ["explain", *map(str, checkpoint("conv")), shape],
        ["explain", "sqrt", "3x3:csr"],
    ):
        fresh = run_python(f"from opswitch.cli import main; main({words})")
        assert fresh.stdout == command(*words)[1]


def test_run_saves_or_prints_the_result(command, image, tmp_path):
    expected = osw.load_mxnet(*checkpoint("conv_bn"))(np.load(image))
    assert command("run", *checkpoint("conv_bn"), image, "-o", tmp_path / "y.npy")[0] == 0
    assert_close(np.load(tmp_path / "y.npy"), expected)
    (output,) = command("run", *checkpoint("conv_bn"), f"data={image}", "--json")[1]["outputs"]
    assert_close(np.array(output["values"]), expected)
    assert (
        f"output0: float32{list(expected.shape)}"
        in command("run", *checkpoint("conv_bn"), image)[1]
    )


def test_run_saves_several_outputs_in_an_archive_only(command, image, tmp_path):
    with np.load(GRAPHS / "bn_is_output.npz") as recorded:
        np.save(image, recorded["data"])
    words = "run", *checkpoint("bn_is_output"), image, "-o"
    assert command(*words, tmp_path / "y.npy")[0] == 2 and not (tmp_path / "y.npy").exists()
    assert command(*words, tmp_path / "y.npz")[0] == 0
    expected = osw.load_mxnet(*checkpoint("bn_is_output"))(np.load(image))
    with np.load(tmp_path / "y.npz") as saved:
        assert_close(saved["output1"], expected[1])


def test_run_computes_a_named_node(command, image):
    name = osw.load_mxnet(*checkpoint("conv")).plan(np.load(image)).steps[0].name
    whole = command("run", *checkpoint("conv"), image, "--json")[1]
    assert command("run", *checkpoint("conv"), image, "--json", "--node", name)[1] == whole
    assert "nowhere" in command("run", *checkpoint("conv"), image, "--node", "nowhere")[2]


def test_run_gives_null_for_what_json_cannot_hold(command, image):
    np.save(image, np.load(image) * np.nan)
    (output,) = command("run", *checkpoint("conv"), image, "--json")[1]["outputs"]
    assert set(np.ravel(output["values"])) == {None}


def saved(array, save=np.save):
    file = io.BytesIO()
    save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"1,2,3\n",
        saved(np.ones(100))[:-8],
        saved(np.ones(1)).replace(b"(1,), }          ", b"(99999999999,), }"),
        saved(np.array([{}])),
        saved(np.ones(3), np.savez),
    ],
    ids=["empty", "text", "truncated", "lying", "pickled", "archive"],
)
def test_run_refuses_a_file_that_is_no_array(command, image, content):
    image.write_bytes(content)
    status, _, err = command("run", *checkpoint("conv"), image)
    assert status == 2 and f"{image} must be one whole array" in err


def test_run_names_other_mistakes(command, image, tmp_path):
    symbol, params = checkpoint("conv")
    np.save(tmp_path / "flat.npy", np.ones(3, np.float32))
    for words, clue in [
        ([params, tmp_path / "absent.npy"], "absent.npy"),
        ([params], "takes the inputs 'data', got 0"),
        ([params, f"dta={image}"], "Did you mean 'data'?"),
        ([params, tmp_path / "flat.npy"], "(3,)"),
        ([params, image, "-o", "y.txt"], "must end in .npy or .npz"),
        ([params, image, "-o", tmp_path / "absent" / "y.npy"], "No such file"),
        ([image], ".params"),
    ]:
        status, _, err = command("run", symbol, *words)
        assert status == 2 and clue in err, words
