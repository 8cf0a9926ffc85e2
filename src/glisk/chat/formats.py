"""The formats in which models write reasoning and tool calls.

A format goes with a chat template, not with a family: Llama's architecture comes in all of them.
"""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from glisk.chat.tools import grammars
from glisk.chat.tools.calls import ToolParser
from glisk.chat.tools.json_calls import MISTRAL_ID_LENGTH, TOOL_CALLS, Llama3Parser, MistralParser
from glisk.chat.tools.tagged_calls import (
    CLOSE,
    GEMMA_CLOSE,
    GEMMA_OPEN,
    GEMMA_QUOTE,
    OPEN,
    GemmaParser,
    TaggedParser,
)
from glisk.config.parsers import REASONING_PARSERS, TOOL_CALL_PARSERS


class ReasoningTags(NamedTuple):
    """The tokens between which a model writes its reasoning."""

    open: str
    close: str
    label: bytes = b""  # What the model writes first between them.


REASONING_TAGS = {
    "think": ReasoningTags("<think>", "</think>"),
    "mistral": ReasoningTags("[THINK]", "[/THINK]"),
    "gemma4": ReasoningTags("<|channel>", "<channel|>", b"thought\n"),
}


@dataclass(frozen=True)
class ChatFormat:
    """How a model writes tool calls and reasoning, and how they are parsed and constrained."""

    marker: str  # A template that has this text shows tools in this format.
    tool_parser: type[ToolParser]
    call_grammar: grammars.CallGrammar
    # For a template that knows no tools: how a call is described, and how one is written.
    call_example: str
    write_call: Callable[[Mapping[str, Any]], str]
    history_id: Callable[[str], str] = str  # Makes a call's id one that the template accepts.
    # The first pair that the model has tokens for is the one that it uses.
    reasoning_tags: tuple[ReasoningTags, ...] = tuple(REASONING_TAGS.values())


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _mistral_id(call_id: str) -> str:
    if len(call_id) == MISTRAL_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:MISTRAL_ID_LENGTH]


def _gemma_notation(value: object) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_gemma_notation(value[key])}" for key in value) + "}"
    if isinstance(value, list):
        return "[" + ",".join(map(_gemma_notation, value)) + "]"
    return GEMMA_QUOTE + value + GEMMA_QUOTE if isinstance(value, str) else to_json(value)


HERMES = ChatFormat(
    marker=OPEN,
    tool_parser=TaggedParser,
    call_grammar=grammars.hermes,
    call_example=OPEN + '{"name": ..., "arguments": {...}}' + CLOSE,
    write_call=lambda call: f"{OPEN}\n{to_json(call)}\n{CLOSE}",
)
PLAIN_TEXT = replace(HERMES, reasoning_tags=())  # Of the answer to a raw prompt.
FORMATS = {  # In the order in which their markers are looked for.
    "qwen_xml": replace(HERMES, marker="<function=", call_grammar=grammars.qwen),
    "glm": replace(HERMES, marker="<arg_key>", call_grammar=grammars.glm),
    "gemma4": ChatFormat(
        marker=GEMMA_OPEN,
        tool_parser=GemmaParser,
        call_grammar=grammars.gemma,
        call_example=f"{GEMMA_OPEN}call:NAME{{KEY:{GEMMA_QUOTE}TEXT{GEMMA_QUOTE}}}{GEMMA_CLOSE}",
        write_call=lambda call: (
            f"{GEMMA_OPEN}call:{call['name']}{_gemma_notation(call['arguments'])}{GEMMA_CLOSE}"
        ),
    ),
    "hermes": HERMES,
    "mistral": ChatFormat(
        marker=TOOL_CALLS,
        tool_parser=MistralParser,
        call_grammar=grammars.mistral,
        call_example=TOOL_CALLS + '[{"name": ..., "arguments": {...}}]',
        write_call=lambda call: TOOL_CALLS + to_json([call]),
        history_id=_mistral_id,
    ),
    "llama3": ChatFormat(
        marker="<|start_header_id|>ipython",
        tool_parser=Llama3Parser,
        call_grammar=grammars.llama3,
        call_example='only {"name": ..., "parameters": {...}}',
        write_call=lambda call: to_json({"name": call["name"], "parameters": call["arguments"]}),
    ),
}


def template_format(template: str) -> ChatFormat | None:
    """Returns the format in which a template shows tools, if it does so in a known one."""
    if "tools" not in template:
        return None
    return next((known for known in FORMATS.values() if known.marker in template), None)


def choose_format(
    template: str, tool_call_parser: str | None, reasoning_parser: str | None
) -> ChatFormat:
    """Returns the format that the two settings name, or the template's own, or else Hermes."""
    own = template_format(template)
    chosen = FORMATS[TOOL_CALL_PARSERS[tool_call_parser]] if tool_call_parser else own or HERMES
    # That parser reads three notations, so the one that the template shows counts.
    if chosen.tool_parser is TaggedParser:
        chosen = own if own and own.tool_parser is TaggedParser else HERMES
    if reasoning_parser:
        tags = REASONING_TAGS[REASONING_PARSERS[reasoning_parser]]
        chosen = replace(chosen, reasoning_tags=(tags,))
    return chosen
