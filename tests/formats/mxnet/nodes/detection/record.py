"""Records what MXNet 1.9.1 gives for each detection operator, into a JSON file for each family.

Run it from the repository's root with a Python that has MXNet:
`python -m tests.formats.mxnet.nodes.detection.record`. A case's inputs are shapes, for
random values, or names in ARRAYS.
"""

import json
from pathlib import Path

import numpy as np

from tests.formats.mxnet.nodes.record_nodes import key_of, record

_random = np.random.RandomState(1)


def _boxes(*shape, size=1.0):
    middle, sides = _random.rand(*shape, 2), _random.uniform(0.3, 0.8, (*shape, 2))
    return size * np.concatenate([middle - sides / 2, middle + sides / 2], -1)


def _rows(*shape):
    """A class from -1 to 2, a score of which there are few values, and a box."""
    ids, scores = _random.randint(-1, 3, (*shape, 1)), _random.randint(-1, 6, (*shape, 1)) / 5
    return np.concatenate([ids, scores, _boxes(*shape)], -1)


_NONE = [-1] * 6
ARRAYS = {
    "rows": _rows(2, 9),
    "nested": _rows(2, 2, 4)[..., [2, 3, 4, 5, 1]],
    # An overlap of exactly a half, twins, a point, swapped corners, and classes with fractions.
    "odd": [[0, .9, 0, 0, 2, 2], [0, .8, 0, 0, 2, 1], [0.5, .7, 0, 0, 2, 2], [1, .7, 0, 0, 2, 2],
            [0, .6, 1, 1, 1, 1], [0, .6, 1, 1, 1, 1], [0, .5, 2, 2, 0, 0], [0, .4, 0, 2, 2, 0]],
    "spoiled": [[0, np.nan, 0, 0, 2, 2], [0, .8, np.nan, 0, 2, 2], [0, np.inf, 0, 0, 2, 2],
                [0, .6, 0, 0, np.inf, 2], [0, .5, 0, 0, 2, 2]],
    "corners": [[0, 0, 2, 2], [1, 1, 3, 2], [1, 1, 1, 1], [2, 2, 0, 0]],
    "boxes": _boxes(2, 3),
    "others": _boxes(2, 3),
    "three": _boxes(1, 3),
    "samples": [[1, 0, -1], [1, 1, 0.5]],
    "matches": [[2, 0, 1], [0, 0, 2]],
    "stds": [0.1, 0.1, 0.2, 0.3],
    "ties": _random.randint(0, 4, (2, 4, 3)),
    "anchors": _boxes(1, 8),
    "chances": _random.randint(0, 5, (2, 3, 8)) / 5,
    "halves": [[[0, 0, .5, .5], [0, 0, .5, .25], [.5, .5, .5, .5], [.5, .5, .5, .5]]],
    "falling": [[[0, 0, 0, 0], [.9, .8, .7, .7]]],
    "still": np.zeros((1, 16)),
    # Two objects with one box, one that no anchor meets, and an image without any.
    "labels": [[[1, .1, .1, .6, .7, 0], [0, .1, .1, .6, .7, 1], [2, 5, 5, 6, 6, 0], _NONE],
               [_NONE] * 4,
               [[0, .4, .3, .9, .9, 0], _NONE, [1, 0, 0, .5, .5, 0], _NONE]],
    "objectness": _random.rand(2, 4, 3, 4),
    "moves": _random.randn(2, 8, 3, 4) / 4,
    "one_objectness": _random.rand(1, 24, 2, 2),
    "one_moves": _random.randn(1, 48, 2, 2) / 4,
    "info": [[24, 32, 1], [20, 27, 0.5]],
    "one_info": [[32, 32, 1]],
    "single": [[[[0.3]], [[0.7]]]],
    "rois": [[0, 1, 1, 9, 7], [1, 2.6, 0.7, 6.2, 9.9], [1, -5, -3, 3, 20], [0, 30, 30, 40, 40]],
    "thin": [[1, 3, 3, 3, 3], [0.7, 7, 5, 1, 1], [0, -1, -1, -1, -1], [1, 0.5, 1.5, 2.5, 4.5]],
    "strays": [[-1, 0, 0, 3, 3], [2, 0, 0, 3, 3], [-0.5, 0, 0, 3, 3]],
}  # fmt: skip

NMS, PRIOR, TARGET = "_contrib_box_nms", "_contrib_MultiBoxPrior", "_contrib_MultiBoxTarget"
DETECTION, ALIGN = "_contrib_MultiBoxDetection", "_contrib_ROIAlign"
RPN = "feature_stride=8 scales=(2,) ratios=(0.5,1.3) rpn_post_nms_top_n=6 output_score=True"
MAPS, SMALL = (2, 2, 5, 6), (2, 2, 3, 4)

