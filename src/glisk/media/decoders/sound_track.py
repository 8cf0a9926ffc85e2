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
from glisk.utils.workers.child import is_machine_fault

TrackChoice: TypeAlias = int | str | None  # A number from 1, a language's tag, or the default.
Demux: TypeAlias = "Callable[[av.AudioStream], Iterator[av.Packet[av.AudioStream]]]"

GAP_SECONDS = 0.1  # A shorter gap in the timestamps is rounding or jitter.
SEEKABLE = {"mov", "matroska", "wav", "flac", "mp3"}  # After a seek, these know the time.
LEAD_SECONDS = 1  # For the decoder and the resampler to settle after a seek.
# These have no timestamps, so only bytes show how much is lost.
BARE = {"mp3", "aac", "ac3", "eac3"}
MAX_FRAME_BYTES = 4096
TAG = re.compile(rb"ID3[\2-\4]\0|APETAGEX")  # Between recordings that were joined.
TELLS_LENGTH = {"mov", "flac"}  # Others guess it, or work it out from the file's size.
GAPLESS = {"flac"}  # A jump in its timestamps shows lost frames.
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
        self._good_until = 0  # The offset at which the last good frame ended, if it is known.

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
                except av.FFmpegError as error:
                    if is_machine_fault(error):
                        raise
                    frames = []
                    self._skipped += float((packet.duration or 0) * (packet.time_base or 0))
                if self._format in BARE and packet.pos is not None:
                    self._count_junk(packet, packet.pos, bool(frames))
                yield from frames

    def _count_junk(self, packet: "av.Packet[av.AudioStream]", offset: int, is_sound: bool) -> None:
        """Counts the bytes between two good frames as lost sound, unless they are tags."""
        if is_sound and packet.size <= MAX_FRAME_BYTES:
            bit_rate = self._container.bit_rate or self.stream.bit_rate
            if self._good_until and bit_rate:
                self._skipped = max(self._skipped, 8 * (offset - self._good_until) / bit_rate)
            self._good_until = offset + packet.size
        elif TAG.search(bytes(packet)):
            self._good_until = 0

    def _timed(self, frames: Iterable[av.AudioFrame]) -> Iterator[TimedAudioFrame]:
        """Yields each frame with the silence before it, so that its time stays the video's."""
        max_gap = JUMP_SECONDS if self._format in BROADCAST else math.inf
        expected = self._start_time + self.position
        for frame in frames:
            start = expected if frame.time is None else frame.time
            gap = start - expected if GAP_SECONDS < start - expected <= max_gap else 0
            if self._skipped or (gap and self._format in GAPLESS):
                self.lost.append((self.position, self.position + max(gap, self._skipped)))
                self._skipped = 0
            expected = start + frame.samples / frame.rate
            silence = round(gap * SAMPLE_RATE)
            self.position += silence / SAMPLE_RATE + frame.samples / frame.rate
            yield TimedAudioFrame(frame, silence)
        self._note_shortfall(expected)

    def _note_shortfall(self, end: float) -> None:
        """Notes what the file has by its length or its size, and did not give by the time `end`."""
        stream, container = self.stream, self._container
        if self._format in TELLS_LENGTH and stream.duration and stream.time_base:
            missing = float(((stream.start_time or 0) + stream.duration) * stream.time_base) - end
            if missing > LENGTH_SLACK_SECONDS:
                self.lost.append((self.position, self.position + missing))
        # This demuxer passes over junk unseen. It was probably where a frame was cut short.
        if self._format == "aac" and self.lost and self._good_until and container.bit_rate:
            start, stop = self.lost[-1]
            unseen = max(0, (container.size or 0) - self._good_until)
            self.lost[-1] = start, stop + 8 * unseen / container.bit_rate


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
