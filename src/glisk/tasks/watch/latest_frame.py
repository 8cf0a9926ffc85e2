"""Keeps up with a live source, however slowly its frames are taken."""

import threading
from collections.abc import Generator
from datetime import datetime

from glisk.media.video import Frame
from glisk.tasks.watch.scenes import SampledFrame
from glisk.utils.interrupts import POLL_SECONDS, Interrupt

STOP_SECONDS = 2  # A program's own iterator may be blocked for ever.


class LatestFrame:
    """Reads frames on a thread of its own, and holds only the first and the newest."""

    def __init__(self, first: Frame, rest: Generator[Frame, None, None]) -> None:
        self._first = _arrived(first)
        self._changed = threading.Condition()
        self._newest: SampledFrame | None = None
        self._has_ended = False
        self._error: BaseException | None = None
        self._is_closed = False
        self._thread = threading.Thread(
            target=self._read, args=[rest], name="glisk-watch", daemon=True
        )
        self._thread.start()

    def sampled_frames(self, interrupt: Interrupt) -> Generator[SampledFrame, None, None]:
        """Yields the newest frame each time, or waits for one. Raises what the source raised."""
        yield self._first
        while sample := self._take(interrupt):
            yield sample
        if self._error:
            raise self._error

    def close(self) -> None:
        """Waits for the thread, which ends at its next frame or when its source is interrupted."""
        self._is_closed = True
        self._thread.join(STOP_SECONDS)

    def _take(self, interrupt: Interrupt) -> SampledFrame | None:
        with self._changed:
            while not self._changed.wait_for(lambda: self._newest or self._has_ended, POLL_SECONDS):
                interrupt()
            sample = self._newest
            self._newest = None
            return sample

    def _read(self, frames: Generator[Frame, None, None]) -> None:
        try:
            for frame in frames:
                if self._is_closed:
                    break
                self._put(frame)
        except BaseException as error:
            self._error = error
        finally:
            with self._changed:
                self._has_ended = True
                self._changed.notify()
            frames.close()

    def _put(self, frame: Frame) -> None:
        with self._changed:
            unseen = self._newest
            skipped = unseen.skipped + frame.seconds - unseen.seconds if unseen else 0
            self._newest = _arrived(frame, skipped)
            self._changed.notify()


def _arrived(frame: Frame, skipped: float = 0) -> SampledFrame:
    return SampledFrame(frame, datetime.now().astimezone(), skipped)
