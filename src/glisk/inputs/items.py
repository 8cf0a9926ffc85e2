"""Decodes media into prompt items, and remembers layouts so that history is not decoded again."""

import contextlib
import hashlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np
from PIL import Image

from glisk.config.settings import Settings
from glisk.errors import InputError, one_line
from glisk.inputs.messages import Media, naming
from glisk.inputs.sizing import MediaOptions
from glisk.lru import Lru
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.image import as_shown
from glisk.media.limits import require_at_most
from glisk.models.processor import ProcessedMedia, Processor
from glisk.prompt.layout import Item, Layout, placeholders_of
from glisk.prompt.prompt import VISION, Piece, Pixels
from glisk.prompt.pruning import survivors

Result = TypeVar("Result")
Interrupt: TypeAlias = Callable[[], None]  # Raises if the result is no longer wanted.

LAYOUT_PIECES = 10_000  # About 2 MB of remembered layouts.
# Waiting requests hold no more pixels than this. The rest are decoded again when their turn comes,
# which costs a fiftieth of encoding them.
WAITING_PIXEL_BYTES = 256 << 20


def never() -> None:
    """The `Interrupt` of work that is always wanted."""


@contextlib.contextmanager
def abandonable() -> Iterator[Interrupt]:
    """An `Interrupt` that raises once the block has been left."""
    left = threading.Event()

    def interrupt() -> None:
        if left.is_set():
            raise CancelledError

    try:
        yield interrupt
    finally:
        left.set()


def piece_keys(pixels: Sequence[Pixels], salt: bytes) -> list[bytes]:
    """Weights and precision are not in the key, because only tiers are shared, and add them."""
    keys = []
    for piece in pixels:
        key = hashlib.sha256(salt + repr(piece.shape).encode())
        key.update(np.ascontiguousarray(piece).data)
        keys.append(key.digest())
    return keys


class LazyPixels:
    """A `PieceSource` that decodes its file again if it has to."""

    def __init__(self, reload: Callable[[], Future[Sequence[Pixels]]]) -> None:
        self.bytes_held = 0
        self._reload = reload
        self._lock = threading.Lock()  # A tier's threads ask too.
        self._pixels: Future[Sequence[Pixels]] | None = None

    def hold(self, pixels: Sequence[Pixels]) -> None:
        self.bytes_held = sum(piece.nbytes for piece in pixels)
        self._pixels = Future()
        self._pixels.set_result(pixels)

    def request(self) -> Future[Sequence[Pixels]]:
        with self._lock:
            self._pixels = pixels = self._pixels or self._reload()
        return pixels

    def release(self) -> None:
        self.bytes_held, self._pixels = 0, None


@dataclass(frozen=True)
class MediaInput:
    """One image, page or clip, with all that decides its pixels."""

    where: str
    kind: str
    source: Blob | Image.Image
    page: int
    options: MediaOptions


