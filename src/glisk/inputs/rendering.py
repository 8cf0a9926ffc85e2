"""Renders a conversation as text through the model's chat template."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from glisk.chat import tools
from glisk.chat.template import ChatTemplate, Message
from glisk.config.checks import require_shallow
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation
from glisk.inputs.messages import Media
from glisk.prompt.tokenizer import Tokenizer

JSON_DEPTH = 64


class ChatRenderer:
    def __init__(
        self,
        source: str | None,
        named_tokens: Mapping[str, str],
        markers: Mapping[str, str],
        tokenizer: Tokenizer,
        settings: Settings,
    ) -> None:
        self._template = ChatTemplate(source, named_tokens, markers) if source else None
        self._tokenizer = tokenizer

    def render(
        self,
        given: Conversation,
        kinds: Sequence[Sequence[str]],
        check_characters: Callable[[int], None],
    ) -> str:
        """`kinds` has, for each file, the kind of each of its pages."""
        if self._template is None:
            raise InputError("this model has no chat template; give one with --chat-template")
        options, pages, characters = given.options, iter(kinds), 0

        def escape(text: str) -> str:
            nonlocal characters
            characters += len(text)
            check_characters(characters)
            return self._tokenizer.escape(text)

        def parts(part: str | Media) -> list[dict[str, str]]:
            if isinstance(part, str):
                return [{"type": "text", "text": escape(part)}]
            return [{"type": kind} for kind in next(pages)]

        messages: list[Message] = []
        for turn in given.turns:
            text = turn.content
            content = (
                escape(text) if isinstance(text, str) else [p for part in text for p in parts(part)]
            )
            messages.append({"role": turn.role, "content": content} | _escaped(turn.extras, escape))
        offered = _escaped(options.tools, escape) or None
        if not self._template.knows_tools:
            messages, offered = tools.spelled_out(messages, offered), None
        return self._template.render(
            messages,
            tools=offered,
            add_generation_prompt=options.add_generation_prompt,
            continue_final_message=options.continue_final_message,
            variables=_escaped(options.chat_template_kwargs, escape),
        )


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    """JSON-like data with every string escaped, keys included."""

    def walk(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {walk(key): walk(entry) for key, entry in value.items()}
        if isinstance(value, list | tuple):
            return [walk(entry) for entry in value]
        return escape(value) if isinstance(value, str) else value

    require_shallow(value, JSON_DEPTH, "a tool, a call or a template variable")
    return walk(value)


def template_source(given: str | None) -> str | None:
    if given is None or "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(
            f"chat_template is neither Jinja text nor a readable file: {given}"
        ) from error
