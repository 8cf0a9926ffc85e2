"""Turns one answer's tokens into reasoning, text and tool calls, for library and server alike."""

from typing import NamedTuple

from glisk.chat.detokenizer import IncrementalDetokenizer, possible_match_start
from glisk.chat.formats import ChatFormat
from glisk.chat.reasoning import ReasoningParser
from glisk.chat.tools.calls import ToolCall
from glisk.chat.tools.choice import ToolChoice
from glisk.chat.tools.stream import CallStream
from glisk.prompt.tokenizer import Tokenizer


class OutputDelta(NamedTuple):
    """What one token adds to an answer."""

    reasoning: str
    text: str  # The answer as it was written.
    content: str  # The same without its tool calls.
    calls: list[ToolCall]
    is_last_call: bool  # No other may follow.


class OutputParser:
    """Takes out the reasoning, then looks for stop strings, and then for calls.

    A model may call from within its reasoning, and then end. So from a call on, reasoning is held
    back until it shows whether an answer follows.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        chat_format: ChatFormat,
        text: IncrementalDetokenizer,
        choice: ToolChoice,
    ) -> None:
        self.reasoning = ReasoningParser(tokenizer, chat_format.reasoning_tags)
        self.text = text
        self._choice = choice
        self._tools = choice.parser(chat_format)
        self._stream = CallStream(self._tools) if choice.streams else None
        names = self._tools.control_tokens
        self._control_tokens = {tokenizer.token_id(name): name for name in names}
        self._held_reasoning = ""

    def push(self, token: int, data: bytes, *, may_stop: bool, last: bool) -> OutputDelta:
        """Takes the next token. `data` is its bytes, or empty if the token is to be hidden."""
        hidden_marker = "" if data else self._control_tokens.get(token, "")
        reasoning, data = self.reasoning.split(token, data)
        if self.reasoning.open:
            reasoning += hidden_marker
            hidden_marker = ""
        text = self.text.push(data, may_stop=may_stop, last=last or bool(hidden_marker))
        last = last or self.text.stopped_by is not None
        written = text + hidden_marker
        self._held_reasoning += reasoning
        opening = self._tools.opening
        if last and opening and opening in self._held_reasoning and not written.strip():
            content = ""
            reasoning, calls = self._tools.push(self._held_reasoning, last)
        else:
            reasoning = self._release_reasoning(everything=last or bool(written.strip()))
            content, calls = self._tools.push(written, last)
        is_last_call = bool(calls) and self._choice.stops_at_first_call
        if is_last_call:
            calls = calls[:1]
        if self._stream:
            calls = self._stream.finish(calls)
            if written and not (last or is_last_call):
                calls = calls + self._stream.advance(len(written))
        return OutputDelta(reasoning, text, content, calls, is_last_call)

    def _release_reasoning(self, *, everything: bool) -> str:
        held = self._held_reasoning
        opening = self._tools.opening
        certain = len(held) if everything or not opening else possible_match_start(held, opening)
        self._held_reasoning = held[certain:]
        return held[:certain]
