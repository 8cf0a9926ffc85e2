"""A decoded video frame as a player shows it."""

import av
import numpy as np
from av.video.stream import VideoStream
from PIL import Image

from glisk.media import bands
from glisk.media.appearance import MAX_PIXEL_ASPECT, Colour, DisplayTransform
from glisk.media.decoders import hdr

# By the signs of a, b, c and d in the display matrix, which shows (x, y) at (ax + cy, bx + dy).
TRANSPOSES = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


def frame_bands(
    frame: av.VideoFrame, stream: VideoStream, background: Colour, seconds: float
) -> bands.Parts:
    return bands.split(_image(frame), _display_transform(frame, stream), background, seconds)


def _image(frame: av.VideoFrame) -> Image.Image:
    """Returns the frame as RGB or RGBA, in the standard dynamic range."""
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    if frame.color_trc not in hdr.TO_NITS:
        return Image.fromarray(frame.to_ndarray(format="rgba" if has_alpha else "rgb24"))
    # FFmpeg's direct way to bytes is a code or two off, which the steep curves would magnify.
    deep = frame.to_ndarray(format="rgba64le" if has_alpha else "rgb48le")
    image = Image.fromarray(deep.view(np.uint8)[..., 1::2])
    return image.filter(hdr.tone_map(frame.color_trc, frame.color_primaries))


def _display_transform(frame: av.VideoFrame, stream: VideoStream) -> DisplayTransform:
    width = frame.width
    aspect = stream.sample_aspect_ratio
    if aspect and 1 / MAX_PIXEL_ASPECT <= aspect <= MAX_PIXEL_ASPECT:
        width = max(1, round(width * aspect))
    return DisplayTransform((width, frame.height), _transpose(frame))


def _transpose(frame: av.VideoFrame) -> Image.Transpose | None:
    """Returns the quarter turn or flip that is nearest to the frame's display matrix."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return None
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    nearest = (a, 0, 0, d) if abs(a) + abs(d) >= abs(b) + abs(c) else (0, b, c, 0)
    return TRANSPOSES.get(tuple(np.sign(nearest).tolist()))
