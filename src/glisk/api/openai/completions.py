"""Turns a checked body into the engine's requests, and the reply that will report them."""

from dataclasses import replace
from functools import partial
from typing import Any

from glisk.api import bodies
from glisk.api.dialect import GenerateWork, ServedModel
from glisk.api.openai.protocol import ChatBody, CompletionBody
from glisk.api.openai.replies import ChatReply, TextReply
from glisk.chat.tools.choice import ToolChoice, free_choice
from glisk.config.params import MAX_CHOICES, StructuredOutputsParams
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.media.limits import require_at_most
from glisk.runtime.request import PreparedRequest, Request
from glisk.utils.types import Json


def chat_completion(model: ServedModel, body: ChatBody) -> GenerateWork:
    input_processor = model.runtime.input_processor
    request = _chat_request(model, body)
    reply = ChatReply(body, model.names[0], body.top_logprobs, input_processor.tokenizer)
    return GenerateWork([request], reply, partial(_require_room, input_processor.max_length))


def as_chat_request(model: ServedModel, fields: Json) -> Request:
    """Takes another dialect's body, once it has been translated into a chat completion's."""
    return _chat_request(model, bodies.validate_body(ChatBody, fields))


def _chat_request(model: ServedModel, body: ChatBody) -> Request:
    input_processor = model.runtime.input_processor
    tool_choice = replace(_tool_choice(body), streams=body.stream)
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true")
    calls = tool_choice.schema()  # A demanded call has no text to be formatted, so this wins.
    params = body.sampling_params(
        model.runtime.sampling_defaults,
        max_tokens=body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        structured_outputs=StructuredOutputsParams(json=calls) if calls else None,
    )
    turns = input_processor.parser(trusted=False).turns(body.messages)
    body.messages = None  # It holds every file once more, as base64.
    conversation = Conversation(turns, body.prompt_options())
    return Request(conversation, params, body.priority, tool_choice, adapter=model.adapter)


def text_completion(model: ServedModel, body: CompletionBody) -> GenerateWork:
    input_processor = model.runtime.input_processor
    scores_echo = body.echo and body.logprobs is not None
    params = body.sampling_params(
        model.runtime.sampling_defaults,
        logprobs=body.logprobs,
        prompt_logprobs=max(body.logprobs or 0, body.prompt_logprobs or 0) if scores_echo else None,
        max_tokens=1 if body.only_echoes else None,
    )
    prompts: list[Any] = [body.prompt]
    if isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int):
        prompts = body.prompt
    require_at_most(len(prompts) * params.n, MAX_CHOICES, "choices (prompts times n)")
    options = PromptOptions(cache_salt=body.cache_salt)
    raw_prompts = [RawPrompt(prompt, options, (), body.add_special_tokens) for prompt in prompts]
    group = object()
    requests = [
        Request(raw, params, body.priority, group=group, adapter=model.adapter)
        for raw in raw_prompts
    ]
    echoes = None
    if body.echo:
        echoes = [p if isinstance(p, str) else input_processor.detokenize(p) for p in prompts]
    reply = TextReply(body, model.names[0], input_processor.tokenizer, echoes)
    return GenerateWork(requests, reply, partial(_require_room, input_processor.max_length))


def _require_room(max_length: int, prepared: PreparedRequest) -> None:
    """Refuses a `max_tokens` that does not fit, as OpenAI and vLLM do. The library lowers it."""
    length = prepared.prompt.pruned_length
    wanted = prepared.rules.params.max_tokens or 0
    if length + wanted > max_length:
        raise InputError(
            f"the maximum context length is {max_length} tokens, but the prompt has {length} and "
            f"max_tokens asks for {wanted} more"
        )


def _tool_choice(body: ChatBody) -> ToolChoice:
    """Reads `tools`, `tool_choice` and `parallel_tool_calls`."""
    for tool in body.tools or ():
        _check_tool(tool)
    free = replace(free_choice(body.tools), parallel=body.parallel_tool_calls)
    choice = body.tool_choice
    if isinstance(choice, dict) and isinstance(allowed := choice.get("allowed_tools"), dict):
        listed = allowed.get("tools")
        free = _narrowed(free, listed if isinstance(listed, list) else [None])
        choice = "required" if allowed.get("mode") == "required" else "auto"
    if isinstance(choice, dict):
        return replace(_narrowed(free, [choice]), mode="named")
    if choice == "none":
        return ToolChoice()
    if choice == "required" and not free.functions:
        raise InputError("tool_choice is required, but there are no tools")
    return replace(free, mode=choice)


def _narrowed(choice: ToolChoice, tools: list[Any]) -> ToolChoice:
    functions = (tool.get("function") if isinstance(tool, dict) else None for tool in tools)
    names = [str(each.get("name")) if isinstance(each, dict) else "" for each in functions]
    if not choice.functions.keys() >= set(names):
        raise InputError("tool_choice must name a function that is among the tools")
    return replace(choice, functions={name: choice.functions[name] for name in names})


def _check_tool(tool: dict[str, Any]) -> None:
    function = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(function, dict):
        raise InputError('each of tools must be {"type": "function", "function": {...}}')
    name = function.get("name")
    parameters = function.get("parameters") or {}
    if not isinstance(name, str) or not name or not isinstance(parameters, dict):
        raise InputError("a tool's function needs a name, and its parameters must be a JSON schema")
