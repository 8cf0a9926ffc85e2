"""An animated GIF, WebP, PNG or AVIF, or a still image as a video of one frame."""

import contextlib
from collections.abc import Sequence

import numpy as np
from PIL import Image

from glisk.media import appearance, bands
from glisk.media.appearance import Colour
from glisk.media.blob import Blob
from glisk.media.decoders.image import with_image
from glisk.media.formats import ANIMATED
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.video import FrameIndex


class AnimationIndex(FrameIndex):
    def decode(
        self, blob: Blob, indices: Sequence[int], background: Colour, limits: MediaLimits
    ) -> bands.Parts:
        frames = with_image(blob, 0, _loaded)
        for index in indices:
            frames.seek(index)
            yield from bands.split(*appearance.load(frames), background, float(self.times[index]))


def index(blob: Blob, limits: MediaLimits) -> AnimationIndex:
    return with_image(blob, 0, lambda frames: _index(frames, limits))


def _loaded(frames: Image.Image) -> Image.Image:
    frames.load()
    return frames


def _index(frames: Image.Image, limits: MediaLimits) -> AnimationIndex:
    lengths: list[float] = []
    with contextlib.suppress(EOFError):
        while not lengths or frames.format in ANIMATED:
            frames.seek(len(lengths))
            limits.check_frame(frames.size)
            frames.load()
            shown = frames.info.get("duration") or 0
            lengths.append(shown / 1000 if shown > 10 else 0.1)  # As browsers do.
            require_at_most(len(lengths), limits.source_frames, "frames")
    times = np.cumsum([0.0, *lengths[:-1]]).round(6)
    return AnimationIndex(times, round(sum(lengths), 6), appearance.shown_size(frames))
