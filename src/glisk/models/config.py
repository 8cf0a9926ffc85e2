"""What describes a decoder."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from glisk.backends.ops import Activation, DeltaShape, Handle, Ops, Rotary, Tensor
from glisk.models.loader import BlockActivationBits, Loader


@dataclass(frozen=True)
class LayerKind:
    """What a layer keeps and sees. Layers of one kind share a step's metadata."""

    rotary: Rotary | None  # None is a recurrent layer, which keeps a state in place of keys.
    window: int | None = None  # A query sees this many keys, itself included.


class FeedForward(Protocol):
    def add(self, x: Tensor, norm: Handle, ids: Sequence[int]) -> None:
        """Adds its result for norm(x) to x, whose rows are these tokens."""


@dataclass(frozen=True)
class NormNames:
    """A layer's norms, apart from `input_layernorm`."""

    before_mlp: str = "post_attention_layernorm"
    after_attention: str | None = None  # These two act on what is added to the residual.
    after_mlp: str | None = None
    heads: tuple[str, str] | None = None  # On each query head and each key head.


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    layers: Sequence[LayerKind]
    max_positions: int
    eps: float
    activation: Activation
    tied: bool
    attention_scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    attention_gate: bool = False  # Each head of `q_proj` is followed by a gate on its output.
    norms: NormNames = field(default_factory=NormNames)
    norm_offset: float = 0  # Norms scale by weight + offset.
    embedding_scale: float = 1  # For text only.
    activation_bits: BlockActivationBits = field(default_factory=BlockActivationBits)
    delta: DeltaShape | None = None  # Of the recurrent layers.
    # Loads a numbered layer's mixture of experts, or returns None if that layer is dense.
    mixture: Callable[[Loader, "DecoderConfig", int], FeedForward | None] | None = None

    def block_bytes(self, ops: Ops) -> int:
        layers = sum(kind.rotary is not None for kind in self.layers)
        return layers * ops.kv_block_bytes(self.kv_heads, self.head_size)

    @property
    def state_bytes(self) -> int:
        layers = sum(kind.rotary is None for kind in self.layers)
        return layers * 4 * self.delta.state_values if self.delta else 0
