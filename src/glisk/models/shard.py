"""Tensor and pipeline parallelism: the part of a decoder that a rank holds, and its collectives.

Within a stage, a layer's first product is divided by its outputs (heads, or an MLP's units) and its
last by its inputs, so one all-reduce ends it. The first stage also has the vocabulary: the residual
goes round the stages and comes back to it, so tied embeddings are held once.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from glisk.backends.collectives import Collectives, ParallelRank
from glisk.backends.ops import EmbeddingTable, Ops, Tensor
from glisk.backends.sources import ActivationBits, Linear
from glisk.checkpoint.stored import StoredTensor
from glisk.errors import ModelError
from glisk.models.loader import WeightLoader

BLOCKS = (128, 32, 1)  # Cuts fall between FP8's blocks if they can, or else between 4-bit ones.


def _even_part(total: int, number: int, count: int) -> range:
    return range(total * number // count, total * (number + 1) // count)


@dataclass(frozen=True)
class Shard:
    """One rank's part of a decoder. The default is the whole model."""

    place: ParallelRank = field(default_factory=ParallelRank)
    collectives: Collectives | None = None  # None if it is the whole model.
    expert_parallel: bool = False  # It has some experts, not a part of each.

    @property
    def has_vocabulary(self) -> bool:
        return self.place.stage == 0

    @property
    def _tensor_group(self) -> Collectives | None:
        """The collectives with the other ranks of its stage, if there are any."""
        return self.collectives if self.place.width > 1 else None

    def layers(self, count: int, stage: int | None = None) -> range:
        """Returns which of `count` layers its own stage holds, or another `stage`."""
        place = self.place
        if count < place.stages:
            raise ModelError(f"{count} layers cannot be divided among {place.stages} stages")
        return _even_part(count, place.stage if stage is None else stage, place.stages)

    def partition(self, count: int, index: int | None = None) -> range:
        """Returns its near-equal part of `count` rows or experts, or that of rank `index`."""
        width = self.place.width
        if count < width:
            raise ModelError(f"tensor_parallel_size is {width}, and a layer has only {count} parts")
        block = next(size for size in BLOCKS if count % size == 0 and count // size >= width)
        part = _even_part(count // block, self.place.index if index is None else index, width)
        return unit_rows(part, block)

    def heads(self, count: int, *, may_repeat: bool = False) -> range:
        """Returns its heads. If they `may_repeat`, several ranks can have the same one."""
        width = self.place.width
        if may_repeat and width % count == 0:
            head = self.place.index * count // width
            return range(head, head + 1)
        if count % width:
            raise ModelError(
                f"tensor_parallel_size {width} does not divide this model's {count} heads; "
                "choose another, or use pipeline_parallel_size"
            )
        return _even_part(count, self.place.index, width)

    def rows(self, stacked: Sequence[StoredTensor], runs: Sequence[range]) -> list[StoredTensor]:
        """Returns these `runs` of rows, which are numbered through all of the stacked tensors."""
        if self.place.width == 1:
            return list(stacked)
        parts = []
        for run in runs:
            first = 0
            for tensor in stacked:
                if own := range(max(run.start - first, 0), min(run.stop - first, tensor.shape[0])):
                    parts.append(tensor.row_range(own.start, own.stop))
                first += tensor.shape[0]
        return parts

    def load_row_parallel(
        self,
        load: WeightLoader,
        name: str,
        shape: tuple[int, int],
        inputs: range,
        bits: ActivationBits,
        *,
        bias: bool,
    ) -> Linear:
        """Loads these columns of a layer whose results are summed. One rank has the bias."""
        outputs, all_inputs = shape
        (weight,), biases = load.parts({name: outputs}, all_inputs, bias=bias)
        own = weight.column_range(inputs.start, inputs.stop)
        return load.layer(name, [own], () if self.place.index else biases, activation_bits=bits)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Replaces x by the sum of every rank's x, and returns it."""
        if group := self._tensor_group:
            group.sum(x)
        return x

    @contextlib.contextmanager
    def all_reduce_into(self, x: Tensor) -> Iterator[None]:
        """Sums over the ranks what the `with` block adds to x. The block must not read x."""
        if self._tensor_group and self.place.index:
            self._tensor_group.clear(x)
        yield
        self.all_reduce(x)

    def lookup(
        self, ops: Ops, table: EmbeddingTable, rows: int, ids: Sequence[int], scale: float
    ) -> Tensor:
        """Looks tokens up in a table of which this rank holds its `partition`."""
        if group := self._tensor_group:
            return group.lookup(table, self.partition(rows), ids, scale)
        return ops.lookup(table, ids, scale)

    def all_gather(self, x: Tensor, columns: int) -> Tensor:
        """Returns all the columns, given this rank's `partition` of them in x."""
        if not (group := self._tensor_group):
            return x
        widths = [len(self.partition(columns, index)) for index in range(self.place.width)]
        return group.join_columns(x, widths)

    @contextlib.contextmanager
    def pipeline_stage(self, x: Tensor) -> Iterator[None]:
        """Receives x from the previous stage before the `with` block, and sends it on afterwards.
        The first stage ends with the last stage's result.
        """
        place = self.place
        if self.collectives is None or place.stages == 1:
            yield
            return
        before = (place.rank - place.width) % place.ranks
        if place.stage > 0:
            self.collectives.receive(x, before)
        yield
        self.collectives.send(x, (place.rank + place.width) % place.ranks)
        if place.stage == 0:
            self.collectives.receive(x, before)


UNSHARDED = Shard()


def unit_rows(run: range, size: int, start: int = 0) -> range:
    """Returns the rows of these units, if each has `size` rows and the first is at `start`."""
    return range(start + run.start * size, start + run.stop * size)
