"""The vision transformer that every family shares. It can be paused every few milliseconds."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field

import numpy as np

from glisk.backends.ops import (
    Activation,
    ActivationBits,
    AttentionLayout,
    AttentionPlan,
    Floats,
    Ints,
    KvCache,
    Norm,
    Rotary,
    Rotation,
    Tensor,
)
from glisk.models.loader import Loader
from glisk.models.precision import BlockActivationBits
from glisk.models.vision.resampling import Resampling, corners, resample
from glisk.prompt.prompt import Pixels

SMALLEST_SLICE = 96  # Rows. With fewer, reading the weights would dominate.


@dataclass(frozen=True)
class VitConfig:
    hidden_size: int
    intermediate_size: int
    heads: int
    layers: int
    patch_size: int
    merge_size: int  # A token is made from a square of this many patches a side.
    eps: float
    activation: Activation
    mean: Sequence[float]
    std: Sequence[float]
    frames: int = 1  # In a patch. A still is repeated.
    layer_norm: bool = True  # LayerNorm, or else RMSNorm.
    qkv_bias: bool = True
    other_biases: bool = True
    rotary: Rotary | None = None
    resampling: Resampling = corners  # Of the position table.
    window: int = 0  # In tokens a side, for `windowed_layers`.
    windowed_layers: frozenset[int] = frozenset()
    activation_bits: BlockActivationBits = field(default_factory=BlockActivationBits)

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.heads

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def merged_size(self) -> int:
        """The width of one token's patches, side by side."""
        return self.hidden_size * self.patches_per_token

    def load_norm(self, load: Loader, name: str, size: int | None = None) -> Norm:
        """Loads a norm of the tower's own kind, which is `hidden_size` wide by default."""
        load_norm = load.layer_norm if self.layer_norm else load.rms_norm
        return load_norm(name, size or self.hidden_size, self.eps)


@dataclass(frozen=True)
class BlockNames:
    """What a family calls the modules of a block."""

    attention_norm: str
    mlp_norm: str
    qkv: tuple[str, ...]  # One fused layer, or three.
    out: str
    up: tuple[str, ...]  # Two names make it gated.
    down: str


@dataclass(frozen=True)
class Head:
    """Makes tokens from a layer's output, in which each token's patches are consecutive rows."""

    after_layer: int
    apply: Callable[[Tensor], Tensor]


