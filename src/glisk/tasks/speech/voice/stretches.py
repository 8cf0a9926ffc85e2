"""Finds the stretches that have a voice in them, as ranges of samples, while sound comes in."""

from collections.abc import Iterator

import numpy as np

from glisk.media.audio import SAMPLE_RATE, Audio, Samples
from glisk.tasks.speech.voice.silero import CHUNK, VoiceDetector
from glisk.utils.interrupts import Interrupt

ON, OFF = 0.5, 0.35  # The probabilities at which a voice begins and ends.
MIN_VOICE = SAMPLE_RATE // 10
PAUSE = 3 * SAMPLE_RATE // 10
BLOCK = 256 * CHUNK
SMOOTHING_CHUNKS = 5


class StretchFinder:
    """A stretch ends at a pause of `pause` samples, or at a quiet place before it is too long."""

    def __init__(self, max_samples: int, pause: int = PAUSE) -> None:
        self._max_chunks = max(2, max_samples // CHUNK)
        self._pause = pause
        self._detector = VoiceDetector()
        self._rest = np.zeros(0, np.float32)  # Less than a chunk.
        self._energies: list[float] = []  # Of the open stretch's chunks.
        self._voiced_until = 0
        self.position = 0  # The samples before this have been judged.

    @property
    def onset(self) -> int | None:
        """The start of the stretch that has yet to end, if there is one."""
        return self.position - CHUNK * len(self._energies) if self._energies else None

    def push(self, samples: Samples) -> list[range]:
        """Takes the next samples, and returns the stretches that have now ended."""
        sound = np.concatenate([self._rest, samples])
        whole, self._rest = np.split(sound, [len(sound) - len(sound) % CHUNK])
        if not len(whole):
            return []
        probabilities = self._detector.probabilities(whole).tolist()
        energies = np.square(whole).reshape(-1, CHUNK).mean(axis=1).tolist()
        return [
            ended
            for chunk in zip(probabilities, energies, strict=True)
            for ended in self._step(*chunk)
        ]

    def close(self) -> list[range]:
        """Ends any open stretch here, and returns it."""
        onset = self.onset
        self._energies = []
        if onset is None or self._voiced_until - onset < MIN_VOICE:
            return []
        return [range(onset, self._voiced_until)]

    def _step(self, probability: float, energy: float) -> list[range]:
        self.position += CHUNK
        is_voiced = probability >= (OFF if self._energies else ON)
        if is_voiced or self._energies:
            self._energies.append(energy)
        if is_voiced:
            self._voiced_until = self.position
        if self.position - self._voiced_until >= self._pause:
            return self.close()
        if len(self._energies) < self._max_chunks:
            return []
        return [self._cut()] if is_voiced else self.close()

    def _cut(self) -> range:
        """Returns the open stretch up to the quietest place in its last third."""
        onset = self.position - CHUNK * len(self._energies)
        first = max(1, 2 * len(self._energies) // 3)
        smoothed = np.convolve(self._energies, np.ones(SMOOTHING_CHUNKS), "valid")
        candidates = smoothed[max(0, first - SMOOTHING_CHUNKS // 2) :]
        count = first + (
            int(candidates.argmin()) if len(self._energies) > 3 * SMOOTHING_CHUNKS else 0
        )
        del self._energies[:count]
        return range(onset, onset + CHUNK * count)


def stretches_in(audio: Audio, max_samples: int, interrupt: Interrupt) -> Iterator[range]:
    finder = StretchFinder(max_samples)
    for start in range(0, len(audio), BLOCK):
        interrupt()
        yield from finder.push(audio.read(start, start + BLOCK))
    yield from finder.close()
