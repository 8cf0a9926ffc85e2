"""Moves embeddings, blocks and snapshots between the engine and its tiers. Nothing here waits."""

import logging
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from itertools import dropwhile, islice
from typing import Any, TypeVar

from glisk.backends.ops import Tensor
from glisk.engine.encoder_cache import EncoderCache
from glisk.engine.protocols import Model
from glisk.engine.scheduler import ScheduledChunk, Scheduler
from glisk.engine.sequence import Sequence
from glisk.engine.stats import Stats
from glisk.errors import one_line
from glisk.prompt.prompt import Piece
from glisk.tiers.stack import TierStack

log = logging.getLogger(__name__)
Result = TypeVar("Result")

PIECE, BLOCK, STATE = b"piece", b"block", b"state"  # A block and its snapshot have one key.


def _awaited(future: Future[Result]) -> Generator[None, None, Result]:
    while not future.done():
        yield
    return future.result()


class Offload:
    """`ahead` is how many of a sequence's pieces are asked for at once."""

    def __init__(
        self,
        tiers: TierStack,
        ahead: int,
        model: Model,
        scheduler: Scheduler,
        embeddings: EncoderCache,
        stats: Stats,
    ) -> None:
        self._tiers, self._ahead, self._model = tiers, ahead, model
        self._scheduler, self._embeddings, self._stats = scheduler, embeddings, stats
        self._size = scheduler.config.block_size
        self._loads: dict[bytes, Future[bytes | None]] = {}
        self._windows: dict[Sequence, list[Piece]] = {}  # The pieces that each is about to need.
        self._restoring: dict[Sequence, Generator[None, None, None]] = {}

    def forget(self, sequence: Sequence) -> None:
        self._restoring.pop(sequence, None)
        if self._windows.pop(sequence, None):
            self._drop_unwanted()

    def keep_piece(self, key: bytes, embeddings: Tensor) -> None:
        self._loads.pop(key, None)
        if self._tiers.keeps:
            value = self._model.dump(embeddings)
            self._tiers.store([PIECE + key], lambda: [value], len(value))

    def keep_computed(self, work: ScheduledChunk, snapshot: bytes | None) -> None:
        sequence, size = work.sequence, self._size
        if not self._scheduler.config.restores:
            return
        try:
            self._keep(sequence, range(work.start // size, work.stop // size), snapshot)
        except Exception as error:  # As when a GPU has no memory for the copy.
            log.warning("Blocks could not be cached: %s", one_line(error))

    def _keep(self, sequence: Sequence, filled: range, snapshot: bytes | None) -> None:
        size = self._size
        if filled and self._tiers.has_room():
            keys = [BLOCK + sequence.block_key(index, size) for index in filled]
            self._tiers.store(keys, *self._model.read_blocks([sequence.blocks[i] for i in filled]))
        if snapshot and sequence.state is not None and self._tiers.has_room():
            self._tiers.store(
                [STATE + snapshot], *self._model.read_blocks([sequence.state], states=True)
            )

    def find_pieces(self, wanted: Mapping[Sequence, Piece]) -> tuple[dict[Sequence, Piece], bool]:
        """Adds what has arrived. Returns the pieces that no tier has, and whether any arrived."""
        missing = {}
        for sequence, piece in wanted.items():
            if piece.key not in self._loads or self._windows.get(sequence, [None])[0] is not piece:
                self._ask(sequence, piece)
            if not self._loads[piece.key].done():
                continue
            if (value := self._loads[piece.key].result()) is None:
                missing[sequence] = piece
            elif self._embeddings.can_add(len(value)):
                try:
                    self._embeddings.add(piece.key, self._model.undump(value))
                except Exception:  # As when a GPU has no memory. The tower will say what is wrong.
                    missing[sequence] = piece
                    continue
                del self._loads[piece.key]
                self._scheduler.piece_arrived(piece.key)
                self._stats.pieces_loaded += 1
                return {}, True  # One a step: another could evict it before it has been scored.
        return missing, False

    def _ask(self, sequence: Sequence, piece: Piece) -> None:
        later = dropwhile(
            lambda other: other is not piece, (s.piece for s in sequence.prompt.spans)
        )
        self._windows[sequence] = list(
            islice((p for p in later if p.key not in self._embeddings), self._ahead)
        )
        self._drop_unwanted()
        for other in self._windows[sequence]:
            if other.key not in self._loads:
                self._loads[other.key] = self._tiers.load(PIECE + other.key, other.data)

    def _drop_unwanted(self) -> None:
        wanted = {piece.key for window in self._windows.values() for piece in window}
        for key in self._loads.keys() - wanted:
            self._loads.pop(key).cancel()

    def restore(self) -> bool:
        """Fills the blocks of newly admitted sequences from the tiers. Whether any is now ready."""
        held, ready = [s for s in self._scheduler.running if s.restoring], False
        self._restoring = {s: self._restoring.get(s) or self._restore(s) for s in held}
        for sequence in held:
            try:
                next(self._restoring[sequence])
                continue
            except StopIteration:
                pass
            except Exception as error:
                log.warning("Cached blocks could not be restored: %s", one_line(error))
            sequence.restoring, ready = False, True
            del self._restoring[sequence]
        return ready

    def _restore(self, sequence: Sequence) -> Generator[None, Any, None]:
        scheduler, size = self._scheduler, self._size
        first = filled = sequence.computed // size
        keys = [sequence.block_key(i, size) for i in range(scheduler.shareable_blocks(sequence))]
        while values := (
            yield from _awaited(self._tiers.load_run([BLOCK + k for k in keys[filled:]]))
        ):
            self._model.write_blocks(sequence.blocks[filled : filled + len(values)], values)
            filled += len(values)
        ends = [
            n
            for n in range(filled, first, -1)
            if not sequence.prompt.bidirectional_span_cut_at(n * size)
        ]
        if ends and scheduler.config.states:
            found = yield from _awaited(self._tiers.load_first([STATE + keys[n - 1] for n in ends]))
            if found is None:
                return
            ends = [ends[found[0]]]
            scheduler.states.prepare(sequence)
            self._model.write_blocks([sequence.next_state or 0], [found[1]], states=True)
            sequence.snapshot_positions.append(ends[0] * size)
        if ends:
            scheduler.record(ScheduledChunk(sequence, sequence.computed, ends[0] * size))
            self._stats.blocks_loaded += ends[0] - first
            if len(sequence.tokens) == len(sequence.prompt):  # Not after a preemption.
                gained = max(0, sequence.computed - (sequence.usage.cached_tokens or 0))
                sequence.usage.cached_tokens = (sequence.usage.cached_tokens or 0) + gained
                self._stats.prefix_hits += gained
