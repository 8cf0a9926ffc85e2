"""Works out how files become a prompt, and says so in words."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
from PIL import Image

from glisk.config.settings import Settings
from glisk.engine.encoder.cache import EncoderCache
from glisk.engine.encoder.scoring import PruningScorer
from glisk.inputs.conversation import Conversation, PromptOptions, fetch_links, links
from glisk.inputs.modalities import MediaInput
from glisk.loading.load import load, load_input_processor_alone
from glisk.media import files
from glisk.media.audio import SAMPLE_RATE
from glisk.media.blob import Blob
from glisk.models.audio.features import HOP_LENGTH
from glisk.models.encoder import run_to_end
from glisk.models.processor import ProcessedMedia
from glisk.prompt.layout import Placeholder, placeholders_of
from glisk.prompt.prompt import AUDIO, VISION, Piece, Prompt
from glisk.utils.types import Ints

PREVIEW = (1400, 1400)


@dataclass(frozen=True)
class ItemView:
    """One image, page, video or audio item, as the model gets it."""

    name: str
    processed: ProcessedMedia
    rows: Sequence[Ints]  # For each piece that has pixels, its rows that are in the prompt.
    size: tuple[int, int] | None = None  # Of an image, before resizing.
    preview: Image.Image | None = None

    @property
    def placeholders(self) -> list[Placeholder]:
        """The placeholder of each piece that has pixels, with all of its rows."""
        parts = placeholders_of(self.processed.layout)
        firsts = [part for part in parts if part.encoder == VISION and not part.resumes]
        return [replace(part, part=None) for part in firsts]

    @property
    def summary(self) -> str:
        if not self.processed.features:
            return self._vision_summary
        if not self.processed.pixels:
            return self._audio_summary
        return f"{self._vision_summary}; {self._audio_summary}"

    @property
    def _audio_summary(self) -> str:
        features = self.processed.features
        seconds = sum(map(len, features)) * HOP_LENGTH / SAMPLE_RATE
        parts = placeholders_of(self.processed.layout)
        tokens = sum(part.tokens for part in parts if part.encoder == AUDIO)
        return f"{seconds:.1f} s of sound become {_counted(len(features))}: {tokens} tokens"

    @property
    def _vision_summary(self) -> str:
        grid = self.placeholders[0]
        count = len(self.placeholders)
        group_size, height, width, _ = self.processed.pixels[0].shape
        tokens = sum(map(len, self.rows))
        pieces = (
            f"{_counted(count)} of {width}x{height} pixels "
            f"and {grid.width}x{grid.height} tokens: {tokens} tokens"
        )
        if self.size:
            return f"{self.size[0]}x{self.size[1]} becomes {pieces}"
        groups = self.processed.groups
        text = f"{len(groups) * group_size} frames "
        text += f"from {groups[0].seconds[0]:.1f} to {groups[-1].seconds[-1]:.1f} s"
        if count < len(groups):
            text += f", {(len(groups) - count) * group_size} pruned,"
        text += f" become {pieces}"
        if pruned := sum(placeholder.tokens for placeholder in self.placeholders) - tokens:
            text += f" after pruning {pruned}"
        return text


def _counted(pieces: int) -> str:
    return f"{pieces} {'pieces' if pieces > 1 else 'piece'}"


@dataclass(frozen=True)
class Report:
    model: str
    max_length: int
    prompt: Prompt
    views: Sequence[ItemView]

    @property
    def summary(self) -> str:
        total = len(self.prompt)
        media = sum(len(span.rows) for span in self.prompt.spans)
        text = f"{total} prompt tokens: {media} from media and {total - media} of text"
        if total >= self.max_length:
            text += f", too many for the context of {self.max_length}"
        return text


def inspect(settings: Settings, messages: object, options: PromptOptions) -> Report:
    """Builds the prompt. Weights are loaded only for EVS, which needs the tower's output."""
    input_processor = load_input_processor_alone(settings)
    given = Conversation(input_processor.parser(trusted=True).turns(messages), options)
    if pending := links(given):
        asyncio.run(fetch_links(pending, settings))
    whole = input_processor.build(given, must_fit=False)
    prompt = _pruned(whole, settings) if whole.prunings else whole
    retained: dict[Piece, list[int]] = {span.piece: [] for span in whole.spans}
    for span in prompt.spans:
        retained[span.piece].extend(span.rows)
    rows = (np.array(own, np.int32) for piece, own in retained.items() if piece.encoder == VISION)
    views = []
    for pages in input_processor.pages(given.media, options):
        for media in pages:
            processed = input_processor.items.decode(media)
            own_rows = list(islice(rows, len(processed.pixels)))
            views.append(ItemView(media.where, processed, own_rows, *_original(media, settings)))
    return Report(settings.model, input_processor.max_length, prompt, views)


def _original(
    media: MediaInput, settings: Settings
) -> tuple[tuple[int, int] | None, Image.Image | None]:
    """Returns an image's own size, and a preview of it."""
    if media.kind != "image" or not isinstance(media.source, Blob):
        return None, None
    image = files.open_page(media.source, media.page, media.options.background, settings.limits)
    size = image.size
    image.thumbnail(PREVIEW)
    return size, image


def _pruned(prompt: Prompt, settings: Settings) -> Prompt:
    model_runner = load(settings).runner
    cache = EncoderCache(1)
    scoring = PruningScorer(model_runner, cache).pruned(prompt)
    try:
        while True:
            piece = next(scoring)
            (embeddings,) = run_to_end(model_runner.encode(piece.encoder, [piece.data()]))
            cache.add(piece.key, embeddings)
    except StopIteration as done:
        pruned: Prompt = done.value
        return pruned
