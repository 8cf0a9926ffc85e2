"""A stack of decoder layers, which runs a step's chunks as one batch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from itertools import chain, groupby
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from glisk.backends.ops import Cache, LoraRows, LoraWeights, ReplayInput, Tensor
from glisk.models.config import DecoderConfig, LayerPlan, LayerSpec, Mixer, RowInputs
from glisk.models.layers.decoder_layer import DecoderLayer
from glisk.models.loader import WeightLoader
from glisk.prompt.prompt import Adapter
from glisk.step import CacheKind, Chunk, Emission
from glisk.utils.types import Floats

Plans: TypeAlias = Sequence[LayerPlan[Any]]  # One for each distinct spec.


class Deepstack(NamedTuple):
    """Features from a tower that are added to some rows of the residual after an early layer."""

    rows: Tensor
    features: Tensor


class InputEmbeddings(NamedTuple):
    x: Tensor  # The first layer's input.
    deepstack: Mapping[int, list[Deepstack]] = {}  # By the layer after which it is added.
    layer_inputs: Tensor | None = None  # As `LayerInputs.lookup` gives them.


class StackOutput(NamedTuple):
    logits: Tensor  # Of the rows that the chunks' readouts ask for, in order.
    hidden: Tensor | None = None  # The last layer's output, if a readout needs all rows.
    attention: Mapping[int, Floats] = {}  # By the number of a chunk whose readout has heads.
    emissions: Sequence[Sequence[Emission]] = ()  # Of each chunk, from a transducer.


def adapted_rows(chunks: Sequence[Chunk], count: Callable[[Chunk], int]) -> list[LoraRows]:
    """Returns which rows have which adapter, in a batch that has `count` rows of each chunk."""
    adapted = []
    start = 0
    for adapter, run in groupby(chunks, attrgetter("adapter")):
        stop = start + sum(map(count, run))
        if adapter:
            adapted.append(LoraRows(LoraWeights(adapter.weights), slice(start, stop)))
        start = stop
    return adapted


def all_rows(adapter: Adapter | None) -> list[LoraRows]:
    """Returns the adapter rows of a batch that has one adapter throughout, or none."""
    return [LoraRows(LoraWeights(adapter.weights), slice(None))] if adapter else []


class Stack(ABC):
    """The part of a model that runs a step's chunks, with the caches of any layers that it has."""

    def __init__(self, load: WeightLoader, config: DecoderConfig) -> None:
        self.ops = load.ops
        self.config = config
        self._caching: list[DecoderLayer] = []

    @property
    def takes_pending_tokens(self) -> bool:
        """Whether a token's id may stay on the device, because no Python code looks at it."""
        return not (self.config.rerouted_tokens or self.config.own_embeddings)

    @abstractmethod
    def forward(self, chunks: Sequence[Chunk]) -> StackOutput: ...

    @abstractmethod
    def logits(self, x: Tensor) -> Tensor:
        """Returns the logits for rows of the last layer's output."""

    def states(self, x: Tensor) -> Tensor:
        """Returns the final hidden states for rows of the last layer's output."""
        return x

    def allocate(self, sizes: Mapping[CacheKind, int]) -> None:
        """Makes each layer's cache, with the number of blocks that is given for its kind."""
        for layer in self._caching:
            layer.mixer.allocate(sizes[layer.spec.cache])

    def free_caches(self) -> None:
        for layer in self._caching:
            layer.mixer.free()

    def caches(self, kind: CacheKind) -> list[Cache]:
        return [layer.mixer.cache for layer in self._caching if layer.spec.cache is kind]


