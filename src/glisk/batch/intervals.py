"""Cuts a video or a recording into intervals of equal length, for a row each."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import cast

from glisk.batch.task import BatchTask, Row
from glisk.errors import InputError
from glisk.inputs.media import Media, range_keys
from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.media.times import parse_range
from glisk.utils.interrupts import never_interrupt

DIGITS = 3  # Rows are timed to the millisecond.


@dataclass(frozen=True)
class Intervals:
    """Splits a file's task into one for every so many `seconds`."""

    seconds: float
    limits: MediaLimits
    # Cached by file. A batch lists its tasks several times, and measuring reads a whole file.
    _durations: dict[str, float | None] = field(default_factory=dict)

    def tasks(self, task: BatchTask, media: Media) -> Iterator[BatchTask]:
        """Yields a task for each interval. An image or a document stays one task."""
        name = task.labels["file"]
        try:
            if name not in self._durations:
                self._durations[name] = self._duration(media)
            if (duration := self._durations[name]) is None:
                yield task
                return
            chosen = parse_range(media.keys.get("video_start"), media.keys.get("video_end"))
            during = chosen.clipped(duration)
        except InputError as error:
            yield BatchTask(task.labels, error)
            return
        for start, end in itertools.pairwise(self._bounds(during.start, during.end)):
            yield _during(task.labels, media, start, end)

    def _duration(self, media: Media) -> float | None:
        blob = media.source
        if not isinstance(blob, Blob):
            raise InputError("--every needs a file, and not a link; download it first")
        kind = files.kind_of(blob, None, self.limits)
        if kind == "video":
            return files.open_video(blob, WHITE, self.limits, never_interrupt).duration
        if kind != "audio":
            return None
        with files.open_audio(blob, self.limits) as audio:
            return audio.seconds

    def _bounds(self, start: float, end: float) -> Iterator[float]:
        yield _rounded(start)
        later = (_rounded(start + number * self.seconds) for number in itertools.count(1))
        yield from itertools.takewhile(lambda bound: bound < _rounded(end), later)
        yield _rounded(end)


def starting_at(task: BatchTask, start: float) -> BatchTask:
    """Returns the task for the rest of an interval."""
    return _during(task.labels, cast(Media, task.work), _rounded(start), task.labels["end"])


def _during(labels: Row, media: Media, start: float, end: float) -> BatchTask:
    part = replace(media, keys={**media.keys, **range_keys(start, end)})
    return BatchTask(labels | {"start": start, "end": end}, part)


def _rounded(seconds: float) -> float:
    """Rounds a time. A whole number loses its point, as it would in tools that rewrite JSON."""
    rounded = round(float(seconds), DIGITS)
    return int(rounded) if rounded.is_integer() else rounded
