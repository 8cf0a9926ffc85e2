"""Chooses the pieces that are encoded together, and runs them a slice at a time."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import dropwhile
from typing import NamedTuple

from glisk.backends.ops import Tensor
from glisk.engine.protocols import ModelRunner
from glisk.engine.sequence import Sequence
from glisk.prompt.prompt import Piece, PieceData


class EncoderInput(NamedTuple):
    piece: Piece
    data: PieceData
    owner: Sequence  # Whose usage it counts for.


class EncoderBatch:
    """A batch that an encoder is working on. Somebody waits for its first piece."""

    def __init__(self, model: ModelRunner, entries: list[EncoderInput]) -> None:
        first = entries[0].piece
        self.entries = entries
        self.key = first.key
        self.results: list[Tensor] = []  # They stay here while the cache is full of pinned ones.
        self._steps = model.encode(first.encoder, [entry.data for entry in entries], first.adapter)

    def advance(self, seconds: float) -> float:
        """Encodes for about this long, or to the end. Returns how long that was."""
        began = time.perf_counter()
        while not self.results:
            try:
                next(self._steps)
            except StopIteration as done:
                self.results = done.value
            if time.perf_counter() - began >= seconds:
                break
        return time.perf_counter() - began


def fill_batch(
    first: EncoderInput,
    waits: Mapping[Sequence, Piece],
    is_wanted: Callable[[Piece], bool],
    budget: int,
) -> list[EncoderInput]:
    """Adds the pieces that sequences wait for, and their later ones, up to `budget` tokens."""
    batch = {first.piece.key: first}
    kind = first.piece.encoder, first.piece.adapter
    for sequence, awaited in ({first.owner: first.piece} | dict(waits)).items():
        for piece, tokens in _pieces_from(sequence, awaited):
            if piece is not first.piece:
                if piece.key in batch or (piece.encoder, piece.adapter) != kind:
                    continue
                if tokens > budget:
                    return list(batch.values())
                data = _ready_data(piece) if is_wanted(piece) else None
                if data is None:
                    continue
                batch[piece.key] = EncoderInput(piece, data, sequence)
            budget -= tokens
    return list(batch.values())


def _pieces_from(sequence: Sequence, first: Piece) -> Iterator[tuple[Piece, int]]:
    """Yields the prompt's pieces from this one on, each with its number of tokens."""
    tokens: Counter[Piece] = Counter()
    for span in sequence.prompt.spans:
        tokens[span.piece] += len(span.rows)
    return dropwhile(lambda item: item[0] is not first, tokens.items())


def _ready_data(piece: Piece) -> PieceData | None:
    """Returns a piece's decoded data, if it is there. An error is left for when it comes first."""
    data = piece.source.request_if_room()
    if data is None or not data.done() or data.exception():
        return None
    return data.result()[piece.index]
