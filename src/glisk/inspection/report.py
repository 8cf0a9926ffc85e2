"""Works out how files become a prompt, and says so in words."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
from PIL import Image

from glisk.config.settings import Settings
from glisk.engine.encoder_cache import EncoderCache
from glisk.engine.scoring import Scorer
from glisk.inputs.conversation import Conversation, PromptOptions, fetch_links, links
from glisk.inputs.items import MediaInput
from glisk.media import files
from glisk.media.blob import Blob
from glisk.models.processor import ProcessedMedia
from glisk.prompt.layout import Placeholder, placeholders_of
from glisk.prompt.prompt import Ints, Prompt
from glisk.runtime.loading import load, load_prompter, open_checkpoint

PREVIEW = 1400, 1400


@dataclass(frozen=True)
class View:
    """One picture, page or clip."""

    name: str
    draft: ProcessedMedia
    rows: Sequence[Ints]  # Of each slot: those that are in the prompt.
    size: tuple[int, int] | None = None  # Of a picture, before resizing.
    preview: Image.Image | None = None

    @property
    def slots(self) -> list[Placeholder]:
        return placeholders_of(self.draft.layout)

    @property
    def summary(self) -> str:
        slot, pixels, count = self.slots[0], self.draft.pixels[0], len(self.slots)
        tokens, whole = sum(map(len, self.rows)), sum(slot.tokens for slot in self.slots)
        pieces = f"{count} piece{'s' * (count > 1)} of {pixels.shape[2]}x{pixels.shape[1]} pixels"
        pieces += f" and {slot.width}x{slot.height} tokens: {tokens} tokens"
        if self.size:
            return f"{self.size[0]}x{self.size[1]} becomes {pieces}"
        groups = self.draft.groups
        sampled = (
            f"{len(groups) * len(pixels)} frames "
            f"from {groups[0].seconds[0]:.1f} to {groups[-1].seconds[-1]:.1f} s"
        )
        dropped = f", {(len(groups) - count) * len(pixels)} pruned," if count < len(groups) else ""
        return f"{sampled}{dropped} become {pieces}" + (
            f" after pruning {whole - tokens}" if tokens < whole else ""
        )


@dataclass(frozen=True)
class Report:
    model: str
    max_length: int
    prompt: Prompt
    views: Sequence[View]

    @property
    def summary(self) -> str:
        total, media = len(self.prompt), sum(len(span.rows) for span in self.prompt.spans)
        text = f"{total} prompt tokens: {media} from media and {total - media} of text"
        return text + (
            f", too many for the context of {self.max_length}" if total >= self.max_length else ""
        )


def inspect(settings: Settings, messages: object, options: PromptOptions) -> Report:
    """Weights are loaded only for EVS, which ranks tokens by the tower's output."""
    prompter = load_prompter(open_checkpoint(settings, weights=False), settings)
    given = Conversation(prompter.reader(trusted=True).turns(messages), options)
    if pending := links(given):
        asyncio.run(fetch_links(pending, settings))
    whole = prompter.build(given, must_fit=False)
    prompt = _pruned(whole, settings) if whole.prunings else whole
    survivors = {span.piece: np.asarray(span.rows, np.int32) for span in prompt.spans}
    rows = (survivors.get(span.piece, np.empty(0, np.int32)) for span in whole.spans)
    views = []
    for subject in (s for pages in prompter.subjects(given.media, options) for s in pages):
        draft = prompter.items.draft(subject)
        own = list(islice(rows, len(draft.pixels)))
        views.append(View(subject.where, draft, own, *_original(subject, settings)))
    return Report(settings.model, prompter.max_length, prompt, views)


def _original(
    subject: MediaInput, settings: Settings
) -> tuple[tuple[int, int] | None, Image.Image | None]:
    if subject.kind != "image" or not isinstance(subject.source, Blob):
        return None, None
    picture = files.open_page(
        subject.source, subject.page, subject.options.background, settings.limits
    )
    size = picture.size
    picture.thumbnail(PREVIEW)
    return size, picture


def _pruned(prompt: Prompt, settings: Settings) -> Prompt:
    network, cache = load(settings).network, EncoderCache(1)
    scoring = Scorer(network, cache).pruned(prompt)
    while True:
        try:
            piece = next(scoring)
        except StopIteration as done:
            pruned: Prompt = done.value
            return pruned
        steps = network.encode(piece.source.request().result()[piece.index])
        while piece.key not in cache:
            try:
                next(steps)
            except StopIteration as done:
                cache.add(piece.key, done.value)
