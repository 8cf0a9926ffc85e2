"""The timed parts of a transcript."""

from dataclasses import dataclass, field, replace

from glisk.media.audio import SAMPLE_RATE

NOTE_SECONDS = 5  # For which a subtitle tells of a gap.


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float

    def moved(self, seconds: float) -> "Word":
        return Word(self.word, *_moved(self, seconds))


@dataclass(frozen=True, kw_only=True)
class Segment:
    """A phrase or a sentence. Its text begins with any space that parts it from the one before.

    The fields from `seek` to `no_speech_prob` are OpenAI's, and describe its window.
    """

    start: float
    end: float
    text: str
    tokens: list[int]
    words: list[Word] = field(default_factory=list)
    seek: int = 0
    temperature: float = 0
    avg_logprob: float = 0
    compression_ratio: float = 0
    no_speech_prob: float = 0
    language: str | None = None  # That which is spoken.

    @property
    def line(self) -> str:
        return " ".join(self.text.split())

    def moved(self, seconds: float) -> "Segment":
        start, end = _moved(self, seconds)
        return replace(
            self, start=start, end=end, words=[word.moved(seconds) for word in self.words]
        )


@dataclass(frozen=True)
class Gap:
    """A time for which text is missing, and why."""

    start: float
    end: float
    reason: str

    def __str__(self) -> str:
        return f"{clock(self.start)[:-2]} to {clock(self.end)[:-2]}: {self.reason}"

    def moved(self, seconds: float) -> "Gap":
        return Gap(*_moved(self, seconds), self.reason)

    def as_note(self) -> Segment:
        end = min(self.end, self.start + NOTE_SECONDS)
        return Segment(start=self.start, end=end, text=f" [{self}]", tokens=[])


def samples_of(timed: Word | Segment | Gap) -> range:
    return range(round(timed.start * SAMPLE_RATE), round(timed.end * SAMPLE_RATE))


def _moved(timed: Word | Segment | Gap, seconds: float) -> tuple[float, float]:
    return round(timed.start + seconds, 3), round(timed.end + seconds, 3)


def clock(seconds: float, decimal_mark: str = ".") -> str:
    """Returns a time like 01:02:03.450."""
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, whole = divmod(whole, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole:02}{decimal_mark}{milliseconds:03}"
