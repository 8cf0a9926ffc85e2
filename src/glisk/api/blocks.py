"""An answer as a row of blocks: reasoning, text and calls, which open, grow and close."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from glisk.api.dialect import named_event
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
        """Of a call, its arguments."""
        return "".join(self.parts)


class BlockReply(ABC):
    """A `Reply` with one answer. Its hooks are about the last of `blocks`, and yield events."""

    def __init__(self, *, streams: bool, shows_reasoning: bool = True) -> None:
        self.stream_type = "text/event-stream; charset=utf-8" if streams else None
        self.blocks: list[ContentBlock] = []
        self._shows_reasoning = shows_reasoning
        self._has_begun = False

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        self.blocks = list(self._pieces(results[0].outputs[0]))
        return self.finished(results[0])

    def chunk(self, number: int, output: RequestOutput) -> bytes:
        events = [] if self._has_begun else [*self.begin(output)]
        self._has_begun = True
        for piece in self._pieces(output.outputs[0]):
            if self.blocks[-1:] != [piece]:
                events += self.closed() if self.blocks else ()
                self.blocks.append(ContentBlock(piece.kind, piece.call_id, piece.name))
                events += self.opened()
            self.blocks[-1].parts += piece.parts
            events += self.grown(piece.text) if piece.text else ()
        return self.encode(events)

    def end(self, results: Sequence[RequestOutput]) -> bytes:
        closing = [*self.closed()] if self.blocks else []
        return self.encode([*closing, *self.ended(results[0])])

    def encode(self, events: Sequence[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def _pieces(self, answer: CompletionOutput) -> Iterator[ContentBlock]:
        if answer.reasoning and self._shows_reasoning:
            yield ContentBlock("reasoning", parts=[answer.reasoning])
        if answer.content:
            yield ContentBlock("text", parts=[answer.content])
        for call in answer.tool_calls:
            yield ContentBlock("call", call.id, call.name, [call.arguments])

    @abstractmethod
    def finished(self, result: RequestOutput) -> Json:
        """Returns the whole reply."""

    @abstractmethod
    def begin(self, output: RequestOutput) -> Events: ...

    @abstractmethod
    def opened(self) -> Events: ...

    @abstractmethod
    def grown(self, text: str) -> Events: ...

    @abstractmethod
    def closed(self) -> Events: ...

    @abstractmethod
    def ended(self, result: RequestOutput) -> Events: ...
