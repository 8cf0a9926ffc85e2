"""How a family is prompted to read a page, to transcribe audio, and to embed or rerank."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import NamedTuple


class AsrPrompt(NamedTuple):
    instruction: str  # It follows the sound in the user's message.
    language: str  # Says that the speech is in the language {name}. It follows the instruction.
    context: str  # The system message that has the caller's {prompt}.
    # If set, `language` begins the answer instead, and the transcript is what follows this.
    marker: str = ""
    # If it knows only some languages: by Whisper's code, the names on which it was trained.
    languages: Mapping[str, str] | None = None


# For a model that was trained on no particular prompt.
DEFAULT_ASR_PROMPT = AsrPrompt(
    instruction="Transcribe this speech in its own language. Write only what is said.",
    language=" It is in {name}.",
    context="This text shows the names, spelling and style that the speech may have: {prompt}",
)


class RetrievalPrompts(NamedTuple):
    pair: str | None = None  # A reranker's prompt, around {instruction}, {query} and {document}.
    pair_instruction: str = ""
    # If set, all that is embedded is a user's message, and by default this is the system's.
    instruction: str | None = None
    mm_processor_kwargs: Mapping[str, int] = {}  # Under any that the caller or the engine has.


class Markup(Enum):
    DOCTAGS = "doctags"
    MARKDOWN = "markdown"  # Tables may be HTML.
    LINES = "lines"  # Plain text. Tables may be OTSL, as in DocTags.


class OcrPrompt(NamedTuple):
    prompt: str
    markup: Markup
    as_markup: Callable[[str], str] = str  # For a model that wraps its markup in something else.


DOCTAGS = OcrPrompt("Convert this page to docling.", Markup.DOCTAGS)
# For a model that was trained on no particular prompt.
DEFAULT_OCR_PROMPT = OcrPrompt(
    "Convert this page to Markdown. Keep all of its text, and write nothing else.", Markup.MARKDOWN
)
