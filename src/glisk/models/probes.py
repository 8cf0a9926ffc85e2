"""Made-up pictures and sounds, on which a tower is measured. They are the same on every machine."""

import numpy as np

from glisk.prompt.prompt import Pixels
from glisk.utils.types import Floats

OCTAVES = 7


def _clouds(height: int, width: int, channels: int) -> Floats:
    """Returns noise of variance 1 that is as strong at each scale, as natural signals are."""
    random = np.random.RandomState(0)  # Unlike a Generator's, its numbers never change.
    y, x = np.ogrid[:height, :width]
    total = np.zeros((height, width, channels), np.float32)
    for octave in range(OCTAVES):
        cells = random.standard_normal(((height >> octave) + 2, (width >> octave) + 2, channels))
        offset = (1 << octave) // 3  # So that the cells' edges are not the patches'.
        total += cells[(y + offset) >> octave, (x + offset) >> octave]
    return total / np.float32(OCTAVES**0.5)


def probe_picture(side: int) -> Pixels:
    """Returns one frame, with something like a photo above and lines of print on white below."""
    noise = _clouds(side, side, 4)
    picture = 120 + 50 * noise[..., :1] + 20 * noise[..., 1:]
    y, x = np.ogrid[:side, :side]
    is_ink = (y % 24 < 12) & (x > side // 8) & (np.abs(noise[..., 0] % 0.8) < 0.25)
    picture[side // 2 :] = np.where(is_ink, 20, 255)[side // 2 :, :, None]
    return picture.clip(0, 255).astype(np.uint8)[None]


def probe_spectrogram(frames: int, bands: int) -> Floats:
    """Returns [frames, bands] in the range of Whisper's features. Its last quarter is silence."""
    silence = -0.6
    features = 0.35 * _clouds(frames, bands, 1)[..., 0] + np.linspace(0.4, -0.3, bands)
    features[-frames // 4 :] = silence
    clipped: Floats = np.maximum(features, silence).astype(np.float32)
    return clipped
