"""Builds a `Prompt` from a conversation or a raw prompt. It needs no weights."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from glisk.checkpoint.folder import Checkpoint
from glisk.config.checks import require_whole
from glisk.config.settings import ITEM_LIMITS, Settings
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt
from glisk.inputs.items import Interrupt, Items, MediaInput, never
from glisk.inputs.messages import Media, Reader
from glisk.inputs.rendering import ChatRenderer, template_source
from glisk.inputs.sizing import Sizer
from glisk.media.limits import require_at_most
from glisk.models.processor import Processor, Sizing
from glisk.prompt.layout import Assembler, Item, placeholders_of
from glisk.prompt.prompt import Ints, Prompt
from glisk.prompt.tokenizer import Tokenizer


class Prompter:
    """Thread-safe."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        processor: Processor,
        settings: Settings,
        vocabulary: int,
        max_length: int,
        default_image_tokens: int | None,
    ) -> None:
        self.processor, self.max_length, self._vocabulary = processor, max_length, vocabulary
        self._settings = settings
        self._sizer = Sizer(settings, processor, max_length, default_image_tokens)
        self.items = Items(processor, settings)
        source = template_source(settings.chat_template) or checkpoint.chat_template()
        tokenizer = checkpoint.text("tokenizer.json", required=True) or ""
        self.tokenizer = Tokenizer(tokenizer, processor.placeholders.values(), source or "")
        self.renderer = ChatRenderer(
            source, checkpoint.named_tokens(), processor.markers, self.tokenizer, settings
        )
        self._assembler = Assembler(self.tokenizer, processor.placeholders, processor.position_rule)

    @property
    def largest_sizing(self) -> Sizing:
        """Of a picture, by the server's settings and within the context."""
        sizing = self._sizer.resolve(None, None).sizing
        return replace(
            sizing, max_tokens=min(sizing.max_tokens or self.max_length, self.max_length)
        )

    def text_positions(self, length: int) -> Ints:
        return self.processor.position_rule(length, ())[0]

    def reader(self, *, trusted: bool) -> Reader:
        folder = self._settings.allowed_local_media_path
        return Reader(Path(folder) if folder else None, trusted)

    def check_counts(self, media: Sequence[Media]) -> None:
        """Before anything is fetched, as far as kinds are known by then."""
        self._check_counts(Counter(part.stated_kind for part in media))
        require_at_most(
            len(media), sum(map(self._settings.item_limit, ITEM_LIMITS)), "files in a request"
        )

    def check_token_ids(self, ids: Sequence[int], name: str) -> None:
        for token in ids:
            require_whole(f"a token id in {name}", token, 0, self._vocabulary - 1)

    def detokenize(self, ids: Sequence[int]) -> str:
        self.check_token_ids(ids, "tokens")
        return self.tokenizer.decode(ids)

    def subjects(self, media: Sequence[Media], options: PromptOptions) -> list[list[MediaInput]]:
        """For each file its pages, or just itself."""
        self.check_counts(media)
        usual = self._sizer.resolve(options.mm_processor_kwargs, options.media_io_kwargs)
        low = self._sizer.at_low_detail(usual)
        found = [self.items.subjects(part, low if part.low_detail else usual) for part in media]
        self._check_counts(Counter(subject.kind for pages in found for subject in pages))
        return found

    def build(
        self,
        given: Conversation | RawPrompt,
        interrupt: Interrupt = never,
        *,
        must_fit: bool = True,
    ) -> Prompt:
        """Links must have been fetched."""
        salt, found = given.options.salt, self.subjects(given.media, given.options)
        content: str | Sequence[int]
        if isinstance(given, Conversation):
            kinds = [[page.kind for page in pages] for pages in found]
            content = self.renderer.render(given, kinds, self._check_characters)
        else:
            content = given.content
        if isinstance(content, str):
            self._check_characters(len(content))
            items = self._items([s for pages in found for s in pages], salt, interrupt, must_fit)
            add_bos = isinstance(given, RawPrompt) and given.add_special_tokens
            prompt = self._assembler.from_text(content, items, salt, add_bos=add_bos)
        else:
            self._check_length(len(content))
            self.check_token_ids(content, "the prompt")
            prompt = self._assembler.from_ids(content, salt)
        if must_fit:
            if not len(prompt):
                raise InputError("the prompt is empty")
            self._check_length(prompt.pruned_length)
        return prompt

    def _items(
        self, subjects: Sequence[MediaInput], salt: bytes, interrupt: Interrupt, must_fit: bool
    ) -> list[Item]:
        items, tokens = [], 0
        for item in self.items.items(subjects, salt, interrupt):
            items.append(item)
            tokens += item.keep or sum(slot.tokens for slot in placeholders_of(item.layout))
            if must_fit:
                advice = "; --max-image-tokens or fewer files would shorten it"
                self._check_length(tokens, "at least ", advice)
        return items

    def _check_counts(self, counts: Mapping[Any, int]) -> None:
        for kind in ITEM_LIMITS:
            what = f"{kind}s in one request (--limit-mm-per-prompt)"
            require_at_most(counts.get(kind, 0), self._settings.item_limit(kind), what)

    def _check_characters(self, count: int) -> None:
        """Spares the tokenizer text that could not possibly fit."""
        if count > 8 * self.max_length:
            self._check_length(count // self.tokenizer.longest_token, "at least ")

    def _check_length(self, tokens: int, bound: str = "", advice: str = "") -> None:
        if tokens >= self.max_length:
            raise InputError(
                f"the prompt has {bound}{tokens} tokens, but the maximum context length is "
                f"{self.max_length} tokens, the answer included{advice}"
            )
