"""A request's input once it has been read: a conversation or a raw prompt."""

import asyncio
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from glisk.config.options import Kwargs, builtin, frozen_options
from glisk.config.settings import Settings
from glisk.errors import InputError, error_context
from glisk.inputs.media import Media
from glisk.inputs.messages import MessageParser, Turn
from glisk.inputs.parts import each_item
from glisk.media.blob import Blob
from glisk.media.urls import RemoteUrl

MAX_CONCURRENT_FETCHES = 8
OWN_OPTIONS = {"mm_processor_kwargs", "cache_salt"}  # That a raw prompt may have for itself.


@frozen_options
class PromptOptions:
    """A request's options for its prompt. Only the first three apply to a raw prompt."""

    mm_processor_kwargs: Kwargs | None = None
    media_io_kwargs: Kwargs | None = None
    cache_salt: str | None = None
    tools: Sequence[Mapping[str, Any]] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @property
    def salt(self) -> bytes:
        return hashlib.sha256(ascii(self.cache_salt).encode()).digest()


@dataclass(frozen=True)
class Conversation:
    """Parsed messages, to which the chat template will be applied."""

    turns: Sequence[Turn]
    options: PromptOptions
    add_special_tokens: bool | None = None  # The tokenizer's own, beside the template's.

    @property
    def media(self) -> Sequence[Media]:
        contents = [turn.content for turn in self.turns if isinstance(turn.content, list)]
        return [part for content in contents for part in content if isinstance(part, Media)]


@dataclass(frozen=True)
class RawPrompt:
    """A prompt without a template: token ids, or text in which control tokens count as such."""

    content: str | Sequence[int]
    options: PromptOptions
    media: Sequence[Media] = field(default=())
    add_special_tokens: bool = True


def parse_raw_prompt(prompt: object, parser: MessageParser, options: PromptOptions) -> RawPrompt:
    """Reads a string, or vLLM's dictionary with `prompt` or `prompt_token_ids`."""
    given = {"prompt": prompt} if isinstance(prompt, str) else prompt
    known = {"prompt", "prompt_token_ids", "multi_modal_data", "multi_modal_uuids", *OWN_OPTIONS}
    if not isinstance(given, Mapping) or not known.issuperset(given):
        raise InputError(f"a prompt is a string, or a dictionary with {', '.join(sorted(known))}")
    if own := given.get("mm_processor_kwargs"):
        options = replace(
            options, mm_processor_kwargs={**(options.mm_processor_kwargs or {}), **own}
        )
    options = replace(options, cache_salt=given.get("cache_salt", options.cache_salt))
    if given.keys() - OWN_OPTIONS == {"prompt_token_ids"}:
        return RawPrompt(list(builtin(given["prompt_token_ids"])), options)
    if not isinstance(given.get("prompt"), str) or "prompt_token_ids" in given:
        raise InputError("give either prompt_token_ids alone, or prompt as a string")
    media = [
        parser.local(value, f"multi_modal_data[{kind!r}][{i}]", kind)
        for kind, values in (given.get("multi_modal_data") or {}).items()
        for i, value in enumerate(each_item(kind, values))
    ]
    return RawPrompt(given["prompt"], options, media)


def links(given: Conversation | RawPrompt) -> list[Media]:
    """Returns the files whose URLs have yet to be fetched."""
    return [
        file for media in given.media for file in media.files if isinstance(file.source, RemoteUrl)
    ]


async def fetch_links(
    pending: Sequence[Media], settings: Settings, on_bytes: Callable[[int], None] = lambda _: None
) -> None:
    """Replaces each link by its content."""
    from glisk.media.fetch import fetch

    hosts = settings.allowed_media_domains or ()
    turns = asyncio.Semaphore(MAX_CONCURRENT_FETCHES)

    async def fetch_one(media: Media) -> None:
        async with turns:
            if isinstance(media.source, RemoteUrl):
                with error_context(media.where):
                    content = await fetch(media.source.url, hosts, settings.limits, on_bytes)
                media.source = Blob(content)

    try:
        async with asyncio.TaskGroup() as group:
            for media in pending:
                group.create_task(fetch_one(media))
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
