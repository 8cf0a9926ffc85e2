"""What may be watched, and its frames at the rate at which they are looked at."""

import contextlib
import itertools
import math
import os
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any, Protocol
from urllib.parse import unquote, urlsplit

from PIL import Image

from glisk.errors import InputError, error_context
from glisk.media import arrays, files, urls
from glisk.media.appearance import WHITE, as_shown
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.pacing import paced
from glisk.media.stream_address import URL, StreamAddress
from glisk.media.times import ALL_TIME, TimeRange, parse_range
from glisk.media.video import Frame
from glisk.media.workers import FOR_EVER_SECONDS, STREAM_WORKERS
from glisk.tasks.watch.latest_frame import LatestFrame
from glisk.tasks.watch.options import WatchSettings
from glisk.tasks.watch.scenes import SampledFrame
from glisk.tasks.watch.streams import StreamFeed
from glisk.utils.interrupts import Interrupt, interrupt_scope


class Feed(Protocol):
    @property
    def is_live(self) -> bool:
        """Whether it goes on without waiting. This is known once the first frame has come."""

    def frames(self, interrupt: Interrupt) -> Generator[Frame, None, None]: ...


@dataclass(frozen=True)
class FileFeed:
    name: str
    blob: Blob
    during: TimeRange
    fps: float
    limits: MediaLimits
    is_live = False

    def frames(self, interrupt: Interrupt) -> Generator[Frame, None, None]:
        limits = replace(self.limits, decode_seconds=FOR_EVER_SECONDS)  # It waits for the model.
        with error_context(self.name):
            video = files.open_excerpt(
                self.blob, self.during, WHITE, limits, interrupt, STREAM_WORKERS
            )
            numbered = zip(map(float, video.times), itertools.count())
            yield from video.read([index for _, index in paced(numbered, self.fps)])


@dataclass(frozen=True)
class IterableFeed:
    """A program's own pairs of seconds and an image."""

    pairs: Iterable[Any]
    fps: float
    limits: MediaLimits
    is_live: bool

    def frames(self, interrupt: Interrupt) -> Generator[Frame, None, None]:
        return (Frame(*timed) for timed in paced(self._checked(interrupt), self.fps))

    def _checked(self, interrupt: Interrupt) -> Iterator[tuple[float, Image.Image]]:
        last = -math.inf
        for number, pair in enumerate(self.pairs, 1):
            interrupt()
            with error_context(f"frame {number}"):
                if not (isinstance(pair, tuple | list) and len(pair) == 2):
                    raise InputError("it must be a pair of seconds and a picture")
                seconds, value = pair
                if not (isinstance(seconds, Real) and max(last, 0) <= float(seconds) < math.inf):
                    raise InputError(f"its time, {seconds!r:.40}, must be seconds that rise from 0")
                picture = self._image(value)
            last = float(seconds)
            yield last, picture

    def _image(self, value: Any) -> Image.Image:
        """Returns a copy of a frame as an image, since a capture loop may use its buffer again."""
        if isinstance(value, bytes | str | os.PathLike):
            blob = Blob(value if isinstance(value, bytes) else Path(value))
            return files.open_page(blob, 0, WHITE, self.limits)
        if arrays.is_array(value):
            value = arrays.image_from_array(arrays.as_bytes(value))
        if not isinstance(value, Image.Image):
            raise InputError(f"a {type(value).__name__} is not a PIL image, an array or a file")
        require_at_most(value.width * value.height, self.limits.frame_pixels, "pixels a frame")
        return as_shown(value, WHITE).copy()


class WatchSource:
    """A stream, a camera, a file or a program's frames, checked as far as it can be at once."""

    def __init__(self, given: object, settings: WatchSettings, limits: MediaLimits) -> None:
        self._during = settings.during
        self._feed: Feed
        if isinstance(given, int):
            self._feed = StreamFeed(StreamAddress.of_camera(given), settings.fps, limits)
        elif isinstance(given, str | os.PathLike):
            name = os.fspath(given)
            if URL.match(name):
                name, start, end = urls.split_times(name)
                if self._during == ALL_TIME:
                    self._during = parse_range(start, end)
            self._feed = _named(name, replace(settings, during=self._during), limits)
        elif isinstance(given, Iterable) and not isinstance(given, bytes):
            self._feed = IterableFeed(given, settings.fps, limits, settings.live)
        else:
            raise InputError("a source is a URL, a path, a camera's number, or timed frames")

    def sampled_frames(self, interrupt: Interrupt) -> Generator[SampledFrame, None, None]:
        """Yields every frame of a source that waits, and the newest of one that does not."""
        with contextlib.ExitStack() as cleanup, interrupt_scope(interrupt) as abandoned:
            frames = self._frames(abandoned)
            if (first := next(frames, None)) is None:
                raise InputError("the source has no frames in that time")
            if self._feed.is_live:
                present = cleanup.enter_context(contextlib.closing(LatestFrame(first, frames)))
                yield from present.sampled_frames(interrupt)
            else:
                cleanup.callback(frames.close)
                yield from map(SampledFrame, itertools.chain([first], frames))

    def _frames(self, interrupt: Interrupt) -> Generator[Frame, None, None]:
        # A file has been sought, and begins with the frame that is on show.
        start = 0 if isinstance(self._feed, FileFeed) else self._during.start
        with contextlib.closing(self._feed.frames(interrupt)) as frames:
            for frame in frames:
                if frame.seconds >= self._during.end:
                    return
                if frame.seconds >= start:
                    yield frame


def _named(name: str, settings: WatchSettings, limits: MediaLimits) -> Feed:
    fps = settings.fps
    if name.lower().startswith("file://"):
        name = unquote(urlsplit(name).path)
    elif URL.match(name):
        return StreamFeed(StreamAddress.of_url(name), fps, limits, is_live=settings.live)
    if os.path.exists(name) and Path(name).is_char_device():  # noqa: PTH110  Path raises.
        return StreamFeed(StreamAddress.of_device(name), fps, limits)
    blob = Blob(Path(name))
    shown = "the source" if set(name) & set(":@=") else name  # It may be a mistyped URL.
    with error_context(shown):
        blob.open().close()
        if settings.live:
            raise InputError("a file is not live")
    return FileFeed(shown, blob, settings.during, fps, limits)
