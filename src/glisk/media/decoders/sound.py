"""Decodes a file's sound track to one channel at the models' rate."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from glisk.errors import InputError
from glisk.media.blob import Blob
from glisk.media.decoders.container import BROADCAST, JUMP_SECONDS, format_name, open_container
from glisk.media.sound import RATE, Samples

BLOCK_SAMPLES = 10 * RATE
GAP_SECONDS = 0.1  # A shorter gap in the timestamps is rounding or jitter.
CANCELLED = 0.1  # Of the energy that a mix would have if one channel alone had sound.


class Timed(NamedTuple):
    frame: av.AudioFrame
    silence: int  # Samples that are missing before it.


def has_track(blob: Blob) -> bool:
    with open_container(blob, "sound or a video") as container:
        return bool(container.streams.audio)


def decode(blob: Blob) -> Iterator[Samples]:
    """Yields the default track in blocks. Where a player would be silent, so are they."""
    with open_container(blob, "sound or a video") as container:
        timed = _with_gaps(container, _frames(container, _default_track(container)))
        for _, run in itertools.groupby(timed, lambda item: _form(item.frame)):
            yield from map(_mixed, _in_blocks(_resampled(run)))


def converted(values: Samples, rate: int) -> Iterator[Samples]:
    """Yields [samples, channels] in blocks."""
    starts = range(0, len(values), BLOCK_SAMPLES)
    frames = (_mono_frame(_mixed(values[at : at + BLOCK_SAMPLES]), rate) for at in starts)
    return map(_mixed, _resampled(Timed(frame, 0) for frame in frames))


def _mono_frame(samples: Samples, rate: int) -> av.AudioFrame:
    frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
    frame.rate = rate
    return frame


def _default_track(container: InputContainer) -> av.AudioStream:
    if not container.streams.audio:
        raise InputError("the file has no sound")
    streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
    if not streams:
        raise InputError("the sound's codec is not one that FFmpeg can decode")
    return min(streams, key=lambda stream: not stream.disposition & av.stream.Disposition.default)


def _frames(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    """Passes over what cannot be decoded, such as the tags between joined MP3 files."""
    with contextlib.suppress(av.InvalidDataError, av.EOFError):  # A file that was cut off.
        for packet in container.demux(stream):
            with contextlib.suppress(av.InvalidDataError):
                yield from packet.decode()


def _with_gaps(container: InputContainer, frames: Iterable[av.AudioFrame]) -> Iterator[Timed]:
    """Measures a late start and any pause in the recording, so that times stay the video's."""
    longest = JUMP_SECONDS if format_name(container) in BROADCAST else float("inf")
    expected = (container.start_time or 0) / av.time_base
    for frame in frames:
        start = expected if frame.time is None else frame.time
        gap = start - expected
        expected = start + frame.samples / frame.rate
        yield Timed(frame, round(gap * RATE) if GAP_SECONDS < gap <= longest else 0)


def _form(frame: av.AudioFrame) -> tuple[object, ...]:
    return frame.rate, frame.format.name, frame.layout.name


def _resampled(run: Iterable[Timed]) -> Iterator[Samples]:
    """Yields [samples, channels] from frames of one form."""
    resampler = av.AudioResampler(format="flt", rate=RATE)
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
    if np.square(mean).sum() < CANCELLED * energies.max() / len(energies) ** 2:
        return np.ascontiguousarray(values[:, energies.argmax()])
    return mean
