"""A rank's share of a decoder, and the places where it meets the others.

Within a stage, a layer's first product is divided by its outputs (heads, or an MLP's units) and its
last by its inputs, so one sum over the ranks ends it. The first stage also has the vocabulary: the
residual goes round the stages and comes back to it, so tied embeddings are held once.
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
    place: ParallelRank = field(default_factory=ParallelRank)
    collectives: Collectives | None = None  # Unless it is the whole model.
    whole_experts: bool = False  # A rank has some experts whole, and not a part of each.

    @property
    def has_vocabulary(self) -> bool:
        return self.place.stage == 0

    @property
    def _partners(self) -> Collectives | None:
        """The way to the other ranks of its stage, if there are any."""
        return self.collectives if self.place.width > 1 else None

    def layers(self, count: int, stage: int | None = None) -> range:
        """Returns those of its own stage, or of another."""
        place = self.place
        if count < place.stages:
            raise ModelError(f"{count} layers cannot be divided among {place.stages} stages")
        return _even_part(count, place.stage if stage is None else stage, place.stages)

    def units(self, count: int, index: int | None = None) -> range:
        """Returns its own part, or another rank's, of things that need not be divided evenly."""
        width = self.place.width
        if count < width:
            raise ModelError(f"tensor_parallel_size is {width}, and a layer has only {count} parts")
        block = next(size for size in BLOCKS if count % size == 0 and count // size >= width)
        part = _even_part(count // block, self.place.index if index is None else index, width)
        return scaled(part, block)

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
        """Returns its `runs` of the rows of these tensors, numbered through all of them."""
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

    def load_output(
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

    def summed(self, x: Tensor) -> Tensor:
        """Makes x the sum of every rank's."""
        if partners := self._partners:
            partners.sum(x)
        return x

    @contextlib.contextmanager
    def adding_to(self, x: Tensor) -> Iterator[None]:
        """What each rank adds to x in the block, all have afterwards. It must not read x."""
        if self._partners and self.place.index:
            self._partners.clear(x)
        yield
        self.summed(x)

    def lookup(
        self, ops: Ops, table: EmbeddingTable, rows: int, ids: Sequence[int], scale: float
    ) -> Tensor:
        """Looks up in a table of which it holds its `units`."""
        if partners := self._partners:
            return partners.lookup(table, self.units(rows), ids, scale)
        return ops.lookup(table, ids, scale)

    def joined(self, x: Tensor, columns: int) -> Tensor:
        """Returns all the columns, of which x has its `units`."""
        if not (partners := self._partners):
            return x
        widths = [len(self.units(columns, index)) for index in range(self.place.width)]
        return partners.join_columns(x, widths)

    @contextlib.contextmanager
    def passing_round(self, x: Tensor) -> Iterator[None]:
        """In the block, x is the stage before's result. Afterwards the first has the last one's."""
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


def scaled(run: range, size: int, start: int = 0) -> range:
    """Returns the rows of these units, if each has `size` rows and the first is at `start`."""
    return range(start + run.start * size, start + run.stop * size)
