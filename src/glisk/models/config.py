"""The configuration of a decoder, and the protocols that its layers implement."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeAlias, TypeVar

from glisk.backends.ops import AttentionPlan, Cache, CacheOps, Norm, Ops, Rotation, Tensor
from glisk.backends.sources import Activation, ActivationBits
from glisk.models.loader import WeightLoader
from glisk.models.shard import UNSHARDED, Shard
from glisk.step import CacheKind, Chunk

CachePlan = TypeVar("CachePlan")


class LayerPlan(NamedTuple, Generic[CachePlan]):
    """A step's attention metadata. It is made once for all the layers that have equal specs."""

    cache: CachePlan
    rotation: Rotation | None = None
    source: AttentionPlan | None = None  # The plan of any cross-attention.
    query_gains: Tensor | None = None  # A factor on each row's queries.


class Mixer(Protocol):
    """The part of a layer in which tokens see earlier ones: attention, or a recurrence."""

    @property
    def cache(self) -> Cache: ...

    def allocate(self, blocks: int) -> None:
        """Makes a new, empty `cache`."""

    def free(self) -> None:
        """Drops the `cache`."""

    def project_and_cache(self, x: Tensor, plan: LayerPlan[Any]) -> Tensor:
        """Adds x to the cache. Returns what `attend_and_add` needs of each row."""

    def attend_and_add(self, x: Tensor, projected: Tensor, plan: LayerPlan[Any]) -> None:
        """Adds the mixer's output to x."""


class RowInputs(NamedTuple):
    """The inputs of a batch's rows other than the residual."""

    token_ids: Sequence[int]  # Empty in a step that may be replayed.
    layer_inputs: Tensor | None


class FeedForward(Protocol):
    """The part of a layer that follows its mixer: an MLP or a mixture of experts."""

    def add(self, x: Tensor, rows: RowInputs) -> None:
        """Adds its result for x to x. Without `token_ids`, it must make the same calls for any
        rows: see `Ops.run_replayable`.
        """


class LayerInputs(Protocol):
    """Per-layer embeddings of each token, as in Gemma 4. The layers' stand side by side."""

    def lookup(self, token_ids: Sequence[int], media_rows: Sequence[slice]) -> Tensor: ...

    def add_projection(self, x: Tensor, looked_up: Tensor) -> None:
        """Adds the part that comes from the first layer's input."""


class LayerSpec(Protocol):
    """A hashable description of a layer's mixer, such as `AttentionSpec` or `DeltaSpec`."""

    @property
    def cache(self) -> CacheKind: ...

    @property
    def owns_cache(self) -> bool:
        """Whether it has a cache. If not, it reads an earlier layer's."""

    @property
    def window(self) -> int | None:
        """The sliding window: how many keys a query sees, its own included. None means all."""

    def block_bytes(self, caches: CacheOps, shard: Shard) -> int:
        """Returns the size of one block of one layer's cache, on one rank."""

    def load(
        self, layer: WeightLoader, config: "DecoderConfig", earlier: "EarlierMixers"
    ) -> Mixer: ...

    def plan(self, ops: Ops, chunks: Sequence[Chunk]) -> LayerPlan[Any]:
        """Makes a step's metadata for all the layers of this spec."""

    def plan_rows(self, ops: Ops, chunks: Sequence[Chunk], rows: Sequence[int]) -> LayerPlan[Any]:
        """Plans for only these rows of the batch, all of whose keys are cached."""


EarlierMixers: TypeAlias = Mapping[LayerSpec, Mixer]  # The latest of each spec, to share its cache.
LoadFeedForward: TypeAlias = Callable[[WeightLoader, "DecoderConfig", int], FeedForward | None]
LoadLayerInputs: TypeAlias = Callable[[WeightLoader, "DecoderConfig"], LayerInputs]


@dataclass(frozen=True)
class NormNames:
    """The names of a layer's norms other than `input_layernorm`. None means there is none."""

    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None  # These two act on what is added to the residual.
    after_mlp: str | None = None
    query: str | None = None  # These two act on each head.
    key: str | None = None


