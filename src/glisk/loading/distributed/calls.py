"""What rank 0 tells the others. They act on each in order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from glisk.checkpoint.peft import LoraCheckpoint
from glisk.config.settings import Settings
from glisk.step import CacheKind, Chunk


class Load(NamedTuple):
    settings: Settings
    store_port: int


class SpanShape(NamedTuple):
    """Stands for `EmbeddingRows`, whose values go from device to device."""

    offset: int
    shape: tuple[int, ...]
    bidirectional: bool


@dataclass(frozen=True, slots=True)
class ChunkCall:
    chunk: Chunk  # Without embeddings or an adapter.
    spans: Sequence[SpanShape]
    adapter: int | None


class Forward(NamedTuple):
    chunks: Sequence[ChunkCall]


class ShareTokens(NamedTuple):
    picks: int


class LoadAdapter(NamedTuple):
    number: int
    lora: LoraCheckpoint


class DropAdapter(NamedTuple):
    number: int


class ReadBlocks(NamedTuple):
    kind: CacheKind
    blocks: Sequence[int]


class WriteBlocks(NamedTuple):
    kind: CacheKind
    blocks: Sequence[int]
    values: Sequence[bytes]


RankCall: TypeAlias = Forward | ShareTokens | LoadAdapter | DropAdapter | ReadBlocks | WriteBlocks
