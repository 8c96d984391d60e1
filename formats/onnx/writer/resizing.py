"""Resizing as ONNX nodes."""

from functools import partial
from typing import Any

import numpy as np

from opswitch.formats.onnx.writer.builder import (
    Builder,
    NoForm,
    Rewritten,
    Wire,
    writes,
)
from opswitch.operators.nn import convolution
from opswitch.operators.numpy.moving import repeat
from opswitch.operators.vision.interpolation import resize
from opswitch.operators.vision.upsampling import up_sampling
from opswitch.storage import Spec


@writes(up_sampling)
def _up_sampling(w: Builder, result: Spec, *data: Wire, **attrs: Any) -> Any:
    if attrs["sample_type"] == "bilinear":
        steps = {
            "stride": attrs["scale"],
            "pad": attrs["scale"] // 2,
            "num_group": data[1].shape[0],
        }
        return Rewritten(partial(convolution.deconvolution, **steps), data)

    def enlarged(*images: Any) -> Any:
        for axis in (2, 3):
            images = tuple(repeat(x, result.shape[axis] // x.shape[axis], axis) for x in images)
        is_sum = attrs["multi_input_mode"] == "sum"
        return sum(images[1:], images[0]) if is_sum else np.concatenate(images, 1)

    return Rewritten(enlarged, data)


@writes(resize)
def _resize(
    w: Builder, result: Spec, data: Wire, *, sizes: Any, scales: Any, roi: Any, **attrs: Any
) -> Any:
    if attrs["coordinate_transformation_mode"] == "tf_half_pixel_for_nn":
        raise NoForm("the standard has dropped tf_half_pixel_for_nn")
    inputs = [np.float32(each) if each else None for each in (roi, scales)]
    options = {name: int(x) if type(x) is bool else x for name, x in attrs.items()}
    inputs.append(None if scales else w.lengths(sizes))
    if data.dtype.kind == "f" or attrs["mode"] == "nearest":
        return w("Resize", data, *inputs, **options)
    # Engines differ on how they round integers.
    floats = Spec(result.shape, np.promote_types(data.dtype, np.float32))
    name, limits = w("Resize", w.cast(data, floats.dtype), *inputs, **options), np.iinfo(data.dtype)
    return Rewritten(lambda x: np.rint(x).clip(limits.min, limits.max), [Wire(name, floats)])
