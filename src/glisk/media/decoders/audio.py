"""Decodes a file's audio track to one channel at 16 kHz."""

import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np

from glisk.media.audio import SAMPLE_RATE, Samples, SoundTrack
from glisk.media.blob import Blob
from glisk.media.decoders.container import format_name, open_container
from glisk.media.decoders.sound_track import SEEKABLE, TimedAudioFrame, TrackChoice, TrackReader
from glisk.media.times import TimeRange

BLOCK_SAMPLES = 10 * SAMPLE_RATE
# Channels cancel if their mix has less than this share of the energy that the loudest gives it.
CANCELLED_SHARE = 0.1


class AudioExtent(NamedTuple):
    end: float  # Of the track, or some time past the range's if that comes first.
    is_seekable: bool  # Otherwise any part is decoded from the track's start.
    tracks: list[SoundTrack]  # The chosen one is first.


def has_track(blob: Blob) -> bool:
    with open_container(blob, "sound or a video") as container:
        return bool(container.streams.audio)


def measure(blob: Blob, during: TimeRange, choice: TrackChoice = None) -> AudioExtent:
    """Returns how far `decode` will get, at a fraction of its cost. Gaps cost nothing."""
    with open_container(blob, "sound or a video") as container:
        reader = TrackReader(container, choice)
        for _ in reader.frames_from(during.start):
            if reader.position >= during.end:
                break
        return AudioExtent(reader.position, format_name(container) in SEEKABLE, reader.tracks)


def decode(
    blob: Blob, during: TimeRange, choice: TrackChoice = None
) -> Iterator[Samples | TimeRange]:
    """Yields a part of a track in blocks, with silence wherever a player has it, and then the
    times within that part that could not be decoded.
    """
    with open_container(blob, "sound or a video") as container:
        reader = TrackReader(container, choice)
        timed = reader.frames_from(during.start)
        origin = round(reader.position * SAMPLE_RATE)
        yield from _cut(mono_blocks(timed), origin, during)
        for start, end in reader.lost:
            start, end = max(start, during.start), min(end, during.end)
            if start < end:
                yield TimeRange(start - during.start, end - during.start)


def mono_blocks(timed: Iterable[TimedAudioFrame], size: int = BLOCK_SAMPLES) -> Iterator[Samples]:
    """Yields one channel at 16 kHz, in blocks of at least `size` samples but for the last."""
    runs = itertools.groupby(timed, _sample_format)
    return (_mixed(block) for _, run in runs for block in _in_blocks(_resampled(run), size))


def converted(values: Samples, rate: int) -> Iterator[Samples]:
    """Yields an array of [samples, channels] as blocks of one channel at 16 kHz."""
    starts = range(0, len(values), BLOCK_SAMPLES)
    frames = (_mono_frame(_mixed(values[at : at + BLOCK_SAMPLES]), rate) for at in starts)
    return map(_mixed, _resampled(TimedAudioFrame(frame, 0) for frame in frames))


def _mono_frame(samples: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.rate = rate
    return frame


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


def _in_blocks(parts: Iterable[Samples], size: int) -> Iterator[Samples]:
    pending = []
    count = 0
    for part in parts:
        pending.append(part)
        count += len(part)
        if count >= size:
            yield np.concatenate(pending)
            pending = []
            count = 0
    if pending:
        yield np.concatenate(pending)


@np.errstate(over="ignore", invalid="ignore")  # Wild samples are dealt with later.
def _mixed(values: Samples) -> Samples:
    """Averages the channels. If they cancel, as with a miswired cable, it takes the loudest."""
    mean: Samples = values.mean(axis=1)
    energies = np.square(values).sum(axis=0)
    if np.square(mean).sum() < CANCELLED_SHARE * energies.max() / len(energies) ** 2:
        return np.ascontiguousarray(values[:, energies.argmax()])
    return mean
