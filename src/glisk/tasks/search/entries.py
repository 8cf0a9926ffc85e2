"""What can be found in a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

VECTOR_TYPE = np.dtype("<f2")


class Space(IntEnum):
    """Which of the two models a vector is from."""

    PICTURES = 0
    TEXTS = 1


class Extra(IntFlag):
    """The slow ways of reading a file, which have to be asked for."""

    NONE = 0
    SPEECH = 1
    OCR = 2


class Place(NamedTuple):
    """Where in its file an entry is. A photo is the whole of it."""

    page: int | None = None  # From 1, as is `line`.
    start: float | None = None
    end: float | None = None
    line: int | None = None


class Entry(NamedTuple):
    place: Place
    vector: NDArray[np.float16]  # Of length 1.
    text: str | None = None  # A picture has none.


@dataclass
class FileContent:
    entries: list[Entry] = field(default_factory=list)
    unread: Extra = Extra.NONE  # Those that would add to it.
    problems: Sequence[str] = ()  # Why the file, or a part of it, could not be read.
    is_retried: bool = False  # Whether that may go better next time.
