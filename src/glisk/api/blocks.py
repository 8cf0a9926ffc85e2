"""An answer as a list of content blocks (reasoning, text and tool calls), whole or streamed."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from glisk.api.dialect import Reply, named_event
from glisk.outputs.results import CompletionOutput, RequestOutput
from glisk.utils.types import Json

Events: TypeAlias = Iterator[Json]


@dataclass
class ContentBlock:
    kind: Literal["reasoning", "text", "call"]
    call_id: str = ""
    name: str = ""
    parts: list[str] = field(default_factory=list, compare=False)

    @property
    def text(self) -> str:
        """The block's text so far, or a tool call's arguments."""
        return "".join(self.parts)


class BlockReply(Reply):
    """The `Reply` that Anthropic's API and the Responses API share. It has one answer.

    A subclass words the events. Those that open, extend or close a block are about the last of
    `blocks`.
    """

    def __init__(self, *, streams: bool, shows_reasoning: bool = True) -> None:
        self.stream_type = "text/event-stream; charset=utf-8" if streams else None
        self.blocks: list[ContentBlock] = []
        self._shows_reasoning = shows_reasoning

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        self.blocks = list(self.blocks_in(results[0].outputs[0]))
        return self.whole_reply(results[0])

    def opening(self, prompt_tokens: int) -> bytes:
        return self.encode([*self.start_events(prompt_tokens)])

    def chunk(self, number: int, output: RequestOutput) -> bytes:
        events: list[Json] = []
        for block in self.blocks_in(output.outputs[0]):
            if self.blocks[-1:] != [block]:
                events += self.close_events() if self.blocks else ()
                self.blocks.append(ContentBlock(block.kind, block.call_id, block.name))
                events += self.open_events()
            self.blocks[-1].parts += block.parts
            events += self.delta_events(block.text) if block.text else ()
        return self.encode(events)

    def end(self, results: Sequence[RequestOutput]) -> bytes:
        closing = [*self.close_events()] if self.blocks else []
        return self.encode([*closing, *self.end_events(results[0])])

    def encode(self, events: Sequence[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def blocks_in(self, answer: CompletionOutput) -> Iterator[ContentBlock]:
        if answer.reasoning and self._shows_reasoning:
            yield ContentBlock("reasoning", parts=[answer.reasoning])
        if answer.content:
            yield ContentBlock("text", parts=[answer.content])
        for call in answer.tool_calls:
            yield ContentBlock("call", call.id, call.name, [call.arguments])

    @abstractmethod
    def whole_reply(self, result: RequestOutput) -> Json: ...

    @abstractmethod
    def start_events(self, prompt_tokens: int) -> Events: ...

    @abstractmethod
    def open_events(self) -> Events: ...

    @abstractmethod
    def delta_events(self, text: str) -> Events: ...

    @abstractmethod
    def close_events(self) -> Events: ...

    @abstractmethod
    def end_events(self, result: RequestOutput) -> Events: ...
