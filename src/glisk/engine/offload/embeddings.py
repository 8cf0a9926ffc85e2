"""Copies embeddings to the tiers, and asks the tiers for them ahead of need."""

from concurrent.futures import Future
from dataclasses import dataclass
from itertools import dropwhile, islice

from glisk.backends.ops import Tensor
from glisk.engine.encoder.cache import EncoderCache
from glisk.engine.offload.stack import TierStack
from glisk.engine.protocols import ModelRunner
from glisk.engine.sequence import Sequence
from glisk.prompt.prompt import Piece

KEY_PREFIX = b"piece"


@dataclass(eq=False)
class PieceOffload:
    """Stores and loads embeddings."""

    tiers: TierStack
    model: ModelRunner
    cache: EncoderCache
    ahead: int  # A sequence's pieces are asked for so many at once, to spread them over encoders.

    def __post_init__(self) -> None:
        self._loads: dict[bytes, Future[bytes | None]] = {}
        self._upcoming: dict[Sequence, list[Piece]] = {}

    def store(self, key: bytes, embeddings: Tensor) -> None:
        if self.tiers.has_stores:
            value = self.model.serialize(embeddings)
            self.tiers.store([KEY_PREFIX + key], lambda: [value], len(value))

    def load(self, sequence: Sequence, piece: Piece) -> Future[bytes | None]:
        """Returns the load of a piece that is not cached. Starts it and the next few if need be."""
        if piece.key not in self._loads or self._upcoming.get(sequence, [])[:1] != [piece]:
            self._prefetch(sequence, piece)
        return self._loads[piece.key]

    def has_missed(self, key: bytes) -> bool:
        """Returns whether the tiers were asked for the piece, and do not have it."""
        load = self._loads.get(key)
        return load is not None and load.done() and load.result() is None

    def drop_load(self, key: bytes) -> None:
        """Forgets a load whose piece has reached the cache."""
        self._loads.pop(key, None)

    def remove(self, sequence: Sequence) -> None:
        if self._upcoming.pop(sequence, None):
            self._cancel_unwanted()

    def _prefetch(self, sequence: Sequence, first: Piece) -> None:
        pieces = dict.fromkeys(span.piece for span in sequence.prompt.spans)
        from_first = dropwhile(lambda piece: piece is not first, pieces)
        missing = (piece for piece in from_first if piece.key not in self.cache)
        self._upcoming[sequence] = list(islice(missing, self.ahead))
        self._cancel_unwanted()
        for piece in self._upcoming[sequence]:
            if piece.key not in self._loads:
                self._loads[piece.key] = self._start_load(piece)

    def _start_load(self, piece: Piece) -> Future[bytes | None]:
        key = KEY_PREFIX + piece.key
        if piece.adapter:  # Remote encoders have none.
            return self.tiers.load(key)
        return self.tiers.load_or_encode(key, piece.encoder, piece.data)

    def _cancel_unwanted(self) -> None:
        wanted = {piece.key for pieces in self._upcoming.values() for piece in pieces}
        for key in self._loads.keys() - wanted:
            self._loads.pop(key).cancel()
