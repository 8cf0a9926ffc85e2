"""The prompts with which a family reads a page, transcribes audio, embeds or reranks."""

from collections.abc import Callable, Mapping
from enum import Enum
from typing import NamedTuple


class Markup(Enum):
    DOCTAGS = "doctags"
    MARKDOWN = "markdown"  # Tables may be HTML.
    LINES = "lines"  # Plain text. Tables may be OTSL, as in DocTags.


class OcrPrompt(NamedTuple):
    """How to ask a model for a whole page's text."""

    prompt: str
    markup: Markup
    as_markup: Callable[[str], str] = str  # Extracts the markup, if the model wraps it.
    # For a picture of just one of these, if the model was trained on such.
    table: str | None = None
    formula: str | None = None


class AsrPrompt(NamedTuple):
    """How to ask a chat model for a transcript."""

    instruction: str  # It follows the audio in the user's message.
    language: str  # Says that the speech is in the language {name}. It follows the instruction.
    context: str  # The system message that has the caller's {prompt}.
    # If set, `language` begins the answer instead, and the transcript is what follows this.
    marker: str = ""
    # If it knows only some languages: by Whisper's code, the names on which it was trained.
    languages: Mapping[str, str] | None = None


class FieldPrompts(NamedTuple):
    """The ways in which a field is asked for, around its {name} or a whole {question}.

    These are for any family. Only SmolVLM's own were chosen by measurement.
    """

    value: tuple[tuple[str, str], ...] = (  # Each with the opening of its answer.
        ("What is the {name}? Give a very brief answer.", ""),
        ("What is the {name} in this image?\nGive a very brief answer.", ""),
        ("Copy the {name} exactly as it is printed, and write nothing else.", ""),
    )
    how_many: tuple[str, ...] = (
        "How many {name} are there? Give a very brief answer.",
        "How many {name} are in the image?\nGive a very brief answer.",
        "How many {name} are visible?\nAnswer briefly.",
    )
    any_things: tuple[str, ...] = (
        "Are there any {name} in the image?\nAnswer yes or no.",
        "Does the image show any {name}?\nAnswer yes or no.",
    )
    given: tuple[str, ...] = ("{question} Give a very brief answer.", "{question}\nAnswer briefly.")
    choice: str = "{question}\nChoose one of: {choices}.\nGive a very brief answer."
    presence: tuple[str, ...] = (
        "Is there a {name} in the image?\nAnswer yes or no.",
        "Is the {name} mentioned in the document?\nAnswer yes or no.",
    )
    thing: tuple[str, ...] = (
        "Is there a {name} in the image?\nAnswer yes or no.",
        "Is a {name} visible?\nAnswer yes or no.",
    )
    yes_or_no: tuple[str, ...] = ("{question}\nAnswer yes or no.",)


class RetrievalPrompts(NamedTuple):
    """The prompts on which a family's embedders and rerankers were trained."""

    pair: str | None = None  # A reranker's prompt, around {instruction}, {query} and {document}.
    pair_instruction: str = ""  # The default {instruction}.
    # If set, an input is embedded as a user's message, and this is the default system message.
    instruction: str | None = None
    mm_processor_kwargs: Mapping[str, int] = {}  # The caller's and the engine's override these.
    lower_case: bool = False  # Its tokenizer's class does that, and not its tokenizer.json.
    pads_texts: bool = False  # To the model's whole length, which its result depends on.


DOCTAGS = OcrPrompt(
    "Convert this page to docling.",
    Markup.DOCTAGS,
    table="Convert table to OTSL.",
    formula="Convert formula to LaTeX.",
)
# The defaults are for models that were trained on no particular prompt.
DEFAULT_OCR_PROMPT = OcrPrompt(
    "Convert this page to Markdown. Keep all of its text, and write nothing else.", Markup.MARKDOWN
)
DEFAULT_ASR_PROMPT = AsrPrompt(
    instruction="Transcribe this speech in its own language. Write only what is said.",
    language=" It is in {name}.",
    context="This text shows the names, spelling and style that the speech may have: {prompt}",
)
