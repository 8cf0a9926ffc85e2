"""The synthetic speech in tests/voices, and recordings that are made of it."""

import functools
import re

import numpy as np

from support.media.audio import SAMPLE_RATE, heard, silence
from support.paths import TESTS

VOICES = TESTS / "voices"
SAID = {
    "weather": "The weather is very good today, and we are going to the market.",
    "station": "Please tell me the way to the station. I have lost my ticket.",
    "german": "Guten Morgen. Ich möchte heute mit meiner Mutter in die Stadt gehen.",
}


@functools.cache
def voice(name):
    return heard((VOICES / f"{name}.ogg").read_bytes())


def words(text):
    return re.findall(r"\w+", text.lower())


def joined(*parts, noise=0.001, seed=0):
    """Takes voices' names, seconds of silence and samples."""
    sounds = [
        voice(part) if isinstance(part, str) else silence(part) if np.isscalar(part) else part
        for part in parts
    ]
    samples = np.concatenate(sounds)
    return samples + np.random.default_rng(seed).normal(0, noise, len(samples)).astype(np.float32)


def chimes(seconds):
    """Returns a tune of struck notes."""
    times = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    pitches = 262 * 2 ** (np.resize([0, 4, 7, 12, 9, 5, 2], 2 * seconds) / 12)
    waves = (np.sin(2 * np.pi * k * np.outer(pitches, times)) / k for k in (1, 2, 3))
    return (0.1 * sum(waves) * np.exp(-5 * times)).ravel().astype(np.float32)
