"""Image filters and signal processing."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

LUMA = np.array([0.299, 0.587, 0.114], dtype=np.float32)


def accepts_uint8(function):
    @functools.wraps(function)
    def wrapper(image, *args, **kwargs):
        image = np.asarray(image)
        if image.dtype == np.uint8:
            image = image.astype(np.float32) / 255
        elif not np.issubdtype(image.dtype, np.floating):
            raise TypeError(f"unsupported image type {image.dtype}")
        return function(image, *args, **kwargs)

    return wrapper


@accepts_uint8
def harris_response(image, sigma=1.5, k=0.05):
    if image.ndim == 3:
        image = image @ LUMA
    gy, gx = (ndimage.sobel(image, axis=axis) for axis in (0, 1))
    blur = functools.partial(ndimage.gaussian_filter, sigma=sigma)
    xx, yy, xy = map(blur, (gx * gx, gy * gy, gx * gy))
    response = xx * yy - xy**2 - k * (xx + yy) ** 2
    response[response < 0] = 0
    return response / response.max()


@accepts_uint8
def bilateral_filter(image, radius=3, sigma_space=2.0, sigma_range=0.1):
    height, width = image.shape
    padded = np.pad(image, radius, mode="reflect")
    total = np.zeros_like(image)
    norm = np.zeros_like(image)
    for dy in range(-radius, radius + 1):
        for dx in range(-radius, radius + 1):
            if dx * dx + dy * dy > radius * radius:
                continue
            top, left = radius + dy, radius + dx
            shifted = padded[top : top + height, left : left + width]
            weight = np.exp(
                -(dx * dx + dy * dy) / (2 * sigma_space**2)
                - (shifted - image) ** 2 / (2 * sigma_range**2)
            )
            total += weight * shifted
            norm += weight
    return np.clip(total / norm, 0, 1)


@functools.lru_cache(maxsize=8)
def mel_filterbank(rate, n_fft, bands):
    mels = np.linspace(0, 2595 * np.log10(1 + rate / 2 / 700), bands + 2)
    edges = 700 * (10 ** (mels / 2595) - 1)
    freqs = np.fft.rfftfreq(n_fft, 1 / rate)
    return np.array([np.interp(freqs, edges[b : b + 3], [0, 1, 0]) for b in range(bands)])


def log_mel_spectrogram(audio, rate, n_fft=512, hop=160, bands=40):
    audio = np.asarray(audio, dtype=np.float64)
    if audio.ndim != 1 or len(audio) < n_fft:
        raise ValueError("expected a mono signal of at least one frame")
    emphasized = np.append(audio[0], audio[1:] - 0.97 * audio[:-1])
    frames = sliding_window_view(emphasized, n_fft)[::hop] * np.hanning(n_fft)
    power = np.abs(np.fft.rfft(frames)) ** 2 / n_fft
    decibels = 10 * np.log10(np.maximum(power @ mel_filterbank(rate, n_fft, bands).T, 1e-10))
    return np.maximum(decibels, decibels.max() - 80).T


class EchoCanceller:
    """A normalized LMS filter that carries its taps and delay line from block to block."""

    def __init__(self, taps=32, step=0.3):
        self.weights = np.zeros(taps)
        self.delay = np.zeros(taps)
        self.step = step

    def __call__(self, far, microphone):
        assert len(far) == len(microphone)
        residual = np.empty(len(far))
        for n, sample in enumerate(far):
            self.delay[1:] = self.delay[:-1]
            self.delay[0] = sample
            residual[n] = microphone[n] - self.weights.dot(self.delay)
            power = 1e-3 + self.delay.dot(self.delay)
            self.weights += self.step * residual[n] / power * self.delay
        return residual
