"""How a model is divided among ranks, and what a back end provides to join their results.

A rank is one process with one device. The ranks of a stage share out each layer, and the stages
share out the layers.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from glisk.backends.ops import EmbeddingTable, Tensor


@dataclass(frozen=True)
class ParallelRank:
    """A rank's place among the others."""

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
        """Its number within its stage."""
        return self.rank % self.width


class Collectives(Protocol):
    """All the ranks that a call concerns have to make it, in the same order."""

    def clear(self, x: Tensor) -> None:
        """Fills x with zeros."""

    def sum(self, x: Tensor) -> None:
        """Makes x the sum of its stage's."""

    def join_columns(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        """Returns the tensors of its stage's ranks, which have these widths, side by side."""

    def lookup(
        self, table: EmbeddingTable, held: range, ids: Sequence[int], scale: float
    ) -> Tensor:
        """Does what `Ops.lookup` does, with a table of which each rank holds some rows."""

    def send(self, x: Tensor, rank: int) -> None: ...

    def receive(self, x: Tensor, rank: int) -> None: ...

    def share(self, tensors: Sequence[Tensor]) -> None:
        """Sends these from rank 0 to all others, which call `take_shared`."""

    def take_shared(self, shapes: Sequence[tuple[int, ...]]) -> list[Tensor]: ...

    def share_tokens(self, count: int) -> None:
        """Gives all ranks the tokens of rank 0's latest `start_sampling`."""

    def abort(self) -> None:
        """Ends any call that waits for another rank. Any thread may call it."""
