"""Audio in a file. A part is measured first, so that memory can be reserved for decoding it."""

import contextlib
import itertools
import threading
import weakref

import numpy as np

from glisk.errors import InputError
from glisk.media.audio import SAMPLE_RATE, Audio, Samples, SoundTrack, require_short_enough
from glisk.media.blob import Blob
from glisk.media.formats import format_of
from glisk.media.limits import MediaLimits
from glisk.media.times import ALL_TIME, TimeRange
from glisk.media.workers import VIDEO_WORKERS, video_job_limits
from glisk.utils.interrupts import Interrupt

SLACK_SECONDS = 1  # A measure may be this far out. Decoding then applies the exact limit.


class StoredAudio:
    """A part of an audio track whose length, about `length` samples, is within the limits.

    A whole `track` may be chosen by its number from 1, or by its language's tag.
    """

    def __init__(
        self,
        source: Blob | Audio,
        during: TimeRange,
        limits: MediaLimits,
        interrupt: Interrupt,
        track: int | str | None = None,
    ) -> None:
        if isinstance(source, Blob) and during != ALL_TIME and (shared := _SHARED.get(source)):
            source = shared.source_for(source, during, limits, interrupt)
        self._source = source
        self._during = during
        self._track = track
        self._tracks: list[SoundTrack] = []
        self._limits = limits
        self._interrupt = interrupt
        end = source.seconds if isinstance(source, Audio) else self._measure(source)
        seconds = max(0, min(end, during.end) - during.start)
        require_short_enough(seconds - SLACK_SECONDS, limits)
        self.length = round(seconds * SAMPLE_RATE)

    def decode(self) -> Audio | None:
        """Returns the part's audio, or None if the track ends before it."""
        if isinstance(self._source, Audio):
            samples = self._source.read_during(self._during)
            return Audio([samples], self._limits) if len(samples) else None
        from glisk.media.decoders import audio

        job_limits = video_job_limits(self._limits, self._interrupt, "sound")
        arguments = self._source, self._during, self._track
        with VIDEO_WORKERS.stream(job_limits, audio.decode, *arguments) as blocks:
            first = next(blocks, None)
            if first is None or isinstance(first, TimeRange):
                return None
            decoded = Audio(itertools.chain([first], blocks), self._limits)
        decoded.tracks = self._tracks
        return decoded

    def read(self) -> Samples:
        """Returns the part's samples, of which there are none if the track ends before it."""
        if isinstance(self._source, Audio):
            return self._source.read_during(self._during)
        if (audio := self.decode()) is None:
            return np.zeros(0, np.float32)
        with audio:
            return audio.read()

    def _measure(self, blob: Blob) -> float:
        """Returns when the track ends, or a time at which the part has ended or is too long."""
        if not blob.head:
            raise InputError("the file is empty")
        if format_of(blob.head) is not None:
            raise InputError("the file is a picture or a PDF, and has no sound")
        from glisk.media.decoders import audio

        start = self._during.start
        end = min(self._during.end, start + self._limits.sound_seconds + 2 * SLACK_SECONDS)
        job_limits = video_job_limits(self._limits, self._interrupt, "sound")
        measure = VIDEO_WORKERS.call(
            job_limits, audio.measure, blob, TimeRange(start, end), self._track
        )
        self._tracks = measure.tracks
        if not measure.is_seekable and self._during != ALL_TIME:
            _SHARED.setdefault(blob, SharedTrack(self._during))
        return measure.end


class SharedTrack:
    """The audio of a file that cannot seek, so that each part would be decoded from the start.

    Once a second part is wanted, the whole is decoded, and kept for as long as the file's `Blob`.
    """

    def __init__(self, first_part: TimeRange) -> None:
        self._first_part = first_part
        self._lock = threading.Lock()
        self._was_tried = False
        self._whole: Audio | None = None

    def source_for(
        self, blob: Blob, during: TimeRange, limits: MediaLimits, interrupt: Interrupt
    ) -> Blob | Audio:
        """Returns what a part is best read from."""
        with self._lock:
            if during != self._first_part and not self._was_tried:
                with contextlib.suppress(InputError):  # Parts may be fine where the whole is not.
                    self._whole = StoredAudio(blob, ALL_TIME, limits, interrupt).decode()
                self._was_tried = True
        return self._whole or blob


_SHARED: weakref.WeakKeyDictionary[Blob, SharedTrack] = weakref.WeakKeyDictionary()
