"""Chooses a frame for each scene of a clip."""

import contextlib
from collections.abc import Generator, Iterator

from glisk.inputs.media import Media
from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.blob import Blob
from glisk.media.limits import MediaLimits
from glisk.media.times import ALL_TIME
from glisk.media.video import Frame
from glisk.tasks.search.entries import Place
from glisk.tasks.watch.options import WatchSettings
from glisk.tasks.watch.scenes import SampledFrame, SceneDetector
from glisk.tasks.watch.sources import FileFeed
from glisk.utils.interrupts import Interrupt

ENOUGH_SIDE = 720  # A larger frame is reduced at once, since several are held.


def scenes(
    blob: Blob, limits: MediaLimits, interrupt: Interrupt
) -> Generator[tuple[Place, Media], None, None]:
    """Yields the frames that `watch` would ask about. Each lasts until the next."""
    duration = files.open_video(blob, WHITE, limits, interrupt).duration
    feed = FileFeed("the clip", blob, ALL_TIME, WatchSettings.fps, limits)
    with contextlib.closing(feed.frames(interrupt)) as frames:
        chosen = _chosen(frames)
        frame = next(chosen, None)
        while frame:
            following = next(chosen, None)
            end = following.seconds if following else duration
            place = Place(start=round(frame.seconds, 3), end=round(end, 3))
            yield place, Media("the frame", frame.image, "image")
            frame = following


def _chosen(frames: Iterator[Frame]) -> Iterator[Frame]:
    detector = SceneDetector(WatchSettings.threshold, WatchSettings.settle)
    for frame in frames:
        reduced = frame.image.reduce(max(1, min(frame.image.size) // ENOUGH_SIDE))
        yield from (
            each.frame for each in detector.see(SampledFrame(Frame(frame.seconds, reduced)))
        )
    yield from (each.frame for each in detector.end())
