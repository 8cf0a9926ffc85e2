"""Finds by its levels the sound that is more than silence, hiss or hum.

Models make up words for those. What counts is how far a band rises above its own background, so a
whisper or a song is kept, though the voice detector may miss it.
"""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from glisk.media.audio import SAMPLE_RATE, Audio, Samples
from glisk.models.audio.features import N_FFT as STEP
from glisk.models.audio.features import log_power
from glisk.utils.types import Floats

BANDS = 8
FILTERS_PER_BAND = 5
SMOOTHING_STEPS = 9  # About a syllable.
FLOOR_DECIBELS = -70  # A little above the noise of 16-bit samples.
RANGE_DECIBELS = 60  # Below the loudest band. Further down there is only leakage from that one.
BACKGROUND_PERCENTILE = 10
RISE_DECIBELS = 6  # White, pink and brown noise stay under 5.
MAX_LEAD_SAMPLES = SAMPLE_RATE  # Whisper's first segment has to start within a second.
MARGIN = 3 * SAMPLE_RATE // 10  # Before the first audio.
PAUSE_SEARCH = 0.2  # The last part of a window, in which it is cut.


def sounds(audio: Audio, within: range, max_samples: int) -> Iterator[range]:
    """Yields the parts of a range that are not quiet, cut at pauses to at most `max_samples`."""
    start = within.start
    while start < within.stop:
        samples = audio.read(start, min(within.stop, start + max_samples))
        is_last = start + max_samples >= within.stop
        levels = _levels(samples)
        onset = _onset(levels)
        if onset is None:
            start += max_samples if is_last else max_samples - min(MARGIN, max_samples // 2)
        elif onset > MAX_LEAD_SAMPLES and len(audio) > max_samples:
            start += onset - MARGIN
        else:
            length = len(samples) if is_last else _pause(levels)
            yield range(start, start + length)
            start += length


def is_quiet(samples: Samples) -> bool:
    return _onset(_levels(samples)) is None


def _levels(samples: Samples) -> Floats:
    """Returns [steps, bands] in decibels, smoothed over time."""
    steps = max(1, len(samples) // STEP)
    frames = np.pad(samples, (0, STEP))[: steps * STEP].reshape(steps, STEP)
    decibels = 10 * log_power(frames, BANDS * FILTERS_PER_BAND)
    decibels = decibels.clip(max(FLOOR_DECIBELS, decibels.max() - RANGE_DECIBELS))
    bands = decibels.reshape(steps, BANDS, FILTERS_PER_BAND).mean(axis=2)
    padded = np.pad(bands, [(SMOOTHING_STEPS // 2,) * 2, (0, 0)], "reflect")
    smoothed: Floats = sliding_window_view(padded, SMOOTHING_STEPS, axis=0).mean(axis=2)
    return smoothed


def _onset(levels: Floats) -> int | None:
    """Returns the first sample at which something stands out from the background."""
    background = np.percentile(levels, BACKGROUND_PERCENTILE, axis=0)
    rising = np.flatnonzero((levels > background + RISE_DECIBELS).any(axis=1))
    return int(rising[0]) * STEP if len(rising) else None


def _pause(levels: Floats) -> int:
    """Returns the quietest place near the end, or the latest of equally quiet ones."""
    searched = levels[round((1 - PAUSE_SEARCH) * len(levels)) :].mean(axis=1)
    return (len(levels) - int(searched[::-1].argmin())) * STEP
