"""A tower's settings, and its default transformer block."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from glisk.backends.ops import Norm, Rotary, Tensor
from glisk.backends.patches import PositionTable
from glisk.backends.sources import Activation, ActivationBits, Linear
from glisk.models.loader import WeightLoader
from glisk.models.vision.resampling import PositionEmbedding, Resampling, corners, resample
from glisk.utils.types import Floats


@dataclass(frozen=True, kw_only=True)
class BlockConfig:
    """The sizes and options of a vision or audio tower's blocks."""

    hidden_size: int
    intermediate_size: int
    heads: int
    layers: int
    eps: float
    activation: Activation
    attention_scale: float | None = None  # By default 1 / sqrt(head size).
    layer_norm: bool = True  # LayerNorm, or else RMSNorm.
    qkv_bias: bool = True
    key_bias: bool = True  # It counts only with `qkv_bias`.
    other_biases: bool = True

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    def load_norm(self, load: WeightLoader, name: str, size: int | None = None) -> Norm:
        """Loads a norm of the tower's own kind, which is `hidden_size` wide by default."""
        load_norm = load.layer_norm if self.layer_norm else load.rms_norm
        return load_norm(name, size or self.hidden_size, self.eps)


@dataclass(frozen=True, kw_only=True)
class VitConfig(BlockConfig):
    """The settings of a `Vit`: its blocks, its patches and its positions."""

    patch_size: int
    merge_size: int  # A token is made from a square of this many patches a side.
    mean: Sequence[float]
    std: Sequence[float]
    frames: int = 1  # Frames in a patch. A still image is repeated.
    flat_patches: bool = False  # A patch embedding that is a matrix has the channels last.
    rotary: Rotary | None = None
    resampling: Resampling = corners  # How the position table is interpolated.
    window: int = 0  # In tokens a side, for `windowed_layers`.
    windowed_layers: frozenset[int] = frozenset()

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def merged_size(self) -> int:
        """The width of one token's patches, side by side."""
        return self.hidden_size * self.patches_per_token

    def position_embedding(self, table: Floats, side: int) -> PositionEmbedding:
        """Returns a learned position table of `side` x `side` cells, interpolated to any grid."""
        rows = PositionTable(table.reshape(side * side, -1))
        return PositionEmbedding(rows, partial(resample, side, self.resampling))


@dataclass(frozen=True)
class BlockNames:
    """What a family calls the modules of a block."""

    attention_norm: str
    mlp_norm: str
    qkv: tuple[str, ...]  # One fused layer, or three.
    out: str
    up: tuple[str, ...]  # Two names make it gated.
    down: str
    head_norms: tuple[str, ...] = ()  # Of queries and keys.
    out_gains: str | None = None  # These two are LayerScale, on a branch's result.
    down_gains: str | None = None


class Block(Protocol):
    """A tower's block without the attention itself, which needs all of a piece's rows at once."""

    @property
    def head_norms(self) -> Sequence[Norm]:
        """The norms of each head's query and key, or none."""

    def project(self, x: Tensor) -> Tensor:
        """Returns queries, keys and values, side by side."""

    def finish(self, x: Tensor, attended: Tensor) -> None:
        """Adds attention's output and then the MLP's to x."""


class PlainBlock:
    """The default `Block`, with a norm before each branch."""

    def __init__(self, load: WeightLoader, names: BlockNames, config: BlockConfig) -> None:
        size = config.hidden_size
        bits = ActivationBits.MODERATE
        self._ops = load.ops
        self._config = config
        self._attention_norm = config.load_norm(load, names.attention_norm)
        self._mlp_norm = config.load_norm(load, names.mlp_norm)
        self.head_norms = [config.load_norm(load, n, config.head_size) for n in names.head_norms]
        qkv = dict.fromkeys(names.qkv, 3 * size // len(names.qkv))
        unbiased = () if config.key_bias else names.qkv[1:2]
        self._qkv = load.linear(
            qkv, size, bias=config.qkv_bias, unbiased=unbiased, activation_bits=bits
        )
        self._out = self._load_output(load, names.out, names.out_gains, size)
        up = dict.fromkeys(names.up, config.intermediate_size)
        self._up = load.linear(
            up, size, bias=config.other_biases, gated=len(up) == 2, activation_bits=bits
        )
        wide = config.intermediate_size
        self._down = self._load_output(load, names.down, names.down_gains, wide)

    def _load_output(self, load: WeightLoader, name: str, gains: str | None, inputs: int) -> Linear:
        """Loads a branch's last layer, with any gains on its outputs folded in."""
        size = self._config.hidden_size
        weights, biases = load.parts({name: size}, inputs, bias=self._config.other_biases)
        if gains:
            factors = load.take(gains, size).floats()
            weights = [weight.scale_rows(factors) for weight in weights]
            biases = [bias.scale_rows(factors) for bias in biases]
        return load.layer(name, weights, biases, activation_bits=ActivationBits.MODERATE)

    def project(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self._qkv, norm=self._attention_norm)

    def finish(self, x: Tensor, attended: Tensor) -> None:
        ops = self._ops
        ops.linear(attended, self._out, add_to=x)
        hidden = ops.linear(x, self._up, norm=self._mlp_norm, activation=self._config.activation)
        ops.linear(hidden, self._down, add_to=x)


def load_blocks(load: WeightLoader, names: BlockNames, config: BlockConfig) -> list[PlainBlock]:
    """Loads the blocks that are numbered under this prefix."""
    return [PlainBlock(load.under(str(index)), names, config) for index in range(config.layers)]
