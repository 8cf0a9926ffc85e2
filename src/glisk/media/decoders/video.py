"""Decodes chosen frames of a video that has been indexed."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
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
from glisk.media.decoders.container import REORDERED, Packet, TimestampCorrector, open_container
from glisk.media.decoders.keyframes import BadSeekError, KeyframeMark, packets_from
from glisk.media.decoders.video_frame import frame_bands
from glisk.media.limits import MediaLimits
from glisk.media.video import FrameIndex

ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own ignore WebM's alpha.


class TimedVideoFrame(NamedTuple):
    timestamp: int
    frame: av.VideoFrame


@dataclass(frozen=True)
class VideoIndex(FrameIndex):
    """The frames of one track of a container. Timestamps count in `unit` seconds."""

    track: int
    timestamps: NDArray[np.int64]
    keyframes: NDArray[np.int64]  # The timestamps at which decoding can begin.
    marks: NDArray[np.int64]  # A `KeyframeMark` in each row, unless it is seekable.
    unit: Fraction
    frames_are_timed: bool  # Otherwise the nth frame to be decoded has the nth timestamp.
    packets_are_frames: bool  # Otherwise one may be half of an interlaced frame.
    is_seekable: bool  # The container's own index finds a timestamp.

    def decode(
        self, blob: Blob, indices: Sequence[int], background: Colour, limits: MediaLimits
    ) -> bands.Parts:
        wanted = self.timestamps[list(indices)].tolist()
        done = 0
        for index in self._fallbacks():
            with contextlib.suppress(BadSeekError), open_container(blob) as container:
                stream = container.streams[self.track]
                assert isinstance(stream, VideoStream)
                decoder = VideoDecoder(container, stream, index, limits)
                for timestamp, frame in decoder.frames_at(wanted[done:]):
                    limits.check_frame((frame.width, frame.height))
                    seconds = float(max(timestamp - int(self.timestamps[0]), 0) * self.unit)
                    yield from frame_bands(frame, stream, background, seconds)
                    done += 1
                return

    def _fallbacks(self) -> Iterator["VideoIndex"]:
        """Yields itself, and then indexes with fewer short cuts, for when a seek goes wrong."""
        yield self
        unmarked = replace(self, marks=self.marks[:0])
        if len(self.marks):
            yield unmarked
        yield replace(unmarked, keyframes=self.keyframes[:0])


class VideoDecoder:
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

    def frames_at(self, timestamps: Sequence[int]) -> Iterator[TimedVideoFrame]:
        """Yields the frame at each timestamp. A damaged one gives way to the next, or the last."""
        keyframes = self._index.keyframes
        frames = None
        current: TimedVideoFrame | None = None
        for wanted in timestamps:
            keyframe = keyframes.searchsorted(wanted, "right") - 1
            if keyframe > 0 and self._can_skip_to(int(keyframes[keyframe]), current):
                frames = self._frames_from(int(keyframes[keyframe]))
            frames = frames or self._first_frames(wanted)
            while current is None or current.timestamp < wanted:
                if (following := next(frames, None)) is None:
                    break
                current = following
            if current is None:
                raise InputError("no frame of the video can be decoded")
            yield current

    def _can_skip_to(self, keyframe: int, current: TimedVideoFrame | None) -> bool:
        return current is None or (self._index.is_seekable and keyframe > current.timestamp)

    def _frames_from(self, keyframe: int) -> Iterator[TimedVideoFrame]:
        packets = self._packets()
        marks = self._index.marks
        if self._index.is_seekable:
            self._container.seek(keyframe, stream=self._stream)
            self._codec.flush_buffers()
        else:
            # From the mark before it, since the clock has to learn the step between frames.
            if len(earlier := marks[marks[:, 0] < keyframe]):
                mark = KeyframeMark(*earlier[-1].tolist())
                packets = packets_from(self._container, self._stream, mark)
            packets = itertools.dropwhile(lambda packet: packet.pts != keyframe, packets)
        decoded = self._frames(packets)
        frames = itertools.dropwhile(lambda timed: timed.timestamp < keyframe, decoded)
        first = next(frames, None)
        if first is None or _is_partial(first.frame) or first.timestamp != keyframe:
            raise BadSeekError
        return itertools.chain([first], frames)

    def _packets(self) -> Iterator[Packet]:
        clock = TimestampCorrector(self._container, self._stream)
        return containers.packets(self._container, self._stream, clock)

    def _first_frames(self, wanted: int) -> Iterator[TimedVideoFrame]:
        """Yields the frames from the start, or untimed ones from a mark well before `wanted`."""
        index = self._index
        if index.frames_are_timed:
            return self._frames(self._packets())
        latest = index.timestamps.searchsorted(wanted) - 2 * REORDERED
        earlier = index.marks[index.marks[:, 2] <= latest]
        if len(earlier) < 2:
            return self._counted(self._packets(), 0)
        mark = KeyframeMark(*earlier[-1].tolist())
        for _ in self._decoded(itertools.islice(self._packets(), 1)):
            pass  # Only the first packet may have the encoder's name and its parameters.
        self._codec.flush_buffers()
        frames = self._counted(packets_from(self._container, self._stream, mark), mark.number)
        for _, frame in itertools.islice(frames, REORDERED):
            if self._packet_of(frame) == mark.number and not _is_partial(frame):
                return frames
        raise BadSeekError

    def _frames(self, packets: Iterator[Packet]) -> Iterator[TimedVideoFrame]:
        timestamp = int(self._index.timestamps[0]) - 1
        for frame in self._decoded(packets):
            timestamp = timestamp + 1 if frame.pts is None else frame.pts
            yield TimedVideoFrame(timestamp, frame)

    def _counted(self, packets: Iterator[Packet], first: int) -> Iterator[TimedVideoFrame]:
        """Times frames by their order. `first` is the number of the first packet.

        A packet that is further back than frames are reordered counts as shown, even if it gave no
        frame. So a frame's time does not depend on where the decoding began.
        """
        timestamps = self._index.timestamps
        settled = first
        recent: list[int] = []  # The packets of the frames that were shown since.
        for shown, frame in enumerate(self._decoded(_numbered(packets, first))):
            if (source := self._packet_of(frame)) is None:
                source = first + shown
            settled = max(settled, source - REORDERED)
            recent = [earlier for earlier in recent if earlier >= settled]
            number = min(settled + len(recent), len(timestamps) - 1)
            yield TimedVideoFrame(int(timestamps[number]), frame)
            recent.append(source)

    def _packet_of(self, frame: av.VideoFrame) -> int | None:
        """Returns the number of a counted frame's packet, unless each field may have its own."""
        return frame.pts if self._index.packets_are_frames or not frame.interlaced_frame else None

    def _decoded(self, packets: Iterator[Packet]) -> Iterator[av.VideoFrame]:
        for packet in packets:
            with contextlib.suppress(av.FFmpegError):  # A damaged packet costs only its frame.
                yield from self._codec.decode(packet)
        with contextlib.suppress(av.FFmpegError):
            yield from self._codec.decode(None)


def _numbered(packets: Iterator[Packet], first: int) -> Iterator[Packet]:
    """Gives each packet its number as its `pts`, which the decoder passes on to its frame."""
    number = first
    for packet in packets:
        packet.pts = number
        number += not packet.is_discard
        yield packet


def _is_partial(frame: av.VideoFrame) -> bool:
    return frame.pict_type in (PictureType.P, PictureType.B)
