"""How a model that hears in a conversation is asked to write down what is said."""

from collections.abc import Mapping
from typing import NamedTuple


class Dictation(NamedTuple):
    instruction: str  # It follows the sound in the user's message.
    language: str  # Says that the speech is in the language {name}. It follows the instruction.
    context: str  # The system message that has the caller's {prompt}.
    # If set, `language` begins the answer instead, and the transcript is what follows this.
    marker: str = ""
    # If it knows only some languages: by Whisper's code, the names on which it was trained.
    languages: Mapping[str, str] | None = None


# For a model that was trained on no particular prompt.
GENERAL_DICTATION = Dictation(
    instruction="Transcribe this speech in its own language. Write only what is said.",
    language=" It is in {name}.",
    context="This text shows the names, spelling and style that the speech may have: {prompt}",
)
