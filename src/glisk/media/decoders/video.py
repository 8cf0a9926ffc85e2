"""Decodes chosen frames of a video that has been indexed."""

import contextlib
import itertools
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
from glisk.media.decoders.container import Clock, Packet, open_container
from glisk.media.decoders.video_frame import picture_of, pose_of
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.stored_clip import ClipIndex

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
    keyframes: Sequence[int]  # The timestamps at which decoding can begin.
    unit: Fraction
    frames_are_timed: bool  # Or else the nth frame to be decoded has the nth timestamp.
    is_seekable: bool  # Or else the way to a key frame is to read the packets before it.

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
                    check_size(frame.width, frame.height, limits)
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
        frames = self._frames(self._packets())
        current: Timed | None = None
        for wanted in timestamps:
            keyframe = bisect_right(keyframes, wanted) - 1
            if keyframe > 0 and self._can_skip_to(keyframes[keyframe], current):
                frames = self._frames_from(keyframes[keyframe])
            while current is None or current.timestamp < wanted:
                if (following := next(frames, None)) is None:
                    break
                current = following
            if current is None:
                raise InputError("no frame of the video can be decoded")
            yield current

    def _can_skip_to(self, keyframe: int, current: Timed | None) -> bool:
        return current is None or (self._index.is_seekable and keyframe > current.timestamp)

    def _frames_from(self, keyframe: int) -> Iterator[Timed]:
        packets = self._packets()
        if self._index.is_seekable:
            self._container.seek(keyframe, stream=self._stream)
            self._codec.flush_buffers()
        else:
            packets = itertools.dropwhile(lambda packet: packet.pts != keyframe, packets)
        decoded = self._frames(packets)
        frames = itertools.dropwhile(lambda timed: timed.timestamp < keyframe, decoded)
        first = next(frames, None)
        is_partial = first is None or first.frame.pict_type in (PictureType.P, PictureType.B)
        if first is None or is_partial or first.timestamp != keyframe:
            raise BadSeekError
        return itertools.chain([first], frames)

    def _packets(self) -> Iterator[Packet]:
        clock = Clock(self._container, self._stream)
        return containers.packets(self._container, self._stream, clock)

    def _frames(self, packets: Iterator[Packet]) -> Iterator[Timed]:
        timestamps = self._index.timestamps
        timestamp = int(timestamps[0]) - 1
        for number, frame in enumerate(self._decoded(packets)):
            if not self._index.frames_are_timed:
                timestamp = int(timestamps[min(number, len(timestamps) - 1)])
            else:
                timestamp = timestamp + 1 if frame.pts is None else frame.pts
            yield Timed(timestamp, frame)

    def _decoded(self, packets: Iterator[Packet]) -> Iterator[av.VideoFrame]:
        for packet in packets:
            with contextlib.suppress(av.FFmpegError):  # A damaged packet costs only its frame.
                yield from self._codec.decode(packet)
        with contextlib.suppress(av.FFmpegError):
            yield from self._codec.decode(None)


def check_size(width: int, height: int, limits: MediaLimits) -> None:
    require_at_most(width * height, limits.frame_pixels, "pixels a frame")
