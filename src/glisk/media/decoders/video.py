"""Indexes and decodes video. Headers are only hints: times come from the packets themselves."""

import contextlib
import itertools
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import PictureType
from av.video.stream import VideoStream
from numpy.typing import NDArray

from glisk.errors import InputError
from glisk.media import bands
from glisk.media.appearance import Colour
from glisk.media.blob import Blob
from glisk.media.decoders import container as containers
from glisk.media.decoders.container import Clock, open_container
from glisk.media.decoders.video_frame import picture_of, pose_of
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.stored_clip import ClipIndex

UNTIMED = {"avi", "h264", "hevc", "vvc"}  # These record no presentation times.
SEEKABLE = {"mov", "matroska"}  # These have an index of key frames that can be trusted.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore WebM's alpha.


class Timed(NamedTuple):
    timestamp: int
    frame: av.VideoFrame


class BadSeekError(Exception):
    """A key frame was not a whole picture, as under intra refresh."""


@dataclass(frozen=True)
class VideoIndex(ClipIndex):
    """Timestamps count in `unit` seconds."""

    track: int
    timestamps: NDArray[np.int64]
    keyframes: Sequence[int]  # The timestamps that can be sought.
    unit: Fraction
    frames_are_timed: bool  # Or else the nth frame to be decoded has the nth timestamp.

    def decode(
        self, blob: Blob, indices: Sequence[int], background: Colour, limits: MediaLimits
    ) -> bands.Parts:
        wanted = self.timestamps[list(indices)].tolist()
        done = 0
        for keyframes in (self.keyframes, ()):
            with contextlib.suppress(BadSeekError), open_container(blob) as container:
                stream = container.streams[self.track]
                assert isinstance(stream, VideoStream)
                player = Player(container, stream, self, limits)
                for timestamp, frame in player.frames_at(wanted[done:], keyframes):
                    _check_size(frame.width, frame.height, limits)
                    seconds = float(max(timestamp - int(self.timestamps[0]), 0) * self.unit)
                    picture = picture_of(frame)
                    yield from bands.split(picture, pose_of(frame, stream), background, seconds)
                    done += 1
                return


class Player:
    """Decodes a track forwards."""

    def __init__(
        self, container: InputContainer, stream: VideoStream, index: VideoIndex, limits: MediaLimits
    ) -> None:
        self._container = container
        self._stream = stream
        self._index = index
        self._codec = stream.codec_context
        has_alpha = "alpha_mode" in map(str.lower, stream.metadata)
        if has_alpha and (name := ALPHA_DECODERS.get(self._codec.name)):
            self._codec = av.VideoCodecContext.create(name, "r")  # type: ignore[assignment]
        self._codec.options = {"max_pixels": str(2 * limits.frame_pixels)}

    def frames_at(self, timestamps: Sequence[int], keyframes: Sequence[int]) -> Iterator[Timed]:
        """A frame that cannot be decoded is replaced by the next that can, or by the last."""
        frames = self._frames()
        current: Timed | None = None
        for wanted in timestamps:
            keyframe = bisect_right(keyframes, wanted) - 1
            if keyframe > 0 and (current is None or keyframes[keyframe] > current.timestamp):
                frames = self._frames_from(keyframes[keyframe])
            while current is None or current.timestamp < wanted:
                if (following := next(frames, None)) is None:
                    break
                current = following
            if current is None:
                raise InputError("no frame of the video can be decoded")
            yield current

    def _frames_from(self, keyframe: int) -> Iterator[Timed]:
        self._container.seek(keyframe, stream=self._stream)
        self._codec.flush_buffers()
        frames = itertools.dropwhile(lambda timed: timed.timestamp < keyframe, self._frames())
        first = next(frames, None)
        is_partial = first is None or first.frame.pict_type in (PictureType.P, PictureType.B)
        if first is None or is_partial or first.timestamp != keyframe:
            raise BadSeekError
        return itertools.chain([first], frames)

    def _frames(self) -> Iterator[Timed]:
        timestamps = self._index.timestamps
        timestamp = int(timestamps[0]) - 1
        for number, frame in enumerate(self._decoded()):
            if not self._index.frames_are_timed:
                timestamp = int(timestamps[min(number, len(timestamps) - 1)])
            else:
                timestamp = timestamp + 1 if frame.pts is None else frame.pts
            yield Timed(timestamp, frame)

    def _decoded(self) -> Iterator[av.VideoFrame]:
        clock = Clock(self._container, self._stream)
        for packet in containers.packets(self._container, self._stream, clock):
            with contextlib.suppress(av.FFmpegError):  # A damaged packet costs only its frame.
                yield from self._codec.decode(packet)
        with contextlib.suppress(av.FFmpegError):
            yield from self._codec.decode(None)


