"""Gets sequences the embeddings of their pieces: from the cache, from a tier, or by encoding."""

from collections import deque
from dataclasses import dataclass

from glisk.backends.ops import Tensor
from glisk.engine.encoder.batches import EncoderBatch, EncoderInput, fill_batch
from glisk.engine.encoder.cache import EncoderCache
from glisk.engine.fair_queue import FairQueue
from glisk.engine.offload.embeddings import PieceOffload
from glisk.engine.protocols import ModelRunner
from glisk.engine.sequence import Sequence
from glisk.engine.stats import EngineStats
from glisk.prompt.prompt import Piece, Span


class EncoderError(Exception):
    """A piece that this sequence needs could not be encoded."""

    def __init__(self, sequence: Sequence, cause: Exception) -> None:
        self.sequence = sequence
        self.cause = cause


@dataclass(frozen=True)
class PieceWait:
    piece: Piece
    span: Span | None  # To be pinned as soon as the piece arrives.


def _media_tokens_left(sequence: Sequence) -> int:
    return sum(len(span.rows) for span in sequence.prompt.spans if span.stop > sequence.computed)


@dataclass(eq=False)
class EncoderQueue:
    """Encodes the piece that the first sequence in a `FairQueue` waits for, together with others
    that are or will be wanted, up to `batch_tokens`. It is the scheduler's `EncoderInputs`.

    A sequence pins embeddings only between reaching a span and passing it. So one that waits holds
    no pin for long, and sequences cannot deadlock over the cache. A piece that has several spans is
    not pinned between them, and is encoded again if it has been evicted.
    """

    model: ModelRunner
    cache: EncoderCache
    offload: PieceOffload | None
    stats: EngineStats
    batch_tokens: int = 0

    def __post_init__(self) -> None:
        self._waits: dict[Sequence, PieceWait] = {}
        self._pins: dict[Sequence, deque[Span]] = {}
        self._queue = FairQueue(_media_tokens_left)
        self._batch: EncoderBatch | None = None
        self._early: set[bytes] = set()  # Encoded ahead of need, so that their first use is no hit.

    def is_ready(self, sequence: Sequence) -> bool:
        return sequence not in self._waits

    def ready_until(self, sequence: Sequence, start: int, stop: int) -> int:
        for span in sequence.prompt.spans_within(start, stop):
            if span in self._pins.get(sequence, ()):
                continue
            if span.piece.key not in self.cache:
                self._waits[sequence] = PieceWait(span.piece, span)
                return max(start, span.start)
            self._pin(sequence, span)
            if span.piece.key in self._early:
                self._early.remove(span.piece.key)
            elif not span.resumes:
                self.stats.piece_hits += 1
        return stop

    def request(self, sequence: Sequence, piece: Piece) -> None:
        """Queues a piece without pinning it. Once it arrives, it stays until the next `advance`."""
        self._waits[sequence] = PieceWait(piece, None)

    def release(self, sequence: Sequence, before: int) -> None:
        pins = self._pins.get(sequence)
        while pins and pins[0].stop <= before:
            self.cache.unpin(pins.popleft().piece.key)

    def remove(self, sequence: Sequence) -> None:
        self._waits.pop(sequence, None)
        self._queue.remove(sequence)
        for span in self._pins.pop(sequence, ()):
            self.cache.unpin(span.piece.key)
        if self.offload:
            self.offload.remove(sequence)

    def advance(self, seconds: float) -> bool:
        """Takes in one piece from the tiers, or else encodes for about this long. Returns whether
        anything advanced. Raises `EncoderError`.
        """
        if not self._waits:
            self._batch = None
            return False
        unserved = []
        for sequence in self._queue.ordered(self._waits):
            piece = self._waits[sequence].piece
            load = self.offload.load(sequence, piece) if self.offload else None
            if load and not load.done():
                continue
            value = load.result() if load else None
            if value is None:
                unserved.append(sequence)
            elif self.cache.can_add(len(value)):
                if self._cache_loaded(piece, value):
                    return True
                unserved.append(sequence)
        return self._encode(unserved, seconds)

    def _cache_loaded(self, piece: Piece, value: bytes) -> bool:
        """Caches embeddings that came from a tier. Returns whether that worked."""
        try:
            embeddings = self.model.deserialize(value)
        except Exception:  # As when a GPU has no memory. The encoder will say what is wrong.
            return False
        self._deliver(piece.key, embeddings)
        self.stats.pieces_loaded += 1
        return True

    def _encode(self, sequences: list[Sequence], seconds: float) -> bool:
        """Encodes for about this long, first any begun batch whose first piece is still wanted."""
        pieces = {sequence: self._waits[sequence].piece for sequence in sequences}
        if self._batch and all(piece.key != self._batch.key for piece in pieces.values()):
            self._batch = None
        for sequence, piece in pieces.items():
            try:
                if self._batch is None:
                    self._batch = self._start(sequence, pieces)
                if self._batch and self._batch.key == piece.key:
                    self._continue(self._batch, sequence, seconds)
                    return True
            except Exception as error:
                failed = self._batch
                self._batch = None
                if failed is None or len(failed.entries) == 1:
                    raise EncoderError(sequence, error) from error
                # Another piece may be at fault.
                self._batch = EncoderBatch(self.model, failed.entries[:1])
                return True
        return False

    def _start(self, sequence: Sequence, waits: dict[Sequence, Piece]) -> EncoderBatch | None:
        """Begins a batch with a sequence's piece, or returns None until that is decoded. Only the
        next sequence's data may displace other data.
        """
        piece = waits[sequence]
        is_next = sequence is next(iter(waits))
        data = piece.source.request() if is_next else piece.source.request_if_room()
        if data is None or not data.done():
            return None
        first = EncoderInput(piece, data.result()[piece.index], sequence)
        entries = fill_batch(first, waits, self._is_missing, self.batch_tokens)
        return EncoderBatch(self.model, entries)

    def _is_missing(self, piece: Piece) -> bool:
        """Returns whether neither the cache nor a tier is going to have the piece."""
        if piece.key in self.cache:
            return False
        return self.offload is None or self.offload.has_missed(piece.key)

    def _continue(self, encoding: EncoderBatch, waiting: Sequence, seconds: float) -> None:
        """Encodes for about this long. Delivers a finished batch, or as much as has room."""
        elapsed = encoding.advance(seconds)
        self.stats.tower_seconds += elapsed
        owners = [waiting, *(entry.owner for entry in encoding.entries[1:])]
        for owner in owners:
            owner.usage.tower_seconds += elapsed / len(owners)
        results = encoding.results
        if not (results and self.cache.can_add(results[0].nbytes)):
            return
        if not self.cache.can_hold(sum(result.nbytes for result in results)):
            results = results[:1]
        self._batch = None
        awaited = {wait.piece.key for wait in self._waits.values()}
        self._early = {key for key in self._early if key in self.cache}
        for entry, owner, embeddings in zip(encoding.entries, owners, results, strict=False):
            if entry.piece.key in self.cache:  # A tier has delivered it meanwhile.
                continue
            self._early |= {entry.piece.key} - awaited
            self._deliver(entry.piece.key, embeddings)
            if self.offload:
                self.offload.store(entry.piece.key, embeddings)
            self.stats.pieces_encoded += 1
            owner.usage.pieces_encoded += 1

    def _deliver(self, key: bytes, embeddings: Tensor) -> None:
        """Caches a piece, and ends the wait of every sequence that needs it."""
        self.cache.add(key, embeddings)
        self._queue.record(embeddings.shape[0])
        if self.offload:
            self.offload.drop_load(key)
        for sequence, wait in list(self._waits.items()):
            if wait.piece.key == key:
                del self._waits[sequence]
                if wait.span:
                    self._pin(sequence, wait.span)

    def _pin(self, sequence: Sequence, span: Span) -> None:
        self.cache.pin(span.piece.key)
        self._pins.setdefault(sequence, deque()).append(span)
