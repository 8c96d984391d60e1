"""Fourier transforms."""

import numpy as np

from tests.formats.onnx.models import run_node


def test_no_bin_of_a_steady_frame_rounds_to_zero():
    window = np.hanning(21)[:20].astype("f4")
    for level in np.linspace(0.01, 0.2, 20, dtype="f4"):
        bins = run_node("STFT", np.full((1, 20, 1), level), np.array(5), window)[0, 0]
        expected = np.fft.rfft(window.astype("f8") * level)
        np.testing.assert_allclose(np.hypot(*bins.T), np.abs(expected), rtol=1e-5)
