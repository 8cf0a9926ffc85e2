"""Calls that are bare JSON: Llama 3's, Mistral's, and those that a request has demanded."""

import re
import secrets
import string

from glisk.chat.detokenizer import partial_match_start
from glisk.chat.tools.calls import (
    JSON,
    JSON_ERRORS,
    Functions,
    ToolCall,
    ToolParser,
    parse_partial_json,
)

PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS = "[TOOL_CALLS]"
MISTRAL_ID_LENGTH = 9  # Its templates refuse any other.


class NamedParser(ToolParser):
    """Parses an answer that is only one function's arguments, and streams them as they come."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        (self._name,) = functions
        self._id: str | None = None

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        if self._id and not text:
            return "", []
        self._id = self._id or self.new_id()
        return "", [ToolCall(self._id, self._name, text)]


class ListParser(ToolParser):
    """Parses an answer that is a JSON array of calls. From the first invalid one on, it is text."""

    separators = re.compile(r"[\s\[\],]*")

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._held = ""
        self._found_any = False
        self._gave_up = False

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        if self._gave_up:
            return text, []
        self._held += text
        calls = []
        while "}" in text and (call := self._take_call()):
            calls.append(call)
            self._found_any = True
        rest = self._after_separators()
        if not last and not self._gave_up and self._may_be_call(rest):
            return "", calls
        self._gave_up = True
        return rest if self._found_any else self._held, calls

    def unfinished_call(self) -> object:
        return None if self._gave_up else parse_partial_json(self._after_separators())

    def _may_be_call(self, text: str) -> bool:
        return not text or text.startswith("{")

    def _decode(self, text: str) -> tuple[object, int]:
        """Returns the call that begins the text, and its length. Raises while it is unfinished."""
        return JSON.raw_decode(text)

    def _after_separators(self) -> str:
        separators = self.separators.match(self._held)
        return self._held[separators.end() :] if separators else self._held

    def _take_call(self) -> ToolCall | None:
        text = self._after_separators()
        try:
            value, length = self._decode(text)
        except JSON_ERRORS:
            return None
        call = self.as_call(value)
        if call:
            self._held = text[length:]
        else:
            self._gave_up = True
        return call


class Llama3Parser(ListParser):
    """Parses calls that begin the answer, perhaps after a tag, with semicolons between them."""

    control_tokens = (PYTHON_TAG,)
    separators = re.compile(rf"(?:[\s;,]|{re.escape(PYTHON_TAG)})*")

    def _may_be_call(self, text: str) -> bool:
        return text.startswith("{") or PYTHON_TAG.startswith(text)


class MistralParser(ListParser):
    """Parses what follows [TOOL_CALLS]: an array, or since tokenizer v11 name[ARGS]{...}."""

    opening = TOOL_CALLS
    control_tokens = (TOOL_CALLS, "[CALL_ID]", "[ARGS]")
    separators = re.compile(rf"(?:{re.escape(TOOL_CALLS)}|[\s\[\],])*")
    header = re.compile(r"([^\s\[{]+)(?:\[CALL_ID\]\w+)?(?:\[ARGS\])?(?=\{)")

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._text = ""  # What is held of the text before the first [TOOL_CALLS].
        self._calling = False

    def push(self, text: str, last: bool) -> tuple[str, list[ToolCall]]:
        if self._calling:
            return super().push(text, last)
        before, marker, after = (self._text + text).partition(TOOL_CALLS)
        if marker:
            self._calling = True
            shown, calls = super().push(marker + after, last)
            return before + shown, calls
        certain = len(before) if last else partial_match_start(before, TOOL_CALLS)
        self._text = before[certain:]
        return before[:certain], []

    def unfinished_call(self) -> object:
        text = self._after_separators()
        header = self.header.match(text)
        if header is None or self._gave_up:
            return super().unfinished_call()
        return {"name": header[1], "arguments": parse_partial_json(text[header.end() :])}

    def new_id(self) -> str:
        alphabet = string.ascii_letters + string.digits
        return "".join(secrets.choice(alphabet) for _ in range(MISTRAL_ID_LENGTH))

    def _may_be_call(self, text: str) -> bool:
        return True

    def _decode(self, text: str) -> tuple[object, int]:
        header = self.header.match(text)
        if header is None:
            return JSON.raw_decode(text)
        arguments, length = JSON.raw_decode(text, header.end())
        return {"name": header[1], "arguments": arguments}, length