FAMILIES = {
    "boxes": [
        *((NMS, text, "rows") for text in (
            "", "overlap_thresh=0.1 id_index=0", "overlap_thresh=0.1 id_index=0 force_suppress=1",
            "overlap_thresh=0.2 topk=4 valid_thresh=0.4", "id_index=0 background_id=1 topk=99",
            "valid_thresh=-1 overlap_thresh=0", "valid_thresh=5", "topk=0 out_format=center",
            "out_format=center overlap_thresh=1.5", "in_format=center overlap_thresh=0.1",
            "in_format=center out_format=center overlap_thresh=0.1")),
        ("_contrib_box_non_maximum_suppression", "coord_start=0 score_index=4 overlap_thresh=0.1",
         "nested"),
        *((NMS, text, "odd") for text in ("", "id_index=0", "overlap_thresh=0.499 topk=7")),
        (NMS, "", "spoiled"),
        ("_contrib_box_iou", "", "corners", "corners"),
        ("_contrib_box_iou", "format=center", "boxes", "three"),
        ("_contrib_box_decode", "", (2, 3, 4), "three"),
        ("_contrib_box_decode", "std0=.1 std1=.2 std2=.3 std3=.4 clip=0.1 format=corner",
         (2, 3, 4), "three"),
        ("_contrib_box_encode", "", "samples", "matches", "boxes", "others", (4,), "stds"),
        *(("_contrib_bipartite_matching", text, "ties") for text in (
            "threshold=1", "threshold=2 is_ascend=True", "threshold=-1 topk=1", "threshold=9")),
    ],
    "multibox": [
        (PRIOR, "", (2, 1, 2, 3)),
        (PRIOR, "sizes=[.2,.5] ratios=[1,2,.5] clip=True", (1, 1, 1, 2)),
        (PRIOR, "sizes=(0.3,0.6) ratios=(3,) steps=(0.3,0.2) offsets=(0,0.25)", (1, 2, 3, 2)),
        ("_npx_multibox_prior", "sizes=0.4 steps=(0,0.2)", (1, 1, 2, 1)),
        *((DETECTION, text, "chances", (2, 32), "anchors") for text in (
            "", "nms_threshold=0.1 threshold=0.4 clip=False", "nms_threshold=0.1 force_suppress=1",
            "nms_topk=3 threshold=0.3 variances=(0.2,0.3,0.1,0.4)", "nms_topk=7 threshold=0.7",
            "nms_threshold=0 threshold=0.5", "threshold=2", "background_id=1 nms_threshold=1")),
        (DETECTION, "", "falling", "still", "halves"),
        *((TARGET, text, "anchors", "labels", (3, 3, 8)) for text in (
            "", "overlap_threshold=0.2 variances=(1,2,3,4)", "overlap_threshold=0 ignore_label=-7",
            "negative_mining_ratio=1.5 minimum_negative_samples=6",
            "negative_mining_ratio=1 negative_mining_thresh=0.2 ignore_label=9")),
    ],
    "regions": [
        *(("_contrib_MultiProposal", f"{RPN} {text}", "objectness", "moves", "info") for text in (
            "rpn_min_size=4", "rpn_min_size=12 threshold=0.5 rpn_pre_nms_top_n=5",
            "rpn_min_size=0 iou_loss=True rpn_pre_nms_top_n=-1",
            "rpn_min_size=2 threshold=0.1 rpn_pre_nms_top_n=10")),
        ("_contrib_Proposal", "rpn_post_nms_top_n=3", "one_objectness", "one_moves", "one_info"),
        ("_contrib_Proposal", "scales=(1,) ratios=(1,) feature_stride=32 rpn_min_size=99 "
         "rpn_post_nms_top_n=2 output_score=1", "single", (1, 4, 1, 1), "one_info"),
        ("ROIPooling", "pooled_size=(2,3) spatial_scale=0.5", MAPS, "rois"),
        ("ROIPooling", "pooled_size=(3,2) spatial_scale=1", MAPS, "thin"),
        ("ROIPooling", "pooled_size=(1,2) spatial_scale=1", MAPS, "strays"),
        (ALIGN, "pooled_size=(2,3) spatial_scale=0.5", MAPS, "rois"),
        (ALIGN, "pooled_size=(2,2) spatial_scale=1 sample_ratio=2", MAPS, "thin"),
        (ALIGN, "pooled_size=(1,2) spatial_scale=0.7 sample_ratio=0 aligned=True", MAPS, "rois"),
        (ALIGN, "pooled_size=(2,3) spatial_scale=0.5 position_sensitive=True",
         (2, 12, 5, 6), "rois"),
        ("_contrib_PSROIPooling", "spatial_scale=0.5 output_dim=2 pooled_size=2",
         (2, 8, 5, 6), "rois"),
        ("_contrib_PSROIPooling", "spatial_scale=1 output_dim=1 pooled_size=3 group_size=2",
         (2, 4, 5, 6), "thin"),
        ("_contrib_DeformableConvolution", "kernel=(2,2) num_filter=2",
         SMALL, (2, 8, 2, 3), (2, 2, 2, 2), (2,)),
        ("_contrib_DeformableConvolution", "kernel=(2,1) num_filter=2 no_bias=True num_group=2 "
         "num_deformable_group=2 pad=(1,0) stride=(1,2) dilate=(2,1)",
         SMALL, (2, 8, 3, 2), (2, 1, 2, 1)),
        ("_contrib_ModulatedDeformableConvolution", "kernel=(3,3) num_filter=1 pad=(1,1) "
         "layout=NCHW im2col_step=64", SMALL, (2, 18, 3, 4), (2, 9, 3, 4), (1, 2, 3, 3), (1,)),
    ],
}  # fmt: skip


def with_arrays(op, text, *given):
    return op, text, *(np.array(ARRAYS[each]) if each in ARRAYS else each for each in given)


def path_of(family):
    return Path(__file__).with_name(f"{family}.json")


if __name__ == "__main__":
    for family, cases in FAMILIES.items():
        answers = {key_of(*case): record(*with_arrays(*case)) for case in cases}
        rows = (f"{json.dumps(key)}: {json.dumps(each)}" for key, each in answers.items())
        path_of(family).write_text("{\n" + ",\n".join(rows) + "\n}\n")
