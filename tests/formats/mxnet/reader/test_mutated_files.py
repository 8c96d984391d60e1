"""A damaged copy of a checkpoint loads or raises one of our errors, in little time and memory."""

import contextlib
import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import opswitch as osw
from opswitch.formats.mxnet.reader.vocabulary import known_names
from tests.formats.mxnet.nodes.record_nodes import CASES, attributes_of, inputs_of
from tests.formats.mxnet.writer import Graph, classifier, params_bytes
from tests.support import normal, stored_as

MUTATING = settings(deadline=None, database=None, suppress_health_check=list(HealthCheck))

ARRAYS = {
    "csr": stored_as(np.eye(2), "csr"),
    "rows": stored_as(np.eye(2), "row_sparse"),
    "none": stored_as(np.zeros((1, 1)), "csr"),
    "dense": normal(1, 2),
}
FILES = [params_bytes(ARRAYS), *(params_bytes([normal(1, 2)] * 2, each) for each in (0, 1, 3))]

EDGES = st.sampled_from([-(2**63), -2, -1, 0, 1, 2, 3, 7, 12, 33, 2**16, 2**31, 2**40, 2**63 - 1])
NUMBER_BYTES = st.builds(
    lambda number, size: number.to_bytes(8, "little", signed=True)[:size],
    EDGES,
    st.sampled_from([1, 4, 8]),
)
TEXTS = (
    EDGES.map(str)
    | st.lists(EDGES | st.none(), max_size=5).map(str)
    | st.sampled_from(["None", "True", "nan", "-inf", "1e400", "0.5", "NHWC", "bilinear", "f4,("])
    | st.text(max_size=4)
)
VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | EDGES
    | TEXTS
    | st.sampled_from(sorted(known_names())),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=2),
    max_leaves=4,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("mutated") / "file"


@contextlib.contextmanager
def handled():
    tracemalloc.start()
    try:
        with contextlib.suppress(osw.OpswitchError):
            yield
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()


def edited(data, content):
    content = bytearray(content)
    for _ in range(data.draw(st.integers(1, 3))):
        at, new = (
            data.draw(st.integers(0, len(content))),
            data.draw(NUMBER_BYTES | st.binary(max_size=4)),
        )
        content[at : at + data.draw(st.sampled_from([len(new), len(new), 0, 9]))] = new
    return content


def places(value):
    if isinstance(value, dict | list):
        for key in value.keys() if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@MUTATING
@given(st.data())
def test_a_parameter_file_with_changed_bytes_is_handled(path, data):
    path.write_bytes(edited(data, data.draw(st.sampled_from(FILES))))
    with handled():
        osw.load_params(path)


@MUTATING
@given(st.data())
def test_a_symbol_with_changed_bytes_is_handled(path, data):
    graph, params = classifier()
    path.write_bytes(edited(data, json.dumps(graph.document()).encode()))
    with handled():
        osw.load_mxnet(path, params)


@MUTATING
@given(st.data())
def test_a_symbol_with_a_changed_or_missing_value_is_handled(path, data):
    op, text, *given = data.draw(st.sampled_from(CASES))
    others = inputs_of(given)[1:]
    params = {f"x{position}": array for position, array in enumerate(others)}
    document = Graph().add(op, "node", "data", *params, **attributes_of(text)).document()
    attrs = document["nodes"][-1]["attrs"]
    if attrs and data.draw(st.booleans()):
        attrs[data.draw(st.sampled_from(list(attrs)))] = data.draw(TEXTS)
    else:
        found = list(places(document))
        holder, key = found[data.draw(st.integers(0, len(found) - 1))]
        holder[key] = data.draw(VALUES)
        if data.draw(st.integers(0, 3)) == 3:
            del holder[key]
    path.write_text(json.dumps(document))
    with handled():
        osw.load_mxnet(path, params)
