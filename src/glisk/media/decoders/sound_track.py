"""Chooses a sound track, and reads its frames on the video's clock, noting what is lost."""

import contextlib
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import av
from av.container import InputContainer

from glisk.errors import InputError
from glisk.media.audio import SAMPLE_RATE, SoundTrack
from glisk.media.decoders.container import BROADCAST, JUMP_SECONDS, decodable, format_name

TrackChoice: TypeAlias = int | str | None  # A number from 1, a language's tag, or the default.
Demux: TypeAlias = "Callable[[av.AudioStream], Iterator[av.Packet[av.AudioStream]]]"

GAP_SECONDS = 0.1  # A shorter gap in the timestamps is rounding or jitter.
SEEKABLE = {"mov", "matroska", "wav", "flac", "mp3"}  # After a seek, these know the time.
LEAD_SECONDS = 1  # For the decoder and the resampler to settle after a seek.
# These have no timestamps, and their parsers make one packet of any amount of junk.
BARE = {"mp3", "aac", "ac3", "eac3"}
MAX_FRAME_BYTES = 4096
TAG = re.compile(rb"ID3[\2-\4]\0|APETAGEX")  # Between recordings that were joined.
TELLS_LENGTH = {"mov", "flac"}  # Others guess it, or work it out from the file's size.
LENGTH_SLACK_SECONDS = 0.5


class TimedAudioFrame(NamedTuple):
    frame: av.AudioFrame
    silence: int  # Samples that are missing before it.


class TrackReader:
    """`position` is how many seconds have been read, and `lost` has the times that could not be."""

    def __init__(
        self, container: InputContainer, choice: TrackChoice, demux: "Demux | None" = None
    ) -> None:
        self._demux = demux or container.demux
        self._container = container
        self._format = format_name(container)
        self._start_time = (container.start_time or 0) / av.time_base
        tracks = {
            stream: SoundTrack(number, (stream.language or "").removeprefix("und"))
            for number, stream in enumerate(container.streams.audio, 1)
        }
        self.stream = _chosen(tracks, choice)
        self.tracks = [tracks.pop(self.stream), *tracks.values()]
        self.position = 0.0
        self.lost: list[tuple[float, float]] = []
        self._skipped = 0.0  # The seconds that were lost since the last frame.

    def frames_from(self, start: float) -> Iterator[TimedAudioFrame]:
        """Moves to a position that is no later than `start`, and returns the frames from there."""
        container, stream = self._container, self.stream
        is_past_end = container.duration and start >= container.duration / av.time_base
        if (
            start <= LEAD_SECONDS
            or self._format not in SEEKABLE
            or not stream.time_base
            or is_past_end
        ):
            return self._timed(self._frames())
        container.seek(
            int((self._start_time + start - LEAD_SECONDS) / stream.time_base), stream=stream
        )
        frames = self._frames()
        self.position = start
        if (first := next(frames, None)) is None:
            return iter(())
        self.position = min(start, (first.time or self._start_time) - self._start_time)
        return self._timed(itertools.chain([first], frames))

    def _frames(self) -> Iterator[av.AudioFrame]:
        with contextlib.suppress(av.InvalidDataError, av.EOFError):  # A file that was cut off.
            for packet in self._demux(self.stream):
                try:
                    frames = packet.decode()
                except (av.InvalidDataError, av.PatchWelcomeError, av.PermissionError):
                    frames = []
                    self._skipped += float((packet.duration or 0) * (packet.time_base or 0))
                self._skipped += self._junk_seconds(packet)
                yield from frames

    def _junk_seconds(self, packet: "av.Packet[av.AudioStream]") -> float:
        bit_rate = self._container.bit_rate or self.stream.bit_rate
        is_junk = self._format in BARE and packet.size > MAX_FRAME_BYTES
        return (
            8 * packet.size / bit_rate
            if is_junk and bit_rate and not TAG.search(bytes(packet))
            else 0
        )

    def _timed(self, frames: Iterable[av.AudioFrame]) -> Iterator[TimedAudioFrame]:
        """Yields each frame with the silence before it, so that its time stays the video's."""
        max_gap = JUMP_SECONDS if self._format in BROADCAST else math.inf
        expected = self._start_time + self.position
        for frame in frames:
            start = expected if frame.time is None else frame.time
            gap = start - expected if GAP_SECONDS < start - expected <= max_gap else 0
            if self._skipped:
                self.lost.append((self.position, self.position + max(gap, self._skipped)))
                self._skipped = 0
            expected = start + frame.samples / frame.rate
            silence = round(gap * SAMPLE_RATE)
            self.position += silence / SAMPLE_RATE + frame.samples / frame.rate
            yield TimedAudioFrame(frame, silence)
        stream = self.stream
        if self._format in TELLS_LENGTH and stream.duration and stream.time_base:
            end = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
            if end - expected > LENGTH_SLACK_SECONDS:
                self.lost.append((self.position, self.position + end - expected))


def _chosen(tracks: dict[av.AudioStream, SoundTrack], choice: TrackChoice) -> av.AudioStream:
    if not tracks:
        raise InputError("the file has no sound")
    fitting = [stream for stream, track in tracks.items() if choice is None or _fits(track, choice)]
    if not fitting:
        listed = ", ".join(map(str, tracks.values()))
        raise InputError(f"it has no sound track {choice!s:.40}; it has {listed}")
    return decodable(fitting, "sound")[0]


def _fits(track: SoundTrack, choice: int | str) -> bool:
    if isinstance(choice, int):
        return track.number == choice
    import langcodes  # Files have codes of three letters, and some languages have two of those.

    with contextlib.suppress(ValueError):
        return langcodes.get(track.language or "und").language == langcodes.get(choice).language
    return False