class Block:
    def __init__(self, load: Loader, names: BlockNames, config: VitConfig) -> None:
        size = config.hidden_size
        bits = config.activation_bits
        bias = config.other_biases
        self.attention_norm = config.load_norm(load, names.attention_norm)
        self.mlp_norm = config.load_norm(load, names.mlp_norm)
        qkv = dict.fromkeys(names.qkv, 3 * size // len(names.qkv))
        self.qkv = load.linear(qkv, size, bias=config.qkv_bias, activation_bits=bits.qkv)
        self.out = load.linear({names.out: size}, size, bias=bias, activation_bits=bits.out)
        up = dict.fromkeys(names.up, config.intermediate_size)
        self.up = load.linear(up, size, bias=bias, gated=len(up) == 2, activation_bits=bits.up)
        self.down = load.linear(
            {names.down: size}, config.intermediate_size, bias=bias, activation_bits=bits.down
        )


def load_blocks(load: Loader, names: BlockNames, config: VitConfig) -> list[Block]:
    """Loads the blocks that are numbered under this prefix."""
    return [Block(load.under(str(index)), names, config) for index in range(config.layers)]


@dataclass(frozen=True)
class TokenOrder:
    """The order in which a picture's tokens are processed: by window, then in reading order."""

    tokens: Ints  # Their numbers in reading order.
    windows: Ints  # Each one's window, so this ascends.


@dataclass(frozen=True)
class Slice:
    """The patches of some whole tokens, which go through a layer together."""

    tokens: slice
    x: Tensor
    rotation: Rotation | None
    full_plan: AttentionPlan
    window_plan: AttentionPlan


class Vit:
    """An `Encoder`. Patches are ordered by window, then by token, so that both are runs of rows.

    `position_table` is [side, side, hidden_size]. The heads' outputs, each `out_size` wide, stand
    side by side in the result.
    """

    def __init__(
        self,
        config: VitConfig,
        patch_embedding: Loader,
        blocks: Sequence[Block],
        heads: Sequence[Head],
        out_size: int,
        position_table: Floats | None = None,
        patch_norm: Norm | None = None,
    ) -> None:
        self.config = config
        self._ops = patch_embedding.ops
        self._blocks = blocks
        self._heads = heads
        self._out_size = out_size
        self._position_table = position_table
        self._patch_norm = patch_norm
        kernel = [config.patch_size, config.patch_size]
        if config.frames > 1:
            kernel.insert(0, config.frames)
        self._patch_embedding = patch_embedding.convolution(config.hidden_size, 3, *kernel)
        pixels = math.prod(kernel)
        self._gain = np.tile(1 / (255 * np.array(config.std)), pixels).astype(np.float32)
        self._offset = np.tile(-np.divide(config.mean, config.std), pixels).astype(np.float32)

    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        ops = self._ops
        config = self.config
        order = self._token_order(pixels)
        patches = len(order.tokens) * config.patches_per_token
        cache = ops.kv_cache(config.heads, config.head_size, math.ceil(patches / ops.block_size))
        out = ops.empty(len(order.tokens), len(self._heads) * self._out_size)
        slices = []
        step = self._slice_rows(patches)
        for start in range(0, patches, step):
            slices.append(self._slice(pixels, order, range(start, min(patches, start + step))))
            ops.synchronize()
            yield
        for index in range(len(self._blocks)):
            yield from self._run_block(index, slices, cache, out)
        if config.window:
            return ops.take(out, np.argsort(order.tokens).astype(np.int32))
        return out

    def _run_block(
        self, index: int, slices: list[Slice], cache: KvCache, out: Tensor
    ) -> Generator[None, None, None]:
        """Runs a block in place on every slice, and writes to `out` what the heads make of it."""
        ops = self._ops
        config = self.config
        block = self._blocks[index]
        windowed = index in config.windowed_layers
        plans = [part.window_plan if windowed else part.full_plan for part in slices]
        projections = []
        for part, plan in zip(slices, plans, strict=True):
            projections.append(ops.linear(part.x, block.qkv, norm=block.attention_norm))
            ops.store_kv(projections[-1], cache, plan, part.rotation)
            ops.synchronize()
            yield
        if config.activation_bits.attention <= ActivationBits.MODERATE and not windowed:
            cache = ops.coarsen(cache, sum(part.x.shape[0] for part in slices))
        for part, plan in zip(slices, plans, strict=True):
            attended = ops.attend(projections.pop(0), cache, plan, config.head_size**-0.5)
            ops.linear(attended, block.out, add_to=part.x)
            hidden = ops.linear(part.x, block.up, norm=block.mlp_norm, activation=config.activation)
            ops.linear(hidden, block.down, add_to=part.x)
            for number, head in enumerate(self._heads):
                if head.after_layer == index:
                    columns = slice(number * self._out_size, (number + 1) * self._out_size)
                    ops.assign(out[part.tokens, columns], head.apply(part.x))
            ops.synchronize()
            yield

    def _token_order(self, pixels: Pixels) -> TokenOrder:
        token_side = self.config.patch_size * self.config.merge_size
        height = pixels.shape[1] // token_side
        width = pixels.shape[2] // token_side
        window = self.config.window or max(height, width)
        window_y, window_x = np.indices((height, width), np.int32).reshape(2, -1) // window
        windows = window_y * width + window_x
        tokens = np.argsort(windows, kind="stable").astype(np.int32)
        return TokenOrder(tokens, windows[tokens])

    def _slice_rows(self, patches: int) -> int:
        """Returns the length of equal slices of whole tokens that each take a few milliseconds."""
        config = self.config
        size = config.hidden_size
        operations_per_row = 2 * size * (size + 2 * config.intermediate_size + 2 * patches)
        longest = max(SMALLEST_SLICE, int(self._ops.slice_operations / operations_per_row))
        slices = math.ceil(patches / longest)
        tokens = patches // config.patches_per_token
        return math.ceil(tokens / slices) * config.patches_per_token

    def _slice(self, pixels: Pixels, order: TokenOrder, rows: range) -> Slice:
        """Embeds these patches, and plans their attention."""
        config = self.config
        per_token = config.patches_per_token
        tokens, within_token = np.divmod(np.arange(rows.start, rows.stop), per_token)
        tokens_across = pixels.shape[2] // config.patch_size // config.merge_size
        corner = np.array(np.divmod(order.tokens[tokens], tokens_across)) * config.merge_size
        positions = (corner + np.divmod(within_token, config.merge_size)).astype(np.int32)
        x = self._embed(pixels, positions)
        patches = len(order.tokens) * per_token
        full_plan = self._plan(rows, patches, [0] * len(rows), [patches] * len(rows))
        window_plan = full_plan
        if config.windowed_layers:
            begins = order.windows.searchsorted(order.windows[tokens], "left") * per_token
            ends = order.windows.searchsorted(order.windows[tokens], "right") * per_token
            window_plan = self._plan(rows, patches, begins.tolist(), ends.tolist())
        rotation = self._ops.rotation(config.rotary, positions) if config.rotary else None
        token_range = slice(rows.start // per_token, rows.stop // per_token)
        return Slice(token_range, x, rotation, full_plan, window_plan)

    def _embed(self, pixels: Pixels, positions: Ints) -> Tensor:
        """Returns the first block's input for the patches at these [(y, x), patches] positions."""
        ops = self._ops
        config = self.config
        y, x = positions
        side = config.patch_size
        height = pixels.shape[1] // side
        width = pixels.shape[2] // side
        grid = pixels[:, : height * side, : width * side].reshape(-1, height, side, width, side, 3)
        grid = grid.transpose(1, 3, 0, 2, 4, 5)  # [y, x, frame, row, column, RGB]
        patches = np.broadcast_to(grid[y, x], (len(y), config.frames, side, side, 3))
        values = patches.reshape(len(y), -1) * self._gain
        values += self._offset
        learned = None
        if self._position_table is not None:
            stretched = resample(self._position_table, config.resampling, y, x, height, width)
            learned = ops.tensor(stretched)
        if self._patch_norm is None:
            return ops.linear(ops.tensor(values), self._patch_embedding, add_to=learned)
        embedded = ops.linear(ops.tensor(values), self._patch_embedding)
        return ops.norm(embedded, self._patch_norm, add_to=learned)

    def _plan(self, rows: range, patches: int, begins: list[int], ends: list[int]) -> AttentionPlan:
        """Plans the attention of these rows, with the picture as one sequence of patches."""
        table = range(math.ceil(patches / self._ops.block_size))
        layout = AttentionLayout([table], [0] * len(rows), rows, begins, ends)
        return self._ops.plan_attention(layout)
