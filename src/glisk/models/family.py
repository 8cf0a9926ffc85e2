"""What a family provides, and the model that the engine drives."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from glisk.backends.ops import Floats, Ops, Tensor
from glisk.backends.sampling import Sampled, SamplingRule
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.errors import InputError
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.loader import Loader
from glisk.models.processor import Processor
from glisk.prompt.prompt import Pixels
from glisk.step import Chunk


class Tower(Protocol):
    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        """A piece's embeddings, one row per token. Yields every few milliseconds."""


class Network:
    def __init__(self, decoder: Decoder, tower: Tower | None = None) -> None:
        self.ops: Ops = decoder.ops
        self.decoder = decoder
        self.tower = tower

    def forward(self, chunks: Sequence[Chunk], rules: Sequence[SamplingRule]) -> list[Sampled]:
        return self.ops.sample(self.decoder.forward(chunks), rules)

    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        if self.tower is None:
            raise InputError("this model takes only text")
        return self.tower.encode(pixels)

    def features(self, embeddings: Tensor) -> Floats:
        return self.ops.numpy(embeddings[:, : self.decoder.config.width])

    def dump(self, embeddings: Tensor) -> bytes:
        """The width, then float32 values, which hold any back end's exactly."""
        values = self.ops.numpy(embeddings).astype("<f4")
        return int(values.shape[1]).to_bytes(4, "little") + values.tobytes()

    def undump(self, value: bytes) -> Tensor:
        values = np.frombuffer(value, "<f4", offset=4).astype(np.float32)
        return self.ops.tensor(values.reshape(-1, int.from_bytes(value[:4], "little")))

    def read_blocks(
        self, blocks: Sequence[int], *, states: bool = False
    ) -> tuple[Callable[[], list[bytes]], int]:
        config, copy = (
            self.decoder.config,
            self.ops.read_blocks(self.decoder.caches(recurrent=states), blocks),
        )
        size = config.state_bytes if states else config.block_bytes(self.ops)
        return lambda: [block.tobytes() for block in copy()], size * len(blocks)

    def write_blocks(
        self, blocks: Sequence[int], values: Sequence[bytes], *, states: bool = False
    ) -> None:
        data = np.stack([np.frombuffer(value, np.uint8) for value in values])
        self.ops.write_blocks(self.decoder.caches(recurrent=states), blocks, data)


@dataclass(frozen=True)
class Family:
    """Only `network` needs weights, so prompts can be laid out without loading any."""

    processor: Callable[[Checkpoint], Processor]
    decoder: Callable[[Json], DecoderConfig]
    network: Callable[[Checkpoint, DecoderConfig, Loader], Network]
