import pickle

import numpy as np
import pytest

import opswitch as osw
from tests.formats.onnx.models import loaded, parsed, run_node

SHOP = """g (string[n, 1] colour, float[n, 1] price) => (string[n] label, chances) {
    flag = ai.onnx.ml.LabelEncoder <keys_strings = [""], values_int64s = [1], default_int64 = 0>
        (colour)
    is_blank = Cast <to = 9> (flag)
    filled = Where(is_blank, usual, colour)
    hot = ai.onnx.ml.OneHotEncoder <cats_strings = ["red", "blue"], zeros = 0> (filled)
    flat = Flatten(hot)
    x = Concat <axis = 1> (flat, price)
    label, scores = ai.onnx.ml.LinearClassifier
        <coefficients = [1.0, 0.0, 1.0, 0.0, 4.0, 0.0], classlabels_strings = ["no", "yes"]> (x)
    chances = ai.onnx.ml.ZipMap <classlabels_strings = ["no", "yes"]> (scores)
}"""


@pytest.fixture
def shop():
    return loaded(SHOP, usual=np.array(["blue"], object))


@pytest.mark.parametrize("kind", [list, np.array, lambda x: np.array(x, object)])
def test_strings_go_in_and_labels_and_dicts_come_out(shop, kind):
    for model in (shop, pickle.loads(pickle.dumps(shop))):
        with osw.config(fallback="error"):
            labels, chances = model(kind([["red"], [""]]), price=[[2], [1]])
        assert (labels.dtype, labels.tolist()) == (object, ["no", "yes"])
        assert chances == [{"no": 3, "yes": 0}, {"no": 1, "yes": 4}]
    assert repr(shop.inputs[0]) == "<'colour': str[n, 1]>"


def test_a_batch_may_be_empty(shop):
    labels, chances = shop(np.zeros((0, 1), str), np.zeros((0, 1)))
    assert (labels.shape, chances) == ((0,), [])


@pytest.mark.parametrize(
    ("given", "clue"),
    [
        ([[None]], "holds None"),
        ([[1.5]], "holds 1.5"),
        (["red"], r"str\[n, 1\]"),
        ([["?"]], "no cat"),
    ],
)
def test_wrong_strings_are_named(shop, given, clue):
    with pytest.raises(osw.OpswitchError, match=clue):
        shop(given, [[1]])


def test_a_model_of_strings_is_saved_as_it_was_read(shop, tmp_path):
    osw.save_onnx(shop, tmp_path / "shop.onnx")
    assert osw.load_onnx(tmp_path / "shop.onnx")([["red"]], [[2]])[1] == [{"no": 3, "yes": 0}]


def test_a_classifier_with_string_labels_is_in_the_first_graph():
    model = loaded(f"g (float[n, 3] x) => (label, chances) {{ {SHOP[SHOP.index('label, sc') :]}")
    plan = model.plan(osw.Spec((5, 3), "float32"))
    assert "argmax" in {op for step in plan.steps for op in step.ops}
    assert plan.rest == "Then Python makes the strings and dicts among the outputs."


def test_a_dict_becomes_a_row():
    model = loaded("""g (map(string, float) x) => (float[1, 2] y) {
        y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x) }""")
    assert model({"b": 2, "other": 1.5}).tolist() == [[0, 2]]
    assert (model({}).dtype, model.inputs[0].kind) == (np.float32, "dict")
    for wrong in ([1], {1: 2.0}, {"a": "b"}):
        with pytest.raises(osw.OpswitchError, match="input 'x"):
            model(wrong)


def test_categories_are_mapped_both_ways():
    given = {"cats_int64s": [7, 9], "cats_strings": ["a", "b"]}
    assert run_node("CategoryMapper", np.array(["b", "?"], object), **given).tolist() == [9, -1]
    assert run_node("CategoryMapper", np.array([7, 0]), **given).tolist() == ["a", "_Unused"]


def test_a_text_is_cut_at_separators():
    model = parsed("""g (string[n] x) => (y) { y = com.microsoft.Tokenizer
        <mark = 0, mincharnum = 2, pad_value = "#", separators = [" ", ";"]> (x) }""")
    model.opset_import.add(domain="com.microsoft", version=1)
    assert osw.load_onnx(model)(["ab c;de", "fg"]).tolist() == [["ab", "de"], ["fg", "#"]]
