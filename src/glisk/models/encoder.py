"""The interface of the vision and audio towers."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from typing import Protocol, TypeVar

from glisk.backends.ops import Tensor
from glisk.prompt.prompt import PieceData

T = TypeVar("T")


class Encoder(Protocol):
    """Turns pieces of media into embeddings for the decoder."""

    def encode(self, pieces: Sequence[PieceData], /) -> Generator[None, None, list[Tensor]]:
        """Returns each piece's embeddings, one row per token. Yields every few milliseconds."""


class SerialEncoder(ABC):
    """An `Encoder` that takes a batch's pieces one after another."""

    def encode(self, pieces: Sequence[PieceData]) -> Generator[None, None, list[Tensor]]:
        embeddings = []
        for piece in pieces:
            embeddings.append((yield from self.encode_piece(piece)))
        return embeddings

    @abstractmethod
    def encode_piece(self, piece: PieceData, /) -> Generator[None, None, Tensor]: ...


def run_to_end(steps: Generator[None, None, T]) -> T:
    """Finishes an encoding without pausing."""
    try:
        while True:
            next(steps)
    except StopIteration as done:
        result: T = done.value
        return result
