"""Renders a conversation with a checkpoint's Jinja chat template."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glisk.errors import InputError, ModelError, one_line

# "content" is a string or a list of {"type": "text", "text": ...}, {"type": "image"} and
# {"type": "video"}. Typed text is already escaped.
Message: TypeAlias = dict[str, Any]
# Places for a message, each with a conversation that has one (*) there.
PLACES = {
    "user": ["user*"],
    "system": ["system*", "user"],
    "assistant": ["user", "assistant*", "user"],
    "tool": ["user", "assistant", "tool*"],
    "later system": ["user", "assistant", "system*", "user"],
}
RESERVED = {"messages", "tools", "add_generation_prompt"}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML. ASCII output would spell out the tokenizer's marks."""
    return json.dumps(value, ensure_ascii=False, **options)


class ChatTemplate:
    """Templates differ in the forms of content that they understand, and silently drop the others.
    So each form is tried once, and messages are converted to one that works. `markers` is the text
    that stands for each kind of media where the template cannot write it.
    """

    def __init__(self, source: str, tokens: Mapping[str, str], markers: Mapping[str, str]) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= dict(tokens) | {
            "raise_exception": _refuse,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        }
        # `generation` blocks mark the assistant's tokens for training, and print their body.
        source = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", r"\1\2with\3", source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateError as error:
            raise ModelError(f"the chat template is not valid: {one_line(error)}") from error
        self._markers = markers
        self._reserved = RESERVED | set(tokens)
        self._filler: object = "\0a"
        if "\0a" not in self._try("user", "\0a"):
            self._filler = [{"type": "text", "text": "\0a"}]
        parts = [{"type": "text", "text": "\0b"}, {"type": "text", "text": "\0c"}]
        self._takes_strings = {place for place in PLACES if "\0b" in self._try(place, "\0b")}
        self._takes_parts = {
            place for place in PLACES if re.search("\0b.*\0c", self._try(place, parts), re.DOTALL)
        }
        self._media = {k for k, text in markers.items() if text in self._try("user", [{"type": k}])}
        self.knows_tools = "<tool_call>" in source and "tools" in source

    def _try(self, place: str, content: object) -> str:
        messages = [
            {"role": role.strip("*"), "content": content if "*" in role else self._filler}
            for role in PLACES[place]
        ]
        try:
            return self._template.render(messages=messages, add_generation_prompt=True)
        except Exception:  # A template is a program, and may fail in any way.
            return ""

    def render(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[object] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, object] | None = None,
    ) -> str:
        if clash := self._reserved & set(variables or ()):
            raise InputError(f"chat_template_kwargs may not set {min(clash)}")
        fitted = [m | {"content": self._fit(m, first=i == 0)} for i, m in enumerate(messages)]
        end = secrets.token_hex(16)
        if continue_final_message:
            fitted[-1]["content"] = _append(fitted[-1]["content"], end)
        try:
            text = self._template.render(
                variables or {},
                messages=fitted,
                tools=tools,
                add_generation_prompt=add_generation_prompt and not continue_final_message,
            )
        except Exception as error:
            raise InputError(
                f"the chat template refused the messages: {one_line(error)}"
            ) from error
        if continue_final_message and end not in text:
            raise InputError("continue_final_message: the chat template omits the last message")
        return text.partition(end)[0]

    def _fit(self, message: Message, *, first: bool) -> str | list[dict[str, str]]:
        content, role = message["content"], message["role"]
        role = "later system" if role == "system" and not first else role
        strings, parts = role in self._takes_strings, role in self._takes_parts
        if not strings and not parts:
            raise InputError(f"this model's chat template has no place for a {role} message")
        if isinstance(content, str):
            return content if strings else [{"type": "text", "text": content}]
        shown = self._media if parts and role == "user" else set()
        content = [
            part
            if part["type"] == "text" or part["type"] in shown
            else {"type": "text", "text": self._markers[part["type"]]}
            for part in content
        ]
        if parts and content:
            return list(content)
        text = "\n".join(part["text"] for part in content)
        return text if strings else [{"type": "text", "text": text}]


def _append(content: str | list[dict[str, str]], text: str) -> str | list[dict[str, str]]:
    if isinstance(content, str):
        return content + text
    if content[-1]["type"] != "text":
        raise InputError("continue_final_message needs a last message that ends in text")
    return [*content[:-1], {"type": "text", "text": content[-1]["text"] + text}]
