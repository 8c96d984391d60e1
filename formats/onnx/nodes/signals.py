"""Fourier transforms. ONNX keeps the two parts of a complex number along the last axis."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from opswitch.formats.onnx.nodes.table import Int, Known, dtype_of, gathered, in_dtype, reads
from opswitch.operators.define import checks
from opswitch.operators.numpy.operands import along, arange
from opswitch.storage import Spec, Tensor
from opswitch.storage.spec import require_memory


def _transformed(x: Tensor, length: int | None, axis: int, inverse: int, onesided: int) -> Tensor:
    axis = normalize_axis_index(axis, x.ndim)
    require_memory(Spec(checks.with_axis(x.shape, axis, length or 1), np.complex128))
    if x.shape[-1] not in (1, 2):
        raise ValueError(f"its last axis must have the length 1 or 2, got the shape {x.shape}")
    values = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    if inverse and onesided:
        return in_dtype(np.fft.irfft(values, length, axis), x.dtype)[..., None]
    result = (np.fft.ifft if inverse else np.fft.fft)(values, length, axis)
    if onesided:
        result = along(result, axis, slice(result.shape[axis] // 2 + 1))
    return in_dtype(np.stack([result.real, result.imag], -1), x.dtype)


@reads("DFT")
def _dft(
    x: Tensor, length: Int = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Any:
    return _transformed(x, length, axis, inverse, onesided)


@reads("DFT", since=20)
def _dft_of_axis(x: Tensor, length: Int = None, axis: Int = None, **given: int) -> Tensor:
    return _dft(x, length, axis=-2 if axis is None else axis, **given)


@reads("STFT")
def _stft(
    signal: Tensor, step: Int, window: Tensor = None, length: Int = None, *, onesided: int = 1
) -> Tensor:
    signal = signal if signal.ndim == 3 else signal[..., None]
    length = window.shape[0] if length is None else length
    if step < 1 or not 0 < length <= signal.shape[1]:
        raise ValueError(
            f"frames of {length}, {step} apart, do not fit in {signal.shape[1]} samples"
        )
    starts = arange((signal.shape[1] - length) // step + 1) * step
    frames = gathered(signal, starts[:, None] + arange(length), axis=1)
    # In float32, the faint bins of a steady frame often round to 0. Vocoders divide by them.
    frames = in_dtype(frames, np.float64)
    frames = frames if window is None else frames * window[:, None]
    return in_dtype(_transformed(frames, None, 2, 0, onesided), signal.dtype)


@reads("MelWeightMatrix")
def _mel_weights(
    bands: Int, length: Int, rate: Int, lowest: Known, highest: Known, *, output_datatype: int = 1
) -> Tensor:
    """Triangles between neighbouring edges, which are rounded down to whole bins."""
    require_memory(Spec((length, bands + 2), np.float64))
    low, high = (2595 * np.log10(1 + each.item() / 700) for each in (lowest, highest))
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    edges, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    slopes = np.where(bins < peak, (bins - left) / (peak - left), (right - bins) / (right - peak))
    return np.where(bins == peak, 1, np.maximum(slopes, 0)).astype(dtype_of(output_datatype))
