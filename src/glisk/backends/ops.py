"""The protocols that a back end implements, and the plain values that describe work to it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from enum import IntFlag
from typing import NamedTuple, NewType, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.backends.defaults import BackendDefaults
from glisk.backends.patches import (
    DeviceImage,
    InterpolationWeights,
    PatchFormat,
    PatchSelection,
    PositionTable,
)
from glisk.backends.sampling import SampledToken, SamplingRule
from glisk.backends.sources import (
    Activation,
    DeltaSource,
    EmbeddingSource,
    ExpertsSource,
    Linear,
    LinearSource,
    LoraSource,
)
from glisk.utils.types import Floats, Footprint, Ints

Bytes: TypeAlias = NDArray[np.uint8]

# Opaque handles. Only the back end that made one looks inside it.
Norm = NewType("Norm", object)
EmbeddingTable = NewType("EmbeddingTable", object)
DeltaLayer = NewType("DeltaLayer", object)
Experts = NewType("Experts", object)
ScoreTerms = NewType("ScoreTerms", object)
LoraWeights = NewType("LoraWeights", object)
Rotation = NewType("Rotation", object)
KvCache = NewType("KvCache", object)
StateCache = NewType("StateCache", object)
AttentionPlan = NewType("AttentionPlan", object)
Int8KvCache = NewType("Int8KvCache", object)
StatePlan = NewType("StatePlan", object)

Cache: TypeAlias = KvCache | StateCache


class Tensor(Protocol):
    """A [rows, columns] matrix of a back end. Work may be queued, so only `Ops` reads values."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def nbytes(self) -> int: ...

    def __getitem__(self, index: slice | tuple[slice, slice], /) -> "Tensor":
        """Returns a view."""


ReplayInput: TypeAlias = AttentionPlan | StatePlan | Rotation | Tensor | None


class LoraRows(NamedTuple):
    weights: LoraWeights
    rows: slice


class StateRun(NamedTuple):
    """Consecutive rows of one sequence. Its state is read from one slot and written to another,
    so a step can be run again, and an earlier state can be kept without a copy.
    """

    tokens: int
    source: int | None  # None is all zeros.
    target: int


@dataclass(frozen=True, eq=False)
class Rotary:
    """A rotary embedding: band i rotates two channels by `position[axes[i]] * frequencies[i]`.

    They are (2i, 2i + 1) if `adjacent`, else (i, i + bands). Later channels are not rotated.
    """

    frequencies: Floats
    axes: Ints
    adjacent: bool = False
    gain: float = 1.0
    before_norm: bool = False  # Whether to rotate before the heads' norm, not after it.


@dataclass(frozen=True)
class AttentionLayout:
    """Where each token's key goes and which keys its query sees. Token t of the batch is number
    `token_indices[t]` of sequence `sequences[t]`, and sees its keys [begins[t], ends[t]).
    """

    tables: Sequence[Sequence[int]]  # Each sequence's cache blocks, in order.
    sequences: Sequence[int]
    token_indices: Sequence[int]
    begins: Sequence[int]
    ends: Sequence[int]


class Approximation(IntFlag):
    """Faster arithmetic, which a tower's block takes only if a measurement allows it."""

    NONE = 0
    INT8_ATTENTION = 1
    LONG_SUMS = 2  # Linear layers lose a bit of their activations: see csrc/ops/short_sums.h.


class QueryRun(NamedTuple):
    """Consecutive queries that see all the keys of one cache."""

    cache: Int8KvCache
    rows: int


class DeviceOps(Protocol):
    """Reports the device's state, and the sizes that the loader needs to fit a model into it."""

    defaults: BackendDefaults
    value_bytes: int  # The size of a tensor's element.
    needs_warm_up: bool  # Whether it compiles kernels and captures graphs at their first use.

    def on_device(self) -> AbstractContextManager[object]:
        """Makes this back end's device the calling thread's current one, within the block."""

    def require_working(self) -> None:
        """Raises if an error has left the device unable to do any more work."""

    def release_memory(self) -> None:
        """Releases the allocator's cached memory, so that other programs can use it."""

    def available_bytes(self) -> int: ...

    def weight_bytes(self, footprint: Footprint) -> int:
        """Estimates the size of a model's weights once they are loaded."""

    def working_bytes(self, profile_run: Callable[[], None]) -> int:
        """Returns what a step needs beside weights and caches. `profile_run` is the heaviest."""

    def drop_graphs(self) -> None:
        """Forgets what `run_replayable` recorded, which keeps weights and caches alive."""


