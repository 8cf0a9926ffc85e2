"""Decodes a file's audio track to one channel at 16 kHz."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from glisk.errors import InputError
from glisk.media.audio import SAMPLE_RATE, Samples
from glisk.media.blob import Blob
from glisk.media.decoders.container import (
    BROADCAST,
    JUMP_SECONDS,
    decodable,
    format_name,
    open_container,
)
from glisk.media.times import TimeRange

BLOCK_SAMPLES = 10 * SAMPLE_RATE
GAP_SECONDS = 0.1  # A shorter gap in the timestamps is rounding or jitter.
# Channels cancel if their mix has less than this share of the energy that the loudest gives it.
CANCELLED_SHARE = 0.1
SEEKABLE = {"mov", "matroska", "wav", "flac", "mp3"}  # After a seek, these know the time.
LEAD_SECONDS = 1  # For the decoder and the resampler to settle after a seek.


class TimedAudioFrame(NamedTuple):
    frame: av.AudioFrame
    silence: int  # Samples that are missing before it.


class AudioExtent(NamedTuple):
    end: float  # Of the track, or some time past the range's if that comes first.
    is_seekable: bool  # Otherwise any part is decoded from the track's start.


def has_track(blob: Blob) -> bool:
    with open_container(blob, "sound or a video") as container:
        return bool(container.streams.audio)


def measure(blob: Blob, during: TimeRange) -> AudioExtent:
    """Returns how far `decode` will get, at a fraction of its cost. Gaps cost nothing."""
    with open_container(blob, "sound or a video") as container:
        end, frames = _frames_near(container, during.start)
        for frame, silence in _with_gaps(container, frames, end):
            end += silence / SAMPLE_RATE + frame.samples / frame.rate
            if end >= during.end:
                break
        return AudioExtent(end, format_name(container) in SEEKABLE)


def decode(blob: Blob, during: TimeRange) -> Iterator[Samples]:
    """Yields a part of the default track in blocks, with silence wherever a player has it."""
    with open_container(blob, "sound or a video") as container:
        origin, frames = _frames_near(container, during.start)
        timed = _with_gaps(container, frames, origin)
        runs = itertools.groupby(timed, _sample_format)
        blocks = (_mixed(block) for _, run in runs for block in _in_blocks(_resampled(run)))
        yield from _cut(blocks, round(origin * SAMPLE_RATE), during)


def converted(values: Samples, rate: int) -> Iterator[Samples]:
    """Yields an array of [samples, channels] as blocks of one channel at 16 kHz."""
    starts = range(0, len(values), BLOCK_SAMPLES)
    frames = (_mono_frame(_mixed(values[at : at + BLOCK_SAMPLES]), rate) for at in starts)
    return map(_mixed, _resampled(TimedAudioFrame(frame, 0) for frame in frames))


def _mono_frame(samples: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.rate = rate
    return frame


def _default_track(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise InputError("the file has no sound")
    return decodable(container.streams.audio, "sound")[0]


def _frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    """Yields the frames, skipping what cannot be decoded, such as tags between joined MP3s."""
    with contextlib.suppress(av.InvalidDataError, av.EOFError):  # A file that was cut off.
        for packet in container.demux(stream):
            with contextlib.suppress(av.InvalidDataError):
                yield from packet.decode()


def _frames_near(container: InputContainer, start: float) -> tuple[float, Iterator[av.AudioFrame]]:
    """Returns a time that is no later than `start`, and the frames from then on."""
    stream = _default_track(container)
    if start <= LEAD_SECONDS or format_name(container) not in SEEKABLE or not stream.time_base:
        return 0, _frames(container, stream)
    if container.duration and start >= container.duration / av.time_base:  # A seek would fail.
        return 0, _frames(container, stream)
    start_time = _start_time(container)
    container.seek(int((start_time + start - LEAD_SECONDS) / stream.time_base), stream=stream)
    frames = _frames(container, stream)
    if (first := next(frames, None)) is None:
        return start, frames
    return min(start, (first.time or start_time) - start_time), itertools.chain([first], frames)


def _start_time(container: InputContainer) -> float:
    return (container.start_time or 0) / av.time_base


def _cut(blocks: Iterable[Samples], position: int, during: TimeRange) -> Iterator[Samples]:
    """Yields the samples in the range. The blocks begin at the sample `position`."""
    start = round(during.start * SAMPLE_RATE)
    stop = during.end if math.isinf(during.end) else round(during.end * SAMPLE_RATE)
    for block in blocks:
        wanted = block[max(0, start - position) : int(min(len(block), stop - position))]
        if len(wanted):
            yield wanted
        position += len(block)
        if position >= stop:
            return


def _with_gaps(
    container: InputContainer, frames: Iterable[av.AudioFrame], origin: float
) -> Iterator[TimedAudioFrame]:
    """Yields each frame with the silence before it, so that its time stays the video's."""
    max_gap = JUMP_SECONDS if format_name(container) in BROADCAST else float("inf")
    expected = _start_time(container) + origin
    for frame in frames:
        start = expected if frame.time is None else frame.time
        gap = start - expected
        expected = start + frame.samples / frame.rate
        silence = round(gap * SAMPLE_RATE) if GAP_SECONDS < gap <= max_gap else 0
        yield TimedAudioFrame(frame, silence)


def _sample_format(timed: TimedAudioFrame) -> tuple[object, ...]:
    return timed.frame.rate, timed.frame.format.name, timed.frame.layout.name


def _resampled(run: Iterable[TimedAudioFrame]) -> Iterator[Samples]:
    """Yields [samples, channels] from frames of one sample format."""
    resampler = av.AudioResampler(format="flt", rate=SAMPLE_RATE)
    for frame, silence in run:
        for done in range(0, silence, BLOCK_SAMPLES):
            count = min(BLOCK_SAMPLES, silence - done)
            yield np.zeros((count, frame.layout.nb_channels), np.float32)
        frame.pts = None
        yield from map(_values, resampler.resample(frame))
    yield from map(_values, resampler.resample(None))


def _values(frame: av.AudioFrame) -> Samples:
    return np.asarray(frame.to_ndarray(), np.float32).reshape(frame.samples, -1)


def _in_blocks(parts: Iterable[Samples]) -> Iterator[Samples]:
    pending = []
    count = 0
    for part in parts:
        pending.append(part)
        count += len(part)
        if count >= BLOCK_SAMPLES:
            yield np.concatenate(pending)
            pending = []
            count = 0
    if pending:
        yield np.concatenate(pending)


def _mixed(values: Samples) -> Samples:
    """Averages the channels. If they cancel, as with a miswired cable, it takes the loudest."""
    mean: Samples = values.mean(axis=1)
    energies = np.square(values).sum(axis=0)
    if np.square(mean).sum() < CANCELLED_SHARE * energies.max() / len(energies) ** 2:
        return np.ascontiguousarray(values[:, energies.argmax()])
    return mean
