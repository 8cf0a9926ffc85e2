"""How a model is asked to transcribe a page, and in what form it answers."""

from collections.abc import Callable
from enum import Enum
from typing import NamedTuple


class Markup(Enum):
    DOCTAGS = "doctags"
    MARKDOWN = "markdown"  # Tables may be HTML.
    LINES = "lines"  # Plain text. Tables may be OTSL, as in DocTags.


class Transcription(NamedTuple):
    prompt: str
    markup: Markup
    as_markup: Callable[[str], str] = str  # For a model that wraps its markup in something else.


DOCTAGS = Transcription("Convert this page to docling.", Markup.DOCTAGS)
# For a model that was trained on no particular prompt.
GENERAL = Transcription(
    "Convert this page to Markdown. Keep all of its text, and write nothing else.", Markup.MARKDOWN
)
