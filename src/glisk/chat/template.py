"""Renders a conversation with a checkpoint's Jinja chat template."""

import contextlib
import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from glisk.chat.roles import Message, MessageContent, arrangements
from glisk.errors import InputError, ModelError, one_line

Variables: TypeAlias = Mapping[str, object]

# The places where a message may stand, each with a conversation that has one (*) there.
PLACES = {
    "user": ["user*"],
    "system": ["system*", "user"],
    "assistant": ["user", "assistant*", "user"],
    "tool": ["user", "caller", "tool*"],
    "later system": ["user", "assistant", "system*", "user"],
}
PROBE_ID = "012345678"
PROBE_CALL = {"id": PROBE_ID, "type": "function", "function": {"name": "f", "arguments": {}}}
PROBE_FIELDS: dict[str, Message] = {
    "caller": {"role": "assistant", "tool_calls": [PROBE_CALL]},
    "tool": {"tool_call_id": PROBE_ID, "name": "f"},
}
PROBE_TEXT = "GliskProbe"
PROBE_MARK = re.compile(rf"{PROBE_TEXT}\d+\.")
# A template that prints a list as it is would escape these NULs, and so is found out.
PROBE_PARTS = [{"type": "text", "text": "\0b"}, {"type": "text", "text": "\0c"}]
PROBE_PARTS_SHOWN = re.compile("\0b.*\0c", re.DOTALL)
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
RESERVED = {"messages", "tools", "add_generation_prompt"}


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's filter, which escapes HTML. ASCII would spell out the tokenizer's marks."""
    return json.dumps(value, ensure_ascii=False, **options)


class ChatTemplate:
    """Renders conversations, in a form of content that the template understands.

    Templates differ in these forms, and silently drop the others. So each form is probed once, and
    messages are converted to one that works. `markers` is the text that stands for each kind of
    media where the template cannot write it.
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
        self._filler: MessageContent = "x"  # The content of a probe's other messages.
        if PROBE_TEXT not in self._probe("user", PROBE_TEXT):
            self._filler = [{"type": "text", "text": "x"}]
        self._takes_strings = {at for at in PLACES if PROBE_TEXT in self._probe(at, PROBE_TEXT)}
        shown = {place: self._probe(place, PROBE_PARTS) for place in PLACES}
        self._takes_parts = {place for place in PLACES if PROBE_PARTS_SHOWN.search(shown[place])}
        self._media_parts = {place: self._probe_media(place) for place in self._takes_parts}

    def _probe_media(self, place: str) -> dict[str, dict[str, str]]:
        """Returns, by kind of media, a part for which the template writes its marker there."""
        return {
            kind: part
            for kind, text in self._markers.items()
            for part in ({"type": kind, kind: ""}, {"type": f"{kind}_url"}, {"type": kind})
            if text in self._probe(place, [part])
        }

    def _probe(self, place: str, content: MessageContent) -> str:
        """Renders a short conversation with this content at this place. Empty if that fails."""
        messages = []
        for entry in PLACES[place]:
            role = entry.removesuffix("*")
            message = {"role": role, "content": self._filler if role == entry else content}
            messages.append(message | PROBE_FIELDS.get(role, {}))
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
        variables: Variables | None = None,
    ) -> str:
        """Renders the first arrangement of the messages that the template shows whole."""
        if clash := self._reserved & set(variables or ()):
            raise InputError(f"chat_template_kwargs may not set {min(clash)}")
        variables = {
            **(variables or {}),
            "tools": tools,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        if (effort := variables.get("reasoning_effort")) in EFFORTS:
            variables["reasoning_effort"] = self._nearest_effort(str(effort))
        refusals = []
        for arranged in arrangements(messages):
            try:
                self._require_all_shown(arranged, variables)
                return self._render(arranged, variables, continue_final_message)
            except InputError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _nearest_effort(self, effort: str) -> str:
        """Returns the nearest level that the template accepts, and of two the higher."""
        place = EFFORTS.index(effort)
        highest_first = EFFORTS[::-1]  # Of two that are as near, the higher is taken.
        nearest = sorted(highest_first, key=lambda each: abs(EFFORTS.index(each) - place))
        messages = [{"role": "user", "content": self._filler}]
        for level in nearest:
            variables = {"reasoning_effort": level, "enable_thinking": effort != "none"}
            with contextlib.suppress(
                Exception
            ):  # A template is a program, and may fail in any way.
                self._template.render(variables, messages=messages, add_generation_prompt=True)
                return level
        return effort

    def _require_all_shown(self, messages: Sequence[Message], variables: Variables) -> None:
        """Renders the conversation with a mark in each message, and looks for them all."""
        if [message["role"] for message in messages] == ["user"]:
            return
        marked = []
        roles = {}
        for number, message in enumerate(messages):
            mark = f"{PROBE_TEXT}{number}."
            if calls := message.get("tool_calls"):
                function = calls[0]["function"] | {"arguments": {"x": mark}}
                message = message | {"tool_calls": [calls[0] | {"function": function}, *calls[1:]]}
            elif message["content"]:
                message = message | {"content": mark}
            marked.append(message)
            if calls or message["content"]:
                roles[mark] = message["role"]
        shown = set(PROBE_MARK.findall(self._render(marked, variables, continues=False)))
        if missing := [role for mark, role in roles.items() if mark not in shown]:
            raise InputError(f"this model's chat template would leave out {missing[0]} messages")

    def _render(self, messages: Sequence[Message], variables: Variables, continues: bool) -> str:
        fitted = [
            message | {"content": self._fit(message, first=index == 0)}
            for index, message in enumerate(messages)
        ]
        end = secrets.token_hex(16)  # Marks where the text of a continued message stops.
        if continues:
            fitted[-1]["content"] = _append(fitted[-1]["content"], end)
        try:
            text = self._template.render(variables, messages=fitted)
        except Exception as error:
            cause = one_line(error)
            raise InputError(f"the chat template refused the messages: {cause}") from error
        if continues and end not in text:
            raise InputError("continue_final_message: the chat template omits the last message")
        return text.partition(end)[0]

    def _fit(self, message: Message, *, first: bool) -> MessageContent:
        """Returns a message's content in a form that the template shows at its place."""
        content = message["content"]
        place = "later system" if message["role"] == "system" and not first else message["role"]
        takes_strings = place in self._takes_strings
        takes_parts = place in self._takes_parts
        if not takes_strings and not takes_parts:
            raise InputError(f"this model's chat template has no place for {place} messages")
        if isinstance(content, str):
            return content if takes_strings else [{"type": "text", "text": content}]
        shown = self._media_parts.get(place, {})
        content = [
            part
            if part["type"] == "text"
            else shown.get(part["type"], {"type": "text", "text": self._markers[part["type"]]})
            for part in content
        ]
        if takes_parts and content:
            return list(content)
        text = "\n".join(part["text"] for part in content)
        return text if takes_strings else [{"type": "text", "text": text}]


def _append(content: MessageContent, text: str) -> MessageContent:
    if isinstance(content, str):
        return content + text
    if content[-1]["type"] != "text":
        raise InputError("continue_final_message needs a last message that ends in text")
    return [*content[:-1], {"type": "text", "text": content[-1]["text"] + text}]
