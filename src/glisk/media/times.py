"""Times in a video or a recording, as people write them."""

import math
import re
from dataclasses import dataclass

from glisk.errors import InputError

CLOCK = re.compile(r"(\d{1,9}:([0-5]?\d:)?[0-5]?\d|\d{1,9})(\.\d*)?|\.\d+", re.ASCII)
MAX_SECONDS = 1e9


def parse_time(value: object, name: str) -> float:
    """Reads seconds, or text like 90, 1:30 or 0:01:30.5."""
    seconds = value
    if isinstance(value, str) and CLOCK.fullmatch(value):
        places = enumerate(reversed(value.split(":")))
        seconds = sum(float(part) * 60**place for place, part in places)
    is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
    if not (is_number and 0 <= seconds <= MAX_SECONDS):  # type: ignore[operator]
        raise InputError(f"{name} must be a time in seconds, mm:ss or h:mm:ss, not {value!r:.40}")
    return float(seconds)  # type: ignore[arg-type]


@dataclass(frozen=True)
class TimeRange:
    """The seconds [start, end) of a video or a recording."""

    start: float = 0
    end: float = math.inf

    def __post_init__(self) -> None:
        if self.end <= self.start:
            raise InputError(
                f"the end, {self.end:g} s, must come after the start, {self.start:g} s"
            )

    def clipped(self, duration: float) -> "TimeRange":
        """Returns what there is of it in a file of this length."""
        if self.start >= duration:
            raise InputError(f"the start is {self.start:g} s, but it ends at {duration:g} s")
        return TimeRange(self.start, min(self.end, duration))


ALL_TIME = TimeRange()


def parse_range(start: object, end: object) -> TimeRange:
    """Reads two times, of which either may be None."""
    return TimeRange(
        0 if start is None else parse_time(start, "the start"),
        math.inf if end is None else parse_time(end, "the end"),
    )


def minutes(seconds: float) -> str:
    """Returns a time like 12:05."""
    whole, rest = divmod(round(seconds), 60)
    return f"{whole}:{rest:02}"
