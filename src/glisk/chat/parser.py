"""Turns one answer's tokens into reasoning, text and tool calls, for library and server alike."""

from typing import NamedTuple

from glisk.chat.reasoning import Reasoning
from glisk.chat.text import TextStream
from glisk.chat.tool_calls import ToolCall, ToolParser
from glisk.prompt.tokenizer import Tokenizer


class Delta(NamedTuple):
    """What a token adds."""

    reasoning: str
    text: str  # The answer as it was written.
    content: str  # The same without its tool calls.
    calls: list[ToolCall]


class OutputParser:
    """Takes out the reasoning, then looks for stop strings, and then for calls."""

    def __init__(
        self, tokenizer: Tokenizer, reasoning: Reasoning, text: TextStream, tools: ToolParser
    ) -> None:
        self.reasoning = reasoning
        self.text = text
        self._tools = tools
        self._control_tokens = {tokenizer.token_id(name): name for name in tools.control_tokens}

    def push(self, token: int, data: bytes, *, may_stop: bool, last: bool) -> Delta:
        """`data` is the token's bytes, or empty if the token is to be hidden."""
        hidden_marker = ""
        if not data and not self.reasoning.open:
            hidden_marker = self._control_tokens.get(token, "")
        reasoning, data = self.reasoning.split(token, data)
        text = self.text.push(data, may_stop=may_stop, last=last or bool(hidden_marker))
        last = last or self.text.stopped_by is not None
        content, calls = self._tools.push(text + hidden_marker, last)
        return Delta(reasoning, text, content, calls)
