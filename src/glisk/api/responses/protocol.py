"""A request for a response, and its translation into a chat completion's fields."""

from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field

from glisk.api.openai import protocol
from glisk.api.responses.tools import client_tools, function_name
from glisk.api.translation import file_part, named_function, shape_errors, text_part, tool_call
from glisk.errors import InputError
from glisk.utils.types import Json

# The fields that mean the same in a chat completion.
SHARED_FIELDS = [
    *protocol.SamplerFields.__annotations__,
    *protocol.PromptBody.__annotations__,
    *"parallel_tool_calls chat_template_kwargs structured_outputs".split(),
]
ECHOED = {
    *"instructions previous_response_id store metadata truncation max_output_tokens".split(),
    *"reasoning tools tool_choice parallel_tool_calls temperature top_p".split(),
}


class Reasoning(protocol.OpenAIModel):
    ignored_fields = ("summary", "generate_summary", "context")

    effort: protocol.ReasoningEffort | None = None


class TextFormat(protocol.OpenAIModel):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: Json | None = Field(default=None, alias="schema")


class Text(protocol.OpenAIModel):
    format: TextFormat = TextFormat()


class ItemQuery(protocol.OpenAIBody):
    ignored_fields = ("include", "include[]")

    order: Literal["asc", "desc"] = "desc"
    limit: int = Field(default=20, ge=1, le=100)
    after: str | None = None


class ResponsesBody(protocol.SamplerFields):
    ignored_fields: ClassVar = {
        *protocol.IGNORED_FIELDS,
        *"max_tool_calls stream_options client_metadata".split(),
    }
    neutral_values: ClassVar = {"background": False, "top_logprobs": 0}
    replacements: ClassVar = {
        "conversation": "previous_response_id",
        "max_tokens": "max_output_tokens",
        "messages": "input",
        "prompt": "instructions",
        "top_logprobs": "/v1/chat/completions",
    }

    input: str | list[Json] = Field(default_factory=list)
    include: list[str] = Field(default_factory=list)  # All others are of what Glisk never makes.
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    metadata: Json = Field(default_factory=dict)
    truncation: Literal["auto", "disabled"] = "disabled"  # Either way, no input is dropped.
    max_output_tokens: int | None = None
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    tools: list[Json] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    structured_outputs: Json | None = None

    @property
    def items(self) -> list[Json]:
        if isinstance(self.input, str):
            return [{"role": "user", "content": self.input}]
        return self.input

    def echoed(self) -> Json:
        """Returns the fields that a response repeats."""
        text = self.text.model_dump(by_alias=True, exclude_none=True)
        return self.model_dump(include=ECHOED) | {"text": text}

    def as_chat(self, items: Sequence[Json]) -> Json:
        """Returns a chat completion's fields for the whole conversation, which `items` holds."""
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if "message.output_text.logprobs" in self.include:
            raise InputError("logprobs are not supported here; use /v1/chat/completions")
        form = self.text.format
        schema = {"schema": form.definition} if form.type == "json_schema" else None
        with shape_errors("tools"):
            tools = [tool.as_function() for tool in client_tools(self.tools)]
        with shape_errors("tool_choice"):
            choice = _tool_choice(self.tool_choice)
        return {name: getattr(self, name) for name in SHARED_FIELDS} | {
            "messages": system + _messages(items),
            "max_tokens": self.max_output_tokens,
            "reasoning_effort": self.reasoning.effort,
            "response_format": {"type": form.type, "json_schema": schema},
            "tools": tools,
            "tool_choice": choice,
        }


def _tool_choice(choice: str | Json) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice["type"] != "allowed_tools":
        return named_function(function_name(choice["name"], choice.get("namespace")))
    tools = [named_function(tool["name"]) for tool in choice["tools"]]
    return {"allowed_tools": {"mode": choice["mode"], "tools": tools}}


def _messages(items: Sequence[Json]) -> list[Json]:
    """Returns the items as messages. An answer's reasoning, text and calls join into one."""
    messages: list[Json] = []
    for number, item in enumerate(items):
        with shape_errors(f"input[{number}]"):
            message = _message(item)
            last = messages[-1] if messages else {}
            if message["role"] == last.get("role") == "assistant" and _continues(last, message):
                calls = last.get("tool_calls", [])
                calls += message.get("tool_calls", [])
                last.update(message, tool_calls=calls)
            else:
                messages.append(message)
    return messages


def _continues(last: Json, message: Json) -> bool:
    return "tool_calls" in message or not (last.keys() & message.keys() - {"role"})


def _message(item: Json) -> Json:
    kind = item.get("type") or "message"
    if kind == "message":
        return {"role": item["role"], "content": _content(item["content"])}
    if kind in ("function_call", "custom_tool_call"):
        arguments = item["arguments"] if kind == "function_call" else {"input": item["input"]}
        name = function_name(item["name"], item.get("namespace"))
        return {"role": "assistant", "tool_calls": [tool_call(item["call_id"], name, arguments)]}
    if kind in ("function_call_output", "custom_tool_call_output"):
        return {
            "role": "tool",
            "tool_call_id": item["call_id"],
            "content": _content(item["output"]),
        }
    if kind == "reasoning":
        parts = item.get("content") or item.get("summary") or ()
        return {"role": "assistant", "reasoning": "".join(part["text"] for part in parts)}
    raise InputError(f"items of type {kind!r:.40} are not supported")


def _content(given: Any) -> Any:
    return given if isinstance(given, str) else list(map(_part, given))


def _part(part: Json) -> Json:
    """Returns a chat completion's content part. An unknown type passes through unchanged."""
    if part["type"] in ("input_text", "output_text"):
        return text_part(part["text"])
    if part["type"] not in ("input_image", "input_file"):
        return part
    url = part.get("image_url") or part.get("file_data") or part.get("file_url")
    if not url:
        raise InputError("give image_url, file_data or file_url; file_id is not supported")
    return file_part(url, part.get("detail"))