class LoadingOps(Protocol):
    """Turns a checkpoint's weights into the back end's own form."""

    def begin_loading(self, name: str, stamp: str) -> None:
        """Starts loading checkpoint `name`. Packed weights saved with this `stamp` are reused."""

    def load_linear(self, source: LinearSource) -> Linear: ...

    def load_norm(self, weight: Floats, bias: Floats | None, eps: float, layer_norm: bool) -> Norm:
        """Loads a LayerNorm if `layer_norm`, or else an RMSNorm."""

    def load_table(self, source: EmbeddingSource, tied: Linear | None) -> EmbeddingTable:
        """Loads an embedding table. `tied` is a linear layer with the same weights, if any."""

    def load_delta(self, source: DeltaSource, norm: Norm) -> DeltaLayer:
        """Loads a gated DeltaNet layer. `norm` acts on each head's output."""

    def load_experts(self, source: ExpertsSource) -> Experts: ...

    def load_score_terms(self, sinks: Floats | None, slopes: Floats | None) -> ScoreTerms:
        """Loads attention sinks and ALiBi slopes, one per query head. A sink is an extra softmax
        logit. A score loses its slope once for each later key that the query sees.
        """

    def finish_loading(self) -> None: ...

    def load_lora(self, sources: Sequence[LoraSource]) -> LoraWeights:
        """Loads an adapter. Any thread may call it, while another runs the model."""


class CacheOps(Protocol):
    """Allocates caches, and copies their blocks to and from the host."""

    block_size: int  # Tokens in a KV block.

    def kv_block_bytes(
        self, heads: int, head_size: int, *, keys_are_values: bool = False
    ) -> int: ...

    def kv_cache(
        self, heads: int, head_size: int, blocks: int, *, keys_are_values: bool = False
    ) -> KvCache:
        """Allocates one layer's KV cache. If `keys_are_values`, a back end may keep only the keys,
        and then the rotary channels of attention's output are meaningless.
        """

    def state_cache(self, values: int, slots: int) -> StateCache: ...

    def read_blocks(self, caches: Sequence[Cache], blocks: Sequence[int]) -> Callable[[], Bytes]:
        """Starts to copy these blocks (or slots) of the caches to the host. The returned function
        waits for the copy, on any thread, and returns a row of bytes for each block.
        """

    def write_blocks(self, caches: Sequence[Cache], blocks: Sequence[int], data: Bytes) -> None:
        """Copies bytes that `read_blocks` returned into these blocks."""

    def read_keys(self, cache: KvCache, blocks: Sequence[int], head: int) -> Floats:
        """Returns one head's keys in these blocks: [tokens, head size]."""


