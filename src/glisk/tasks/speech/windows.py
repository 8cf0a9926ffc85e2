"""Cuts a recording into windows that can be transcribed side by side.

A window has stretches of voice in one language, with the pauses between them. Any other sound that
is not quiet gets windows of its own, which have no voice.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from glisk.media.audio import SAMPLE_RATE, Audio, Samples
from glisk.tasks.speech.levels import MARGIN, sounds

MIN_SOUND = SAMPLE_RATE  # Beside speech, a shorter sound without a voice is left out.


class Stretch(NamedTuple):
    samples: range
    language: str | None


class AudioWindow(NamedTuple):
    start: int  # In the recording, in samples, as is `voice`.
    samples: Samples
    voice: tuple[range, ...] = ()
    language: str | None = None

    @property
    def seconds(self) -> float:
        return len(self.samples) / SAMPLE_RATE

    @property
    def stop(self) -> int:
        return self.start + len(self.samples)

    def time(self, seconds: float) -> float:
        """Turns a time within the window into the recording's."""
        return round(self.start / SAMPLE_RATE + min(seconds, self.seconds), 3)

    def part(self, start: int, stop: int) -> "AudioWindow":
        """Returns what it has of these samples of the recording."""
        start = max(start, self.start)
        shared = (overlap(stretch, range(start, stop)) for stretch in self.voice)
        samples = self.samples[start - self.start : stop - self.start]
        return AudioWindow(start, samples, tuple(filter(None, shared)), self.language)

    def after(self, seconds: float) -> "AudioWindow":
        return self.part(self.start + round(seconds * SAMPLE_RATE), self.stop)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def longest_stretch(max_samples: int) -> int:
    """Returns how much voice fits into a window, between its margins."""
    return max_samples - 2 * _margin(max_samples)


def _margin(max_samples: int) -> int:
    return min(MARGIN, max_samples // 4)


def windows(
    audio: Audio, stretches: Iterable[Stretch], max_samples: int, max_pause: int
) -> Iterator[AudioWindow]:
    """Yields windows of at most `max_samples`, with no longer pause than `max_pause` in them."""
    margin = _margin(max_samples)
    remaining = iter(stretches)
    following = next(remaining, None)
    language = None
    done = 0
    while following:
        voice = [following.samples]
        start = done if voice[0].start - done <= max_pause else voice[0].start - margin
        start = max(start, min(voice[0].stop + margin, len(audio)) - max_samples)
        language = following.language
        yield from _unvoiced(audio, range(done, start), max_samples, language)
        while (following := next(remaining, None)) and (
            following.language == language
            and following.samples.start - voice[-1].stop <= max_pause
            and min(following.samples.stop + margin, len(audio)) - start <= max_samples
        ):
            voice.append(following.samples)
        pause = (following.samples.start if following else len(audio)) - voice[-1].stop
        tail = margin if pause > max_pause else pause // 2 if following else pause
        done = min(voice[-1].stop + tail, start + max_samples)
        yield AudioWindow(start, audio.read(start, done), tuple(voice), language)
    yield from _unvoiced(audio, range(done, len(audio)), max_samples, language)


def _unvoiced(
    audio: Audio, within: range, max_samples: int, language: str | None
) -> Iterator[AudioWindow]:
    is_all = len(within) == len(audio)
    for part in sounds(audio, within, max_samples):
        if is_all or len(part) >= MIN_SOUND:
            yield AudioWindow(part.start, audio.read(part.start, part.stop), (), language)
