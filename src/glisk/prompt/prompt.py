"""The `Prompt`: one immutable value per request, which the engine only ever slices."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.utils.types import Ints

Pixels: TypeAlias = NDArray[np.uint8]  # [frames, height, width, RGB], at the tower's size.
PieceData: TypeAlias = NDArray[Any]  # An encoder's input: `Pixels`, or features [frames, bands].

VISION = "vision"  # The name of the encoder of images and video frames.
AUDIO = "audio"


@dataclass(frozen=True, eq=False)
class Adapter:
    """A LoRA adapter that a back end has loaded."""

    key: bytes  # Equal keys mean equal weights.
    weights: object  # The back end's `LoraWeights`.
    encoders: frozenset[str]  # Those that it changes.
    source: object = None  # Its factors as they were read, if other ranks will need them.


class PieceSource(Protocol):
    """Holds the data of one media item's pieces, or can decode it again."""

    def request(self) -> Future[Sequence[PieceData]]:
        """Returns every piece's data, without blocking. If need be, another thread decodes it,
        and other sources drop theirs to make room.
        """

    def request_if_room(self) -> Future[Sequence[PieceData]] | None:
        """Does what `request` does, unless another source would have to drop its data."""

    def release(self) -> None:
        """Drops the data. A later `request` still works."""


@dataclass(frozen=True, eq=False, slots=True)
class Piece:
    """The smallest input that an encoder takes on its own: a tile, a crop, a pair of frames."""

    key: bytes  # Equal keys mean equal embeddings.
    encoder: str
    source: PieceSource
    index: int  # Among the source's pieces.
    adapter: Adapter | None = None

    def adapted(self, adapter: Adapter) -> "Piece":
        """Returns it with the adapter and a new key, if the adapter changes its tower."""
        if self.encoder not in adapter.encoders:
            return self
        return replace(self, key=hashlib.sha256(self.key + adapter.key).digest(), adapter=adapter)

    def data(self) -> PieceData:
        """Returns the encoder's input. It may block, so it is not for the engine's thread."""
        return self.source.request().result()[self.index]


@dataclass(frozen=True, eq=False, slots=True)
class Span:
    """A run of prompt tokens, [start, stop), that these rows of a piece's embeddings fill."""

    start: int
    piece: Piece
    rows: range | Ints
    bidirectional: bool = False  # Its tokens all see each other.
    resumes: bool = False  # An earlier span has the piece's earlier rows.

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)

    def rows_within(self, start: int, stop: int) -> range | Ints:
        """Returns the rows that fill tokens [start, stop)."""
        return self.rows[max(start - self.start, 0) : stop - self.start]


@dataclass(frozen=True)
class Pruning:
    """A video that is yet to be pruned to `keep` tokens. `spans` index `Prompt.spans`."""

    spans: Sequence[int]
    keep: int


@dataclass(frozen=True, eq=False)
class Prompt:
    """A request's tokens with their positions, and the spans that media fill."""

    token_ids: Ints
    positions: Ints  # [axes, tokens]
    next_position: int  # The first generated token's position, on every axis.
    spans: tuple[Span, ...] = ()  # In order, none empty.
    prunings: tuple[Pruning, ...] = ()  # Still to be done: they need embeddings.
    salt: bytes = b""  # Prompts share cached blocks only if their salts are equal.
    image_sizes: tuple[tuple[int, int], ...] = ()  # Each image's width and height, as resized.
    text: str | None = None  # With one marker for each media item.
    position_unit: int = 1  # From the position of one token of text to the next.
    bidirectional: bool = False  # All its tokens see each other.
    adapter: Adapter | None = None

    def __len__(self) -> int:
        return len(self.token_ids)

    def adapted(self, adapter: Adapter | None) -> "Prompt":
        """Returns the prompt with an adapter, and with cache keys that only that adapter shares."""
        if adapter is None:
            return self
        pieces = {span.piece: span.piece.adapted(adapter) for span in self.spans}
        spans = tuple(replace(span, piece=pieces[span.piece]) for span in self.spans)
        salt = hashlib.sha256(self.salt + adapter.key).digest()
        return replace(self, spans=spans, salt=salt, adapter=adapter)

    @property
    def pruned_length(self) -> int:
        """The length once the `prunings` are done."""
        length = len(self)
        for pruning in self.prunings:
            length -= sum(len(self.spans[index].rows) for index in pruning.spans) - pruning.keep
        return length

    def text_ids(self) -> list[int]:
        """Returns the ids of the tokens that are in no span."""
        is_text = np.ones(len(self), bool)
        for span in self.spans:
            is_text[span.start : span.stop] = False
        ids: list[int] = self.token_ids[is_text].tolist()
        return ids

    def spans_within(self, start: int, stop: int) -> tuple[Span, ...]:
        """Returns the spans that have a token in [start, stop)."""
        if not self.spans or start >= min(stop, self.spans[-1].stop):
            return ()
        first = bisect_right(self.spans, start, key=lambda span: span.stop)
        last = bisect_left(self.spans, stop, key=lambda span: span.start)
        return self.spans[first:last]

    def can_split_at(self, index: int) -> bool:
        """Returns whether the tokens before `index` can be computed without the later ones."""
        if self.bidirectional:
            return not 0 < index < len(self)
        return self._bidirectional_span_across(index) is None

    def chunk_end(self, start: int, stop: int) -> int:
        """Moves a chunk's end out of any bidirectional span: back, or on if it would be empty."""
        if self.bidirectional:
            return len(self)
        span = self._bidirectional_span_across(stop)
        if span is None:
            return stop
        return span.start if span.start > start else span.stop

    def positions_within(self, start: int, stop: int) -> Ints:
        """Returns the positions of [start, stop), which may include generated tokens."""
        known = self.positions[:, start:stop]
        if stop <= len(self):
            return known
        axes, count = known.shape
        unit = self.position_unit
        shift = self.next_position - len(self) * unit
        positions = np.empty((axes, stop - start), np.int32)
        positions[:, :count] = known
        positions[:, count:] = range((start + count) * unit + shift, stop * unit + shift, unit)
        return positions

    def _bidirectional_span_across(self, index: int) -> Span | None:
        for span in self.spans_within(index, index + 1):
            if span.bidirectional and span.start < index:
                return span
        return None
