"""What a back end provides, and the plain values that describe work to it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from glisk.backends.sampling import Sampled, SamplingRule

Floats: TypeAlias = NDArray[np.float32]
Ints: TypeAlias = NDArray[np.int32]
Bytes: TypeAlias = NDArray[np.uint8]

# A [rows, columns] matrix that belongs to the back end. Models may read its `shape` and `nbytes`
# and take slices, which are views. Work may be queued, so everything else goes through `Ops`.
Tensor: TypeAlias = Any
# Whatever else a back end made (weights, a cache, a plan). Only that back end looks inside.
Handle: TypeAlias = Any


class Activation(Enum):
    IDENTITY = "identity"
    SILU = "silu"
    GELU = "gelu"
    GELU_TANH = "gelu_pytorch_tanh"
    QUICK_GELU = "quick_gelu"


class ActivationBits(IntEnum):
    """The coarsest operands on which a layer was measured to be accurate, in bits."""

    ROBUST = 7
    MODERATE = 8
    SENSITIVE = 14  # Also every layer that has not been measured on real weights.
    EXACT = 32  # A router, whose small errors would change which experts run.


@dataclass(frozen=True)
class Defaults:
    """What suits a back end's speed and memory, unless the user chooses. None is no limit."""

    image_tokens: int | None
    step_tokens: int
    length: int | None
    kv_bytes: int | None  # Or one sequence of the longest length, if that needs more.


# Past these a picture takes minutes on a laptop, and a prompt hours.
CPU_DEFAULTS = Defaults(image_tokens=1280, step_tokens=256, length=32_768, kv_bytes=1 << 30)


@dataclass(frozen=True)
class TableSource:
    """An embedding table, unread until a back end asks for all of it or for some rows."""

    rows: int
    columns: int
    blocks: Callable[[], Iterator[Floats]]
    take: Callable[[Sequence[int]], Floats]


@dataclass(frozen=True)
class LinearSource:
    """A linear layer's weights, unread until a back end asks for them."""

    name: str
    inputs: int
    outputs: int
    gated: bool  # Then there are 2 * outputs rows, gate first, and the result is act(gate) * up.
    blocks: Callable[[], Iterator[Floats]]  # The rows in order, a few at a time.
    bias: Floats | None
    activation_bits: ActivationBits
    decoding: bool = False  # It is read for every generated token, so fewer bits make it faster.
    # If it is stored as 4-bit codes: 1 for a scale to each 32 of them, 2 for a minimum as well.
    # `codes` is then like `blocks`, with each row's codes, its scales and any minimums.
    code_factors: int = 0
    codes: Callable[[], Iterator[Floats]] | None = None


