"""Frames from a stream or a camera, across any number of dropped connections."""

import logging
import time
from collections.abc import Generator, Iterator
from typing import cast

from glisk.errors import InputError, LimitError, error_context
from glisk.media import bands
from glisk.media.limits import MediaLimits
from glisk.media.stream_address import StreamAddress
from glisk.media.video import Frame
from glisk.media.workers import STREAM_WORKERS, stream_job_limits
from glisk.utils.interrupts import Interrupt, pause

log = logging.getLogger(__name__)

FIRST_PAUSE_SECONDS = 0.25
MAX_PAUSE_SECONDS = 8


class StreamFeed:
    """A stream or a camera. Its first frame tells whether it is live, unless it is said to be."""

    def __init__(
        self, address: StreamAddress, fps: float, limits: MediaLimits, *, is_live: bool = False
    ) -> None:
        self.is_live = is_live
        self._address = address
        self._fps = fps
        self._limits = limits
        self._last: Frame | None = None
        self._began = 0.0  # When the first frame came.
        self._pause = 0.0  # Before the next try. It is 0 while all is well.

    def frames(self, interrupt: Interrupt) -> Generator[Frame, None, None]:
        """Yields frames for ever, reconnecting after a drop. Raises if none ever came."""
        while True:
            cause = "the stream ended"
            with error_context(self._address.name):
                try:
                    yield from self._timed(self._connection(interrupt))
                except InputError as error:
                    if isinstance(error, LimitError) or not (self.is_live and self._last):
                        raise
                    cause = str(error)
                if self._last is None:
                    raise InputError("it sent no frame that can be decoded")
            if not self.is_live:
                return
            if not self._pause:
                log.warning("%s: %s. Reconnecting.", self._address.name, cause)
                yield self._last  # The scene is at rest, so no change waits for the return.
            self._pause = min(2 * self._pause or FIRST_PAUSE_SECONDS, MAX_PAUSE_SECONDS)
            pause(self._pause, interrupt)

    def _connection(self, interrupt: Interrupt) -> Generator[Frame, None, None]:
        from glisk.media.decoders.stream import play

        limits = self._limits
        job_limits = stream_job_limits(limits, interrupt)
        with STREAM_WORKERS.stream(job_limits, play, self._address, self._fps, limits) as parts:
            self.is_live |= bool(next(parts))
            for opening, picture in bands.join(cast(bands.Parts, parts)):
                yield Frame(opening.seconds, opening.transform.apply(picture))

    def _timed(self, frames: Iterator[Frame]) -> Iterator[Frame]:
        """Puts a connection's frames on the watch's clock, which runs on during a drop."""
        offset = None
        for frame in frames:
            if offset is None:
                offset = self._resume()
            self._last = Frame(offset + frame.seconds, frame.image)
            yield self._last

    def _resume(self) -> float:
        """Returns the time of a connection's first frame."""
        if self._last is None:
            self._began = time.monotonic()
            return 0
        seconds = max(time.monotonic() - self._began, self._last.seconds + self._pause)
        log.warning("%s is back after %.1f s.", self._address.name, seconds - self._last.seconds)
        self._pause = 0
        return seconds
