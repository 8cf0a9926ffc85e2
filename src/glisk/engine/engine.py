"""The step: plan, run, record, then a slice of encoding."""

import logging
import traceback
from collections.abc import Generator, Mapping
from dataclasses import dataclass

from glisk.engine.caches.group import CacheConfig
from glisk.engine.caches.manager import CacheManager
from glisk.engine.drafts.speculator import Speculator
from glisk.engine.encoder.cache import EncoderCache
from glisk.engine.encoder.queue import EncoderError, EncoderQueue
from glisk.engine.encoder.scoring import PruningScorer
from glisk.engine.executor import Executor
from glisk.engine.fair_share import FairShare
from glisk.engine.offload.blocks import CacheOffload
from glisk.engine.offload.embeddings import PieceOffload
from glisk.engine.offload.stack import TierStack
from glisk.engine.protocols import ModelRunner
from glisk.engine.scheduler import Scheduler
from glisk.engine.sequence import Sequence
from glisk.engine.stats import EngineStats
from glisk.errors import EngineError, GliskError, one_line
from glisk.prompt.prompt import Piece, Prompt
from glisk.step import CacheKind

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineConfig:
    block_size: int
    cache_sizes: Mapping[CacheKind, int]  # The number of blocks of each kind that the model has.
    token_budget: int
    max_sequences: int
    encoder_cache_bytes: int
    prefix_caching: bool = True
    window: int = 0  # The longest of the sliding layers.
    pieces_ahead: int = 1  # How many of a sequence's pieces the tiers are asked for at once.
    # What other streams wait between tokens while an image is encoded. A shorter slice would spend
    # more of the image's time on their decode steps.
    slice_seconds: float = 0.04
    encoder_tokens: int = 0  # Pieces are encoded together up to so many tokens.
    overlaps: bool = False  # See `Executor`.
    prefill_budget: int | None = None  # See `Scheduler`.


class Engine:
    """Runs sequences through a model, a step at a time. Only one thread may use it."""

    def __init__(
        self,
        model: ModelRunner,
        config: EngineConfig,
        tiers: TierStack | None = None,
        speculator: Speculator | None = None,
    ) -> None:
        self.model = model
        self.tiers = tiers
        self._speculator = speculator
        self.stats = EngineStats()
        self.embeddings = embeddings = EncoderCache(config.encoder_cache_bytes)
        cache_offload = CacheOffload(tiers, model) if tiers and tiers.has_stores else None
        piece_offload = None
        if tiers:
            piece_offload = PieceOffload(tiers, model, embeddings, config.pieces_ahead)
        caching = CacheConfig(
            config.block_size, config.prefix_caching, config.window, config.token_budget
        )
        self.caches = CacheManager(config.cache_sizes, caching, cache_offload, self.stats)
        self._encoder_queue = EncoderQueue(
            model, embeddings, piece_offload, self.stats, config.encoder_tokens
        )
        self.scheduler = Scheduler(
            self.caches,
            self._encoder_queue,
            self.stats,
            config.token_budget,
            config.max_sequences,
            config.prefill_budget,
        )
        self._executor = Executor(
            model, self.scheduler, self.caches, embeddings, speculator, self.stats, config.overlaps
        )
        self._fair_share = FairShare(self.scheduler, config.max_sequences)
        self._slice_seconds = config.slice_seconds
        self._scorer = PruningScorer(model, embeddings)
        self._pruning: dict[Sequence, Generator[Piece, None, Prompt]] = {}

    @property
    def sequences(self) -> list[Sequence]:
        scheduler = self.scheduler
        return [*scheduler.running, *scheduler.waiting, *self._fair_share.held, *self._pruning]

    def add(self, sequence: Sequence) -> None:
        if sequence.prompt.prunings:
            self._pruning[sequence] = self._scorer.pruned(sequence.prompt)
        else:
            sequence.begin()
            self._fair_share.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self._pruning.pop(sequence, None)
        self._executor.remove(sequence)
        self._encoder_queue.remove(sequence)
        self._fair_share.remove(sequence)
        if self._speculator:
            self._speculator.remove(sequence)

    def close(self) -> None:
        """Lets the models be freed as soon as the engine is dropped."""
        self.model.close()
        if self._speculator:
            self._speculator.close()

    def step(self) -> bool:
        """Runs a step. Returns False if nothing advanced, as when all wait for pixels or a tier."""
        if self._pruning:
            self._prune()
        had_pending = self._executor.has_pending
        if self._speculator and not had_pending:
            self._speculator.propose(self.scheduler.running)
        plan = self.scheduler.plan()
        for sequence, error in self._executor.run(plan).items():
            if error:
                self._fail(sequence, error)
            else:
                self.remove(sequence)
        restored = self.caches.advance()
        encoded = self._encode()
        moved = self._fair_share.balance()
        return bool(plan) or had_pending or restored or encoded or moved

    def _prune(self) -> None:
        """Scores the pieces that have arrived, and schedules the prompts that are now pruned."""
        for sequence, steps in list(self._pruning.items()):
            if not self._encoder_queue.is_ready(sequence):
                continue
            try:
                self._encoder_queue.request(sequence, next(steps))
            except StopIteration as done:
                del self._pruning[sequence]
                sequence.set_prompt(done.value)
                self.add(sequence)
            except Exception as error:
                self._fail(sequence, error)

    def _encode(self) -> bool:
        try:
            return self._encoder_queue.advance(self._slice_seconds)
        except EncoderError as error:
            self._fail(error.sequence, error.cause)
            return True

    def _fail(self, sequence: Sequence, error: Exception) -> None:
        """Fails one sequence. Raises if the error has broken the device, which ends the engine."""
        self.model.require_working()
        self.remove(sequence)
        if not isinstance(error, GliskError):
            log.error("A request failed", exc_info=error)
            traceback.clear_frames(error.__traceback__)  # A handler may keep the record.
            error = EngineError(f"the request failed in the engine: {one_line(error)}")
        sequence.listener.fail(error)
