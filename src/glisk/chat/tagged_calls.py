"""Calls between <tool_call> tags: as JSON (Hermes), or as XML elements (Qwen3-Coder, Qwen3.5)."""

import re

from glisk.chat.text import unfinished
from glisk.chat.tool_calls import JSON, JSON_ERRORS, Functions, ToolCall, ToolParser
from glisk.chat.xml_arguments import read_function

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
# A call's body up to its closing tag. One inside a string or a parameter is only text.
JSON_BODY = re.compile(rf'(?:"(?:[^"\\]|\\.)*+"|(?!{CLOSE})[^"])*+(?={CLOSE})', re.DOTALL)
XML_BODY = re.compile(
    rf"(?:<parameter=.*?</parameter>|(?!<parameter=|{CLOSE}).)*+(?={CLOSE})", re.DOTALL
)


class TaggedParser(ToolParser):
    """Finds calls anywhere in the text. It reads both kinds of body, which cannot be confused."""

    control_tokens = (OPEN, CLOSE)

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._held = ""
        self._found_any = False

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        self._held += text
        shown = ""
        calls = []
        while OPEN in self._held:
            before, _, rest = self._held.partition(OPEN)
            body = self._body(rest, last)
            if body is None:
                break
            after = rest[len(body) :].removeprefix(CLOSE)
            if call := self._parse(body):
                shown += before.rstrip()
                calls.append(call)
                self._found_any = True
            else:
                shown += self._held.removesuffix(after)
            self._held = after
        return shown + self._release(last), calls

    def _body(self, text: str, last: bool) -> str | None:
        """Returns the body of the call that this text begins, or None while it is unfinished."""
        pattern = XML_BODY if text.lstrip().startswith("<") else JSON_BODY
        if CLOSE in text and (match := pattern.match(text)):
            return match[0]
        if not last:
            return None
        # The last call needs no closing tag, and a broken one ends at the first.
        return text if self._parse(text) else text.partition(CLOSE)[0]

    def _parse(self, body: str) -> ToolCall | None:
        try:
            if body.lstrip().startswith("<"):
                return self.as_call(read_function(body, self.functions))
            return self.as_call(JSON.decode(body))
        except JSON_ERRORS:
            return None

    def _release(self, last: bool) -> str:
        """Returns the held text that can be no part of a call. Space beside a call is layout."""
        if last:
            only_layout = self._found_any and not self._held.strip()
            return "" if only_layout else self._held
        start = self._held.find(OPEN) if OPEN in self._held else unfinished(self._held, OPEN)
        shown = self._held[:start].rstrip()
        self._held = self._held[len(shown) :]
        return shown
