"""What a family provides, and the model that the engine drives."""

from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Protocol

from glisk.backends.ops import Floats, Ops, Tensor
from glisk.backends.sampling import Sampled, SamplingRule
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.errors import InputError
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.loader import Loader
from glisk.models.processor import Processor
from glisk.prompt.prompt import Chunk, Pixels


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


@dataclass(frozen=True)
class Family:
    """Only `network` needs weights, so prompts can be laid out without loading any."""

    processor: Callable[[Checkpoint], Processor]
    decoder: Callable[[Json], DecoderConfig]
    network: Callable[[Checkpoint, DecoderConfig, Loader], Network]
