"""Reads the arguments of the library's methods."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias, TypedDict

from glisk.config.params import LoRARequest, PoolingParams, SamplingParams
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, parse_raw_prompt
from glisk.inputs.messages import MessageParser
from glisk.media.times import parse_range
from glisk.prompt.tokenizer import Tokenizer
from glisk.tasks.extraction.fields import Fields
from glisk.tasks.pooling.inputs import PromptInput, read_content
from glisk.tasks.watch.options import WatchSettings

Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Messages: TypeAlias = Sequence[Mapping[str, Any]]
PromptType: TypeAlias = str | Mapping[str, Any]


class GenerateOptions(TypedDict, total=False):
    mm_processor_kwargs: Mapping[str, Any] | None
    media_io_kwargs: Mapping[str, Any] | None
    cache_salt: str | None
    lora_request: LoRARequest | Sequence[LoRARequest | None] | None


class ChatOptions(GenerateOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool


class PoolingOptions(GenerateOptions, total=False):
    pooling_params: PoolingParams | None
    truncate_prompt_tokens: int | None


class TranscribeOptions(TypedDict, total=False):
    language: str | None
    prompt: str | None
    translate: bool
    timestamps: Literal["segment", "word"] | None
    temperature: float
    seed: int | None
    track: int | str | None
    lora_request: LoRARequest | None


class OwnWatchOptions(TypedDict, total=False):
    fields: Sequence[str] | str | None
    date_order: str | None
    decimal_mark: str | None
    system: str | None
    window: float | None
    threshold: float | None
    settle: float | None
    fps: float | None
    start: float | str | None
    end: float | str | None
    detail: Literal["low", "auto", "high", "original"] | None
    live: bool


class WatchOptions(OwnWatchOptions, total=False):
    mm_processor_kwargs: Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    cache_salt: str | None
    lora_request: LoRARequest | None


class ExtractOptions(TypedDict, total=False):
    prompt: str | None
    system: str | None
    date_order: str | None
    decimal_mark: str | None
    mm_processor_kwargs: Mapping[str, Any] | None
    media_io_kwargs: Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None
    cache_salt: str | None
    lora_request: LoRARequest | None


WATCH_SETTINGS = tuple(OwnWatchOptions.__annotations__)


def watch_settings(prompt: str | None, options: Mapping[str, Any]) -> WatchSettings:
    own = {name: options[name] for name in WATCH_SETTINGS if options.get(name) is not None}
    during = parse_range(own.pop("start", None), own.pop("end", None))
    given, *formats = (own.pop(name, None) for name in ("fields", "date_order", "decimal_mark"))
    if given is None and any(formats):
        raise InputError("a date order and a decimal mark go with fields")
    fields = None if given is None else fields_of(given, *formats)
    return WatchSettings(prompt=prompt, fields=fields, during=during, **own)


def fields_of(
    given: object, date_order: str | None = None, decimal_mark: str | None = None
) -> Fields:
    """Reads the text of --fields, or a list of what --field takes."""
    if isinstance(given, str):
        return Fields.parse(given, (), date_order, decimal_mark)
    if not (isinstance(given, list | tuple) and all(isinstance(each, str) for each in given)):
        raise InputError(
            "fields must be text like people:integer,door_open:boolean, or a list of them"
        )
    return Fields.parse(None, given, date_order, decimal_mark)


def require_known(options: Mapping[str, Any], allowed: type) -> None:
    """Refuses an unknown option, but for the `chat_template=None` of vLLM's examples."""
    ignored = {"chat_template"} if options.get("chat_template") is None else set()
    if unknown := options.keys() - allowed.__annotations__.keys() - ignored:
        known = ", ".join(allowed.__annotations__)
        raise InputError(f"there is no option {min(unknown)}; these exist: {known}")


def prompt_options(options: Mapping[str, Any], allowed: type) -> PromptOptions:
    require_known(options, allowed)
    return PromptOptions(**{n: options[n] for n in PromptOptions.__annotations__ if n in options})


class RequestArguments(NamedTuple):
    """One input of `chat` or `generate`, still unparsed, with the arguments that apply to it."""

    value: Any
    params: SamplingParams | None
    lora_request: object
    options: PromptOptions
    is_chat: bool


def chat_arguments(
    chats: Sequence[Any], params: Params, options: ChatOptions
) -> list[RequestArguments]:
    return _per_input(chats, params, options, ChatOptions)


def generate_arguments(
    prompts: Sequence[Any], params: Params, options: GenerateOptions
) -> list[RequestArguments]:
    return _per_input(prompts, params, options, GenerateOptions)


def _per_input(
    inputs: Sequence[Any], params: Params, options: GenerateOptions, allowed: type
) -> list[RequestArguments]:
    shared = prompt_options(options, allowed)
    each_params = _broadcast(params, len(inputs), "SamplingParams")
    loras = _broadcast(options.get("lora_request"), len(inputs), "LoRARequests")
    return [
        RequestArguments(*own, shared, is_chat=allowed is ChatOptions)
        for own in zip(inputs, each_params, loras, strict=True)
    ]


def _broadcast(values: Any, count: int, name: str) -> Sequence[Any]:
    """Takes one value for all inputs, or a list with one for each."""
    if not isinstance(values, Sequence) or isinstance(values, str):
        return [values] * count
    if len(values) != count:
        raise InputError(f"{len(values)} {name} were given for {count} inputs")
    return values


def as_conversations(messages: Any) -> Sequence[Any]:
    many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    return messages if many else [messages]


def as_prompts(prompts: Any) -> Sequence[Any]:
    return prompts if isinstance(prompts, list | tuple) else [prompts]


def embedding_inputs(
    values: Any, parser: MessageParser, tokenizer: Tokenizer, options: PromptOptions
) -> list[PromptInput]:
    """Parses `embed`'s inputs. As in vLLM, a string that opens with a control token is raw."""

    def read(number: int, value: Any) -> PromptInput:
        if _is_conversation(value):
            return Conversation(parser.turns(value), options)
        is_raw = isinstance(value, Mapping) and bool({"prompt", "prompt_token_ids"} & value.keys())
        if is_raw or (isinstance(value, str) and tokenizer.begins_with_control(value)):
            return parse_raw_prompt(value, parser, options)
        return read_content(value, f"input {number}", parser, options)

    listed = [values] if _is_conversation(values) else as_prompts(values)
    return [read(*numbered) for numbered in enumerate(listed)]


def _is_conversation(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and "role" in first