class Items:
    """Thread-safe. Decoding has a few threads of its own, apart for video, which may take long."""

    def __init__(self, processor: Processor, settings: Settings) -> None:
        self._processor, self._settings, self._limits = processor, settings, settings.limits
        self._layouts: Lru[tuple[Layout, list[bytes]]] = Lru(LAYOUT_PIECES)
        self._holders: weakref.WeakSet[LazyPixels] = weakref.WeakSet()
        self._lock = threading.Lock()
        threads = max(2, (os.cpu_count() or 1) // 4)
        self._decoders = {k: ThreadPoolExecutor(threads, f"glisk-{k}") for k in ("image", "video")}

    def subjects(self, media: Media, options: MediaOptions) -> list[MediaInput]:
        """Reads only headers."""
        with naming(media.where):
            kind, source, pages = media.kind, media.source, [0]
            if isinstance(source, Image.Image):
                source = self._snapshot(source, options)
            elif not isinstance(source, Blob):
                raise InputError("the URL has not been fetched")
            elif media.page is not None:
                pages = [media.page]
            elif kind == "image":
                pages = files.pages_of(source, self._limits)
            if kind not in self._processor.placeholders:
                raise InputError(f"this model takes no {kind}s")
        names = (
            [f"{media.where}, page {i + 1}" for i in range(len(pages))]
            if pages[1:]
            else [media.where]
        )
        return [
            MediaInput(name, kind, source, page, options)
            for name, page in zip(names, pages, strict=True)
        ]

    def items(
        self, subjects: Sequence[MediaInput], salt: bytes, interrupt: Interrupt
    ) -> Iterator[Item]:
        for subject in subjects:
            interrupt()
            with naming(subject.where):
                item = self._item(subject, salt, interrupt)
            yield item

    def draft(self, subject: MediaInput, interrupt: Interrupt = never) -> ProcessedMedia:
        interrupt()
        source, sizing, background = (
            subject.source,
            subject.options.sizing,
            subject.options.background,
        )
        if isinstance(source, Image.Image):
            return self._processor.image(source, sizing)
        if subject.kind == "image":
            page = files.open_page(source, subject.page, background, self._limits)
            return self._processor.image(page, sizing)
        return self._processor.video(
            files.open_clip(source, background, self._limits, interrupt), sizing
        )

    def _snapshot(self, image: Image.Image, options: MediaOptions) -> Image.Image:
        require_at_most(image.width * image.height, self._limits.pixels, "pixels")
        try:
            shown = as_shown(image, options.background)
        except (OSError, ValueError) as error:
            raise InputError(f"the image cannot be read: {one_line(error)}") from error
        return shown.copy() if shown is image else shown

    def _item(self, subject: MediaInput, salt: bytes, interrupt: Interrupt) -> Item:
        def decode(interrupt: Interrupt) -> tuple[ProcessedMedia, list[bytes]]:
            draft = self.draft(subject, interrupt)
            return draft, piece_keys(draft.pixels, salt)

        def decode_again() -> Sequence[Pixels]:
            with naming(subject.where):
                draft, found = decode(never)
                if found != keys:
                    raise InputError("the file changed while it was in use")
            return draft.pixels

        decoders = self._decoders[subject.kind]
        pixels = LazyPixels(lambda: decoders.submit(decode_again))
        name = _digest(subject.source), subject.kind, subject.page, subject.options, salt
        if known := self._layouts.use(name):
            layout, keys = known
        else:
            draft, keys = _awaited(decoders, decode, interrupt)
            layout = draft.layout
            self._layouts.put(name, (layout, keys), len(keys) + 4)
            with self._lock:
                if sum(holder.bytes_held for holder in self._holders) < WAITING_PIXEL_BYTES:
                    pixels.hold(draft.pixels)
                    self._holders.add(pixels)
        pieces = [Piece(key, VISION, pixels, index) for index, key in enumerate(keys)]
        return Item(subject.kind, layout, pieces, self._survivors(subject, layout))

    def _survivors(self, subject: MediaInput, layout: Layout) -> int | None:
        if subject.kind != "video" or self._settings.video_pruning_method != "evs":
            return None
        sizes = [slot.tokens for slot in placeholders_of(layout)]
        keep = survivors(sum(sizes), self._settings.video_pruning_rate, sizes[0])
        return keep if keep < sum(sizes) else None


def _awaited(
    threads: Executor, work: Callable[[Interrupt], Result], interrupt: Interrupt
) -> Result:
    """`work` is interrupted as soon as this stops waiting, for whatever reason, Ctrl-C included."""
    with abandonable() as abandoned:
        future = threads.submit(work, abandoned)
        while not wait([future], 0.05).done:
            interrupt()
        return future.result()


def _digest(source: Blob | Image.Image) -> bytes:
    return (
        source.digest
        if isinstance(source, Blob)
        else piece_keys([np.asarray(source)], b"")[0] + b"*"
    )
