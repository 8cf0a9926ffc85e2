"""A page's text layer: its words, with their places and type, and what else is drawn there."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, Flag, auto
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple

from glisk.media.boxes import Box

if TYPE_CHECKING:
    from liteparse.types import LayoutBlock

UNKNOWN = "\ufffd"  # Stands for a glyph of which the PDF does not say what it is.
# The scripts that are written without spaces: Thai to Myanmar, Khmer, Chinese and Japanese.
UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef"


class Style(Flag):
    PLAIN = 0
    BOLD = auto()
    ITALIC = auto()
    STRUCK = auto()
    CODE = auto()
    SUPERSCRIPT = auto()
    SUBSCRIPT = auto()
    LATEX = auto()


class Span(NamedTuple):
    text: str
    style: Style = Style.PLAIN
    link: str = ""


def text_of(spans: Iterable[Span]) -> str:
    return "".join(span.text for span in spans)


def merged(spans: Iterable[Span]) -> list[Span]:
    """Joins the neighbours that are alike."""
    runs = groupby((span for span in spans if span.text), lambda span: (span.style, span.link))
    return [Span(text_of(run), *look) for look, run in runs]


@dataclass(frozen=True)
class Word:
    spans: tuple[Span, ...]
    box: Box
    size: float  # Of its font, in pixels.
    is_math: bool = False  # Whether it has a symbol from a font for formulas.

    @cached_property
    def text(self) -> str:
        return text_of(self.spans)


@dataclass(frozen=True, eq=False)
class Line:
    """Words side by side. In a layer, a gap as wide as that between two cells ends a line."""

    words: tuple[Word, ...]
    number: int  # In the order in which the page is drawn.
    is_sideways: bool = False

    @cached_property
    def box(self) -> Box:
        return Box.around(word.box for word in self.words)

    @cached_property
    def text(self) -> str:
        return " ".join(word.text for word in self.words)

    @cached_property
    def size(self) -> float:
        return usual_size(self.words)

    def share(self, style: Style) -> float:
        """Returns the share of its characters that have the style."""
        spans = [span for word in self.words for span in word.spans]
        return sum(len(span.text) for span in spans if span.style & style) / len(text_of(spans))


def usual_size(words: Iterable[Word]) -> float:
    """Returns the font size that most characters have."""
    counts: Counter[float] = Counter()
    for word in words:
        counts[round(word.size, 1)] += len(word.text)
    return counts.most_common(1)[0][0]


class Picture(NamedTuple):
    box: Box
    has_lettering: bool  # That is not in the layer.


class Flaw(Enum):
    """Why a layer does not give its page's text."""

    ABSENT = "it has no text layer"
    GARBLED = "its text layer is garbled"
    UNSEEN = "its text layer is hidden, as over a scan"


@dataclass
class Layer:
    """One page, after it has been turned so that most of its text is upright."""

    size: tuple[int, int]
    turn: int  # In degrees clockwise.
    scale: float  # Pixels to a point.
    lines: list[Line]  # In the order in which they are drawn.
    pictures: list[Picture]
    flaw: Flaw | None = None
    layout: "list[LayoutBlock]" = field(default_factory=list)  # By liteparse's rules, in points.
