"""Decodes media into prompt items, and remembers layouts so that history is not decoded again."""

import hashlib
import itertools
from collections.abc import Generator, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from PIL import Image

from glisk.config.settings import Settings
from glisk.errors import InputError, TransientError, error_context, one_line
from glisk.inputs.lazy_data import DataBudget, LazyData
from glisk.inputs.media import Media, Waveform
from glisk.inputs.modalities import MODALITIES, MediaContent, MediaInput
from glisk.inputs.sizing import TRANSCRIBE_HINT, MediaOptions
from glisk.media import arrays, files
from glisk.media.appearance import Size, as_shown
from glisk.media.arrays import audio_from_array
from glisk.media.audio import SAMPLE_RATE, Audio
from glisk.media.blob import Blob
from glisk.media.limits import require_at_most
from glisk.media.workers import DECODERS
from glisk.models.processor import ProcessedMedia, Processor
from glisk.prompt.layout import Layout, MediaItem, placeholders_of
from glisk.prompt.prompt import AUDIO, VISION, Piece, PieceData
from glisk.prompt.pruning import retained_count
from glisk.utils.in_order import in_order
from glisk.utils.interrupts import Interrupt, interrupt_scope, never_interrupt, result_of
from glisk.utils.lru import LruCache

DECODERS_PER_REQUEST = DECODERS // 2
MAX_CACHED_PIECES = 10_000  # About 2 MB of outlines.
HASHED_SAMPLES = 60 * SAMPLE_RATE  # At a time.
OUTLINE_OVERHEAD = 4  # An outline's own size, in pieces.


class ItemOutline(NamedTuple):
    """All that a prompt needs of an item, short of its pieces' data."""

    layout: Layout
    keys: list[bytes]  # Of the pieces that have pixels, and then of those that have features.
    data_bytes: int
    size: Size

    def pieces(self, source: LazyData) -> list[Piece]:
        """Returns the piece of each placeholder."""
        placeholders = placeholders_of(self.layout)
        seen = sum(part.encoder == VISION and not part.resumes for part in placeholders)
        indices = {VISION: itertools.count(), AUDIO: itertools.count(seen)}
        latest: dict[str, Piece] = {}
        pieces = []
        for part in placeholders:
            if not part.resumes:
                index = next(indices[part.encoder])
                latest[part.encoder] = Piece(self.keys[index], part.encoder, source, index)
            pieces.append(latest[part.encoder])
        return pieces


def piece_key(data: PieceData, salt: bytes) -> bytes:
    """Hashes a piece's content. The tiers, which models share, add the model's identity."""
    key = hashlib.sha256(salt + repr(data.shape).encode())
    key.update(np.ascontiguousarray(data).data)
    return key.digest()


