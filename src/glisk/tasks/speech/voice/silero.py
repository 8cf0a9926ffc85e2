"""Silero's voice activity detector. Its weights, beside this file, are those of silero-vad 6.3.

It is too small for the engine: a second of sound takes about a millisecond here.
"""

import functools
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from safetensors.numpy import load_file

from glisk.media.audio import Samples
from glisk.models.audio import lstm
from glisk.utils.types import Floats

CHUNK = 512  # Samples, for each of which there is one probability.
CONTEXT = 64
N_FFT = 256
STRIDES = {"conv1": 1, "conv2": 2, "conv3": 2, "conv4": 1}
HIDDEN = 128


@functools.cache
def _weights() -> dict[str, Floats]:
    return load_file(Path(__file__).with_name("silero_vad_16k.safetensors"))


class VoiceDetector:
    """Follows one recording."""

    def __init__(self) -> None:
        self._context = np.zeros(CONTEXT, np.float32)
        self._output = np.zeros(HIDDEN, np.float32)
        self._cell = np.zeros(HIDDEN, np.float32)

    def probabilities(self, samples: Samples) -> Floats:
        """Returns how likely a voice is in each of the next chunks, which must be whole."""
        weights = _weights()
        sound = np.concatenate([self._context, samples])
        self._context = sound[-CONTEXT:].copy()
        features = _features(sliding_window_view(sound, CONTEXT + CHUNK)[::CHUNK])
        bias = weights["lstm_cell.bias_ih"] + weights["lstm_cell.bias_hh"]
        recurrent = weights["lstm_cell.weight_hh"]
        outputs = []
        for (gates,) in features @ weights["lstm_cell.weight_ih"].T + bias:
            self._output, self._cell = lstm.step(gates + recurrent @ self._output, self._cell)
            outputs.append(self._output)
        logits = (np.maximum(outputs, 0) * weights["final_conv.weight"].ravel()).sum(axis=1)
        return lstm.sigmoid(logits + weights["final_conv.bias"])


def _features(chunks: Samples) -> Floats:
    """Returns [chunks, 1, features]. Each chunk has its own products, too small for BLAS's threads,
    which would spin beside the kernels' own.
    """
    weights = _weights()
    padded = np.pad(chunks, [(0, 0), (0, CONTEXT)], "reflect")
    frames = sliding_window_view(padded, N_FFT, axis=1)[:, :: N_FFT // 2]
    x: Floats = np.abs(np.fft.rfft(frames * weights["stft_conv.weight"][0, 0]))
    for name, stride in STRIDES.items():
        kernel = weights[f"{name}.weight"]
        taps = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (0, 0)]), 3, axis=1)[:, ::stride]
        x = taps.reshape(*taps.shape[:2], -1) @ kernel.reshape(len(kernel), -1).T
        x = np.maximum(x + weights[f"{name}.bias"], 0)
    return x
