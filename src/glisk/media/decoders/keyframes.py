"""Finds a key frame again by its place in the file, where the format has no index to trust."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream

from glisk.media.decoders.container import Packet, TimestampCorrector, format_name, packets

# The formats that can be read from any packet on, with how far before its `pos` to begin: at an
# AVI chunk's header, and in MPEG-PS early enough for the parser to find where frames start.
LEAD_BYTES = dict.fromkeys("mpegts flv h264 hevc vvc m4v mpegvideo".split(), 0)
LEAD_BYTES |= {"avi": 8, "mpeg": 4096}


class BadSeekError(Exception):
    """A key frame was not found, or was not a whole image, as under intra refresh."""


class KeyframeMark(NamedTuple):
    """Where a key frame's packet is, and how to recognise it."""

    timestamp: int  # On the clock that never jumps.
    position: int  # In the file, in bytes.
    number: int  # Among the track's packets.
    size: int


def packets_from(
    container: InputContainer, stream: VideoStream, mark: KeyframeMark
) -> Iterator[Packet]:
    """Returns the packets from a mark on, with the times that reading from the start gives."""
    lead = LEAD_BYTES.get(format_name(container))
    try:
        if lead is None:
            container.seek(mark.timestamp, stream=stream)
        else:
            container.seek(max(0, mark.position - lead), unsupported_byte_offset=True)
    except av.FFmpegError as error:
        raise BadSeekError from error
    clock = TimestampCorrector(container, stream)
    rest = packets(container, stream, clock)
    for packet in itertools.takewhile(lambda each: (each.pos or 0) <= mark.position, rest):
        is_timely = lead is not None or packet.pts == mark.timestamp  # ASF's frames share places.
        if is_timely and (packet.pos, packet.size) == (mark.position, mark.size):
            clock.resume(packet, mark.timestamp)
            return itertools.chain([packet], rest)
    raise BadSeekError
