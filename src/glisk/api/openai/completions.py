"""Turns a checked body into the engine's requests and the reply that will report them."""

from dataclasses import dataclass, replace
from typing import Any

from glisk.api.openai.protocol import ChatBody, CompletionBody
from glisk.api.openai.replies import ChatReply, Reply, TextReply
from glisk.api.openai.tool_calls import ToolPolicy
from glisk.chat.tools import CLOSE
from glisk.config.params import MOST_CHOICES
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.media.limits import require_at_most
from glisk.runtime.runtime import PreparedRequest, Request, Runtime


@dataclass(frozen=True)
class Order:
    requests: list[Request]
    reply: Reply


def chat_order(runtime: Runtime, body: ChatBody, model: str) -> Order:
    tools = ToolPolicy(body)
    if body.top_logprobs and not body.logprobs:
        raise InputError("top_logprobs needs logprobs to be true")
    params = body.sampling_params(
        runtime.sampling_defaults,
        max_tokens=body.max_completion_tokens,
        logprobs=body.top_logprobs if body.logprobs else None,
        structured_outputs=tools.constraint(),  # A demanded call has no text to be formatted.
    )
    if tools.is_free and tools.single:
        params = replace(params, stop=[*params.stop_strings, CLOSE])
    turns = runtime.prompter.reader(trusted=False).turns(body.messages)
    body.messages = None  # It holds every file once more, as base64.
    request = Request(Conversation(turns, body.prompt_options()), params, body.priority)
    tokenizer = runtime.prompter.tokenizer
    return Order([request], ChatReply(body, model, body.top_logprobs, tokenizer, tools.splitter))


def text_order(runtime: Runtime, body: CompletionBody, model: str) -> Order:
    if body.echo and body.logprobs is not None:
        raise InputError("echo together with logprobs is not supported")
    params = body.sampling_params(runtime.sampling_defaults, logprobs=body.logprobs)
    prompts: list[Any] = [body.prompt]
    if isinstance(body.prompt, list) and body.prompt and not isinstance(body.prompt[0], int):
        prompts = body.prompt
    require_at_most(len(prompts) * params.n, MOST_CHOICES, "choices (prompts times n)")
    options = PromptOptions(cache_salt=body.cache_salt)
    requests = [
        Request(RawPrompt(prompt, options, (), body.add_special_tokens), params, body.priority)
        for prompt in prompts
    ]
    echoes = None
    if body.echo:
        echoes = [p if isinstance(p, str) else runtime.prompter.detokenize(p) for p in prompts]
    return Order(requests, TextReply(body, model, body.logprobs or 0, echoes))


def require_room(runtime: Runtime, job: PreparedRequest) -> None:
    """The library shortens such an answer. Clients expect a refusal, as from OpenAI and vLLM."""
    limit, length = runtime.prompter.max_length, job.prompt.pruned_length
    wanted = job.request.params.max_tokens or 0
    if length + wanted > limit:
        raise InputError(
            f"the maximum context length is {limit} tokens, but the prompt has {length} and "
            f"max_tokens asks for {wanted} more"
        )
