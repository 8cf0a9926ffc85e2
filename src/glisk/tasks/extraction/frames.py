"""Extracts fields from a clip frame by frame, for a model that takes only pictures.

A small video model adds up what it sees in several frames, so a count is best made this way too.
"""

import math
from collections.abc import Sequence

from glisk.inputs.media import Media
from glisk.media import files
from glisk.media.appearance import WHITE
from glisk.media.blob import Blob
from glisk.media.times import parse_range
from glisk.tasks.extraction.extractor import Extraction, Extractor
from glisk.tasks.extraction.fields import Field, Kind
from glisk.tasks.extraction.questions import counted
from glisk.tasks.extraction.voting import UNPROVEN, Verdict
from glisk.utils.interrupts import Interrupt
from glisk.utils.types import Json

FPS = 1
MAX_FRAMES = 16  # Unless a rate or a number is given.


def extract_by_frames(
    extractor: Extractor,
    clip: Media,
    rest: Sequence[str | Media],
    context: str,
    interrupt: Interrupt,
) -> Extraction:
    """Returns what is true of any frame, the most of a count, and the surest of another value."""
    assert isinstance(clip.source, Blob)
    runtime, options = extractor.asker.runtime, extractor.asker.options
    during = parse_range(clip.keys.get("video_start"), clip.keys.get("video_end"))
    limits = runtime.settings.limits
    video = files.open_excerpt(clip.source, during, WHITE, limits, interrupt)
    count = min(
        len(video),
        limits.frames,
        _frames(video.duration, (options.media_io_kwargs or {}).get("video") or {}),
    )
    detail = "auto" if runtime.settings.max_image_tokens else "low"
    found = [
        extractor.extract(
            [Media(clip.where, frame.image, "image", detail), *rest], context, interrupt
        )
        for frame in video.sample([int((at + 0.5) * len(video) / count) for at in range(count)])
    ]
    verdicts = {
        each.name: over_frames(each, [frame.verdict(each.name) for frame in found])
        for each in extractor.fields.each
    }
    return Extraction.of(verdicts)


def _frames(seconds: float, chosen: Json) -> int:
    if chosen.get("fps"):
        return math.ceil(seconds * float(chosen["fps"]))
    return chosen.get("num_frames") or min(MAX_FRAMES, math.ceil(seconds * FPS))


def over_frames(field: Field, frames: Sequence[Verdict]) -> Verdict:
    """Decides a field from its frames. A no is only as sure as its least sure frame.

    Among many frames some unsure yes turns up by chance, so that needs half of them.
    """

    def rank(frame: Verdict) -> tuple[float, float]:
        value, confidence, _ = frame
        if field.kind is not Kind.BOOLEAN and not counted(field):
            return 0, confidence
        return -1 if isinstance(value, str) else value, confidence if value else -confidence

    best = max(frames, key=rank)
    is_rare = sum(frame.value is True for frame in frames) < len(frames) / 2
    if best.value is True and best.flag and is_rare:
        return Verdict(False, UNPROVEN, best.flag)
    return best
