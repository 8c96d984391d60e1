"""Whole detectors: a published one, and small ones in the form of MXNet's examples."""

import json

import numpy as np
import onnx
import pytest

import opswitch as osw
from opswitch.cli import main
from tests.formats.mxnet.nodes.detection.record_ssd import ANSWER, image_and_weights
from tests.formats.mxnet.writer import SHARED, Graph, needs_shared, save_params
from tests.formats.onnx.models import on_onnx_runtime
from tests.formats.onnx.writer.test_saving import assert_kept, engine, saved  # noqa: F401 - a fixture
from tests.support import assert_close, normal

SSD = SHARED / "gluoncv_ssd_vgg-symbol.json"


def assert_as_mxnet_detected(results):
    """Rounding may swap two rows whose scores are close, so the rows go in order of their boxes."""
    found, wanted = np.concatenate(results, -1)[0], np.array(json.loads(ANSWER.read_text()))
    assert (np.diff(found[:, 1]) <= 0).all()
    found, wanted = (rows[np.argsort(rows[:, 2])] for rows in (found, wanted))
    for columns in (0, 1, slice(2, 6)):
        assert_close(found[:, columns], wanted[:, columns])


@needs_shared
def test_gluoncvs_ssd_detects_what_mxnet_detected():
    image, weights = image_and_weights(SSD)
    assert_as_mxnet_detected(osw.load_mxnet(SSD, weights)(image))


@needs_shared
@pytest.mark.peers
def test_gluoncvs_ssd_converts_and_detects_the_same_on_onnx_runtime(tmp_path):
    (image, weights), path = image_and_weights(SSD), tmp_path / "ssd.onnx"
    words = "convert", SSD, save_params(tmp_path, weights), "Nx3x512x512", "-o", path
    assert main([*map(str, words)]) == 0
    assert not any(node.domain for node in onnx.load(path).graph.node)
    assert_as_mxnet_detected(on_onnx_runtime(path, image))


def with_a_head(graph, params, name, channels):
    params[f"{name}_weight"] = normal(channels, 3, 8, 8) / 16
    window = {"kernel": (8, 8), "stride": (8, 8), "num_filter": channels, "no_bias": True}
    return graph.add("Convolution", name, "data", f"{name}_weight", **window)


def ssd_for_training(folder, **options):
    graph, params = Graph(), {}
    for name, channels in ("loc", 2 * 4), ("cls", 2 * 3):
        with_a_head(graph, params, name, channels)
        graph.add("transpose", f"{name}_last", name, axes=(0, 2, 3, 1))
    (
        graph.add("Flatten", "loc_pred", "loc_last")
        .add("Reshape", "cls_rows", "cls_last", shape=(0, -1, 3))
        .add("transpose", "cls_pred", "cls_rows", axes=(0, 2, 1))
        .add("MultiBoxPrior", "anchors", "loc", sizes="[.5]", ratios="[1,2]")
        .add("MultiBoxTarget", "target", "anchors", "label", "cls_pred", negative_mining_ratio=3)
        .add("SoftmaxOutput", "cls_prob", "cls_pred", ("target", 2), multi_output=True)
        .add("_Minus", "error", "loc_pred", "target")
        .add("_Mul", "masked", ("target", 1), "error")
        .add("smooth_l1", "distance", "masked", scalar=1.0)
        .add("MakeLoss", "loc_loss", "distance", normalization="valid")
        .add("MultiBoxDetection", "detection", "cls_prob", "loc_pred", "anchors", nms_topk=10)
        .add("MakeLoss", "det_out", "detection", grad_scale=0)
    )
    return osw.load_mxnet(graph.save(folder, "cls_prob", "loc_loss", "det_out"), params, **options)


def test_an_ssd_with_its_training_heads_detects_without_labels(tmp_path):
    images, whole = normal(2, 3, 24, 32), ssd_for_training(tmp_path)
    assert whole.input_names == ("data", "label")
    _, loss, detections = whole(images, np.float32([[[1, 0.1, 0.1, 0.6, 0.6]], [[-1] * 5]]))
    assert loss[0].any() and not loss[1].any() and (detections[:, 0, 0] >= 0).all()
    assert_close(ssd_for_training(tmp_path, outputs="det_out")(images), detections)
    with pytest.raises(osw.OpswitchError, match="'label'"):
        whole(images)


def test_an_ssd_converts_for_images_of_any_number_and_size(tmp_path, engine):  # noqa: F811
    model, path = ssd_for_training(tmp_path, outputs="det_out"), tmp_path / "ssd.onnx"
    saved(model, path, osw.Spec(("batch", 3, "height", "width"), "float32"))
    for shape in (1, 3, 16, 16), (3, 3, 24, 40):
        assert_kept(model, path, engine, [normal(*shape)])


@pytest.mark.sweep(one_in=3)
@pytest.mark.parametrize(
    ("op", "attrs"),
    [
        ("ROIPooling", {"pooled_size": (2, 2)}),
        ("_contrib_ROIAlign", {"pooled_size": (2, 2)}),
        ("_contrib_PSROIPooling", {"pooled_size": 2, "output_dim": 2}),
    ],
)
def test_an_rcnn_converts_for_images_of_any_number_and_size(op, attrs, tmp_path, engine):  # noqa: F811
    graph, params, path = Graph(), {}, tmp_path / "rcnn.onnx"
    for name, channels in ("chances", 4), ("moves", 8):
        with_a_head(graph, params, name, channels)
    rpn = {"scales": (2,), "ratios": (1, 2), "feature_stride": 8, "rpn_min_size": 2}
    graph.add("Proposal", "rois", "chances", "moves", "im_info", rpn_post_nms_top_n=7, **rpn)
    graph.add(op, "pooled", "moves", "rois", spatial_scale=0.125, **attrs)
    model = osw.load_mxnet(graph.save(tmp_path, "rois", "pooled"), params)
    saved(model, path, osw.Spec(("n", 3, "h", "w"), "float32"), osw.Spec(("n", 3), "float32"))
    for batch, height, width in (1, 8, 16), (3, 32, 40):
        inputs = normal(batch, 3, height, width), np.float32([[height, width, 1]] * batch)
        assert_kept(model, path, engine, inputs)
