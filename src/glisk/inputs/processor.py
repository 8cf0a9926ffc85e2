"""Builds a `Prompt` from a conversation or a raw prompt. It needs no weights."""

import contextlib
import math
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

from glisk.checkpoint.folder import Checkpoint
from glisk.config.checks import require_int
from glisk.config.settings import Settings
from glisk.errors import ContextLengthError, InputError, ModelError, error_context
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.items import MediaProcessor
from glisk.inputs.media import Media
from glisk.inputs.messages import MessageParser
from glisk.inputs.modalities import MediaInput, item_limits
from glisk.inputs.rendering import ChatRenderer
from glisk.inputs.sizing import MediaOptionsResolver
from glisk.media.audio import Audio
from glisk.media.blob import Blob
from glisk.media.files import is_pdf, text_layer
from glisk.media.limits import require_at_most
from glisk.media.times import ALL_TIME
from glisk.models.processor import Processor, SizeOptions
from glisk.models.prompts import DOCTAGS, OcrPrompt
from glisk.prompt.layout import MediaItem, PromptAssembler
from glisk.prompt.prompt import Prompt
from glisk.prompt.tokenizer import Tokenizer
from glisk.utils.interrupts import Interrupt, never_interrupt
from glisk.utils.types import Ints

# Text with no more characters than this for each token of the context is simply tokenized.
TYPICAL_TOKEN_CHARACTERS = 8
TRUNCATABLE_CHARACTERS = 1 << 22  # Tokenizing takes a few hundred bytes for each.


def _check_truncatable(count: int) -> None:
    require_at_most(count, TRUNCATABLE_CHARACTERS, "characters in a prompt to be truncated")


def _as_int(value: Any) -> Any:
    """Converts NumPy's and torch's integers, and leaves any other value to be refused."""
    with contextlib.suppress(TypeError):
        return value if isinstance(value, bool) else operator.index(value)
    return value


