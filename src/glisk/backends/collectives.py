"""The ranks of a parallel model, and the collectives that a back end provides for them.

A rank is one process with one device. The ranks of a stage split each layer (tensor parallelism),
and the stages split the list of layers (pipeline parallelism).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from glisk.backends.ops import EmbeddingTable, Tensor


@dataclass(frozen=True)
class ParallelRank:
    """A rank's position in the grid of pipeline stages and tensor-parallel ranks."""

    rank: int = 0
    width: int = 1  # The ranks of one stage: the tensor-parallel size.
    stages: int = 1

    @property
    def ranks(self) -> int:
        return self.width * self.stages

    @property
    def stage(self) -> int:
        return self.rank // self.width

    @property
    def index(self) -> int:
        """The tensor-parallel rank: its number within its stage."""
        return self.rank % self.width


class Collectives(Protocol):
    """Communication between ranks. All ranks involved in a call must make it, in one order."""

    def clear(self, x: Tensor) -> None:
        """Fills x with zeros."""

    def sum(self, x: Tensor) -> None:
        """All-reduces x in place, summing over the ranks of this stage."""

    def join_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """All-gathers this stage's tensors, which have these widths, along the columns."""

    def lookup(
        self, table: EmbeddingTable, held: range, ids: Sequence[int], scale: float
    ) -> Tensor:
        """Does what `Ops.lookup` does, with a table of which each rank holds some rows."""

    def send(self, x: Tensor, rank: int) -> None: ...

    def receive(self, x: Tensor, rank: int) -> None: ...

    def share(self, tensors: Sequence[Tensor]) -> None:
        """Broadcasts these from rank 0 to all others, which call `take_shared`."""

    def take_shared(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]: ...

    def share_tokens(self, count: int) -> None:
        """Broadcasts the tokens of rank 0's latest `start_sampling`."""

    def abort(self) -> None:
        """Ends any call that waits for another rank. Any thread may call it."""
