"""Rank 0: it starts the others, and has them repeat each call that needs their shares."""

import contextlib
import itertools
import socket
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from glisk.backends.collectives import Collectives, ParallelRank
from glisk.backends.ops import Backend, Tensor
from glisk.backends.sampling import SampledToken
from glisk.checkpoint.peft import LoraCheckpoint
from glisk.config.settings import Settings
from glisk.errors import GliskError, ModelError
from glisk.loading.distributed import calls
from glisk.loading.distributed.group import START_SECONDS, RankGroup
from glisk.loading.distributed.launch import Launcher
from glisk.loading.distributed.peers import Peers
from glisk.loading.load import LoadedModel, load
from glisk.models.encoder import Encoder
from glisk.models.runner import LocalModelRunner
from glisk.models.shard import Shard
from glisk.models.stack import LayerStack
from glisk.prompt.prompt import Adapter, PieceData
from glisk.step import CacheKind, Chunk, ChunkResult, PendingTokens, SampleRequest


def parallel_rank_of(rank: int, settings: Settings) -> ParallelRank:
    return ParallelRank(rank, settings.tensor_parallel_size, settings.pipeline_parallel_size)


def group_seconds(settings: Settings) -> float:
    """Returns torch's own timeout. The `RankGroup`'s comes first, since it can name the cause."""
    return 2 * max(START_SECONDS, settings.distributed_timeout_seconds)


def load_with_ranks(settings: Settings, launcher: Launcher, group: RankGroup) -> LoadedModel:
    """Starts the other ranks, and loads each one's shard. The caller has to end the group."""
    try:
        model = load(settings, LeaderPeers(launcher, group))
        group.replies()
    except Exception as error:
        if isinstance(error, GliskError) and not group.failure:
            raise
        raise ModelError(group.cause_of(error)) from error
    return model


class LeaderPeers(Peers):
    def __init__(self, launcher: Launcher, group: RankGroup) -> None:
        self._launcher = launcher
        self._group = group

    def join(self, settings: Settings, ops: Backend) -> Shard:
        from glisk.backends.torch.collectives import TorchCollectives, host_store

        torch_ops: Any = ops
        address = self._launcher.address
        self._group.start(self._launcher, settings.ranks)
        listener = socket.create_server((address, 0))
        port = listener.getsockname()[1]
        store = host_store(listener, group_seconds(settings))
        first = str(torch_ops.device) if torch_ops.device.type == "cuda" else settings.device
        for rank in range(1, settings.ranks):
            device = self._launcher.device(first, rank)
            own = replace(settings, device=device, language_model_only=True, use_tqdm_on_load=False)
            self._group.tell(calls.Load(own, port), rank)
        self._group.replies()  # A group would wait long for a rank that cannot use its device.
        place = parallel_rank_of(0, settings)
        collectives = cast(Collectives, TorchCollectives(torch_ops, place, store, address))
        self._group.on_failure(lambda _: collectives.abort())
        return Shard(place, collectives, settings.enable_expert_parallel)

    def all_min(self, value: int) -> int:
        minimum: int = min(value, *self._group.replies())
        self._group.tell(minimum)
        return minimum

    def runner(self, runner: LocalModelRunner) -> "DistributedModelRunner":
        assert isinstance(runner.decoder, LayerStack)
        return DistributedModelRunner(runner.decoder, runner.encoders, self._group)


