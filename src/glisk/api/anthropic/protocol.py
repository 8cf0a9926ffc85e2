"""A request for a message, and its translation into a chat completion's fields."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from pydantic import Field

from glisk.api import translation
from glisk.api.bodies import Body, StrictModel
from glisk.api.openai.protocol import ReasoningEffort
from glisk.api.translation import file_part, named_function, shape_errors, text_part, tool_call
from glisk.errors import InputError
from glisk.utils.types import Json

SHARED_FIELDS = """
    stream temperature top_p top_k seed cache_salt mm_processor_kwargs media_io_kwargs
""".split()
BILLING = "x-anthropic-billing-header"
CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class Thinking(StrictModel):
    ignored_fields = ("display", "block_binding")

    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "disabled"
    budget_tokens: int | None = None


class OutputFormat(StrictModel):
    type: Literal["json_schema"]
    definition: Json = Field(alias="schema")


class OutputConfig(StrictModel):
    effort: ReasoningEffort | None = None
    format: OutputFormat | None = None


class ToolChoice(StrictModel):
    type: Literal["auto", "any", "none", "tool"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class MessagesBody(Body):
    # `context_management` permits dropping old blocks. Here they stay.
    ignored_fields = """
        cache_control context_management diagnostics inference_geo metadata service_tier speed
        user_profile_id workspace_id
    """.split()

    messages: list[Json]
    system: str | list[Json] = ""
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    thinking: Thinking = Thinking()
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None  # The beta's place for `output_config.format`.
    tools: list[Json] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    seed: int | None = None
    cache_salt: str | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None

    @property
    def thinks(self) -> bool:
        return self.thinking.type != "disabled"

    def as_chat(self) -> Json:
        """Returns the fields of the chat completion that means the same."""
        messages: list[Json] = []
        with shape_errors("system"):
            if system := _without_billing(self.system):
                messages.append({"role": "system", "content": _content(system)})
        for number, message in enumerate(self.messages):
            with shape_errors(f"messages[{number}]"):
                messages += _messages(message)
        with shape_errors("tools"):
            tools = list(_tools(self.tools))
        form = self.output_config.format or self.output_format
        thinking = translation.thinking_fields(
            self.thinks, self.output_config.effort, self.chat_template_kwargs
        )
        return (
            {name: getattr(self, name) for name in SHARED_FIELDS}
            | thinking
            | {
                "max_tokens": 1 if self.max_tokens == 0 else self.max_tokens,
                "messages": messages,
                "continue_final_message": translation.ends_with_prefill(messages),
                "stop": self.stop_sequences,
                "thinking_token_budget": self.thinking.budget_tokens,
                "structured_outputs": {"json": form.definition} if form else None,
                "tools": tools,
                "tool_choice": CHOICES.get(self.tool_choice.type)
                or named_function(self.tool_choice.name),
                "parallel_tool_calls": not self.tool_choice.disable_parallel_tool_use,
            }
        )


def _without_billing(system: str | list[Json]) -> str | list[Json]:
    """Drops Claude Code's note for billing. It changes, which would defeat the cache."""
    if isinstance(system, str):
        return system.partition("\n")[2] if system.startswith(BILLING) else system
    return [block for block in system if not str(block.get("text")).startswith(BILLING)]


def _tools(tools: list[Json]) -> Iterator[Json]:
    for tool in tools:
        if tool.get("type") in (None, "custom"):
            yield translation.function_tool(
                tool["name"], tool.get("description"), tool["input_schema"], tool.get("strict")
            )
        else:
            translation.leave_out(tool)


def _messages(message: Json) -> Iterator[Json]:
    """Yields a message as a chat completion's. Each tool result becomes a message of its own."""
    role, blocks = message["role"], message["content"]
    if isinstance(blocks, str) or not blocks:
        yield {"role": role, "content": blocks or ""}
    elif role == "assistant":
        yield _answer(blocks)
    else:
        for are_results, run in groupby(blocks, lambda block: block["type"] == "tool_result"):
            if are_results:
                yield from map(_result, run)
            else:
                yield {"role": role, "content": _content(list(run))}


def _answer(blocks: list[Json]) -> Json:
    calls = [block for block in blocks if block["type"] == "tool_use"]
    reasoning = [block["thinking"] for block in blocks if block["type"] == "thinking"]
    not_text = ("tool_use", "thinking", "redacted_thinking")  # Only Anthropic can read the last.
    return {
        "role": "assistant",
        "content": _content([block for block in blocks if block["type"] not in not_text]),
        "reasoning": "".join(reasoning),
        "tool_calls": [tool_call(call["id"], call["name"], call["input"]) for call in calls],
    }


def _result(block: Json) -> Json:
    content = _content(block.get("content") or "")
    if block.get("is_error"):
        content = [text_part("Error: "), *_as_parts(content)]
    return {"role": "tool", "tool_call_id": block["tool_use_id"], "content": content}


def _content(given: Any) -> Any:
    return given if isinstance(given, str) else [part for block in given for part in _parts(block)]


def _as_parts(content: str | list[Json]) -> list[Json]:
    return [text_part(content)] if isinstance(content, str) else content


def _parts(block: Json) -> list[Json]:
    if block["type"] == "text":
        return [text_part(block["text"])]
    if block["type"] == "tool_reference":
        return [text_part(f"The tool {block['tool_name']} is available.\n")]
    if block["type"] == "search_result":
        return [
            text_part(f"{block['title']} ({block['source']})\n"),
            *_as_parts(_content(block["content"])),
        ]
    if block["type"] not in ("image", "document"):
        raise InputError(f"blocks of type {block['type']!r:.40} are not supported")
    captions = [text_part(block[key] + "\n") for key in ("title", "context") if block.get(key)]
    source = block["source"]
    if source["type"] in ("base64", "url"):
        return [*captions, file_part(source.get("url") or source["data"])]
    if source["type"] in ("text", "content"):
        content = _content(source.get("data") or source["content"])
        return captions + _as_parts(content)
    raise InputError(f"sources of type {source['type']!r:.40} are not supported")