@dataclass
class Packets:
    """What a pass over a track's packets finds. Times are in the track's own unit."""

    pts: "array[int]"
    dts: "array[int]"
    keyframe_pts: "array[int]"
    count: int = 0
    last_duration: int = 0


def index(blob: Blob, limits: MediaLimits) -> VideoIndex:
    """Indexes the track that a player would show. A lone frame beside a clip is a thumbnail."""
    with open_container(blob) as container:
        tracks = [stream.index for stream in containers.tracks(container)]
    stills = []
    for track in tracks:
        found = _index_track(blob, track, limits)
        if found and len(found.times) > 1:
            return found
        if found:
            stills.append(found)
    if not stills:
        raise InputError("the video has no frames")
    return stills[0]


def _index_track(blob: Blob, track: int, limits: MediaLimits) -> VideoIndex | None:
    with open_container(blob) as container:
        stream = container.streams[track]
        assert isinstance(stream, VideoStream)
        size = stream.codec_context.width, stream.codec_context.height
        _check_size(*size, limits)
        clock = Clock(container, stream)
        packets = _read_packets(containers.packets(container, stream, clock), limits)
        kind = containers.format_name(container)
        frame_time = containers.frame_time(stream)
        unit = stream.time_base or frame_time
    if packets.count == 0:
        return None
    is_timed = len(packets.pts) == packets.count and kind not in UNTIMED
    if is_timed:
        timestamps = np.unique(packets.pts)
    elif kind == "avi" and len(packets.dts) == packets.count:  # They count the dropped frames too.
        timestamps = np.unique(packets.dts)
    else:
        timestamps = np.arange(packets.count)
        unit = frame_time
    times = (timestamps - timestamps[0]) * unit.numerator / unit.denominator
    # The last frame lasts as the one before it did, unless it says that it is held longer.
    step = times[-1] - times[-2] if len(times) > 1 else float(frame_time)
    held = float(packets.last_duration * unit) if is_timed else 0
    duration = round(float(times[-1]) + max(step, held), 6)
    is_seekable = is_timed and kind in SEEKABLE and not clock.has_jumped
    keyframes = sorted(packets.keyframe_pts) if is_seekable else []
    return VideoIndex(times, duration, size, track, timestamps, keyframes, unit, is_timed)


def _read_packets(packets: Iterator[containers.Packet], limits: MediaLimits) -> Packets:
    found = Packets(array("q"), array("q"), array("q"))
    for packet in packets:
        if packet.pts is not None and packet.is_keyframe:
            found.keyframe_pts.append(packet.pts)
        if packet.is_discard:
            continue
        found.count += 1
        require_at_most(found.count, limits.source_frames, "frames")
        if packet.dts is not None:
            found.dts.append(packet.dts)
        if packet.pts is not None:
            found.pts.append(packet.pts)
            found.last_duration = packet.duration or 0
    return found


def _check_size(width: int, height: int, limits: MediaLimits) -> None:
    require_at_most(width * height, limits.frame_pixels, "pixels a frame")
