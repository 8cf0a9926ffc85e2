"""The common `PositionRule`s, and the order of frames and audio that share a time axis."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from glisk.errors import InputError
from glisk.prompt.layout import Placed, Placeholder
from glisk.prompt.prompt import AUDIO
from glisk.utils.types import Ints

MAX_POSITION = 1 << 30  # The rest of an int32 is left for the answer.


def sequential(length: int, placed: Placed) -> tuple[Ints, int]:
    """Gives each token its index, on one axis."""
    return np.arange(length, dtype=np.int32)[None], length


def grids(length: int, placed: Placed) -> tuple[Ints, int]:
    """Gives M-RoPE's positions. A grid that starts at position s has (s + time, s + row,
    s + column). What follows starts one past the largest value used. Text has the same value on all
    three axes.
    """
    # The prompt is runs of text and of grids. A run is its own base plus a pattern that many share.
    counting = np.broadcast_to(np.arange(length, dtype=np.int32), (3, length))
    patterns: dict[tuple[int, int], Ints] = {}
    runs = []
    time_bases = []
    space_bases = []
    done = 0  # The tokens that are in `runs`.
    position = 0  # The next free one.
    origin = 0  # Of the latest grid.
    for start, placeholder in [*placed, (length, Placeholder(0, 0, ""))]:
        if text_length := start - done:
            runs.append(counting[:, :text_length])
            time_bases.append(position)
            space_bases.append(position)
            position += text_length
        done = start + placeholder.tokens
        if done == start:
            continue
        shape = (placeholder.height, placeholder.width)
        if shape not in patterns:
            patterns[shape] = np.indices((1, *shape), np.int32).reshape(3, -1)
        if placeholder.time is None:
            origin = position
        runs.append(patterns[shape])
        time_bases.append(origin + int(placeholder.time or 0))
        space_bases.append(origin)
        position = max(position, origin + max(shape), time_bases[-1] + 1)
    positions = np.empty((3, length), np.int32)
    if runs:
        sizes = [run.shape[1] for run in runs]
        np.concatenate(runs, axis=1, out=positions)
        positions[0] += np.repeat(np.array(time_bases, np.int32), sizes)
        positions[1:] += np.repeat(np.array(space_bases, np.int32), sizes)
    return positions, position


def interleave(
    frames: Iterable[tuple[int, Placeholder]], audio: Sequence[Placeholder]
) -> list[Placeholder]:
    """Merges frames with audio. Each frame's placeholder comes with the number of audio tokens that
    go before it. The n-th audio token is at time n.
    """
    waiting: deque[Placeholder] = deque()
    total = 0
    for placeholder in audio:
        waiting.append(replace(placeholder, time=total))
        total += placeholder.tokens
    merged = []
    audio_tokens = 0
    for wanted, placeholder in frames:
        while waiting and audio_tokens < wanted:
            due = waiting.popleft()
            if due.tokens > wanted - audio_tokens:
                due, later = due.split(wanted - audio_tokens)
                waiting.appendleft(later)
            merged.append(due)
            audio_tokens += due.tokens
        merged.append(placeholder)
    return [*merged, *waiting]


@dataclass(frozen=True)
class Timelines:
    """A `PositionRule` like `grids`, in which audio counts on all three axes as text does. What
    follows an image or a video starts one past its last token, even if an earlier one is further.
    """

    # Whether the two markers before a video with audio have one position, as do the two after it.
    shares_markers: bool = False
    unit: int = 1  # Positions per token of text. More than 1 allows times that are not whole.

    def __call__(self, length: int, placed: Placed) -> tuple[Ints, int]:
        positions = np.empty((3, length))
        done = 0
        position = 0.0  # The next free one.
        for start, placeholders in _items(placed):
            positions[:, done:start] = position + np.arange(start - done)
            position += start - done
            is_shared = self.shares_markers and len({part.encoder for part in placeholders}) > 1
            if is_shared:
                position -= 1
                positions[:, start - 1] -= 1
            offsets = np.concatenate([_offsets(part) for part in placeholders], axis=1)
            done = start + offsets.shape[1]
            positions[:, start:done] = position + offsets
            position += offsets[:, -1].max() + 1
            if is_shared and done < length:
                positions[:, done] = position
                done += 1
        positions[:, done:] = position + np.arange(length - done)
        if positions.max(initial=0) * self.unit > MAX_POSITION:
            raise InputError("the clips are too long for this model's positions")
        next_position = round((position + length - done) * self.unit)
        return np.rint(positions * self.unit).astype(np.int32), next_position


def _items(placed: Placed) -> Iterator[tuple[int, list[Placeholder]]]:
    """Yields each run of placeholders that count from one origin, with its first token."""
    firsts = [index for index, (_, part) in enumerate(placed) if part.time is None]
    for first, stop in zip(firsts, [*firsts[1:], len(placed)], strict=False):
        yield placed[first][0], [part for _, part in placed[first:stop]]


def _offsets(placeholder: Placeholder) -> NDArray[np.float64]:
    """Returns each token's time, row and column, from the origin."""
    rows = np.array(placeholder.rows, np.float64)
    time = placeholder.time or 0
    if placeholder.encoder == AUDIO:
        return np.tile(time + rows, (3, 1))
    return np.stack([np.full_like(rows, time), *np.divmod(rows, placeholder.width)])
