"""The vision transformer that every family shares. It can be paused every few milliseconds."""

import math
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass

import numpy as np

from glisk.backends.ops import Floats, Ints, KvCache, Norm, Rotation, Tensor
from glisk.models.loader import Loader
from glisk.models.vision.blocks import Block, VitConfig
from glisk.models.vision.resampling import PositionEmbedding
from glisk.models.vision.slices import Slice, new_cache, plain_plan, plan, run_block, slice_ranges
from glisk.prompt.prompt import Pixels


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
class Patches:
    """Those of some whole tokens, as a slice of the full layers and of the windowed ones."""

    tokens: slice | None  # A class token is none of the picture's.
    full: Slice
    windowed: Slice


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
        cache = new_cache(ops, config, keys)
        out = ops.empty(len(order.tokens), len(self._heads) * self._out_size)
        parts = []
        for rows in slice_ranges(ops, config, patches, config.patches_per_token):
            parts.append(self._patches(pixels, order, rows, keys))
            ops.synchronize()
            yield
        if self._class_token is not None:
            x = ops.tensor(self._class_token.copy())
            whole = Slice(x, plain_plan(ops, range(patches, keys), keys))
            parts.append(Patches(None, whole, whole))
        for index in range(len(self._blocks)):
            yield from self._run_block(index, parts, cache, out)
        if config.window:
            return ops.take(out, np.argsort(order.tokens).astype(np.int32))
        return out

    def _run_block(
        self, index: int, parts: list[Patches], cache: KvCache, out: Tensor
    ) -> Generator[None, None, None]:
        """Runs a block in place on every slice, and writes to `out` what the heads make of it."""
        ops = self._ops
        block = self._blocks[index]
        windowed = index in self.config.windowed_layers
        slices = [part.windowed if windowed else part.full for part in parts]
        for finished in run_block(ops, self.config, block, slices, cache, sees_all=not windowed):
            if finished is not None:
                self._apply_heads(index, parts[finished], out)
            ops.synchronize()
            yield

    def _apply_heads(self, layer: int, part: Patches, out: Tensor) -> None:
        for number, head in enumerate(self._heads):
            if head.after_layer == layer and part.tokens:
                columns = slice(number * self._out_size, (number + 1) * self._out_size)
                self._ops.assign(out[part.tokens, columns], head.apply(part.full.x))

    def _token_order(self, pixels: Pixels) -> TokenOrder:
        token_side = self.config.patch_size * self.config.merge_size
        height = pixels.shape[1] // token_side
        width = pixels.shape[2] // token_side
        window = self.config.window or max(height, width)
        window_y, window_x = np.indices((height, width), np.int32).reshape(2, -1) // window
        windows = window_y * width + window_x
        tokens = np.argsort(windows, kind="stable").astype(np.int32)
        return TokenOrder(tokens, windows[tokens])

    def _patches(self, pixels: Pixels, order: TokenOrder, rows: range, keys: int) -> Patches:
        """Embeds these patches, and plans their attention."""
        config = self.config
        per_token = config.patches_per_token
        tokens, within_token = np.divmod(np.arange(rows.start, rows.stop), per_token)
        tokens_across = pixels.shape[2] // config.patch_size // config.merge_size
        corner = np.array(np.divmod(order.tokens[tokens], tokens_across)) * config.merge_size
        positions = (corner + np.divmod(within_token, config.merge_size)).astype(np.int32)
        x = self._embed(pixels, positions)
        full_plan = plain_plan(self._ops, rows, keys)
        window_plan = full_plan
        if config.windowed_layers:
            begins = order.windows.searchsorted(order.windows[tokens], "left") * per_token
            ends = order.windows.searchsorted(order.windows[tokens], "right") * per_token
            window_plan = plan(self._ops, rows, keys, begins.tolist(), ends.tolist())
        rotation = self._rotation(positions)
        token_range = slice(rows.start // per_token, rows.stop // per_token)
        return Patches(token_range, Slice(x, full_plan, rotation), Slice(x, window_plan, rotation))

    def _rotation(self, positions: Ints) -> Rotation | None:
        return self._ops.rotation(self.config.rotary, positions) if self.config.rotary else None

    def _normalised(self, patches: Pixels) -> Floats:
        """Takes a row for each patch, with the channels last."""
        values: Floats = patches * self._gain
        values += self._offset
        return values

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
        values = self._normalised(patches.reshape(len(y), -1))
        learned = ops.tensor(self._positions(y, x, height, width)) if self._positions else None
        if self._patch_norm is None:
            return ops.linear(ops.tensor(values), self._patch_embedding, add_to=learned)
        embedded = ops.linear(ops.tensor(values), self._patch_embedding)
        return ops.norm(embedded, self._patch_norm, add_to=learned)
