"""Log-mel features: by Whisper's recipe, which most audio models have kept, and by NeMo's."""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from glisk.media.audio import SAMPLE_RATE, Samples
from glisk.utils.types import Floats

N_FFT = 400  # Samples in a frame.
HOP_LENGTH = 160
MIN_POWER = 1e-10
DECADES = 8  # The dynamic range that is kept below the loudest value.
FRAMES_PER_BLOCK = 256  # So that the spectra stay in the processor's cache.
# Slaney's scale is linear up to a knee, and logarithmic above it.
KNEE_HERTZ = 1000
KNEE_MELS = 15
LOG_STEP = math.log(6.4) / 27
NEMO_FFT = 512
PREEMPHASIS = 0.97
NEMO_MIN_POWER = 2**-24
NEMO_MIN_DEVIATION = 1e-5


def log_mel(samples: Samples, bands: int, length: int | None = None) -> Floats:
    """Returns [frames, bands], a frame for each whole hop. Zeros pad the samples to `length`."""
    length = length or len(samples)
    audio_length = min(length, len(samples) + N_FFT)  # Later frames are all silent.
    padded = np.pad(np.pad(samples, (0, audio_length - len(samples))), N_FFT // 2, "reflect")
    frames = sliding_window_view(padded, N_FFT)[::HOP_LENGTH][: audio_length // HOP_LENGTH]
    logs = np.full((length // HOP_LENGTH, bands), math.log10(MIN_POWER), np.float32)
    logs[: len(frames)] = log_power(frames, bands)
    np.maximum(logs, logs.max(initial=-math.inf) - DECADES, out=logs)
    return np.asarray((logs + 4) / 4, np.float32)


def log_power(frames: Samples, bands: int) -> Floats:
    """Returns log10 of the power in each mel band, for [frames, N_FFT] samples."""
    filters = mel_filters(bands)
    power = np.empty((len(frames), bands), np.float32)
    for start in range(0, len(frames), FRAMES_PER_BLOCK):
        rows = slice(start, start + FRAMES_PER_BLOCK)
        spectra = np.fft.rfft(frames[rows] * hann(N_FFT))
        # Not a matrix product: the threads of BLAS would spin beside the kernels' own.
        np.einsum("fk,bk->fb", spectra.real**2 + spectra.imag**2, filters, out=power[rows])
    return np.log10(np.maximum(power, MIN_POWER))


def nemo_mel(samples: Samples, bands: int) -> Floats:
    """Returns [frames, bands] for two hops or more. Each band has mean 0 and deviation 1."""
    emphasised = np.append(samples[:1], samples[1:] - np.float32(PREEMPHASIS) * samples[:-1])
    frames = sliding_window_view(np.pad(emphasised, N_FFT // 2), N_FFT)[::HOP_LENGTH]
    window = np.hanning(N_FFT).astype(np.float32)
    bins, weights = _narrow_filters(bands, NEMO_FFT)
    powers = []
    for block in runs_of(frames[: len(samples) // HOP_LENGTH], FRAMES_PER_BLOCK):
        spectra = np.fft.rfft(block * window, NEMO_FFT)
        powers.append(
            np.einsum("fbk,bk->fb", (spectra.real**2 + spectra.imag**2)[:, bins], weights)
        )
    logs = np.log(np.concatenate(powers) + NEMO_MIN_POWER)
    deviations = logs.std(axis=0, ddof=1) + NEMO_MIN_DEVIATION
    return np.asarray((logs - logs.mean(axis=0)) / deviations, np.float32)


@functools.cache
def _narrow_filters(bands: int, fft_size: int) -> tuple[NDArray[np.intp], Floats]:
    """Returns for each band the few frequencies that it weighs, and their weights."""
    filters = mel_filters(bands, fft_size)
    bins = np.argsort(-filters, axis=1)[:, : np.count_nonzero(filters, axis=1).max()]
    return bins, np.take_along_axis(filters, bins, axis=1)


@functools.cache
def mel_filters(bands: int, fft_size: int = N_FFT) -> Floats:
    """Returns [bands, frequencies]: triangles of equal area, evenly spaced in mels."""
    top = KNEE_MELS + math.log(SAMPLE_RATE / 2 / KNEE_HERTZ) / LOG_STEP
    mels = np.linspace(0, top, bands + 2)
    ratios = np.where(mels < KNEE_MELS, mels / KNEE_MELS, np.exp((mels - KNEE_MELS) * LOG_STEP))
    corners = KNEE_HERTZ * ratios
    heights = 2 / (corners[2:] - corners[:-2])
    return np.asarray(triangles(corners, fft_size) * heights[:, None], np.float32)


def triangles(corners: NDArray[np.float64], fft_size: int) -> NDArray[np.float64]:
    """Returns [bands, frequencies]: a filter of height 1 for each three neighbouring corners."""
    hertz = np.fft.rfftfreq(fft_size, 1 / SAMPLE_RATE)
    return np.array([np.interp(hertz, at, [0, 1, 0]) for at in sliding_window_view(corners, 3)])


@functools.cache
def hann(size: int) -> Floats:
    """Returns a periodic Hann window."""
    return (0.5 - 0.5 * np.cos(np.arange(size) * math.tau / size)).astype(np.float32)


def pad_to_length(samples: Samples, length: int) -> Samples:
    """Adds silence to samples that are shorter."""
    return np.pad(samples, (0, length - len(samples))) if len(samples) < length else samples


def runs_of(values: Floats, length: int) -> list[Floats]:
    """Cuts samples or frames into runs of this length, and a last one that may be shorter."""
    return [values[start : start + length] for start in range(0, len(values), length)]
