import json
from collections.abc import Sequence

import numpy as np
import pytest

import opswitch as osw
from opswitch.formats.mxnet.reader import symbol
from opswitch.formats.mxnet.reader.attributes import parse_attributes
from opswitch.registry.schema import Schema
from tests.formats.mxnet.writer import Graph, classifier, save_symbol
from tests.support import assert_close, normal

IMAGES = normal(2, 2, 4, 4)


def classify(path):
    return osw.load_mxnet(path, classifier()[1])(IMAGES)


@pytest.fixture
def expected(tmp_path):
    return classify(classifier()[0].save(tmp_path))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_file_saved_again_by_an_editor_loads_the_same(encoding, line_end, expected, tmp_path):
    text = json.dumps(classifier()[0].document(), indent="\t", sort_keys=True) + "\n"
    (path := tmp_path / "saved.json").write_bytes(text.replace("\n", line_end).encode(encoding))
    np.testing.assert_array_equal(classify(path), expected)


@pytest.mark.parametrize("key", ["param", "attr"])
def test_the_oldest_dialect_loads_the_same(key, expected, tmp_path):
    document = classifier()[0].document()
    del document["attrs"]
    for node in document["nodes"]:
        node["attr"] = {"ctx_group": "a", "weight_lr_mult": "2", "__mirror_stage__": "True"}
        node[key] = node.get(key, {}) | node.pop("attrs") | {"workspace": "9", "cudnn_tune": "off"}
        node["inputs"] = [reference[:2] for reference in node["inputs"][:3]]
    np.testing.assert_array_equal(classify(save_symbol(tmp_path, document)), expected)


@pytest.mark.parametrize(("version", "positions"), [(904, [3]), (905, [1, 1])])
def test_argmax_of_axis_minus_one_meant_all_axes_in_old_files(version, positions, tmp_path):
    document = Graph().add("argmax", "top", "data", axis=-1).document()
    document["attrs"]["mxnet_version"][1] = version
    model = osw.load_mxnet(save_symbol(tmp_path, document))
    assert model(np.float32([[1, 2], [3, 4]])).tolist() == positions


def signature(
    *, shape: Sequence[int | None] = (9,), flag: bool = False, count: int = 0, rate: float = 0.0,
    label: str = "",
): ...  # fmt: skip


@pytest.mark.parametrize(
    ("name", "texts", "value"),
    [
        ("shape", ["(3,4)", "[3, 4]", " ( 3L , 4L, ) ", "(np.int64(3), np.int64(4))"], (3, 4)),
        ("shape", ["3", "(3)", "(3,)", "[3L]"], (3,)),
        ("shape", ["()", "[ ]"], ()),
        ("shape", ["(None, -1)"], (None, -1)),
        ("shape", ["None"], (9,)),
        ("flag", ["True", "true", "TRUE", "1"], True),
        ("flag", ["False", "false", "0"], False),
        ("count", ["64", "64L", "64.0", "(64,)"], 64),
        ("rate", ["1e-05", "0.00001", "1E-5"], 1e-5),
        ("label", ["1"], "1"),
    ],
)
def test_every_spelling_of_an_attribute_gives_one_value(name, texts, value):
    for text in texts:
        parsed = parse_attributes(Schema(signature), {name: text})[name]
        assert (parsed, type(parsed)) == (value, type(value)), text


@pytest.mark.parametrize(
    "text", ["1+2", "(1,(2,3))", "(1,,2)", "(1", "1.5", "(" * 9999, "9" * 9999]
)
def test_an_attribute_that_is_no_plain_value_is_refused(text):
    with pytest.raises(osw.OpswitchError, match="attribute 'shape' must be"):
        parse_attributes(Schema(signature), {"shape": text})


def test_an_attribute_is_never_evaluated(tmp_path):
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    with pytest.raises(osw.OpswitchError, match="node 'n' .*attribute 'scalar'"):
        osw.load_mxnet(Graph().add("_mul_scalar", "n", "data", scalar=code).save(tmp_path))
    assert not (tmp_path / "ran").exists()


def relu_with(**changes):
    document = Graph().add("relu", "top", "data").document()
    document["nodes"][1] |= changes
    return json.dumps(document)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "truncated, or not JSON"),
        (relu_with()[:-9], "truncated, or not JSON"),
        ("<!DOCTYPE html>", "starts with b'<!DOCTYPE"),
        ("[" * 100_000, "nested 100000 deep; the limit is 64"),
        ("[]", "JSON object"),
        ("{}", "'nodes' must be a list, got nothing"),
        ('{"nodes": [], "heads": []}', "at least one output"),
        (relu_with(op=3), "node 'top': 'op' must be a string"),
        (relu_with(attrs=[]), "'attrs' must be an object"),
        (relu_with(inputs=[[2, 0]]), "a node from 0 to 1"),
        (relu_with(inputs=[[-1, 0]]), "a node from 0 to 1"),
        (relu_with(inputs=[[1, 0]]), "'top' depends on itself"),
        (relu_with(inputs=[[0, 1]]), "output 1 of node 'data'"),
        (relu_with(inputs=[]), "at least 1 inputs, got 0"),
        (relu_with(inputs=[[0, 0]] * 2), "at most 1 inputs, got 2"),
        (relu_with(op="Activation"), "'act_type' is required"),
        (relu_with(op="Pooling", attrs={"kernal": "2"}), "Did you mean 'kernel'"),
        (relu_with(op="Dropout", attrs={"mode": "always"}), "must be one of 'training'"),
    ],
    ids=lambda each: each[:20],
)
def test_a_damaged_symbol_is_refused_with_its_path_and_the_cause(text, message, tmp_path):
    (path := tmp_path / "bad.json").write_text(text)
    with pytest.raises(osw.OpswitchError, match=rf"bad\.json.*{message}"):
        osw.load_mxnet(path)


def test_brackets_in_names_do_not_count_as_nesting(tmp_path):
    name = '\\"' + "[" * 100
    assert osw.load_mxnet(Graph().add("relu", "top", name).save(tmp_path)).input_names == (name,)


@pytest.mark.parametrize("limit", ["MAX_FILE_BYTES", "MAX_NODES"])
def test_a_symbol_past_a_limit_is_refused(limit, monkeypatch, tmp_path):
    monkeypatch.setattr(symbol, limit, 1)
    with pytest.raises(osw.OpswitchError, match="the limit is 1"):
        osw.load_mxnet(classifier()[0].save(tmp_path))


def test_a_graph_5000_nodes_deep_loads_and_runs(tmp_path):
    graph = Graph().add("null", "0")
    for depth in range(5000):
        graph.add("_plus_scalar", str(depth + 1), str(depth), scalar=1)
    assert_close(osw.load_mxnet(graph.save(tmp_path))(np.zeros(2)), np.full(2, 5000))
