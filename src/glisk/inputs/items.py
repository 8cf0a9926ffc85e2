"""Decodes media into prompt items, and remembers layouts so that history is not decoded again."""

import hashlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from glisk.config.settings import Settings
from glisk.errors import InputError, one_line
from glisk.inputs.interrupts import Interrupt, never, run_on
from glisk.inputs.lazy_data import DataBudget, LazyData
from glisk.inputs.messages import Media, naming
from glisk.inputs.modalities import MODALITIES, MediaInput
from glisk.inputs.sizing import MediaOptions
from glisk.lru import Lru
from glisk.media.blob import Blob
from glisk.media.image import as_shown
from glisk.media.limits import require_at_most
from glisk.models.processor import ProcessedMedia, Processor
from glisk.prompt.layout import Item, Layout, placeholders_of
from glisk.prompt.prompt import Piece, PieceData
from glisk.prompt.pruning import survivors

REMEMBERED_PIECES = 10_000  # About 2 MB of outlines.
OUTLINE_OVERHEAD = 4  # An outline's own size, in pieces.


class Outline(NamedTuple):
    """All that a prompt needs of an item, short of its pieces' data."""

    layout: Layout
    keys: list[bytes]
    data_bytes: int


def piece_key(data: PieceData, salt: bytes) -> bytes:
    """Weights and precision are not in the key, because only tiers are shared, and add them."""
    key = hashlib.sha256(salt + repr(data.shape).encode())
    key.update(np.ascontiguousarray(data).data)
    return key.digest()


class Items:
    """Thread-safe. Each kind of media is decoded on its own threads, since clips may take long."""

    def __init__(self, processor: Processor, settings: Settings) -> None:
        self._processor = processor
        self._settings = settings
        self._limits = settings.limits
        self._outlines: Lru[Outline] = Lru(REMEMBERED_PIECES)
        self._budget = DataBudget()
        threads = max(2, (os.cpu_count() or 1) // 4)
        self._decoders = {kind: ThreadPoolExecutor(threads, f"glisk-{kind}") for kind in MODALITIES}

    def pages(self, media: Media, options: MediaOptions) -> list[MediaInput]:
        """Returns a document's pages, or else the one image or clip. It reads only headers."""
        with naming(media.where):
            kind = media.kind
            source = media.source
            if kind not in self._processor.placeholders:
                raise InputError(f"this model takes no {kind}s")
            if isinstance(source, Image.Image):
                return [MediaInput(media.where, kind, self._snapshot(source, options), 0, options)]
            if not isinstance(source, Blob):
                raise InputError("the URL has not been fetched")
            if media.page is not None:
                pages = {1: media.page}
            else:
                pages = MODALITIES[kind].pages(source, options.pages, self._limits)
        if list(pages) == [1]:
            return [MediaInput(media.where, kind, source, pages[1], options)]
        return [
            MediaInput(f"{media.where}, page {number}", kind, source, page, options)
            for number, page in pages.items()
        ]

    def decode(self, media: MediaInput, interrupt: Interrupt = never) -> ProcessedMedia:
        interrupt()
        return MODALITIES[media.kind].decode(media, self._processor, self._limits, interrupt)

    def item(self, media: MediaInput, salt: bytes, interrupt: Interrupt) -> Item:
        """Decodes the media, unless its outline is remembered."""
        interrupt()
        decoders = self._decoders[media.kind]
        data = None
        with naming(media.where):
            name = (_digest(media.source), media.kind, media.page, media.options, salt)
            outline = self._outlines.use(name)
            if outline is None:
                outline, data = run_on(
                    decoders, lambda abandoned: self._outline(media, salt, abandoned), interrupt
                )
                self._outlines.put(name, outline, len(outline.keys) + OUTLINE_OVERHEAD)
        keys = outline.keys
        source = LazyData(
            self._budget,
            outline.data_bytes,
            lambda: decoders.submit(self._decode_again, media, salt, keys),
        )
        if data is not None:
            source.offer(data)
        encoder = MODALITIES[media.kind].encoder
        pieces = [Piece(key, encoder, source, index) for index, key in enumerate(keys)]
        return Item(media.kind, outline.layout, pieces, self._survivors(media, outline.layout))

    def _outline(
        self, media: MediaInput, salt: bytes, interrupt: Interrupt
    ) -> tuple[Outline, Sequence[PieceData]]:
        processed = self.decode(media, interrupt)
        keys = [piece_key(data, salt) for data in processed.pixels]
        size = sum(data.nbytes for data in processed.pixels)
        return Outline(processed.layout, keys, size), processed.pixels

    def _decode_again(
        self, media: MediaInput, salt: bytes, keys: list[bytes]
    ) -> Sequence[PieceData]:
        with naming(media.where):
            outline, data = self._outline(media, salt, never)
            if outline.keys != keys:
                raise InputError("the file changed while it was in use")
        return data

    def _snapshot(self, image: Image.Image, options: MediaOptions) -> Image.Image:
        """Returns a copy as a viewer shows it, since the caller may change the original."""
        require_at_most(image.width * image.height, self._limits.pixels, "pixels")
        try:
            shown = as_shown(image, options.background)
        except (OSError, ValueError) as error:
            raise InputError(f"the image cannot be read: {one_line(error)}") from error
        return shown.copy() if shown is image else shown

    def _survivors(self, media: MediaInput, layout: Layout) -> int | None:
        """Returns how many of the item's tokens EVS is to keep, or None for all."""
        if not MODALITIES[media.kind].prunable or self._settings.video_pruning_method != "evs":
            return None
        sizes = [placeholder.tokens for placeholder in placeholders_of(layout)]
        keep = survivors(sum(sizes), self._settings.video_pruning_rate, at_least=sizes[0])
        return keep if keep < sum(sizes) else None


def _digest(source: Blob | Image.Image) -> bytes:
    if isinstance(source, Blob):
        return source.digest
    return b"pixels" + piece_key(np.asarray(source), b"")
