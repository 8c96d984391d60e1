"""Each detection operator against what MXNet gave for it. record.py lists the cases."""

import json

import numpy as np
import onnx
import pytest

import opswitch as osw
from tests.formats.mxnet.nodes.detection.record import FAMILIES, path_of, with_arrays
from tests.formats.mxnet.nodes.record_nodes import attributes_of, inputs_of, key_of
from tests.formats.mxnet.writer import Graph
from tests.formats.onnx.models import as_tuple
from tests.formats.onnx.writer.test_saving import engine  # noqa: F401 - a fixture
from tests.support import assert_close, normal

CASES = [case for cases in FAMILIES.values() for case in cases]
RECORDED = {k: x for family in FAMILIES for k, x in json.loads(path_of(family).read_text()).items()}
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: key_of(*case))


def one_node(folder, op, text, count, outputs=1):
    names = [f"x{position}" for position in range(count)]
    graph = Graph().add(op, "node", *names, **attributes_of(text))
    return osw.load_mxnet(
        graph.save(folder, *[("node", at) for at in range(outputs)]), inputs=names
    )


def model_and_inputs(case, folder):
    op, text, *given = with_arrays(*case)
    return one_node(folder, op, text, len(given), len(RECORDED[key_of(*case)])), inputs_of(given)


def assert_as_recorded(results, case):
    for result, (dtype, shape, values) in zip(
        as_tuple(results), RECORDED[key_of(*case)], strict=True
    ):
        assert result.dtype == dtype
        assert_close(result, np.reshape(values, shape), 1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("native", [True, False])
@each_case
def test_a_node_gives_what_mxnet_gave(case, native, tmp_path):
    model, inputs = model_and_inputs(case, tmp_path)
    with osw.config(onednn=native, mkl=native):
        assert_as_recorded(model(*inputs), case)


@pytest.mark.sweep(one_in=3)
@each_case
def test_a_node_converts_to_standard_onnx(case, tmp_path, engine):  # noqa: F811
    model, inputs = model_and_inputs(case, tmp_path)
    osw.save_onnx(model, path := tmp_path / "node.onnx", *inputs)
    onnx.checker.check_model(path, full_check=True)
    assert not any(node.domain for node in onnx.load(path).graph.node)
    assert_as_recorded(engine(path, *inputs), case)
    assert_as_recorded(osw.load_onnx(path)(*inputs), case)


@pytest.mark.parametrize("op", ["ROIPooling", "_contrib_ROIAlign", "_contrib_PSROIPooling"])
def test_a_region_of_no_image_gives_zeros(op, tmp_path):
    size = "pooled_size=1 output_dim=2" if "PS" in op else "pooled_size=(1,1)"
    rois = np.float32([[-1, 0, 0, 2, 2], [1, 0, 0, 2, 2], [0, 0, 0, 2, 2]])
    result = one_node(tmp_path, op, f"{size} spatial_scale=0.0625", 2)(np.ones((1, 2, 3, 3)), rois)
    assert_close(result[:, :, 0, 0], np.array([[0.0, 0], [0, 0], [1, 1]]))


@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("op", ["_contrib_ROIAlign", "_contrib_PSROIPooling"])
def test_a_special_value_reaches_only_the_cells_that_hold_it(op, special, tmp_path):
    size = "pooled_size=2 group_size=1 output_dim=1" if "PS" in op else "pooled_size=(2,2)"
    model, data = one_node(tmp_path, op, f"{size} spatial_scale=1", 2), normal(1, 1, 8, 8)
    rois = np.float32([[0, 0, 0, 5, 5], [0, 3, 3, 7, 7], [0, -9, -9, -4, -4], [-1, 0, 0, 5, 5]])
    wanted = model(data, rois)
    data[0, 0, 0, 0] = wanted[0, 0, 0, 0] = special
    assert_close(model(data, rois), wanted)


@pytest.mark.parametrize("modulated", [False, True])
def test_a_nan_on_the_edge_stays_out_of_taps_that_leave_the_image(modulated, tmp_path):
    op = f"_contrib_{'Modulated' * modulated}DeformableConvolution"
    model = one_node(tmp_path, op, "kernel=(1,1) num_filter=1 no_bias=True", 3 + modulated)
    data, ones = np.full((1, 1, 2, 2), np.nan, np.float32), np.ones((1, 1, 2, 2), np.float32)
    offsets = np.full((1, 2, 2, 2), 5.5, np.float32)
    assert not model(data, offsets, *[ones] * modulated, ones[..., :1, :1]).any()


def test_of_proposals_with_equal_scores_the_first_anchor_comes_first(tmp_path):
    text = "scales=(1,) ratios=(1,) rpn_post_nms_top_n=3"
    chances, moves = np.ones((1, 2, 1, 3), "float32"), np.zeros((1, 4, 1, 3), "float32")
    rois = one_node(tmp_path, "Proposal", text, 3)(chances, moves, np.array([[16, 48, 1]]))
    assert rois.tolist() == [[0, left, 0, left + 15, 15] for left in (0, 16, 32)]


@pytest.mark.parametrize(
    ("op", "text", "shapes", "message"),
    [
        ("_contrib_box_nms", "", [(6,)], r"'data' must have shape \(\.\.\., boxes, columns\)"),
        ("_contrib_box_nms", "", [(2, 5)], "different columns of 'data', which has 5"),
        ("_contrib_box_nms", "id_index=1", [(2, 6)], "id_index=1 must be different columns"),
        ("MultiBoxPrior", "sizes=()", [(1, 1, 2, 2)], "'sizes'.*one positive number"),
        ("MultiBoxPrior", "", [(1, 1, 0, 2)], "must have pixels"),
        ("MultiBoxDetection", "", [(1, 2, 3), (1, 8), (1, 3, 4)], r"'loc_pred'.*\(1, 12\)"),
        ("MultiBoxDetection", "", [(1, 1, 3), (1, 12), (1, 3, 4)], "besides the background"),
        ("MultiBoxTarget", "", [(1, 3, 4), (1, 2, 4), (1, 2, 3)], "a class and four coordinates"),
        ("Proposal", "", [(1, 18, 2, 2), (1, 36, 2, 2), (1, 3)], r"\(batch, 24, height, width\)"),
        ("Proposal", "", [(1, 24, 2, 2), (1, 48, 2, 2), (3,)], r"'im_info'.*\(1, 3\)"),
        ("ROIPooling", "pooled_size=(2,2) spatial_scale=1", [(1, 1, 2, 2), (1, 4)], "regions, 5"),
    ],
)
def test_bad_input_is_refused_with_its_cause(op, text, shapes, message, tmp_path):
    with pytest.raises(osw.OpswitchError, match=f"node 'node'.*{message}"):
        one_node(tmp_path, op, text, len(shapes))(*(normal(*shape) for shape in shapes))


def test_a_negative_overlap_threshold_is_saved_for_opswitch_alone(tmp_path, caplog):
    model = one_node(tmp_path, "_contrib_box_nms", "overlap_thresh=-1", 1)
    rows = np.float32([[0, 0.5, 0, 0, 1, 1], [0, 0.75, 2, 2, 3, 3]])
    osw.save_onnx(model, path := tmp_path / "node.onnx", rows)
    assert "_suppress has no standard form" in caplog.text
    assert osw.load_onnx(path)(rows).tolist() == [[0, 0.75, 2, 2, 3, 3], [-1] * 6]
