"""Thins timed frames to a steady rate, as they come."""

import math
from collections.abc import Iterable, Iterator
from typing import TypeVar

Item = TypeVar("Item")

ROUNDING_SECONDS = 1e-6


def paced(timed: Iterable[tuple[float, Item]], fps: float) -> Iterator[tuple[float, Item]]:
    """Yields at most one frame for each tick, and the first and the last.

    A tick takes the next frame. If that is over half a tick late, as on a screen that is recorded
    only when it changes, the tick takes the frame that was still being shown.
    """
    tick = -math.inf
    held = None
    for seconds, item in timed:
        position = (seconds + ROUNDING_SECONDS) * fps
        if held and position >= tick + 0.5:
            yield held
            tick += 1
        held = seconds, item
        if position >= tick:
            yield held
            held = None
            tick = math.floor(position) + 1
    if held:
        yield held
