"""Calls between tags: as JSON (Hermes), as elements (Qwen3.5, GLM), or in Gemma 4's notation."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from glisk.chat.detokenizer import partial_match_start, possible_match_start
from glisk.chat.tools.calls import (
    JSON,
    JSON_ERRORS,
    Functions,
    ToolCall,
    ToolParser,
    parse_partial_json,
)
from glisk.chat.tools.schemas import JSON_TYPES, allowed_types, property_branches

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
GLM_TAGS = ("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
GEMMA_OPEN = "<|tool_call>"
GEMMA_CLOSE = "<tool_call|>"
GEMMA_QUOTE = '<|"|>'
GEMMA_HEADER = re.compile(r"\s*call:([^\s{]+)(?=\{)")
BARE_KEY = re.compile(r"(?<=[{,])\s*([^\s{}\[\],:][^{}\[\],:]*):")
PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}  # As the templates print them.


class CallNotation(NamedTuple):
    """How to find and read the body of a call, which stands between the tags."""

    body: re.Pattern[str]  # Up to the closing tag. One inside a value is only text.
    read: Callable[[str, Functions], object]
    read_partly: Callable[[str, Functions], object]


def _body_pattern(value_start: str, value_end: str, close: str) -> re.Pattern[str]:
    start, end, close = map(re.escape, (value_start, value_end, close))
    return re.compile(rf"(?:{start}.*?{end}|(?!{start}|{close}).)*+(?={close})", re.DOTALL)


def _gemma_as_json(body: str) -> str:
    """Rewrites `call:name{key:<|"|>text<|"|>}`, or a beginning of that, without the last brace."""
    header = GEMMA_HEADER.match(body)
    if header is None:
        return ""
    runs = body[header.end() : partial_match_start(body, GEMMA_QUOTE)].split(GEMMA_QUOTE)
    runs[::2] = [BARE_KEY.sub(lambda key: json.dumps(key[1]) + ":", run) for run in runs[::2]]
    runs[1::2] = [json.dumps(run)[1:-1] for run in runs[1::2]]
    return f'{{"name": {json.dumps(header[1])}, "arguments": ' + '"'.join(runs)


class XmlCallFormat:
    """Qwen's or GLM's way of writing a call, as a name and then elements. Only the function's
    schema tells a string from a number. `header` and `key` are patterns with one group each.
    `layout` may stand around a value.
    """

    def __init__(self, header: str, key: str, value_end: str, footer: str, layout: str) -> None:
        self._header = re.compile(rf"\s*{header}")
        self._key = re.compile(rf"\s*{key}(?:{layout})?")
        self._value_end = value_end
        self._footer = footer
        self._layout = layout

    def read(
        self, body: str, functions: Functions, *, partly: bool = False
    ) -> dict[str, Any] | None:
        """Returns a call's name and arguments, or None if the body has anything else. One that is
        read `partly` gives the values that are whole, and the beginning of a string.
        """
        header = self._header.match(body)
        if header is None or (partly and header.end() == len(body)):
            return None
        root = functions.get(header[1], {})
        arguments: dict[str, object] = {}
        at = header.end()
        while key := self._key.match(body, at):
            allowed = allowed_types(property_branches(root, key[1]))
            text, ended, _ = body[key.end() :].partition(self._value_end)
            if not ended:
                if partly and allowed == {"string"}:
                    text = text[: partial_match_start(text, self._value_end)]
                    arguments[key[1]] = text.removesuffix(self._layout)
                break
            arguments[key[1]] = _typed(text.removesuffix(self._layout), allowed)
            at = key.end() + len(text) + len(ended)
        is_whole = body[at:].strip() == self._footer
        return {"name": header[1], "arguments": arguments} if is_whole or partly else None


QWEN = XmlCallFormat(
    r"<function=([^>\n]+)>", r"<parameter=([^>\n]+)>", "</parameter>", "</function>", "\n"
)
GLM = XmlCallFormat(
    r"([^\s<]+)", r"<arg_key>([^<\n]+)</arg_key>\s*<arg_value>", "</arg_value>", "", ""
)


def _typed(text: str, allowed: set[str]) -> object:
    """Reads the text as JSON, unless the schema allows a string and not that JSON value."""
    try:
        value = JSON.decode(PYTHON_LITERALS.get(text, text))
    except JSON_ERRORS:
        return text
    fits = not isinstance(value, str) and JSON_TYPES[type(value)] & allowed
    return text if "string" in allowed and not fits else value


JSON_NOTATION = CallNotation(
    re.compile(rf'(?:"(?:[^"\\]|\\.)*+"|(?!{CLOSE})[^"])*+(?={CLOSE})', re.DOTALL),
    lambda body, _: JSON.decode(body),
    lambda body, _: parse_partial_json(body),
)
QWEN_NOTATION = CallNotation(
    _body_pattern("<parameter=", "</parameter>", CLOSE), QWEN.read, partial(QWEN.read, partly=True)
)
GLM_NOTATION = CallNotation(
    _body_pattern("<arg_value>", "</arg_value>", CLOSE), GLM.read, partial(GLM.read, partly=True)
)
GEMMA_NOTATION = CallNotation(
    _body_pattern(GEMMA_QUOTE, GEMMA_QUOTE, GEMMA_CLOSE),
    lambda body, _: JSON.decode(_gemma_as_json(body) + "}"),
    lambda body, _: parse_partial_json(_gemma_as_json(body)),
)


class TaggedParser(ToolParser):
    """Finds calls anywhere in the text. A body's first character shows its notation."""

    opening = OPEN
    closing = CLOSE
    control_tokens: tuple[str, ...] = (OPEN, CLOSE, *GLM_TAGS)

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._held = ""
        self._found_any = False

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        shown = ""
        calls = []
        while self.opening in self._held:
            before, _, rest = self._held.partition(self.opening)
            body = self._body(rest, last)
            if body is None:
                break
            after = rest[len(body) :].removeprefix(self.closing)
            if call := self._parse(body):
                shown += before.rstrip()
                calls.append(call)
                self._found_any = True
            else:
                shown += self._held.removesuffix(after)
            self._held = after
        return shown + self._release(last), calls

    def unfinished_call(self) -> object:
        body = self._held.partition(self.opening)[2]
        return self._notation(body).read_partly(body, self.functions) if body else None

    def _notation(self, body: str) -> CallNotation:
        return {"{": JSON_NOTATION, "<": QWEN_NOTATION}.get(body.lstrip()[:1], GLM_NOTATION)

    def _body(self, text: str, last: bool) -> str | None:
        """Returns the body of the call that this text begins, or None while it is unfinished."""
        if self.closing in text and (match := self._notation(text).body.match(text)):
            return match[0]
        if not last:
            return None
        # The last call needs no closing tag, and a broken one ends at the first.
        return text if self._parse(text) else text.partition(self.closing)[0]

    def _parse(self, body: str) -> ToolCall | None:
        try:
            return self.as_call(self._notation(body).read(body, self.functions))
        except JSON_ERRORS:
            return None

    def _release(self, last: bool) -> str:
        """Returns the held text that can be no part of a call. Space beside a call is layout."""
        if last:
            only_layout = self._found_any and not self._held.strip()
            return "" if only_layout else self._held
        shown = self._held[: possible_match_start(self._held, self.opening)].rstrip()
        self._held = self._held[len(shown) :]
        return shown


class GemmaParser(TaggedParser):
    """Finds Gemma 4's calls, which have tags and a notation of their own."""

    opening = GEMMA_OPEN
    closing = GEMMA_CLOSE
    control_tokens = (GEMMA_OPEN, GEMMA_CLOSE, GEMMA_QUOTE)

    def _notation(self, body: str) -> CallNotation:
        return GEMMA_NOTATION