@dataclass(frozen=True)
class DeltaShape:
    """Of a gated DeltaNet layer."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def state_values(self) -> int:
        return (self.taps - 1) * self.channels + self.value_heads * self.key_size * self.value_size


@dataclass(frozen=True)
class DeltaSource:
    shape: DeltaShape
    convolution: Floats  # [taps, channels]
    rates: Floats  # A head's state decays by exp(-rate * softplus(time step + bias)).
    biases: Floats
    norm: Handle  # On each head's output.


class StateRun(NamedTuple):
    """Consecutive rows of one sequence. Its state is read from one slot and written to another,
    so a step can be run again, and an earlier state can be kept without a copy.
    """

    tokens: int
    source: int | None  # None is all zeros.
    target: int


@dataclass(frozen=True, eq=False)
class Rotary:
    """Band i turns a pair of channels by `position[axes[i]] * frequencies[i]`.

    The pair is (2i, 2i + 1) if `adjacent`, else (i, i + bands). Later channels do not turn.
    """

    frequencies: Floats
    axes: Ints
    adjacent: bool = False
    gain: float = 1.0
    before_norm: bool = False  # Heads are usually normed first.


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


class Ops(Protocol):
    """A few coarse, fused operations. One thread at a time may use them."""

    block_size: int  # Tokens in a KV block.
    slice_operations: float  # Arithmetic that takes about ten milliseconds.
    defaults: Defaults
    value_bytes: int  # Of a tensor's element.
    description: str
    arithmetic: str  # Names all that decides the bits of a result, apart from Glisk's version.

    def available_bytes(self) -> int: ...

    def weight_bytes(self, parameters: int, four_bit: int) -> int:
        """Roughly. `four_bit` of the parameters are stored as codes."""

    def working_bytes(self, profile_run: Callable[[], None]) -> int:
        """What work needs beside weights and caches. `profile_run` does the heaviest, if called."""

    def begin_loading(self, name: str, stamp: str) -> None:
        """Work on the checkpoint `name` may be reused for as long as its `stamp` holds."""

    def load_linear(self, source: LinearSource) -> Handle: ...

    def load_norm(
        self, weight: Floats, bias: Floats | None, eps: float, layer_norm: bool
    ) -> Handle:
        """LayerNorm if `layer_norm`, else RMSNorm."""

    def load_table(self, source: TableSource, tied: Handle | None) -> Handle:
        """`tied` is a linear layer with the same weights, if there is one."""

    def load_delta(self, source: DeltaSource) -> Handle: ...

    def finish_loading(self) -> None: ...

    def tensor(self, values: Floats) -> Tensor:
        """May share memory with `values`."""

    def numpy(self, x: Tensor) -> Floats: ...

    def empty(self, rows: int, columns: int) -> Tensor: ...

    def lookup(self, table: Handle, ids: Sequence[int], scale: float) -> Tensor: ...

    def take(self, x: Tensor, rows: Sequence[int] | Ints) -> Tensor: ...

    def assign(self, target: Tensor, x: Tensor, *, add: bool = False) -> None: ...

    def add_rows(self, target: Tensor, rows: Ints, x: Tensor, weights: Floats) -> None:
        """Adds each row of x, times its weight, to one of the target's. `rows` are distinct."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor: ...

    def gate(self, x: Tensor, gates: Tensor) -> None:
        """Multiplies x by the sigmoid of the gates, in place."""

    def join_rows(self, x: Tensor, count: int, *, average: bool = False) -> Tensor:
        """Makes each `count` rows into one, side by side or averaged."""

    def norm(self, x: Tensor, norm: Handle, *, add_to: Tensor | None = None) -> Tensor: ...

    def linear(
        self,
        x: Tensor,
        weights: Handle,
        *,
        norm: Handle | None = None,
        activation: Activation = Activation.IDENTITY,
        add_to: Tensor | None = None,
    ) -> Tensor:
        """activation(norm(x) @ weights.T + bias), added in place to `add_to` if there is one."""

    def rotation(self, rotary: Rotary, positions: Ints) -> Handle:
        """The turns for positions [axes, tokens], computed in float32."""

    def kv_block_bytes(self, heads: int, head_size: int) -> int: ...

    def kv_cache(self, heads: int, head_size: int, blocks: int) -> Handle: ...

    def plan_attention(self, layout: AttentionLayout) -> Handle: ...

    def store_kv(
        self,
        qkv: Tensor,
        cache: Handle,
        plan: Handle,
        rotation: Handle | None,
        query_norm: Handle | None = None,
        key_norm: Handle | None = None,
    ) -> None:
        """Norms and rotates queries (in place) and keys, and caches keys and values."""

    def attend(self, qkv: Tensor, cache: Handle, plan: Handle, scale: float) -> Tensor:
        """Attention of the queries in `qkv` over the cache: [tokens, query heads * head size]."""

    def state_cache(self, values: int, slots: int) -> Handle: ...

    def plan_states(self, runs: Sequence[StateRun]) -> Handle: ...

    def delta_rule(self, x: Tensor, layer: Handle, states: Handle, plan: Handle) -> Tensor:
        """A DeltaNet layer between its two projections. The columns of x are queries, keys, values
        and output gates, then each head's write strength, then each head's time step.
        """

    def read_blocks(self, caches: Sequence[Handle], blocks: Sequence[int]) -> Callable[[], Bytes]:
        """Starts to copy these blocks (or slots) of KV (or state) caches to the host. The result
        waits for the copy, on any thread, and gives a row of bytes for each block.
        """

    def write_blocks(
        self, caches: Sequence[Handle], blocks: Sequence[int], data: Bytes
    ) -> None: ...

    def run_replayable(self, work: Callable[..., Tensor], *inputs: Tensor | Handle) -> Tensor:
        """`work(*inputs)`, which the back end may record once and replay on later inputs.

        So `work` must make the same calls whenever the inputs have the same shapes, and only of
        `norm`, `linear`, `store_kv`, `attend`, `gate` and `delta_rule`. The inputs are tensors,
        plans, rotations or None, and are used up. The result is valid until the next call.
        """

    def sample(self, logits: Tensor, rules: Sequence[SamplingRule]) -> list[Sampled]: ...

    def synchronize(self) -> None:
        """Waits for all queued work."""
