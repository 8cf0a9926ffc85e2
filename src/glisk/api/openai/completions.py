"""The routes for chat and text completions, which turn a body into requests and their reply."""

from dataclasses import replace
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
from glisk.runtime.request import Request
from glisk.utils.types import Json


def chat_completion(model: ServedModel, body: ChatBody) -> GenerateWork:
    """Answers a conversation."""
    request = _chat_request(model, body)
    reply = ChatReply(model, body, body.top_logprobs)
    return GenerateWork([request], reply, requires_room=True)


def as_chat_request(model: ServedModel, fields: Json) -> Request:
    """Returns the request for a chat completion's fields, into which another dialect translates."""
    return _chat_request(model, bodies.validate_body(ChatBody, fields))


def _chat_request(model: ServedModel, body: ChatBody) -> Request:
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
    turns = model.parser().turns(body.messages)
    body.messages = None  # It holds every file once more, as base64.
    conversation = Conversation(turns, body.prompt_options())
    return Request(conversation, params, body.priority, tool_choice, adapter=model.adapter)


def text_completion(model: ServedModel, body: CompletionBody) -> GenerateWork:
    """Continues one prompt or several."""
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
    reply = TextReply(model, body, echoes)
    return GenerateWork(requests, reply, requires_room=True)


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
