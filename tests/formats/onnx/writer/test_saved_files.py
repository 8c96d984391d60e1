"""The file that `save_onnx` leaves: its place on disk, its versions, and edits to it."""

import os
import stat
from pathlib import Path

import numpy as np
import onnx
import pytest

import opswitch as osw
from opswitch import ops
from opswitch.formats.onnx import tensors
from tests.formats.onnx.writer.test_saving import W, register_swish, saved, with_free_batch
from tests.graph.quantization.test_quantize import operators_of
from tests.support import assert_close, normal, one_graph

VERSION_1 = Path(__file__).with_name("version_1.onnx")


def test_edited_nodes_count_and_edited_weights_too(path):
    x = normal(2, 6)
    saved(one_graph(lambda x: ops.relu(x @ W)), path, x)
    model = onnx.load(path)
    model.graph.initializer[0].raw_data = (2 * W).tobytes()
    assert_close(osw.load_onnx(model)(x), np.maximum(2 * x @ W, 0))
    next(each for each in model.graph.node if each.op_type == "Relu").op_type = "Abs"
    assert_close(osw.load_onnx(model)(x), np.abs(2 * x @ W))


class TestOnDisk:
    MODEL, X = staticmethod(one_graph(lambda x: x @ normal(6, 400))), normal(2, 6)

    @pytest.fixture(params=["one file", "two files"])
    def layout(self, request, monkeypatch):
        """A lower limit stands in for 2 GiB."""
        if request.param == "two files":
            monkeypatch.setattr(tensors, "MAX_FILE_BYTES", 5000)
        return 1 + (request.param == "two files")

    def test_saving_again_keeps_the_link_and_the_mode_and_leaves_nothing_over(self, path, layout):
        saved(one_graph(lambda x: x @ normal(6, 500)), path, self.X)
        path.chmod(0o640)
        (link := path.with_name("link.onnx")).symlink_to(path)
        osw.save_onnx(self.MODEL, link, self.X)
        assert_close(osw.load_onnx(link)(self.X), self.MODEL(self.X))
        assert link.is_symlink() and stat.S_IMODE(path.stat().st_mode) == 0o640
        assert len(list(path.parent.iterdir())) == 1 + layout

    @pytest.mark.parametrize(
        "failure", [OSError(28, "No space left on device"), KeyboardInterrupt()]
    )
    @pytest.mark.parametrize("name", ["fsync", "replace"])
    def test_a_failed_save_leaves_the_old_model_whole(
        self, path, layout, monkeypatch, failure, name
    ):
        saved(self.MODEL, path, self.X)
        before, real = set(path.parent.iterdir()), getattr(os, name)

        def failing(*arguments):
            if name == "fsync" or arguments[1] == path:
                raise failure
            real(*arguments)

        with monkeypatch.context() as patch, pytest.raises(type(failure)):  # noqa: PT012
            patch.setattr(os, name, failing)
            osw.save_onnx(one_graph(lambda x: x @ normal(6, 500)), path, self.X)
        assert_close(osw.load_onnx(path)(self.X), self.MODEL(self.X))
        assert set(path.parent.iterdir()) == before

    @pytest.mark.parametrize("place", ["missing/net.onnx", "."])
    def test_a_bad_path_is_refused(self, tmp_path, place):
        with pytest.raises(OSError, match="a file in a folder that exists"):
            osw.save_onnx(self.MODEL, tmp_path / place, self.X)

    @pytest.mark.slow
    def test_a_model_over_2_gib_is_saved(self, path):
        table = osw.constant(np.resize(np.arange(1000, dtype="f"), (2**23 + 9, 64)))
        model, ids = one_graph(lambda ids: ops.take(table, ids)), np.array([0, 2**23 + 8])
        np.testing.assert_array_equal(saved(model, path, with_free_batch(ids))(ids), table[ids])
        assert path.stat().st_size < 10_000


def model_of_version_1():
    """What `version_1.onnx` was saved from."""
    swish, w, v = register_swish(), normal(4, 2, 3, 3), normal(3, 4)

    def network(x):
        maps = np.maximum(ops.convolution(x, w, pad=1), 0)
        return swish(ops.fully_connected(maps.mean((2, 3)), v), beta=2.0)

    return network


def test_a_file_of_version_1_opens_with_its_int8_steps_and_without_its_operator():
    model, x = osw.load_onnx(VERSION_1), normal(3, 2, 5, 5)
    assert operators_of(model, x).count("_int8_Convolution") == 1
    assert_close(model(x), model_of_version_1()(x), 0.03)


def test_a_later_version_is_refused():
    model = onnx.load(VERSION_1)
    onnx.helper.set_model_props(model, {"opswitch.format_version": "2"})
    with pytest.raises(osw.OpswitchError, match="format version 2.*upgrade opswitch"):
        osw.load_onnx(model)
