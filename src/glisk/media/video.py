"""Video files, through PyAV. Headers are only hints: times come from the packets themselves."""

import contextlib
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from glisk.errors import InputError, one_line
from glisk.media.blob import Blob
from glisk.media.clip import Clip, Deadline, Frame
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


@contextlib.contextmanager
def open_video(
    blob: Blob, expected: str = "a video"
) -> Iterator[tuple[InputContainer, VideoStream]]:
    """Opens a file and finds its video stream. Errors within the block become `InputError`."""
    with blob.open() as file:
        try:
            with av.open(file, "r", container_options=OPTIONS, **LENIENT_METADATA) as container:
                cover = av.stream.Disposition.attached_pic
                streams = [s for s in container.streams.video if not s.disposition & cover]
                if not streams:
                    raise InputError("the file has no video stream")
                if streams[0].codec_context is None:
                    raise InputError("the video's codec is not one that FFmpeg can decode")
                yield container, streams[0]
        except (av.FFmpegError, OSError) as error:
            reason = getattr(error, "strerror", None) or one_line(error)
            message = f"it is not {expected} in a known format, or is damaged: {reason}"
            raise InputError(message) from error


@dataclass
class PacketIndex:
    """What a pass over a stream's packets finds. Times are in the stream's own unit."""

    timestamps: "array[int]"
    keyframe_timestamps: "array[int]"
    frames: int = 0
    last_duration: int = 0


class Video(Clip):
    def __init__(self, blob: Blob, limits: MediaLimits, deadline: Deadline) -> None:
        self._blob = blob
        self._limits = limits
        self._deadline = deadline
        with open_video(blob) as (container, stream):
            self._check_size(stream.codec_context.width, stream.codec_context.height)
            index = self._index_packets(container, stream)
            kind = container.format.name.split(",")[0]
            frame_time = 1 / (stream.guessed_rate or stream.average_rate or Fraction(25))
            time_base = stream.time_base or frame_time
        if index.frames == 0:
            raise InputError("the video has no frames")
        self._timed = len(index.timestamps) == index.frames and kind not in UNTIMED
        seekable = self._timed and kind in SEEKABLE
        self._keyframes = sorted(index.keyframe_timestamps) if seekable else []
        self._timestamps = np.unique(index.timestamps) if self._timed else np.arange(index.frames)
        self._unit = time_base if self._timed else frame_time
        elapsed = self._timestamps - self._timestamps[0]
        self.times = elapsed * self._unit.numerator / self._unit.denominator
        # The last frame lasts as the one before it did, unless it says that it is held longer.
        step = self.times[-1] - self.times[-2] if len(self.times) > 1 else float(frame_time)
        held = float(index.last_duration * time_base) if self._timed else 0
        self.duration = round(float(self.times[-1]) + max(step, held), 6)

    def _index_packets(self, container: InputContainer, stream: VideoStream) -> PacketIndex:
        index = PacketIndex(array("q"), array("q"))
        for packet in self._packets(container, stream):
            if packet.pts is not None and packet.is_keyframe:
                index.keyframe_timestamps.append(packet.pts)
            if packet.is_discard:
                continue
            index.frames += 1
            require_at_most(index.frames, self._limits.source_frames, "frames")
            if packet.pts is not None:
                index.timestamps.append(packet.pts)
                index.last_duration = packet.duration or 0
        return index

    def _check_size(self, width: int, height: int) -> None:
        require_at_most(width * height, self._limits.frame_pixels, "pixels a frame")

    def _packets(
        self, container: InputContainer, stream: VideoStream
    ) -> Iterator["av.Packet[VideoStream]"]:
        with contextlib.suppress(av.InvalidDataError, av.EOFError):  # A file that was cut off.
            for packet in container.demux(stream):
                self._deadline.check()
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
        with open_video(self._blob) as (container, stream):
            stream.codec_context.options = {"max_pixels": str(2 * self._limits.frame_pixels)}
            frames = self._decoded(container, stream)
            current: av.VideoFrame | None = None
            timestamp = -1  # Of `current`.
            for wanted in self._timestamps[list(indices)].tolist():
                keyframe = bisect_right(self._keyframes, wanted) - 1
                if keyframe > 0 and self._keyframes[keyframe] > timestamp:
                    container.seek(self._keyframes[keyframe], stream=stream)
                    frames = self._decoded(container, stream)
                while current is None or timestamp < wanted:
                    if (following := next(frames, None)) is None:
                        break
                    current = following
                    own = current.pts if self._timed else None
                    timestamp = timestamp + 1 if own is None else own
                if current is None:
                    raise InputError("no frame of the video can be decoded")
                elapsed = max(timestamp - int(self._timestamps[0]), 0)
                yield Frame(float(elapsed * self._unit), self._upright(current, stream))

    def _upright(self, frame: av.VideoFrame, stream: VideoStream) -> Image.Image:
        self._check_size(frame.width, frame.height)
        picture = Image.fromarray(frame.to_ndarray(format="rgb24"))
        aspect = stream.sample_aspect_ratio
        if aspect and aspect != 1 and 0.25 <= aspect <= 4:
            picture = picture.resize((max(1, round(frame.width * aspect)), frame.height))
        if quarters := round(frame.rotation / 90) % 4:
            picture = picture.rotate(90 * quarters, expand=True)
        return picture
