"""Opens a file through PyAV, and reads a video track's packets on a clock that never jumps."""

import contextlib
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, TypeAlias, TypeVar

import av
from av.container import InputContainer
from av.stream import Disposition
from av.video.stream import VideoStream

from glisk.errors import InputError
from glisk.media.blob import Blob
from glisk.utils.workers.child import is_machine_fault

Track = TypeVar("Track", VideoStream, av.AudioStream)
Packet: TypeAlias = "av.Packet[VideoStream]"

# No playlists (HLS, concat, DASH): they would make FFmpeg open other files and URLs.
CONTAINERS = "mov matroska avi mpegts mpeg flv ogg asf ivf mxf nut dv rm wtv swf gxf nsv dhav ifv"
BARE_STREAMS = "h264 hevc vvc mpegvideo m4v h263 vc1 obu av1 mjpeg mpjpeg jpeg_pipe yuv4mpegpipe"
AUDIO_CONTAINERS = "wav w64 aiff caf au mp3 aac loas flac ac3 eac3 dts amr wv ape"
OPTIONS = {
    "format_whitelist": ",".join(f"{CONTAINERS} {BARE_STREAMS} {AUDIO_CONTAINERS}".split()),
    "protocol_whitelist": "none",
}
# Titles and other tags are often not UTF-8. PyAV 19 accepts any, and has dropped this option.
LENIENT_METADATA: dict[str, Any] = (
    {"metadata_errors": "ignore"} if int(av.__version__.partition(".")[0]) < 19 else {}
)
# In these a long gap is a jump of the clock. In others, it is a frame that is held.
BROADCAST = {"mpegts", "mpeg", "ogg", "dhav"}
JUMP_SECONDS = 10  # As ffmpeg's -dts_delta_threshold.
JUMP_FRAMES = 10
REORDERED = 32  # No frame is stored further than this from its place in time.


@contextlib.contextmanager
def open_container(blob: Blob, expected: str = "a video") -> Iterator[InputContainer]:
    """Opens a file with FFmpeg, whose errors within the block become `InputError`."""
    with blob.open() as file:
        try:
            with av.open(file, "r", container_options=OPTIONS, **LENIENT_METADATA) as container:
                yield container
        except (av.FFmpegError, OSError) as error:
            if is_machine_fault(error):
                raise
            message = f"it is not {expected} in a known format, or is damaged"
            raise InputError(message) from error


def kind_of(blob: Blob) -> str:
    """Returns "video", or "audio" if there is only an audio track."""
    with open_container(blob, "an image, a PDF, a video or sound") as container:
        if container.streams.audio and not _video_streams(container):
            return "audio"
        tracks(container)
        return "video"


def format_name(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def tracks(container: InputContainer) -> list[VideoStream]:
    """Returns the video tracks that can be played, the default one first."""
    streams = _video_streams(container)
    if not streams:
        raise InputError("the file has no video stream")
    return decodable(streams, "video")


def decodable(streams: Sequence[Track], noun: str) -> list[Track]:
    """Returns the tracks that FFmpeg has a codec for, the default one first."""
    streams = [stream for stream in streams if stream.codec_context is not None]
    if not streams:
        raise InputError(f"the {noun}'s codec is not one that FFmpeg can decode")
    return sorted(streams, key=lambda stream: not stream.disposition & Disposition.default)


def _video_streams(container: InputContainer) -> list[VideoStream]:
    stills = Disposition.attached_pic | Disposition.timed_thumbnails
    return [stream for stream in container.streams.video if not stream.disposition & stills]


def frame_time(stream: VideoStream) -> Fraction:
    """Returns the seconds from one frame to the next, by the file's headers."""
    return 1 / (stream.guessed_rate or stream.average_rate or Fraction(25))


class TimestampCorrector:
    """Closes the jumps in a track's timestamps, as where recordings were joined."""

    def __init__(self, container: InputContainer, stream: VideoStream) -> None:
        self.has_jumped = False
        self._is_broadcast = format_name(container) in BROADCAST
        unit = stream.time_base or frame_time(stream)
        self._max_gap = round(JUMP_SECONDS / unit)
        self._step = max(1, round(frame_time(stream) / unit))
        self._offset = 0
        self._last_dts: int | None = None  # As in the file.
        self._latest_pts: int | None = None  # Corrected.

    def correct(self, packet: Packet) -> None:
        if packet.pts is None:
            return
        if self._latest_pts is not None and self._jumps(packet, self._latest_pts):
            self.has_jumped = True
            self._offset = self._latest_pts + self._step - packet.pts
        elif packet.dts is not None and self._last_dts is not None and packet.dts > self._last_dts:
            self._step = packet.dts - self._last_dts
        self._last_dts = packet.dts
        packet.pts += self._offset
        if self._latest_pts is None or packet.pts > self._latest_pts:
            self._latest_pts = packet.pts

    def resume(self, keyframe: Packet, timestamp: int) -> None:
        """Continues after a seek, from a key frame whose corrected `timestamp` is known."""
        if keyframe.pts is not None:
            self._offset += timestamp - keyframe.pts
            self._latest_pts = timestamp
            keyframe.pts = timestamp

    def _jumps(self, packet: Packet, latest_pts: int) -> bool:
        assert packet.pts is not None
        if self._is_broadcast and packet.dts is not None and self._last_dts is not None:
            max_step = max(self._max_gap, JUMP_FRAMES * self._step)
            return not 0 <= packet.dts - self._last_dts <= max_step
        # Other frames may be stored out of order, but a key frame is later than all before it.
        return packet.is_keyframe and packet.pts + self._offset < latest_pts


def packets(
    container: InputContainer, stream: VideoStream, clock: TimestampCorrector
) -> Iterator[Packet]:
    """Yields a track's packets, with corrected timestamps."""
    with contextlib.suppress(av.InvalidDataError, av.EOFError):  # A file that was cut off.
        for packet in container.demux(stream):
            if packet.size:
                clock.correct(packet)
                yield packet
