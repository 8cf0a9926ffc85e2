"""What a caller may ask of a transcription, and what a kind of model has to provide for one."""

import zlib
from dataclasses import dataclass
from typing import Protocol

from glisk.config.checks import require_between, require_int
from glisk.config.params import RepetitionDetectionParams
from glisk.errors import InputError
from glisk.prompt.prompt import Adapter
from glisk.runtime.stats import RequestStats
from glisk.tasks.speech.languages import CODES, code_of
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.windows import AudioWindow
from glisk.utils.interrupts import Interrupt

TIMESTAMPS = (None, "segment", "word")
FALLBACK_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
# Where an answer is cut off. People repeat themselves too, but not so often.
LOOP_DETECTION = RepetitionDetectionParams(max_pattern_size=32, min_pattern_size=4, min_count=10)


@dataclass(frozen=True, kw_only=True)
class SpeechOptions:
    """The options of a transcription; see docs/speech.md."""

    language: str | None = None
    prompt: str | None = None
    translate: bool = False
    timestamps: str | None = "segment"
    temperature: float = 0
    seed: int | None = None
    track: int | str | None = None
    may_swap: bool = False  # Whether Whisper does what Parakeet cannot, as when none was named.
    likely_language: str | None = None  # That of the speech just before this recording.
    resume_at: float = 0  # The windows that end before this second are passed over.
    adapter: Adapter | None = None
    stats: RequestStats | None = None  # Is told of each sequence's tokens and times.

    def __post_init__(self) -> None:
        for name in ("language", "prompt"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{name} must be a string")
        is_given = self.language not in (None, "", "auto")
        object.__setattr__(self, "language", code_of(str(self.language)) if is_given else None)
        object.__setattr__(
            self, "likely_language", self.likely_language and code_of(self.likely_language)
        )
        if self.timestamps not in TIMESTAMPS:
            raise InputError(f"timestamps must be segment, word or None, not {self.timestamps!r}")
        object.__setattr__(self, "temperature", self.temperature or 0)
        require_between("temperature", self.temperature, 0, 2)
        object.__setattr__(self, "track", _track(self.track))
        require_int("seed", self.seed or 0, -(2**63), 2**64 - 1)

    @property
    def temperatures(self) -> list[float]:
        """Those at which a window is tried, until an attempt is good."""
        return [self.temperature, *(t for t in FALLBACK_TEMPERATURES if t > self.temperature)]


def _track(choice: object) -> int | str | None:
    """Returns a track's number, or its language's code. An English name will do."""
    if choice is None:
        return None
    text = str(choice).strip().lower()
    return int(text) if text.isdecimal() and len(text) < 6 else CODES.get(text, text)


class Recogniser(Protocol):
    """Transcribes one window with one kind of model. Several threads use it at once."""

    window_samples: int
    max_concurrent_windows: int  # For all recordings together.
    max_pause: int  # The longest within a window, in samples.

    def check(self, options: SpeechOptions) -> None:
        """Raises if the model cannot do this."""

    def recognise(
        self, window: AudioWindow, options: SpeechOptions, interrupt: Interrupt
    ) -> list[Segment]:
        """Returns the window's segments, with their words if the model can time them."""


def compression_ratio(text: str) -> float:
    """Returns how many times zlib shrinks the text, which is high for a loop."""
    data = text.encode()
    return len(data) / len(zlib.compress(data))
