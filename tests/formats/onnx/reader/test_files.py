"""Files as they are stored, and damaged ones."""

import contextlib
import resource
import shutil
import tracemalloc
from functools import cache

import numpy as np
import onnx
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opswitch as osw
from tests.formats.onnx.models import loaded, parsed
from tests.formats.onnx.reader.test_reading import CLASSIFIER, WEIGHTS, classified
from tests.formats.onnx.reader.test_stages import BRANCH
from tests.formats.onnx.standard import as_arrays, cases, is_plain
from tests.support import assert_close, normal

X = normal(1, 3, 5, 5)
MUTATING = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))
EDGES = st.sampled_from(
    [-(2**63), -(2**31), -5, -2, -1, 0, 1, 2, 3, 7, 33, 2**31, 2**40, 2**63 - 1]
)


@pytest.fixture
def split(tmp_path):
    """A model with its weights in a file beside it."""
    (folder := tmp_path / "modèle 1").mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(parsed(CLASSIFIER, **WEIGHTS), folder / "net.onnx", **options)
    return folder / "net.onnx"


def with_entry(path, key, value):
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(each for each in tensor.external_data if each.key == key).value = value
    path.write_bytes(model.SerializeToString())
    return path


def test_weights_are_read_from_beside_the_model_and_not_needed_again(split, monkeypatch):
    monkeypatch.chdir(split.parent)
    models = [osw.load_onnx(each) for each in (split, str(split), "net.onnx")]
    (split.parent / "weights.bin").unlink()
    for model in models:
        assert_close(model(X), classified(X))


