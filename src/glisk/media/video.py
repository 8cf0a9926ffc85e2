"""Video files, through PyAV. Headers are only hints: times come from the packets themselves."""

import contextlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from glisk.errors import InputError, one_line
from glisk.media.blob import Blob
from glisk.media.clip import Clip, Frame, Watch
from glisk.media.limits import MediaLimits, require_at_most

# Containers only. Playlists (HLS, concat, DASH) would make FFmpeg open other files and URLs.
OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,flv,ogg,asf,ivf,mxf,h264,hevc,yuv4mpegpipe",
    "protocol_whitelist": "none",
}
# Titles and other tags are often not UTF-8. PyAV 19 accepts any, and has dropped this option.
LENIENT_METADATA: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
UNTIMED = {"avi", "h264", "hevc"}  # These record no presentation times, only an order and a rate.
SEEKABLE = {"mov", "matroska"}  # These have an index of key frames that can be trusted.


class Video(Clip):
    def __init__(self, blob: Blob, limits: MediaLimits, watch: Watch) -> None:
        self._blob, self._limits, self._watch = blob, limits, watch
        with self._open() as (container, stream):
            self._check_size(stream.codec_context.width, stream.codec_context.height)
            stamps, keys, count, last_length = array("q"), array("q"), 0, 0
            for packet in self._packets(container, stream):
                if packet.pts is not None and packet.is_keyframe:
                    keys.append(packet.pts)
                if not packet.is_discard:
                    count += 1
                    require_at_most(count, limits.source_frames, "frames")
                    if packet.pts is not None:
                        stamps.append(packet.pts)
                        last_length = packet.duration or 0
            kind = container.format.name.split(",")[0]
            rate = stream.guessed_rate or stream.average_rate or Fraction(25)
            unit = stream.time_base or 1 / rate
        if count == 0:
            raise InputError("the video has no frames")
        self._timed = len(stamps) == count and kind not in UNTIMED
        self._keys = sorted(keys) if self._timed and kind in SEEKABLE else []
        self._stamps = np.unique(stamps) if self._timed else np.arange(count)
        self._unit = unit if self._timed else 1 / rate
        self.times = (
            (self._stamps - self._stamps[0]) * self._unit.numerator / self._unit.denominator
        )
        # The last frame lasts as the one before it did, unless it says that it is held longer.
        step = self.times[-1] - self.times[-2] if len(self.times) > 1 else float(1 / rate)
        held = float(last_length * unit) if self._timed else 0
        self.duration = round(float(self.times[-1]) + max(step, held), 6)

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[InputContainer, VideoStream]]:
        with self._blob.open() as file:
            try:
                with av.open(file, "r", container_options=OPTIONS, **LENIENT_METADATA) as opened:
                    cover = av.stream.Disposition.attached_pic
                    streams = [s for s in opened.streams.video if not s.disposition & cover]
                    if not streams:
                        raise InputError("the file has no video stream")
                    if streams[0].codec_context is None:
                        raise InputError("the video's codec is not one that FFmpeg can decode")
                    yield opened, streams[0]
            except (av.FFmpegError, OSError) as error:
                reason = getattr(error, "strerror", None) or one_line(error)
                raise InputError(
                    f"it is not a video in a known format, or is damaged: {reason}"
                ) from error

    def _check_size(self, width: int, height: int) -> None:
        require_at_most(width * height, self._limits.frame_pixels, "pixels a frame")

    def _packets(
        self, container: InputContainer, stream: VideoStream
    ) -> Iterator["av.Packet[VideoStream]"]:
        with contextlib.suppress(av.InvalidDataError, av.EOFError):  # A file that was cut off.
            for packet in container.demux(stream):
                self._watch()
                if packet.size:
                    yield packet

    def _decoded(self, container: InputContainer, stream: VideoStream) -> Iterator[av.VideoFrame]:
        for packet in self._packets(container, stream):
            with contextlib.suppress(av.FFmpegError):  # A damaged packet costs only its frame.
                yield from stream.decode(packet)
        with contextlib.suppress(av.FFmpegError):
            yield from stream.decode(None)

    def _read(self, indices: Sequence[int]) -> Iterator[Frame]:
        """A frame that cannot be decoded is replaced by the next that can, or by the last."""
        with self._open() as (container, stream):
            stream.codec_context.options = {"max_pixels": str(2 * self._limits.frame_pixels)}
            frames = self._decoded(container, stream)
            current: av.VideoFrame | None = None
            at, origin = -1, int(self._stamps[0])
            for wanted in self._stamps[list(indices)].tolist():
                key = bisect_right(self._keys, wanted) - 1
                if key > 0 and self._keys[key] > at:
                    container.seek(self._keys[key], stream=stream)
                    frames = self._decoded(container, stream)
                while current is None or at < wanted:
                    if (following := next(frames, None)) is None:
                        break
                    current = following
                    at = current.pts if self._timed and current.pts is not None else at + 1
                if current is None:
                    raise InputError("no frame of the video can be decoded")
                yield Frame(float(max(at - origin, 0) * self._unit), self._upright(current, stream))

    def _upright(self, frame: av.VideoFrame, stream: VideoStream) -> Image.Image:
        self._check_size(frame.width, frame.height)
        picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
        if (shape := stream.sample_aspect_ratio) and shape != 1 and 0.25 <= shape <= 4:
            picture = picture.resize((max(1, round(frame.width * shape)), frame.height))
        if quarters := round(frame.rotation / 90) % 4:
            picture = picture.rotate(90 * quarters, expand=True)
        return picture