class LayerStack(Stack):
    """The `layers` and final `norm` of a decoder or an MTP head. `load` is under their prefix."""

    def __init__(self, load: WeightLoader, config: DecoderConfig) -> None:
        super().__init__(load, config)
        self._layers: list[DecoderLayer] = []
        earlier: dict[LayerSpec, Mixer] = {}
        self._held = config.shard.layers(len(config.layers))
        for index, spec in enumerate(config.layers):
            if index not in self._held:
                load.skip(f"layers.{index}.")
                continue
            self._layers.append(DecoderLayer(load.under(f"layers.{index}"), config, index, earlier))
            earlier[spec] = self._layers[-1].mixer
        self._norm = config.load_norm(load, "norm")
        load_inputs = config.load_layer_inputs
        self._layer_inputs = load_inputs(load, config) if load_inputs else None
        self._specs = list(earlier)
        self._spec_numbers = [self._specs.index(layer.spec) for layer in self._layers]
        self._caching = [layer for layer in self._layers if layer.spec.owns_cache]
        self._last_caching = self._layers.index(self._caching[-1])

    @abstractmethod
    def _embed(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> InputEmbeddings: ...

    def states(self, x: Tensor) -> Tensor:
        return self.ops.norm(x, self._norm)

    def forward(self, chunks: Sequence[Chunk]) -> StackOutput:
        """Runs a step's chunks as one batch, and fills the caches. A step of one token per sequence
        is replayed if the back end has recorded one like it.
        """
        ops = self.ops
        token_ids: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            token_ids += chunk.token_ids
            wanted += range(len(token_ids) - chunk.readout.rows, len(token_ids))
        keeps_states = any(chunk.readout.needs_all_rows for chunk in chunks)
        ops.use_adapters(adapted_rows(chunks, lambda chunk: len(chunk.token_ids)))
        plans = [spec.plan(ops, chunks) for spec in self._specs]
        has_all_layers = len(self._layers) == len(self.config.layers)
        if len(wanted) < len(token_ids) and has_all_layers and not keeps_states:
            return StackOutput(self._run_for_some_rows(chunks, token_ids, plans, wanted))
        embedded = self._embed(chunks, token_ids)
        is_decode = len(chunks) == len(wanted) == len(token_ids)
        is_replayable = is_decode and not (embedded.deepstack or keeps_states)
        if is_replayable and self.config.rerouted_tokens.isdisjoint(token_ids):
            inputs = embedded.layer_inputs, *chain.from_iterable(plans)
            return StackOutput(ops.run_replayable(self._decode, embedded.x, *inputs))
        self._run_all(embedded, token_ids, plans)
        if len(wanted) == len(token_ids) and not keeps_states:
            return StackOutput(self.logits(embedded.x))
        if not wanted:
            return StackOutput(ops.empty(0, self.config.vocab_size), embedded.x)
        ops.use_adapters(adapted_rows(chunks, attrgetter("readout.rows")))
        return StackOutput(self.logits(ops.take(embedded.x, wanted)), embedded.x)

    def _run_for_some_rows(
        self, chunks: Sequence[Chunk], token_ids: Sequence[int], plans: Plans, wanted: Sequence[int]
    ) -> Tensor:
        """Returns the wanted rows' logits. Other rows stop at the last layer with a cache."""
        ops = self.ops
        last = self._last_caching
        # These come before the embedding, so that a GPU gets all plans in one copy.
        row_plans = list(plans)
        for number in set(self._spec_numbers[last:]) if wanted else ():
            row_plans[number] = self._specs[number].plan_rows(ops, chunks, wanted)
        embedded = self._embed(chunks, token_ids)
        rows = self._rows(embedded, token_ids)
        self._run(range(last), embedded, rows, plans)
        layer = self._layers[last]
        number = self._spec_numbers[last]
        projected = layer.mixer.project_and_cache(embedded.x, plans[number])
        if not wanted:
            return ops.empty(0, self.config.vocab_size)
        ops.use_adapters(adapted_rows(chunks, attrgetter("readout.rows")))
        x = ops.take(embedded.x, wanted)
        inputs = None if rows.layer_inputs is None else ops.take(rows.layer_inputs, wanted)
        rows = RowInputs([token_ids[row] for row in wanted], inputs)
        layer.attend_and_add(x, ops.take(projected, wanted), row_plans[number], rows)
        self._run(range(last + 1, len(self._layers)), InputEmbeddings(x), rows, row_plans)
        return self.logits(x)

    def _decode(self, x: Tensor, layer_inputs: Tensor | None, *fields: ReplayInput) -> Tensor:
        """Runs a step of one token per sequence. `fields` are those of each spec's plan."""
        size = len(LayerPlan._fields)
        starts = range(0, len(fields), size)
        plans: list[LayerPlan[Any]] = [LayerPlan._make(fields[at : at + size]) for at in starts]
        embedded = InputEmbeddings(x, layer_inputs=layer_inputs)
        self._run_all(embedded, (), plans)
        return self.logits(x)

    def _run_all(self, embedded: InputEmbeddings, token_ids: Sequence[int], plans: Plans) -> None:
        """Takes the embedded rows through every layer, in place, those of other stages too."""
        with self.config.shard.pipeline_stage(embedded.x):
            self._run(range(len(self._layers)), embedded, self._rows(embedded, token_ids), plans)

    def _rows(self, embedded: InputEmbeddings, token_ids: Sequence[int]) -> RowInputs:
        if self._layer_inputs and embedded.layer_inputs is not None:
            self._layer_inputs.add_projection(embedded.x, embedded.layer_inputs)
        return RowInputs(token_ids, embedded.layer_inputs)

    def _run(self, layers: range, embedded: InputEmbeddings, rows: RowInputs, plans: Plans) -> None:
        """Runs these layers in place on the embedded rows."""
        x = embedded.x
        for index in layers:
            layer = self._layers[index]
            plan = plans[self._spec_numbers[index]]
            layer.attend_and_add(x, layer.mixer.project_and_cache(x, plan), plan, rows)
            for target, features in embedded.deepstack.get(self._held[index], ()):
                self.ops.assign(target, features, add=True)