class Ops(Protocol):
    """The fused operations that models are written in. One thread at a time may use them."""

    slice_operations: float  # How many FLOPs take about ten milliseconds.

    def tensor(self, values: Floats) -> Tensor:
        """Moves an array to the device. The result may share memory with `values`."""

    def numpy(self, x: Tensor) -> Floats:
        """Waits for x and returns it on the host. The result may share memory with x."""

    def empty(self, rows: int, columns: int) -> Tensor: ...

    def zeros(self, rows: int, columns: int) -> Tensor: ...

    def lookup(self, table: EmbeddingTable, ids: Sequence[int], scale: float) -> Tensor:
        """Returns scaled embeddings. If the back end `overlaps`, an id may be a `pending_token`."""

    def upload_image(self, pixels: Bytes) -> DeviceImage:
        """Moves pixels [frames, height, width, RGB] to the device, for `patches`."""

    def patches(self, parts: Sequence[PatchSelection], form: PatchFormat) -> Tensor:
        """Returns a row for each patch of each part."""

    def blend(self, table: PositionTable, interpolation: InterpolationWeights) -> Tensor:
        """Interpolates a table of position embeddings."""

    def take(self, x: Tensor, rows: Sequence[int] | Ints) -> Tensor:
        """Returns a copy of these rows."""

    def assign(self, target: Tensor, x: Tensor, *, add: bool = False) -> None:
        """Copies x to a target of the same shape, or adds it to the target."""

    def add_rows(self, target: Tensor, rows: Ints, x: Tensor) -> None:
        """Adds each row of x to one of the target's. `rows` are distinct."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def softmax(self, x: Tensor) -> Tensor: ...

    def gate(self, x: Tensor, gates: Tensor) -> None:
        """Multiplies x by the sigmoid of the gates, in place. They may be a single column."""

    def multiply(self, x: Tensor, factors: Tensor) -> None:
        """Multiplies x by a tensor of its shape or by a single column, in place."""

    def scale(self, x: Tensor, factor: float) -> None:
        """Multiplies x by a number, in place."""

    def clamp(self, x: Tensor, low: float, high: float, out: Tensor | None = None) -> Tensor: ...

    def join_rows(self, x: Tensor, count: int, *, average: bool = False) -> Tensor:
        """Merges each `count` consecutive rows into one, by concatenating or averaging them."""

    def norm(self, x: Tensor, norm: Norm, *, add_to: Tensor | None = None) -> Tensor: ...

    def norm_in_place(self, x: Tensor, norm: Norm) -> None: ...

    def linear(
        self,
        x: Tensor,
        weights: Linear,
        *,
        norm: Norm | None = None,
        activation: Activation = Activation.IDENTITY,
        add_to: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Returns activation(norm(x) @ weights.T + bias): added in place to any `add_to`, or else
        written to any `out`.
        """

    def use_adapters(self, adapted: Sequence[LoraRows]) -> None:
        """Makes `linear` apply these LoRA adapters to these rows of x, until the next call."""

    def add_experts(self, x: Tensor, logits: Tensor, experts: Experts, add_to: Tensor) -> None:
        """Adds the weighted results of each row's experts. Each expert is read once."""

    def rotation(self, rotary: Rotary, positions: Ints) -> Rotation:
        """Computes the angles for positions [axes, tokens], in float32."""

    def plan_attention(self, layout: AttentionLayout) -> AttentionPlan: ...

    def store_kv(
        self,
        qkv: Tensor,
        cache: KvCache,
        plan: AttentionPlan,
        rotation: Rotation | None,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        """Norms and rotates any queries (in place) and the keys, and caches keys and values."""

    def norm_heads(self, x: Tensor, norm: Norm, rotation: Rotation | None = None) -> None:
        """Norms and rotates in place each head of x, which is as wide as the RMSNorm."""

    def attend(
        self,
        queries: Tensor,
        cache: KvCache,
        plan: AttentionPlan,
        scale: float,
        terms: ScoreTerms | None = None,
    ) -> Tensor:
        """Returns the queries' attention over the cache, in their own shape."""

    def attend_relative(
        self, qkv: Tensor, positions: Tensor, biases: Tensor, lengths: Sequence[int], heads: int
    ) -> Tensor:
        """Returns attention within each of the sequences that have these lengths. A score also has
        the product of its query, plus the one row of `biases`, with the row of `positions` for the
        query's index less the key's. Those run from the longest length less one to its negative.
        """

    def depthwise(
        self,
        x: Tensor,
        weights: Tensor,
        sources: Ints,
        activation: Activation = Activation.IDENTITY,
    ) -> Tensor:
        """Convolves each channel by itself. `weights` has a row for each tap, and then the biases.
        `sources` has for each row of the result the row of x under each tap, or -1 for zeros.
        """

    def plan_states(self, runs: Sequence[StateRun]) -> StatePlan: ...

    def delta_rule(
        self, x: Tensor, layer: DeltaLayer, states: StateCache, plan: StatePlan
    ) -> Tensor:
        """Runs a DeltaNet layer between its two projections. The columns of x are queries, keys,
        values and output gates, then each head's beta, then each head's time step.
        """

    def run_replayable(
        self, work: Callable[..., Tensor], x: Tensor, *inputs: ReplayInput
    ) -> Tensor:
        """Returns `work(x, *inputs)`, which the back end may record once and replay later.

        So `work` must make the same calls whenever its arguments have the same shapes. It may use
        the norms, `linear`, `store_kv`, `attend`, `delta_rule`, `gate`, `multiply`, `scale`,
        `clamp`, `add_experts`, `assign` and `zeros`. Each row of x has to belong to a different
        sequence. The arguments may be overwritten. The result is valid until the next call.
        """

    def sample(self, logits: Tensor, rules: Sequence[SamplingRule]) -> list[SampledToken | None]:
        """Chooses a token from each row. None means that no allowed token has a finite logit."""

    def start_sampling(
        self, logits: Tensor, rules: Sequence[SamplingRule]
    ) -> Callable[[], list[SampledToken | None]]:
        """Queues what `sample` does, and returns a function that waits for the tokens."""

    def end_slice(self) -> None:
        """Marks where an encoder pauses. A CPU runs the queued work now, so that the engine can
        time it. A GPU goes on queueing the whole batch without waiting.
        """

    def synchronize(self) -> None:
        """Waits for all queued work."""


class ApproximateOps(Protocol):
    """The operations of a back end that has approximations."""

    def available(self, head_size: int) -> Approximation:
        """Returns the approximations that a block with such heads could take."""

    def measured(
        self, tower: str, measure: Callable[[], list[Approximation]]
    ) -> list[Approximation]:
        """Returns the result of `measure`, which is stored with the packed weights and becomes part
        of the back end's `arithmetic`.
        """

    def applying(self, approximation: Approximation) -> AbstractContextManager[object]:
        """Makes `linear` use this approximation, within the block."""

    def prepare_heads(
        self, qkv: Tensor, head_size: int, norms: Sequence[Norm], rotation: Rotation | None
    ) -> None:
        """Norms and rotates the queries and keys in place. `norms` are one for each, or none."""

    def quantise_kv(
        self, sequences: Sequence[Sequence[Tensor]], heads: int
    ) -> Sequence[Int8KvCache]:
        """Returns a cache for each sequence, from the runs of its queries, keys and values."""

    def attend(self, queries: Tensor, runs: Sequence[QueryRun], scale: float) -> Tensor: ...


class Backend(DeviceOps, LoadingOps, CacheOps, Ops, Protocol):
    """All that a back end provides. Its own class names its own types for tensors and handles."""

    approximate: ApproximateOps | None

    @property
    def arithmetic(self) -> str:
        """Names all that decides the bits of a result, apart from Glisk's version."""

    @property
    def description(self) -> str: ...
