"""The operators on boxes, against the plainest way to compute each."""

import numpy as np
import pytest

from opswitch.operators.vision.boxes import match, overlaps, suppress
from opswitch.operators.vision.regions import roi_align, roi_pool
from tests.support import assert_close, normal


@pytest.mark.parametrize("limit", [5, 200, 1000])
@pytest.mark.parametrize("group_count", [None, 2, 40])
def test_suppression_by_blocks_keeps_what_one_box_at_a_time_keeps(group_count, limit):
    rng = np.random.default_rng(0)
    lower, scores = rng.random((600, 2)), rng.integers(0, 50, 600).astype(float)
    boxes = np.hstack([lower, lower + rng.uniform(0.02, 0.15, (600, 2))])
    groups, kept = rng.integers(0, group_count or 1, 600), []
    for at in np.argsort(-scores, stable=True):
        rivals = [each for each in kept if groups[each] == groups[at]]
        if scores[at] > 3 and not (overlaps(boxes[at], boxes[rivals]) > 0.2).any():
            kept.append(at)
    found = suppress(
        boxes[None], scores[None, None], group_count and groups[None], limit=limit,
        iou_threshold=0.2, score_threshold=3.0,
    )  # fmt: skip
    assert len(kept) > 200
    assert found[0, 0].tolist() == (kept + [-1] * 600)[: min(limit, 600)]


def test_matching_by_rounds_pairs_what_one_pair_at_a_time_pairs():
    for scores in np.random.default_rng(0).integers(0, 6, (20, 7, 5)).astype(float):
        columns = [-1] * 7
        for row, column in (divmod(at, 5) for at in np.argsort(-scores, None, stable=True)):
            if scores[row, column] > 1 and columns[row] < 0 and column not in columns:
                columns[row] = column
        assert match(scores, threshold=1.0).tolist() == columns


def test_a_nan_reaches_only_the_aligned_cells_that_read_it_and_no_maximum():
    data, box = normal(1, 2, 8, 8), (np.float32([[0, 0, 7, 7]]), np.array([0]))
    data[0, 0, 0, 0] = -9
    aligned, pooled = (op(data, *box, size=(2, 2)) for op in (roi_align, roi_pool))
    data[0, 0, 0, 0] = aligned[0, 0, 0, 0] = np.nan
    assert_close(roi_align(data, *box, size=(2, 2)), aligned)
    assert_close(roi_pool(data, *box, size=(2, 2)), pooled)
