"""Recurrent and attention models. record_models.py has built them with MXNet, and run them."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest

import opswitch as osw
from tests.formats.mxnet.writer import Graph
from tests.formats.onnx.models import as_tuple
from tests.formats.onnx.writer.test_saving import engine  # noqa: F401 - a fixture
from tests.support import assert_close, normal

RECORDED = dict(np.load(Path(__file__).with_name("models.npz")))
each_model = pytest.mark.parametrize("name", sorted({key.partition("/")[0] for key in RECORDED}))
LSTM = {"mode": "lstm", "state_size": 2, "num_layers": 1}


def under(prefix):
    return {key.removeprefix(prefix): x for key, x in RECORDED.items() if key.startswith(prefix)}


def calls_of(name):
    calls = [(under(f"{name}/{at}/in/"), under(f"{name}/{at}/out/")) for at in range(4)]
    return [(inputs, outputs.values()) for inputs, outputs in calls if inputs]


def loaded(name, folder, params=None):
    (symbol := folder / "net-symbol.json").write_bytes(RECORDED[f"{name}/symbol"].item())
    return osw.load_mxnet(symbol, under(f"{name}/params/") if params is None else params)


def assert_outputs(results, expected):
    for result, wanted in zip(as_tuple(results), expected, strict=True):
        assert result.dtype == wanted.dtype
        assert_close(result, wanted, 1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("prefer", [None, "llvm"])
@each_model
def test_one_model_gives_what_mxnet_gave_at_every_size(name, prefer, tmp_path):
    model = pickle.loads(pickle.dumps(loaded(name, tmp_path)))
    with osw.config(prefer=prefer):
        for inputs, expected in calls_of(name)[: 1 if prefer else None]:
            assert_outputs(model(**inputs), expected)


@each_model
def test_one_onnx_file_serves_every_size(name, tmp_path, engine):  # noqa: F811
    model, calls, specs = loaded(name, tmp_path), calls_of(name), []
    for key in model.input_names:
        seen = zip(*(inputs[key].shape for inputs, _ in calls), strict=True)
        shape = [x[0] if len(set(x)) == 1 else "n" + "".join(map(str, x)) for x in seen]
        specs.append(osw.Spec(shape, "float32"))
    osw.save_onnx(model, path := tmp_path / "net.onnx", *specs)
    assert not any(node.domain for node in onnx.load(path).graph.node)
    for inputs, expected in calls:
        assert_outputs(engine(path, *map(inputs.get, model.input_names)), expected)


@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        *(("tile", {"reps": (2, 1, 3)}), ("repeat", {"repeats": 2, "axis": 0})),
        *(("reverse", {"axis": 1}), ("slice", {"begin": (None, 1), "end": (-1, None)})),
        *(("topk", {"ret_typ": "mask"}), ("_contrib_arange_like", {}), ("size_array", {})),
    ],
)
def test_an_operator_on_shapes_leaves_lengths_free(op, attrs, tmp_path):
    model = osw.load_mxnet(Graph().add(op, "node", "data", **attrs).save(tmp_path))
    osw.save_onnx(model, path := tmp_path / "net.onnx", osw.Spec(("a", "b"), "float32"))
    x = normal(3, 4)
    assert_close(osw.load_onnx(path)(x), model(x))


def test_a_missing_gate_is_named(tmp_path):
    params = under("fused_lstm/params/")
    del params["lstm_l1_h2h_f_bias"]
    with pytest.raises(osw.OpswitchError, match="'lstm_parameters' is stored in parts.*l1_h2h_f_b"):
        loaded("fused_lstm", tmp_path, params)
    with pytest.raises(osw.OpswitchError, match="missing: .*'lstm_parameters'"):
        loaded("fused_lstm", tmp_path, {})


def test_a_large_recurrent_network_runs_on_generated_code(tmp_path):
    graph = Graph().add("Embedding", "words", "data", "table", input_dim=9, output_dim=128)
    graph.add("_zeros", "start", shape=(1, 0, 128))
    graph.add("RNN", "rnn", "words", "flat", "start", "start", **LSTM | {"state_size": 128})
    params = {"table": normal(9, 128), "flat": normal(4 * 128 * 258) / 10}
    model, ids = osw.load_mxnet(graph.save(tmp_path), params), np.float32([[1, 8], [3, 0]])
    with osw.record() as calls:
        result = model(ids)
    assert {call.op for call in calls if call.backend == "llvm"} >= {"take", "_recurrent"}
    with osw.config(onednn=False, mkl=False, llvm=False):
        assert_close(result, model(ids), 1e-5)


def test_layers_share_a_mask_and_reshapes_that_cancel_are_dropped(tmp_path):
    graph = Graph()
    for name in "ab":
        graph.add("broadcast_axis", name, "data", axis=0, size=6)
    graph.add("Reshape", "split", "a", shape=(2, 3, -1)).add(
        "Reshape", "back", "split", shape=(6, -1)
    )
    model = osw.load_mxnet(graph.add("elemwise_add", "sum", "back", "b").save(tmp_path))
    x = normal(1, 4)
    with osw.record() as calls:
        assert_close(model(x), 2 * x.repeat(6, 0))
    assert [call.op for call in calls] == ["_broadcast", "_astype", "elemwise_add"]


@pytest.mark.parametrize(
    "source", [("_zeros", {"shape": (0, 3)}), ("_arange", {"start": 0, "infer_range": True})]
)
def test_a_length_that_nothing_shows_is_refused_at_loading(source, tmp_path):
    graph = Graph().add(source[0], "open", **source[1]).add("exp", "result", "open")
    with pytest.raises(osw.OpswitchError, match=r"node 'open' .* leaves a length open"):
        osw.load_mxnet(graph.save(tmp_path))


@pytest.mark.parametrize("attrs", [{"use_sequence_length": True}, {"lstm_state_clip_max": 1}])
def test_what_mxnet_has_only_on_a_gpu_is_refused_at_loading(attrs, tmp_path):
    graph = Graph().add("RNN", "rnn", "data", "flat", "h", "c", **LSTM, **attrs)
    with pytest.raises(osw.OpswitchError, match=f"'{next(iter(attrs))}'.*only on a GPU"):
        osw.load_mxnet(graph.save(tmp_path), {"flat": normal(56)})


@pytest.mark.parametrize(
    ("op", "attrs", "shapes", "message"),
    [
        ("RNN", LSTM, [(5, 1, 4), (56,), (1, 1, 2), (1, 1, 2)], r"'parameters'.*\(64,\)"),
        ("RNN", LSTM, [(5, 3, 3), (56,), (1, 1, 2), (1, 3, 2)], r"'state'.*\(1, 3, 2\)"),
        ("RNN", LSTM, [(5, 1, 3), (56,), (1, 1, 2)], "an LSTM takes 'state_cell'"),
        ("SequenceMask", {"use_sequence_length": 1}, [(5, 2)], "'sequence_length'"),
        ("SequenceLast", {"use_sequence_length": 1}, [(5, 2), (5,)], r"\(2,\)"),
        ("softmax", {"use_length": 1}, [(5, 2), (2,)], r"'length'.*\(5,\)"),
        ("where", {}, [(2,), (5, 2), (5, 2)], r"'condition' must have shape \(5, 2\) or \(5,\)"),
        ("topk", {"k": 3}, [(5, 2)], "'k' must be from 0 to the axis's length"),
        ("pick", {}, [(5, 2), (2,)], r"'index' must have shape \(5,\) or \(5, 1\)"),
        ("_contrib_interleaved_matmul_selfatt_qk", {"heads": 2}, [(5, 1, 8)], "2 heads of 3"),
    ],
)
def test_bad_input_is_refused_with_its_cause(op, attrs, shapes, message, tmp_path):
    names = [f"x{position}" for position in range(len(shapes))]
    model = osw.load_mxnet(Graph().add(op, "node", *names, **attrs).save(tmp_path), inputs=names)
    with pytest.raises(osw.OpswitchError, match=f"node 'node'.*{message}"):
        model(*(normal(*shape) for shape in shapes))


@pytest.mark.parametrize("name", ["RNN", "where", "_Greater", "WarpCTC"])
def test_an_operator_that_a_user_had_to_supply_is_still_the_users(name, tmp_path):
    @osw.operator(name=name)
    def own(data: osw.Tensor, other: osw.Tensor, *, by: float) -> osw.Tensor:
        return data + other * by

    model = osw.load_mxnet(Graph().add(name, "node", "data", "other", by=2).save(tmp_path))
    assert model(np.float32([1]), np.float32([3])).tolist() == [7]


def test_warp_ctc_is_a_softmax_without_its_label(tmp_path):
    graph = Graph().add("WarpCTC", "ctc", "data", "label", input_length=3, label_length=2)
    x = normal(6, 4)
    assert_close(osw.load_mxnet(graph.save(tmp_path))(x), osw.ops.softmax(x))


@pytest.mark.parametrize(
    ("op", "attrs", "expected"),
    [
        ("_eye", {"N": 2, "M": 3, "k": 1}, [[0, 1, 0], [0, 0, 1]]),
        ("_linspace", {"start": 1, "stop": 2, "num": 2, "endpoint": False}, [1, 1.5]),
    ],
)
def test_a_node_without_inputs_is_a_constant(op, attrs, expected, tmp_path):
    graph = Graph().add(op, "made", **attrs).add("broadcast_add", "sum", "made", "data")
    assert osw.load_mxnet(graph.save(tmp_path))(np.zeros(1)).tolist() == expected


def test_the_operators_that_mxnet_has_for_sparse_tables_take_dense_ones(tmp_path):
    attrs = {"input_dim": 2, "output_dim": 2, "deterministic": False}
    graph = Graph().add("_contrib_SparseEmbedding", "rows", "data", "table", **attrs)
    symbol = graph.add("_square_sum", "sums", "rows", axis=1).save(tmp_path)
    model = osw.load_mxnet(symbol, {"table": np.float32([[1, 2], [3, 4]])})
    assert model(np.array([1, 0])).tolist() == [25, 5]
