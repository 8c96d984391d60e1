"""Pooling over regions of interest. A row of `rois` is an image's number and a box."""

from functools import partial

import numpy as np

from opswitch.formats.mxnet.nodes.arrays import as_dtype
from opswitch.formats.mxnet.nodes.detection.geometry import floats
from opswitch.formats.mxnet.nodes.table import replaceable
from opswitch.operators.define.checks import NotNegative, Positive
from opswitch.operators.primitives.indexing import ARRAY, numpy_gather
from opswitch.operators.vision import boxes, regions
from opswitch.runtime.errors import InvalidValue
from opswitch.storage import Spec, Tensor
from opswitch.storage.spec import require_memory

_FAR_OUTSIDE = -(2.0**20)


def _inputs(data: Tensor, rois: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The data, boxes and images. A region of no image moves outside the first, and gives zeros."""
    data = floats("data", data, "batch", "channels", "height", "width")
    rois = as_dtype(floats("rois", rois, "regions", 5), data.dtype)
    has_image = (rois[:, :1] > -1) & (rois[:, :1] < data.shape[0])
    images = as_dtype(np.where(has_image, rois[:, :1], 0)[:, 0], "int64")
    return data, np.where(has_image, rois[:, 1:], _FAR_OUTSIDE), images


@replaceable("ROIPooling", "_npx_roi_pooling")
def roi_pooling(
    data: Tensor,
    rois: Tensor,
    *,
    pooled_size: tuple[Positive, Positive],
    spatial_scale: NotNegative,
) -> Tensor:
    return regions.roi_pool(*_inputs(data, rois), size=pooled_size, scale=spatial_scale)


@replaceable("_contrib_ROIAlign", "ROIAlign")
def roi_align(
    data: Tensor,
    rois: Tensor,
    *,
    pooled_size: tuple[Positive, Positive],
    spatial_scale: NotNegative,
    sample_ratio: int = -1,
    position_sensitive: bool = False,
    aligned: bool = False,
) -> Tensor:
    result = regions.roi_align(
        *_inputs(data, rois), size=pooled_size, samples=max(sample_ratio, 0), scale=spatial_scale,
        aligned=aligned,
    )  # fmt: skip
    if not position_sensitive:
        return result
    (count, channels), cells = result.shape[:2], pooled_size[0] * pooled_size[1]
    if channels % cells:
        raise InvalidValue(f"'data' must have channels for each of {cells} cells, got {channels}")
    own = result.reshape(count, channels // cells, cells * cells)[..., :: cells + 1]
    return own.reshape(count, channels // cells, *pooled_size)


@replaceable("_contrib_PSROIPooling", "PSROIPooling")
def position_sensitive_pooling(
    data: Tensor,
    rois: Tensor,
    *,
    spatial_scale: NotNegative,
    output_dim: Positive,
    pooled_size: Positive,
    group_size: boxes.Count = 0,
) -> Tensor:
    """R-FCN's average of each cell over channels of its own, read from a summed-area table."""
    group_size = group_size or pooled_size
    floats("data", data, "batch", output_dim * group_size**2, "height", "width")
    data, corners, images = _inputs(data, rois)
    require_memory(Spec((rois.shape[0], output_dim, pooled_size, pooled_size), np.float64))
    corners = (regions.rounded(corners) + np.array([0, 0, 1, 1], data.dtype)) * spatial_scale
    (top, bottom), (left, right) = (
        _cells(corners[:, 1 - axis], corners[:, 3 - axis], length, pooled_size)
        for axis, length in enumerate(data.shape[2:])
    )
    top, bottom, group = top.mT, bottom.mT, np.arange(pooled_size) * group_size // pooled_size
    channels = np.arange(data.shape[1]).reshape(output_dim, group_size, -1)[
        :, group[:, None], group
    ]

    def cell_sums(values: Tensor) -> Tensor:
        # In float32, the table's large sums would drown the small ones that are wanted.
        table = np.pad(as_dtype(values, "float64"), ((0, 0), (0, 0), (1, 0), (1, 0)))
        table = np.cumsum(np.cumsum(table, 2), 3)
        up_to = partial(
            numpy_gather, table, images[:, None, None, None], channels, key=(ARRAY,) * 4
        )
        return (up_to(bottom, right) - up_to(top, right)) - (up_to(bottom, left) - up_to(top, left))

    # In the table, a NaN or an infinity would reach every later cell, so those are counted apart.
    # A NaN counts as both infinities, whose sum it is.
    sums = cell_sums(np.where(np.isfinite(data), data, 0))
    above, below = cell_sums(~(data < np.inf)) > 0, cell_sums(~(data > -np.inf)) > 0
    sums = np.where(above & below, np.nan, np.where(above, np.inf, np.where(below, -np.inf, sums)))
    return as_dtype(sums / np.maximum((bottom - top) * (right - left), 1), data.dtype)


def _cells(start: Tensor, end: Tensor, length: int, count: int) -> list[Tensor]:
    """The pixels at which each cell starts and ends, as (regions, 1, 1, cells)."""
    start, end = start[:, None, None, None], end[:, None, None, None]
    edges = np.arange(count + 1, dtype=start.dtype) * (np.maximum(end - start, 0.1) / count) + start
    ends = np.floor(edges[..., :-1]), np.ceil(edges[..., 1:])
    return [as_dtype(np.fmin(np.fmax(each, 0), length), "int64") for each in ends]