class InputProcessor:
    """Renders, tokenizes and lays out one model's prompts, for any number of threads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        processor: Processor,
        settings: Settings,
        vocab_size: int,
        max_length: int,
        default_image_tokens: int | None,
    ) -> None:
        self.processor = processor
        self.max_length = max_length
        self.item_limits = item_limits(settings.limit_mm_per_prompt)
        self._limiting_flag = "--limit-mm-per-prompt"
        if settings.language_model_only:
            self.item_limits = dict.fromkeys(self.item_limits, 0)
            self._limiting_flag = "--language-model-only"
        self.items = MediaProcessor(processor, settings)
        self._vocab_size = vocab_size
        self._limits = settings.limits
        self._local_folder = settings.local_media_folder()
        self._sizer = MediaOptionsResolver(settings, processor, max_length, default_image_tokens)
        chosen = settings.chat_template_text()
        template = chosen or processor.template or checkpoint.chat_template()
        self.tokenizer = Tokenizer(
            checkpoint.tokenizer_json(),
            processor.placeholders.values(),
            template or "",
            processor.markup_tokens,
            processor.extra_tokens,
        )
        for marker in processor.control_tokens:
            if len(self.tokenizer.encode_marked(marker, (), add_bos=False)[0]) != 1:
                raise ModelError(f"the tokenizer of {checkpoint.path} has no token for {marker}")
        self.named_tokens = checkpoint.named_tokens()
        self.renderer = ChatRenderer(
            template, self.named_tokens, processor, self.tokenizer, settings
        )
        self._assembler = PromptAssembler(
            self.tokenizer, processor.placeholders, processor.position_rule, processor.position_unit
        )

    @property
    def max_sizing(self) -> SizeOptions:
        """The sizing of the largest image that the settings and the context allow."""
        sizing = self._sizer.resolve(None, None).sizing
        tokens = min(sizing.max_tokens or self.max_length, self.max_length)
        return replace(sizing, max_tokens=tokens)

    @property
    def media_kinds(self) -> list[str]:
        return [kind for kind in self.processor.placeholders if self.item_limits[kind]]

    @property
    def ocr_prompt(self) -> OcrPrompt:
        """The prompt for a whole page: DocTags' for any model that has those tokens."""
        knows_doctags = self.tokenizer.token_id("<doctag>") is not None
        return DOCTAGS if knows_doctags else self.processor.ocr_prompt

    def text_layers(self, given: Conversation | RawPrompt, limit: int, interrupt: Interrupt) -> str:
        """Returns up to `limit` characters of the text that the PDFs' pages hold. The latest file
        comes first, because an answer is most likely about that.
        """
        text = ""
        for media in reversed(given.media):
            if isinstance(pdf := media.source, Blob) and is_pdf(pdf) and len(text) < limit:
                pages = [page.page for page in self._pages(media, given.options, interrupt)]
                text += text_layer(pdf, pages, limit - len(text), self._limits, interrupt)
        return text

    def text_positions(self, length: int) -> Ints:
        positions, _ = self.processor.position_rule(length, ())
        return positions

    def parser(self, *, trusted: bool) -> MessageParser:
        return MessageParser(self._local_folder, trusted, self._limits.frames)

    def check_counts(self, media: Sequence[Media]) -> None:
        """Checks the number of files before any is fetched, as far as their kinds are known."""
        self._check_kinds(part.stated_kind for part in media)
        require_at_most(
            len(media),
            sum(self.item_limits.values()),
            f"files in a request ({self._limiting_flag})",
        )

    def check_token_ids(self, ids: Iterable[SupportsIndex], name: str) -> list[int]:
        """Returns the ids as Python's integers. Raises unless each is in the vocabulary."""
        tokens = list(map(_as_int, ids))
        for token in tokens:
            require_int(f"a token id in {name}", token, 0, self._vocab_size - 1)
        return tokens

    def detokenize(self, ids: Iterable[SupportsIndex]) -> str:
        return self.tokenizer.decode(self.check_token_ids(ids, "tokens"))

    def pages(
        self, media: Sequence[Media], options: PromptOptions, interrupt: Interrupt = never_interrupt
    ) -> list[list[MediaInput]]:
        """Returns for each file its pages, or just itself."""
        self.check_counts(media)
        self._sizer.resolve(options.mm_processor_kwargs, options.media_io_kwargs)
        files = [self._pages(part, options, interrupt) for part in media]
        self._check_kinds(page.kind for pages in files for page in pages)
        self._check_kinds("audio" for pages in files for page in pages if page.is_video_with_audio)
        return files

    def build(
        self,
        given: Conversation | RawPrompt,
        interrupt: Interrupt = never_interrupt,
        *,
        must_fit: bool = True,
        keep: int | None = None,
    ) -> Prompt:
        """Decodes, renders and tokenizes. Links must have been fetched. With `keep`, only so
        many of the last tokens stay.
        """
        check_characters = _check_truncatable if keep else self._check_characters
        salt = given.options.salt
        files = self.pages(given.media, given.options, interrupt)
        content: str | Sequence[int]
        if isinstance(given, Conversation):
            kinds = [[page.kind for page in pages] for pages in files]
            told = given if self.processor.writes_times else with_captions(given, files)
            content = self.renderer.render(told, kinds, check_characters)
        else:
            content = given.content
        if isinstance(content, str):
            check_characters(len(content))
            media = [page for pages in files for page in pages]
            if isinstance(given, RawPrompt):
                media = self._with_tracks(media, content)
            items = self._items(media, salt, interrupt, must_fit)
            add_bos = bool(given.add_special_tokens)
            prompt = self._assembler.from_text(content, items, salt, add_bos=add_bos, keep=keep)
        else:
            content = content[-keep:] if keep else content
            self._check_length(len(content))
            prompt = self._assembler.from_ids(self.check_token_ids(content, "the prompt"), salt)
        if must_fit:
            if not len(prompt):
                raise InputError("the prompt is empty")
            self._check_length(prompt.pruned_length)
        return prompt

    def _pages(
        self, media: Media, options: PromptOptions, interrupt: Interrupt
    ) -> list[MediaInput]:
        kwargs = options.mm_processor_kwargs, options.media_io_kwargs
        with error_context(media.where):
            kind = self.items.kind_of(media, interrupt)
            resolved = self._sizer.resolve_part(*kwargs, media, kind)
        return self.items.pages(media, kind, resolved, interrupt)

    def _with_tracks(self, media: list[MediaInput], text: str) -> list[MediaInput]:
        """Pairs videos with audio for which the text has no marker, in order, as vLLM does."""
        audios = [part.source for part in media if part.kind == "audio"]
        videos = sum(part.is_video_with_audio for part in media)
        if not videos or len(audios) != videos or self.processor.placeholders["audio"] in text:
            return media
        tracks = (audio for audio in audios if isinstance(audio, Blob | Audio))
        return [
            replace(part, track=next(tracks)) if part.is_video_with_audio else part
            for part in media
            if part.kind != "audio"
        ]

    def _items(
        self, media: Sequence[MediaInput], salt: bytes, interrupt: Interrupt, must_fit: bool
    ) -> list[MediaItem]:
        """Decodes the media, and stops as soon as they cannot fit."""
        items = []
        tokens = 0
        with contextlib.closing(self.items.items(media, salt, interrupt)) as decoded:
            for item in decoded:
                items.append(item)
                tokens += item.tokens
                if must_fit:
                    remedy = "less sound" if item.kind == "audio" else "--max-image-tokens"
                    advice = f"; {remedy} or fewer files would shorten it"
                    self._check_length(tokens, "at least ", advice)
        return items

    def _check_kinds(self, kinds: Iterable[str | None]) -> None:
        counts = Counter(kinds)
        for kind, limit in self.item_limits.items():
            require_at_most(counts[kind], limit, f"{kind}s in one request ({self._limiting_flag})")

    def _check_characters(self, count: int) -> None:
        """Refuses text that could not possibly fit, before it is tokenized."""
        if count > TYPICAL_TOKEN_CHARACTERS * self.max_length:
            self._check_length(count // self.tokenizer.max_token_length, "at least ")

    def _check_length(self, tokens: int, bound: str = "", advice: str = "") -> None:
        if tokens >= self.max_length:
            raise ContextLengthError(
                f"the prompt has {bound}{tokens} tokens, but the maximum context length is "
                f"{self.max_length} tokens, the answer included{advice}"
            )


def with_captions(given: Conversation, files: Sequence[Sequence[MediaInput]]) -> Conversation:
    """Puts a line of text before each excerpt. `files` has the pages of each of its media."""
    remaining = iter(files)

    def captioned(content: list[str | Media]) -> Iterator[str | Media]:
        for part in content:
            if isinstance(part, Media):
                yield from filter(None, map(_caption, next(remaining)))
            yield part

    turns = [
        turn if isinstance(turn.content, str) else replace(turn, content=[*captioned(turn.content)])
        for turn in given.turns
    ]
    return replace(given, turns=turns)


def _caption(media: MediaInput) -> str | None:
    during = media.options.during
    if media.kind != "video" or during == ALL_TIME:
        return None
    end = "its end" if math.isinf(during.end) else f"{during.end:.1f} seconds"
    return f"The video from {during.start:.1f} seconds to {end}:\n"
