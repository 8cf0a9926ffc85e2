"""The vision transformer that every family shares. It can be paused every few milliseconds."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np

from glisk.backends.ops import (
    ActivationBits,
    AttentionLayout,
    AttentionPlan,
    Floats,
    Ints,
    KvCache,
    Norm,
    Rotation,
    Tensor,
)
from glisk.models.loader import Loader
from glisk.models.vision.blocks import Block, VitConfig
from glisk.models.vision.resampling import PositionEmbedding
from glisk.prompt.prompt import Pixels

SMALLEST_SLICE = 96  # Rows. With fewer, reading the weights would dominate.


@dataclass(frozen=True)
class Head:
    """Makes tokens from a layer's output, in which each token's patches are consecutive rows."""

    after_layer: int
    apply: Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TokenOrder:
    """The order in which a picture's tokens are processed: by window, then in reading order."""

    tokens: Ints  # Their numbers in reading order.
    windows: Ints  # Each one's window, so this ascends.


@dataclass(frozen=True)
class Slice:
    """The patches of some whole tokens, which go through a layer together."""

    tokens: slice | None  # A class token is none of the picture's.
    x: Tensor
    rotation: Rotation | None
    full_plan: AttentionPlan
    window_plan: AttentionPlan


class Vit:
    """An `Encoder`. Patches are ordered by window, then by token, so that both are runs of rows.

    The heads' outputs, each `out_size` wide, stand side by side in the result. A `class_token` is
    one more row, which the others see and no head does.
    """

    def __init__(
        self,
        config: VitConfig,
        patch_embedding: Loader,
        blocks: Sequence[Block],
        heads: Sequence[Head],
        out_size: int,
        positions: PositionEmbedding | None = None,
        patch_norm: Norm | None = None,
        class_token: Floats | None = None,
    ) -> None:
        self.config = config
        self._ops = patch_embedding.ops
        self._blocks = blocks
        self._heads = heads
        self._out_size = out_size
        self._positions = positions
        self._class_token = class_token
        self._patch_norm = patch_norm
        kernel = [config.patch_size, config.patch_size]
        if config.frames > 1:
            kernel.insert(0, config.frames)
        self._patch_embedding = patch_embedding.convolution(
            config.hidden_size, 3, *kernel, is_flat=config.flat_patches
        )
        pixels = math.prod(kernel)
        self._gain = np.tile(1 / (255 * np.array(config.std)), pixels).astype(np.float32)
        self._offset = np.tile(-np.divide(config.mean, config.std), pixels).astype(np.float32)

    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        ops = self._ops
        config = self.config
        order = self._token_order(pixels)
        patches = len(order.tokens) * config.patches_per_token
        keys = patches if self._class_token is None else patches + 1
        cache = ops.kv_cache(config.heads, config.head_size, math.ceil(keys / ops.block_size))
        out = ops.empty(len(order.tokens), len(self._heads) * self._out_size)
        slices = []
        step = self._slice_rows(patches)
        for start in range(0, patches, step):
            slices.append(
                self._slice(pixels, order, range(start, min(patches, start + step)), keys)
            )
            ops.synchronize()
            yield
        if self._class_token is not None:
            plan = self._plan(range(patches, keys), keys, [0], [keys])
            slices.append(Slice(None, ops.tensor(self._class_token.copy()), None, plan, plan))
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
        scale = config.attention_scale or config.head_size**-0.5
        queries = []
        for part, plan in zip(slices, plans, strict=True):
            qkv = block.project(part.x)
            ops.store_kv(qkv, cache, plan, part.rotation, *block.head_norms)
            queries.append(qkv[:, : config.hidden_size])
            ops.synchronize()
            yield
        if config.activation_bits.attention <= ActivationBits.MODERATE and not windowed:
            cache = ops.coarsen(cache, sum(part.x.shape[0] for part in slices))
        for part, plan in zip(slices, plans, strict=True):
            block.finish(part.x, ops.attend(queries.pop(0), cache, plan, scale))
            for number, head in enumerate(self._heads):
                if head.after_layer == index and part.tokens:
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

    def _slice(self, pixels: Pixels, order: TokenOrder, rows: range, keys: int) -> Slice:
        """Embeds these patches, and plans their attention."""
        config = self.config
        per_token = config.patches_per_token
        tokens, within_token = np.divmod(np.arange(rows.start, rows.stop), per_token)
        tokens_across = pixels.shape[2] // config.patch_size // config.merge_size
        corner = np.array(np.divmod(order.tokens[tokens], tokens_across)) * config.merge_size
        positions = (corner + np.divmod(within_token, config.merge_size)).astype(np.int32)
        x = self._embed(pixels, positions)
        full_plan = self._plan(rows, keys, [0] * len(rows), [keys] * len(rows))
        window_plan = full_plan
        if config.windowed_layers:
            begins = order.windows.searchsorted(order.windows[tokens], "left") * per_token
            ends = order.windows.searchsorted(order.windows[tokens], "right") * per_token
            window_plan = self._plan(rows, keys, begins.tolist(), ends.tolist())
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
        learned = ops.tensor(self._positions(y, x, height, width)) if self._positions else None
        if self._patch_norm is None:
            return ops.linear(ops.tensor(values), self._patch_embedding, add_to=learned)
        embedded = ops.linear(ops.tensor(values), self._patch_embedding)
        return ops.norm(embedded, self._patch_norm, add_to=learned)

    def _plan(self, rows: range, keys: int, begins: list[int], ends: list[int]) -> AttentionPlan:
        """Plans the attention of these rows, with the picture as one sequence of patches."""
        table = range(math.ceil(keys / self._ops.block_size))
        layout = AttentionLayout([table], [0] * len(rows), rows, begins, ends)
        return self._ops.plan_attention(layout)
