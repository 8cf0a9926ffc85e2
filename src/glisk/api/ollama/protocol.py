"""Ollama's request bodies, and their translation into a chat completion's fields."""

from collections import deque
from collections.abc import Iterator
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator

from glisk.api.bodies import Body, StrictModel
from glisk.api.openai.protocol import ReasoningEffort
from glisk.api.translation import (
    ends_with_prefill,
    file_part,
    shape_errors,
    text_part,
    thinking_fields,
    tool_call,
)
from glisk.loading.description import Job
from glisk.utils.types import Json

RENAMED_OPTIONS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}


class Options(StrictModel):
    """Ollama only logs an option that it does not know. Most of its others configure loading."""

    ignores_unknown = True
    neutral_values = MappingProxyType({"typical_p": 1})

    num_predict: int | None = None
    seed: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    stop: str | list[str] | None = None

    @field_validator("num_predict")
    @classmethod
    def _unless_unlimited(cls, value: int) -> int | None:
        return value if value > 0 else None

    @field_validator("seed")
    @classmethod
    def _unless_negative(cls, value: int) -> int | None:
        return None if value < 0 else value

    @field_validator("stop")
    @classmethod
    def _without_empty(cls, value: str | list[str]) -> str | list[str]:
        return value if isinstance(value, str) else list(filter(None, value))


class ModelBody(Body):
    keep_alive: Any = None  # A server of several models has read it already.

    ignores_unknown = True
    neutral_values: ClassVar = {"suffix": "", "template": "", "context": [], "raw": False}
    replacements: ClassVar = {
        "context": "/api/chat",
        "template": "raw, or --chat-template",
        "options.typical_p": "top_p or min_p",
    }

    @field_validator("model")
    @classmethod
    def _without_tag(cls, name: str) -> str:
        return name.removesuffix(":latest")


class ShowBody(ModelBody):
    name: str | None = None  # Older clients' word for the model.
    system: Any = None  # These three would only be echoed.
    template: Any = None
    options: Any = None


class PullBody(ShowBody):
    downloads = True


class SamplingBody(ModelBody):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: Options = Options()
    think: bool | ReasoningEffort | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def sampling_fields(self) -> Json:
        options = {RENAMED_OPTIONS.get(key, key): value for key, value in self.options}
        if isinstance(self.format, dict) and self.format:
            options["structured_outputs"] = {"json": self.format}
        elif self.format:
            options["structured_outputs"] = {"json_object": True}
        return options

    def as_chat(self, messages: list[Json]) -> Json:
        """Returns a chat completion's fields. It omits `stream`, so that tool calls come whole."""
        think = self.think
        thinking = (
            thinking_fields(True, think) if isinstance(think, str) else thinking_fields(think, None)
        )
        return (
            self.sampling_fields()
            | thinking
            | {
                "messages": list(_messages(messages)),
                "continue_final_message": ends_with_prefill(messages),
                "logprobs": self.logprobs,
                "top_logprobs": self.top_logprobs,
            }
        )


class ChatBody(SamplingBody):
    messages: list[Json] = Field(default_factory=list)
    tools: list[Json] | None = None


class GenerateBody(SamplingBody):
    prompt: str = ""
    system: str = ""
    images: list[str] = Field(default_factory=list)
    raw: bool = False

    @property
    def messages(self) -> list[Json]:
        system = [{"role": "system", "content": self.system}] if self.system else []
        return [*system, {"role": "user", "content": self.prompt, "images": self.images}]


class EmbedBody(ModelBody):
    job: ClassVar = Job.EMBEDDING

    input: str | Annotated[list[str], Field(fail_fast=True)] = ""
    truncate: bool = True
    dimensions: int | None = None


class LegacyEmbedBody(EmbedBody):
    prompt: str = ""


def _messages(given: list[Json]) -> Iterator[Json]:
    """Yields a chat completion's messages. Tool calls without ids are answered in order."""
    unanswered: deque[str] = deque()
    for number, message in enumerate(given):
        with shape_errors(f"messages[{number}]"):
            content = message.get("content") or ""
            if images := message.get("images"):
                content = [*map(file_part, images), text_part(content)]
            turn = {
                "role": message["role"],
                "content": content,
                "reasoning": message.get("thinking"),
            }
            if calls := message.get("tool_calls"):
                unanswered = deque(
                    call.get("id") or f"call_{number}_{i}" for i, call in enumerate(calls)
                )
                turn["tool_calls"] = [
                    tool_call(call_id, call["function"]["name"], call["function"].get("arguments"))
                    for call_id, call in zip(unanswered, calls, strict=True)
                ]
            if message["role"] == "tool":
                oldest_id = unanswered.popleft() if unanswered else ""
                turn |= {
                    "tool_call_id": message.get("tool_call_id") or oldest_id,
                    "name": message.get("tool_name"),
                }
        yield turn
