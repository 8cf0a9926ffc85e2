"""Reads what is to be embedded or scored."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.messages import MessageParser, Turn

PromptInput: TypeAlias = Conversation | RawPrompt

# The roles of turns that no chat template sees.
CONTENT = "content"
QUERY = "query"
DOCUMENT = "document"


def read_content(
    value: object, where: str, parser: MessageParser, options: PromptOptions
) -> Conversation:
    """Reads a text, a message's part, a list of parts, or vLLM's {"content": parts}."""
    parts = value["content"] if isinstance(value, Mapping) and "content" in value else value
    if not isinstance(parts, list):
        return Conversation([Turn(CONTENT, [parser.part(parts, where)])], options)
    content = [parser.part(part, f"{where}[{index}]") for index, part in enumerate(parts)]
    return Conversation([Turn(CONTENT, content)], options)


def read_contents(
    values: object, where: str, parser: MessageParser, options: PromptOptions
) -> list[Conversation]:
    """Reads one, or a list of them."""
    if not isinstance(values, list | tuple):
        return [read_content(values, where, parser, options)]
    return [read_content(v, f"{where}[{i}]", parser, options) for i, v in enumerate(values)]


def paired(query: Conversation, document: Conversation) -> Conversation:
    turns = [Turn(QUERY, query.turns[0].content), Turn(DOCUMENT, document.turns[0].content)]
    return Conversation(turns, query.options)


def query_for_each(queries: Sequence[object], documents: Sequence[object]) -> list[int]:
    """Returns the number of each document's query."""
    if len(queries) not in (1, len(documents)):
        raise InputError(
            f"there are {len(queries)} queries for {len(documents)} documents; give 1, or 1 each"
        )
    return [0] * len(documents) if len(queries) == 1 else list(range(len(queries)))