class MediaProcessor:
    """Decodes files and has the family's processor cut them into pieces, for any thread.

    Documents and each kind of media have their own threads, as they may be slow.
    """

    def __init__(self, processor: Processor, settings: Settings) -> None:
        self._processor = processor
        self._settings = settings
        self._limits = settings.limits
        self._outlines: LruCache[ItemOutline] = LruCache(MAX_CACHED_PIECES)
        self.budget = DataBudget(self._limits.pixel_bytes)
        self._threads = {
            sort: ThreadPoolExecutor(DECODERS, f"glisk-{sort}") for sort in (*MODALITIES, "pdf")
        }

    def kind_of(self, media: Media, interrupt: Interrupt) -> str:
        """Returns the kind that the content shows. Raises unless the model takes it."""
        kind = media.stated_kind or "image"
        if isinstance(media.source, Blob) and media.page is None:
            kind = files.kind_of(media.source, media.stated_kind, self._limits, interrupt)
        taken = self._processor.placeholders
        if kind in taken:
            return kind
        if kind == "audio":
            raise InputError(f"this model cannot hear; {TRANSCRIBE_HINT}")
        has_track = kind == "video" and "audio" in taken
        advice = "; an audio part takes a clip's sound alone" if has_track else ""
        raise InputError(f"this model takes no {kind}s{advice}")

    def pages(
        self, media: Media, kind: str, options: MediaOptions, interrupt: Interrupt
    ) -> list[MediaInput]:
        """Returns a document's pages, or else the one item. It reads only headers."""
        if isinstance(media.source, list):
            frames = tuple(self._image(frame, options) for frame in media.source)
            return [MediaInput(media.where, kind, frames, 0, options)]
        source = self._content(media, options)
        pages = {1: media.page or 0}
        if isinstance(source, Blob) and media.page is None:
            with error_context(media.where):
                pages = MODALITIES[kind].pages(source, options.pages, self._limits, interrupt)
        if list(pages) == [1]:
            return [MediaInput(media.where, kind, source, pages[1], options)]
        return [
            MediaInput(f"{media.where}, page {number}", kind, source, page, options)
            for number, page in pages.items()
        ]

    def decode(self, media: MediaInput, interrupt: Interrupt = never_interrupt) -> ProcessedMedia:
        """Decodes the media as soon as there is room for its pixels."""
        interrupt()
        decoding = MODALITIES[media.kind].open(media, self._processor, self._limits, interrupt)
        with self.budget.reserved(decoding.peak_bytes, interrupt):
            return decoding.run()

    def items(
        self, inputs: Sequence[MediaInput], salt: bytes, interrupt: Interrupt
    ) -> Generator[MediaItem, None, None]:
        """Yields each one's item, while the next are decoded. Closing it stops those."""
        with interrupt_scope() as abandoned:
            started = (self._start(media, salt, abandoned) for media in inputs)
            for decoding in in_order(started, DECODERS_PER_REQUEST):
                interrupt()
                yield result_of(decoding, interrupt)

    def _start(self, media: MediaInput, salt: bytes, interrupt: Interrupt) -> Future[MediaItem]:
        """Has the media decoded, unless its outline is remembered."""
        if media.is_excerpt_on_disk:  # Hashing the whole file would cost more than decoding this.
            return self._threads_for(media).submit(self._new_item, media, None, salt, interrupt)
        with error_context(media.where):
            track = None if media.track is None else _digest(media.track)
            name = (_digest(media.source), track, media.kind, media.page, media.options, salt)
        outline = self._outlines.use(name)
        if outline is None:
            return self._threads_for(media).submit(self._new_item, media, name, salt, interrupt)
        remembered: Future[MediaItem] = Future()
        remembered.set_result(self._item(media, outline, salt, None))
        return remembered

    def _new_item(
        self, media: MediaInput, name: Hashable | None, salt: bytes, interrupt: Interrupt
    ) -> MediaItem:
        with error_context(media.where):
            outline, data = self._outline(media, salt, interrupt)
        if name is not None:
            self._outlines.put(name, outline, len(outline.keys) + OUTLINE_OVERHEAD)
        return self._item(media, outline, salt, data)

    def _item(
        self, media: MediaInput, outline: ItemOutline, salt: bytes, data: Sequence[PieceData] | None
    ) -> MediaItem:
        keys = outline.keys
        source = LazyData(
            self.budget,
            outline.data_bytes,
            lambda: self._threads_for(media).submit(self._decode_again, media, salt, keys),
        )
        if data is not None:
            source.offer(data)
        keep = self._retained_tokens(media, outline.layout)
        return MediaItem(media.kind, outline.layout, outline.pieces(source), keep, outline.size)

    def _threads_for(self, media: MediaInput) -> ThreadPoolExecutor:
        is_pdf = isinstance(media.source, Blob) and files.is_pdf(media.source)
        return self._threads["pdf" if is_pdf else media.kind]

    def _outline(
        self, media: MediaInput, salt: bytes, interrupt: Interrupt
    ) -> tuple[ItemOutline, Sequence[PieceData]]:
        processed = self.decode(media, interrupt)
        pieces: list[PieceData] = [*processed.pixels, *processed.features]
        keys = [piece_key(data, salt) for data in pieces]
        size = sum(data.nbytes for data in pieces)
        return ItemOutline(processed.layout, keys, size, processed.size), pieces

    def _decode_again(
        self, media: MediaInput, salt: bytes, keys: list[bytes]
    ) -> Sequence[PieceData]:
        with error_context(media.where):
            outline, data = self._outline(media, salt, never_interrupt)
            if outline.keys != keys:
                raise TransientError("the file changed while it was in use")
        return data

    def _content(self, media: Media, options: MediaOptions) -> MediaContent:
        source = media.source
        if isinstance(source, Waveform):
            with error_context(media.where):
                return audio_from_array(source.samples, source.rate, self._limits)
        return source if isinstance(source, Audio) else self._image(media, options)

    def _image(self, media: Media, options: MediaOptions) -> Blob | Image.Image:
        source = media.source
        with error_context(media.where):
            if isinstance(source, np.ndarray):
                source = arrays.image_from_array(source)
            if isinstance(source, Image.Image):
                return self._snapshot(source, options)
            if not isinstance(source, Blob):
                raise InputError("it is not one picture, or its URL has not been fetched")
        return source

    def _snapshot(self, image: Image.Image, options: MediaOptions) -> Image.Image:
        """Returns a copy as a viewer shows it, since the caller may change the original."""
        require_at_most(image.width * image.height, self._limits.pixels, "pixels")
        try:
            shown = as_shown(image, options.background)
        except (OSError, ValueError) as error:
            raise InputError(f"the image cannot be read: {one_line(error)}") from error
        return shown.copy() if shown is image else shown

    def _retained_tokens(self, media: MediaInput, layout: Layout) -> int | None:
        """Returns how many of the frames' tokens EVS is to keep, or None for all."""
        if not MODALITIES[media.kind].prunable or self._settings.video_pruning_method != "evs":
            return None
        sizes = [part.tokens for part in placeholders_of(layout) if part.encoder == VISION]
        keep = retained_count(sum(sizes), self._settings.video_pruning_rate, minimum=sizes[0])
        return keep if keep < sum(sizes) else None


def _digest(source: MediaContent | tuple[MediaContent, ...]) -> bytes:
    if isinstance(source, tuple):
        return b"frames" + hashlib.sha256(b"".join(map(_digest, source))).digest()
    if isinstance(source, Blob):
        return source.digest
    if isinstance(source, Audio):
        digest = hashlib.sha256()
        for start in range(0, len(source), HASHED_SAMPLES):
            digest.update(source.read(start, start + HASHED_SAMPLES).data)
        return b"sound" + digest.digest()
    return b"pixels" + piece_key(np.asarray(source), b"")
