"""Renders a conversation as text through the model's chat template."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from glisk.chat.formats import choose_format, template_format
from glisk.chat.reasoning import supported_tags
from glisk.chat.roles import Message, MessageContent
from glisk.chat.template import ChatTemplate
from glisk.chat.tools.tool_prompt import tools_as_text
from glisk.config.checks import require_max_depth
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation
from glisk.inputs.messages import Turn
from glisk.inputs.reasoning import inline_reasoning_of, split_reasoning
from glisk.models.processor import Processor
from glisk.prompt.tokenizer import Tokenizer
from glisk.utils import json_text


class ChatRenderer:
    def __init__(
        self,
        source: str | None,
        named_tokens: Mapping[str, str],
        processor: Processor,
        tokenizer: Tokenizer,
        settings: Settings,
    ) -> None:
        self._default_variables = dict(settings.default_chat_template_kwargs or {})
        markers = processor.markers
        self._template = ChatTemplate(source, named_tokens, markers) if source else None
        self._typed_marker = markers["image"] if processor.takes_typed_markers else None
        self._tokenizer = tokenizer
        source = source or ""
        self.format = choose_format(source, settings.tool_call_parser, settings.reasoning_parser)
        self.reasoning_tags = supported_tags(tokenizer, self.format.reasoning_tags)
        own = template_format(source)
        self._template_shows_tools = own is not None and own.tool_parser is self.format.tool_parser

    @property
    def template(self) -> ChatTemplate:
        if self._template is None:
            raise InputError("this model has no chat template; give one with --chat-template")
        return self._template

    def render(
        self,
        given: Conversation,
        kinds: Sequence[Sequence[str]],
        check_characters: Callable[[int], None],
    ) -> str:
        """Returns the prompt's text. `kinds` has, for each file, the kind of each of its pages.
        `check_characters` is called with the length of the text so far, and may raise.
        """
        template = self.template
        options = given.options
        turns = list(given.turns)
        begun = None
        if self.reasoning_tags and options.continue_final_message and len(turns) > 1:
            begun = inline_reasoning_of(turns[-1], self.reasoning_tags)
        if begun:
            turns.pop()
        if self.reasoning_tags:
            turns = [split_reasoning(turn, self.reasoning_tags) for turn in turns]
        characters = 0

        def escape(text: str) -> str:
            nonlocal characters
            characters += len(text)
            check_characters(characters)
            return self._tokenizer.escape(text)

        files = iter(kinds)
        messages: list[Message] = []
        for turn in turns:
            content = _content(turn, files, escape, self._typed_marker)
            message = {"role": turn.role, "content": content}
            messages.append(message | _escaped(self._with_history_ids(turn.extras), escape))
        tools = _escaped(options.tools, escape) or None
        if not self._template_shows_tools:
            messages = tools_as_text(messages, tools, self.format)
            tools = None
        variables = self._default_variables | dict(options.chat_template_kwargs or {})
        text = template.render(
            messages,
            tools=tools,
            add_generation_prompt=options.add_generation_prompt or begun is not None,
            continue_final_message=options.continue_final_message and begun is None,
            variables=_escaped(variables, escape),
        )
        return begun.after(text, escape) if begun else text

    def _with_history_ids(self, extras: Mapping[str, Any]) -> dict[str, Any]:
        """Returns a message's fields, with the ids of calls in a form that the template accepts."""
        history_id = self.format.history_id
        fields = dict(extras)
        if "tool_call_id" in fields:
            fields["tool_call_id"] = history_id(fields["tool_call_id"])
        if "tool_calls" in fields:
            calls = fields["tool_calls"]
            fields["tool_calls"] = [call | {"id": history_id(call["id"])} for call in calls]
        return fields


def _content(
    turn: Turn,
    files: Iterator[Sequence[str]],
    escape: Callable[[str], str],
    typed_marker: str | None,
) -> MessageContent:
    """Returns a turn's content for the template, with a part for each page of each file. If its
    text has `typed_marker` once for each image, it becomes one string, as in vLLM.
    """
    if isinstance(turn.content, str):
        return escape(turn.content)
    parts = []
    for part in turn.content:
        if isinstance(part, str):
            parts.append({"type": "text", "text": part})
        else:
            parts += [{"type": kind} for kind in next(files)]
    if typed_marker and (images := parts.count({"type": "image"})):
        between = "\n".join(part["text"] for part in parts if "text" in part).split(typed_marker)
        if len(between) == images + 1:
            return typed_marker.join(map(escape, between))
    return [part | {"text": escape(part["text"])} if "text" in part else part for part in parts]


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    """Returns JSON-like data with every string escaped, keys included."""

    def walk(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {walk(key): walk(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [walk(entry) for entry in value]
        return escape(value) if isinstance(value, str) else value

    require_max_depth(value, json_text.MAX_DEPTH, "a tool, a call or a template variable")
    return walk(value)