def test_the_links_of_a_hub_cache_are_followed(split, tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    for name, blob in (("net.onnx", "1f"), ("weights.bin", "9c")):
        shutil.move(split.parent / name, blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_close(osw.load_onnx(snapshot / "net.onnx")(X), classified(X))


def test_a_location_may_be_written_as_on_windows(split):
    (split.parent / "data").mkdir()
    (split.parent / "weights.bin").rename(split.parent / "data" / "weights.bin")
    assert_close(
        osw.load_onnx(with_entry(split, "location", "data\\weights.bin"))(X), classified(X)
    )


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder"])
def test_data_outside_the_folder_is_refused(split, tmp_path, way):
    outside = shutil.move(split.parent / "weights.bin", tmp_path / "weights.bin")
    (split.parent / "link").symlink_to(outside)
    (split.parent / "up").symlink_to(tmp_path)
    places = {
        "parent": "../weights.bin",
        "absolute": str(outside),
        "linked folder": "up/weights.bin",
    }
    with pytest.raises(osw.OpswitchError, match="lies outside the model's folder"):
        osw.load_onnx(with_entry(split, "location", places.get(way, way)))


@pytest.mark.parametrize(
    ("key", "value", "clue"),
    [
        ("location", "other.bin", "other.bin': there is no such file"),
        ("location", ".", "must be a regular file"),
        ("location", "", "must have a location"),
        ("offset", "99999999999", "truncated"),
        ("offset", "-4", "whole numbers"),
        ("length", "12", "do not fit"),
    ],
)
def test_missing_or_damaged_external_data_is_named(split, key, value, clue):
    with pytest.raises(osw.OpswitchError, match=f"net.onnx': tensor 'w': .*{clue}"):
        osw.load_onnx(with_entry(split, key, value))


def test_a_model_proto_whose_data_is_elsewhere_asks_for_the_path(split):
    with pytest.raises(osw.OpswitchError, match="give load_onnx the model's path"):
        osw.load_onnx(onnx.load(split, load_external_data=False))


@pytest.mark.parametrize(
    ("contents", "clue"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html>", "no ONNX model"),
    ],
)
def test_a_file_that_is_no_model_says_what_it_is(tmp_path, contents, clue):
    (tmp_path / "net.onnx").write_bytes(contents)
    with pytest.raises(osw.OpswitchError, match=f"net.onnx': .*{clue}"):
        osw.load_onnx(tmp_path / "net.onnx")


@pytest.mark.parametrize("given", ["nothing.onnx", ".", 7, None])
def test_anything_but_a_file_or_a_model_is_refused(given):
    with pytest.raises(osw.OpswitchError, match="no such file|regular file|bytes or a ModelProto"):
        osw.load_onnx(given)


def test_a_file_that_is_cut_short_anywhere_is_refused(tmp_path):
    model = parsed(CLASSIFIER, **WEIGHTS)
    del model.opset_import[1:]
    contents, path = model.SerializeToString(), tmp_path / "net.onnx"
    for length in [*range(0, len(contents), 7), *range(len(contents) - 9, len(contents))]:
        path.write_bytes(contents[:length])
        with pytest.raises(osw.OpswitchError, match="truncated|empty"):
            osw.load_onnx(path)


@pytest.mark.parametrize(
    ("nodes", "opset", "clue"),
    [
        ("y = Neg(z)", 21, "reads 'z', which no node"),
        ("y = Neg(a) a = Neg(y)", 21, "in a cycle"),
        ("y = Neg(x) y = Abs(x)", 21, "'y' is defined twice"),
        ("a = Neg(x)", 21, "an output: it reads 'y'"),
        ("y = Concat(x, x)", 21, "'axis' is missing"),
        ("y = Relu <slope = 1.0> (x)", 21, "slope"),
        ("y = Add(x)", 21, "input size"),
        ("y = Add(x, x)", 6, "version_converter"),
        ("y = Add(x, x)", 999, "upgrade that package"),
        (
            'y = mine.F(x) } <domain: "mine", opset_import: ["mine" : 1]> '
            "F (a) => (b) { b = mine.F(a)",
            21,
            "call itself",
        ),
    ],
)
def test_a_malformed_graph_is_refused_when_it_is_loaded(nodes, opset, clue):
    with pytest.raises(osw.OpswitchError, match=clue):
        loaded(f"g (float[2] x) => (float[2] y) {{ {nodes} }}", opset)


def test_an_input_of_a_type_that_numpy_lacks_is_refused():
    with pytest.raises(osw.OpswitchError, match="input 'x'.*BFLOAT16 is not supported"):
        loaded("g (bfloat16[2] x) => (bfloat16[2] y) { y = Neg(x) }")


@contextlib.contextmanager
def handled():
    """A damaged model works, or raises one of our errors, or indexes out of range as NumPy says."""
    tracemalloc.start()
    try:
        with contextlib.suppress(osw.OpswitchError, IndexError), osw.config(fallback="error"):
            yield
        assert tracemalloc.get_traced_memory()[1] < 256 << 20
    finally:
        tracemalloc.stop()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("mutated") / "net.onnx"


@pytest.fixture(scope="module")
def originals(path):
    """Each file's contents, with an input for it."""
    osw.save_onnx(osw.quantize(loaded(CLASSIFIER, **WEIGHTS), [X]), path, X)
    models = parsed(CLASSIFIER, **WEIGHTS), parsed(BRANCH, zero=np.float32(0), w=normal(3, 3))
    contents = [path.read_bytes(), *(each.SerializeToString() for each in models)]
    return list(zip(contents, (X, X, normal(2, 3)), strict=True))


@settings(MUTATING, max_examples=4 * settings().max_examples)
@given(st.data())
def test_a_file_with_changed_bytes_is_handled(path, originals, data):
    contents, x = originals[data.draw(st.integers(0, 2))]
    contents = bytearray(contents)
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, len(contents) - 1))
        contents[at : at + data.draw(st.sampled_from([1, 1, 1, 0, 2]))] = [
            data.draw(st.integers(0, 255))
        ]
    path.write_bytes(contents)
    with handled():
        osw.load_onnx(path)(x)


@contextlib.contextmanager
def little_memory():
    """A changed length may ask for nearly all of the machine's memory, and rightly get it."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**31, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


@cache
def single_nodes():
    """One case for each set of attributes that the standard tests an operator with."""
    found = {
        (x.model.graph.node[0].op_type, *(each.name for each in x.model.graph.node[0].attribute)): x
        for x in cases().values()
        if is_plain(x) and len(x.model.graph.node) == 1
    }
    return [case for key, case in found.items() if key[0] != "Loop"]


@settings(MUTATING, max_examples=5 * settings().max_examples)
@given(st.data())
def test_a_node_with_changed_numbers_is_handled(data):
    case = single_nodes()[data.draw(st.integers(0, len(single_nodes()) - 1))]
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    inputs = [np.array(as_arrays(each)) for each in case.data_sets[0][0]]
    numbers = [x.reshape(-1) for x in inputs if x.dtype == np.int64 and x.size]
    for attribute in model.graph.node[0].attribute:
        if attribute.HasField("i") and data.draw(st.booleans()):
            attribute.i = data.draw(EDGES)
        numbers += [attribute.ints] if attribute.ints else []
    if numbers:
        chosen = numbers[data.draw(st.integers(0, len(numbers) - 1))]
        chosen[data.draw(st.integers(0, len(chosen) - 1))] = data.draw(EDGES)
    with handled(), little_memory():
        osw.load_onnx(model)(*inputs)