class TransducerConfig(NamedTuple):
    layers: int  # Of its LSTM.
    blank: int
    durations: Sequence[int]  # In the encoder's rows.
    max_symbols: int  # For one row.


@dataclass(frozen=True)
class DecoderConfig:
    """The sizes and options of the shared decoder. A family makes one from config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: Sequence[LayerSpec]
    max_positions: int
    eps: float
    activation: Activation
    tied_embeddings: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    norms: NormNames = field(default_factory=NormNames)
    layer_norm: bool = False  # LayerNorm, or else RMSNorm.
    norm_offset: float = 0  # Norms scale by weight + offset.
    embedding_scale: float = 1  # It applies to text, not to media.
    head_bits: ActivationBits = ActivationBits.MODERATE
    logit_scale: float = 1
    logit_cap: float | None = None  # Logits become cap * tanh(logits / cap).
    own_embeddings: Sequence[int] = ()  # Tokens that the family embeds from a table of its own.
    # Tokens that are routed to other experts than text is. A step with one is never replayed.
    rerouted_tokens: frozenset[int] = frozenset()
    exceeds_float16: bool = False  # Its residual is known to pass 65,504.
    generates: bool = True  # Without an LM head, it gives only hidden states.
    is_encoder_only: bool = False  # It takes each text whole, and only embeds it, as BERT does.
    is_dual_encoder: bool = False  # It also embeds pictures, by a tower alone.
    source_tokens: int = 0  # Tokens before the text that hold an encoder's output.
    transducer: TransducerConfig | None = None  # It stands in the place of all layers.
    shard: Shard = UNSHARDED  # The part that this process holds.
    # Loads what follows a numbered layer's mixer, or returns None for the default MLP.
    load_feed_forward: LoadFeedForward | None = None
    load_layer_inputs: LoadLayerInputs | None = None

    @property
    def is_encoder_decoder(self) -> bool:
        """Whether the layers cross-attend to an encoder's output, as Whisper's do."""
        return self.source_tokens > 0

    @property
    def only_transcribes(self) -> bool:
        return self.is_encoder_decoder or self.transducer is not None

    @property
    def window(self) -> int:
        """The longest window of the sliding layers, or 0."""
        return max((spec.window or 0 for spec in self.layers), default=0)

    def block_bytes(self, kind: CacheKind, caches: CacheOps) -> int:
        """Returns the size of one block over all the layers of a kind, or 0 if there are none. With
        several ranks, it is the size on the rank that holds most.
        """
        return max(self.stage_block_bytes(kind, caches))

    def stage_block_bytes(self, kind: CacheKind, caches: CacheOps) -> list[int]:
        """Returns the part of a block that a rank of each stage holds."""
        shard = self.shard
        sizes = [
            spec.block_bytes(caches, shard) if spec.cache is kind and spec.owns_cache else 0
            for spec in self.layers
        ]
        stages = (shard.layers(len(sizes), stage) for stage in range(shard.place.stages))
        return [sum(sizes[index] for index in layers) for layers in stages]

    def after_norm(self, load: WeightLoader, name: str) -> WeightLoader:
        """Returns a loader for the linear layers that read this norm's result."""
        gains = load.peek(f"{name}.weight", self.hidden_size)
        return load.with_input_sizes(lambda: abs(gains.floats() + self.norm_offset))

    def load_norm(self, load: WeightLoader, name: str, size: int | None = None) -> Norm:
        """Loads one of the decoder's norms, which are `hidden_size` wide by default."""
        if self.layer_norm:
            return load.layer_norm(name, size or self.hidden_size, self.eps)
        return load.rms_norm(name, size or self.hidden_size, self.eps, offset=self.norm_offset)

    def load_optional_norm(
        self, load: WeightLoader, name: str | None, size: int | None = None
    ) -> Norm | None:
        return None if name is None else self.load_norm(load, name, size)