class DistributedModelRunner(LocalModelRunner):
    """The `ModelRunner` of a model on several ranks. Only this one encodes pieces and samples."""

    def __init__(
        self, decoder: LayerStack, encoders: Mapping[str, Encoder], group: RankGroup
    ) -> None:
        super().__init__(decoder, encoders)
        assert decoder.config.shard.collectives
        self._collectives = decoder.config.shard.collectives
        self._place = decoder.config.shard.place
        self._group = group
        self._adapters: weakref.WeakKeyDictionary[Adapter, int] = weakref.WeakKeyDictionary()
        self._adapter_numbers = itertools.count()
        self._dropped_adapters: deque[int] = deque()

    @contextlib.contextmanager
    def _in_step(self) -> Iterator[None]:
        with self._group.together(), self._group.timed():
            yield

    def forward(self, chunks: Sequence[Chunk]) -> list[ChunkResult]:
        with self._in_step():
            while self._dropped_adapters:
                self._group.tell(calls.DropAdapter(self._dropped_adapters.popleft()))
            self._group.tell(calls.Forward(list(map(self._chunk_call, chunks))))
            spans = [span for chunk in chunks for span in chunk.embedding_rows]
            self._collectives.share([self.ops.take(span.embeddings, span.rows) for span in spans])
            return super().forward(chunks)

    def _chunk_call(self, chunk: Chunk) -> calls.ChunkCall:
        spans = [
            calls.SpanShape(s.offset, (len(s.rows), s.embeddings.shape[1]), s.bidirectional)
            for s in chunk.embedding_rows
        ]
        adapter = None if chunk.adapter is None else self._adapter_number(chunk.adapter)
        return calls.ChunkCall(replace(chunk, embedding_rows=(), adapter=None), spans, adapter)

    def _adapter_number(self, adapter: Adapter) -> int:
        """Returns an adapter's number on the other ranks, which hold it while this one does."""
        if adapter not in self._adapters:
            number = next(self._adapter_numbers)
            self._group.tell(calls.LoadAdapter(number, cast(LoraCheckpoint, adapter.source)))
            self._adapters[adapter] = number
            weakref.finalize(adapter, self._dropped_adapters.append, number)
        return self._adapters[adapter]

    def sample(self, requests: Sequence[SampleRequest]) -> list[SampledToken | GliskError]:
        with self._group.timed():
            return super().sample(requests)

    def start_sampling(self, requests: Sequence[SampleRequest]) -> PendingTokens:
        wait = super().start_sampling(requests)
        if requests:
            with self._in_step():
                self._group.tell(calls.ShareTokens(len(requests)))
                self._collectives.share_tokens(len(requests))
        return self._in_step()(wait)

    def encode(
        self, encoder: str, pieces: Sequence[PieceData], adapter: Adapter | None = None
    ) -> Generator[None, None, list[Tensor]]:
        self.require_working()  # The tower's own wait has no deadline, and comes behind the step.
        return super().encode(encoder, pieces, adapter)

    def block_bytes(self, kind: CacheKind) -> int:
        return sum(self._rank_bytes(kind))

    def _rank_bytes(self, kind: CacheKind) -> list[int]:
        stages = self.decoder.config.stage_block_bytes(kind, self.ops)
        return [size for size in stages for _ in range(self._place.width)]

    def read_blocks(self, kind: CacheKind, blocks: Sequence[int]) -> Callable[[], list[bytes]]:
        """Reads blocks from every rank, and waits. A block is all the ranks' parts in order."""
        with self._in_step():
            self._group.tell(calls.ReadBlocks(kind, blocks))
            parts = [super().read_blocks(kind, blocks)(), *self._group.replies()]
        return lambda: list(map(b"".join, zip(*parts, strict=True)))

    def write_blocks(self, kind: CacheKind, blocks: Sequence[int], values: Sequence[bytes]) -> None:
        bounds = itertools.pairwise(itertools.accumulate(self._rank_bytes(kind), initial=0))
        own, *others = ([value[start:stop] for value in values] for start, stop in bounds)
        with self._in_step():
            for rank, parts in enumerate(others, 1):
                self._group.tell(calls.WriteBlocks(kind, blocks, parts), rank)
            super().write_blocks(kind, blocks, own)

    def require_working(self) -> None:
        with self._in_step():
            super().require_working()

    def close(self) -> None:
        super().close()  # NCCL cannot end a group while a graph holds its collectives.
        self._group.end("the engine was closed")
