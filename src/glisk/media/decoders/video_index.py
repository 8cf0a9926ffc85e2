"""Indexes video. Headers are only hints: times come from the packets themselves."""

import itertools
import math
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import av
import numpy as np
from av.container import InputContainer
from av.video.stream import VideoStream

from glisk.errors import InputError
from glisk.media.blob import Blob
from glisk.media.decoders import container as containers
from glisk.media.decoders.container import REORDERED, Packet, TimestampCorrector, open_container
from glisk.media.decoders.keyframes import KeyframeMark
from glisk.media.decoders.video import VideoIndex
from glisk.media.limits import MediaLimits, require_at_most
from glisk.media.times import ALL_TIME, TimeRange

UNTIMED = {"avi", "h264", "hevc", "vvc"}  # These record no presentation times.
SEEKABLE = {"mov", "matroska"}  # These have an index of key frames that can be trusted.
LEAD_SECONDS = 1  # A seek may go by the order of decoding, and so land a little late.


class LostPositionError(Exception):
    """After a seek, the timestamps do not show where in the video the packets are."""


@dataclass
class PacketScan:
    """What a pass over a track's packets finds. Times are in the track's own unit."""

    pts: "array[int]"
    dts: "array[int]"
    keyframe_pts: "array[int]"
    marks: "array[int]"  # The fields of each `KeyframeMark` in turn.
    count: int = 0
    last_duration: int = 0


def index(blob: Blob, limits: MediaLimits, during: TimeRange) -> VideoIndex:
    """Indexes the track that a player would show. A lone frame beside a video is a thumbnail.
    Frames outside the range may be left out, but for the first.
    """
    with open_container(blob) as container:
        tracks = [stream.index for stream in containers.tracks(container)]
    stills = []
    for track in tracks:
        try:
            found = _index_track(blob, track, limits, during)
        except LostPositionError:
            found = _index_track(blob, track, limits, ALL_TIME)
        if found and len(found.times) > 1:
            return found
        if found:
            stills.append(found)
    if not stills:
        raise InputError("the video has no frames")
    return stills[0]


def _index_track(
    blob: Blob, track: int, limits: MediaLimits, during: TimeRange
) -> VideoIndex | None:
    with open_container(blob) as container:
        stream = container.streams[track]
        assert isinstance(stream, VideoStream)
        size = stream.codec_context.width, stream.codec_context.height
        limits.check_frame(size)
        clock = TimestampCorrector(container, stream)
        packets = _read_packets(_packets_for(container, stream, clock, during), limits)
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
    is_seekable = kind in SEEKABLE and not clock.has_jumped
    read_until = math.inf if kind in UNTIMED else during.end
    marks = np.array([] if is_seekable else packets.marks, np.int64)
    return VideoIndex(
        times,
        duration,
        size,
        track,
        timestamps,
        keyframes=np.unique(packets.keyframe_pts) if is_timed else np.zeros(0, np.int64),
        marks=marks.reshape(-1, len(KeyframeMark._fields)),
        unit=unit,
        frames_are_timed=is_timed,
        packets_are_frames=kind == "avi",
        is_seekable=is_seekable,
        complete_until=0 if kind in SEEKABLE else read_until,
    )


def _packets_for(
    container: InputContainer, stream: VideoStream, clock: TimestampCorrector, during: TimeRange
) -> Iterator[Packet]:
    """Yields the opening packets, which show when the video begins, and those of the range."""
    packets = containers.packets(container, stream, clock)
    kind = containers.format_name(container)
    unit = stream.time_base
    if during == ALL_TIME or kind in UNTIMED or not unit:
        yield from packets
        return
    opening: list[int] = []
    for packet in packets:
        yield packet
        if packet.pts is None:
            yield from packets
        elif not packet.is_discard:
            opening.append(packet.pts)
        if len(opening) == REORDERED:
            break
    else:
        return
    start = min(opening) + math.floor((during.start - LEAD_SECONDS) / unit)
    stated_seconds = (container.duration or 0) / av.time_base  # Joined files last longer.
    if kind in SEEKABLE and start > max(opening) and during.start < stated_seconds:
        packets = _packets_from(container, stream, start, clock.has_jumped)
    yield from _until(packets, min(opening) + during.end / float(unit))


def _packets_from(
    container: InputContainer, stream: VideoStream, start: int, has_jumped: bool
) -> Iterator[Packet]:
    """Yields packets from a key frame that is shown no later than the timestamp `start`."""
    container.seek(start, stream=stream)
    clock = TimestampCorrector(container, stream)
    packets = containers.packets(container, stream, clock)
    first = next(packets, None)
    if has_jumped or first is None or first.pts is None or first.pts > start:
        raise LostPositionError
    for packet in itertools.chain([first], packets):
        if clock.has_jumped or packet.pts is None:
            raise LostPositionError
        yield packet


def _until(packets: Iterator[Packet], end: float) -> Iterator[Packet]:
    """Yields at least all the packets that are shown before the timestamp `end`, and the next."""
    for packet in packets:
        yield packet
        if packet.pts is not None and packet.pts >= end:
            break
    yield from itertools.islice(packets, REORDERED)


def _read_packets(packets: Iterable[Packet], limits: MediaLimits) -> PacketScan:
    found = PacketScan(array("q"), array("q"), array("q"), array("q"))
    for packet in packets:
        if packet.pts is not None and packet.is_keyframe:
            found.keyframe_pts.append(packet.pts)
        if packet.is_discard:
            continue
        if packet.is_keyframe and packet.pos is not None:
            found.marks.extend(KeyframeMark(packet.pts or 0, packet.pos, found.count, packet.size))
        found.count += 1
        require_at_most(found.count, limits.source_frames, "frames")
        if packet.dts is not None:
            found.dts.append(packet.dts)
        if packet.pts is not None:
            found.pts.append(packet.pts)
            found.last_duration = packet.duration or 0
    return found
