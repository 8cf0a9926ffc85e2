"""The vision transformer that every family shares. It can be paused every few milliseconds."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise, starmap
from typing import TypeAlias

import numpy as np

from glisk.backends.ops import AttentionLayout, AttentionPlan, Norm, Rotation, Tensor
from glisk.backends.patches import DeviceImage, PatchFormat, PatchSelection
from glisk.backends.sources import Activation
from glisk.models.loader import WeightLoader
from glisk.models.probes import probe_picture
from glisk.models.vision.blocks import Block, VitConfig
from glisk.models.vision.resampling import Cells, PositionEmbedding
from glisk.models.vision.slices import PieceRows, Slice, slice_ranges
from glisk.models.vision.tolerance import measured_runners
from glisk.prompt.prompt import Pixels
from glisk.utils.types import Floats, Ints

# Makes tokens from a layer's output, in which each token's patches are consecutive rows.
Projector: TypeAlias = Callable[[Tensor], Tensor]

PROBE_PATCHES = 20  # A side of the picture on which a tower is measured.


class PatchOrder:
    """The order of an image's patches: by window, then by token, so that both are runs of rows."""

    def __init__(self, pixels: Pixels, config: VitConfig) -> None:
        self.height, self.width = (size // config.patch_size for size in pixels.shape[1:3])
        self._merge_size = config.merge_size
        self._per_token = config.patches_per_token
        down = self.height // config.merge_size
        across = self.width // config.merge_size
        window = config.window or max(down, across)
        window_y, window_x = np.indices((down, across), np.int32).reshape(2, -1) // window
        windows = window_y * across + window_x
        # The tokens' numbers in reading order, and each one's window, which ascends.
        self.tokens: Ints = np.argsort(windows, kind="stable").astype(np.int32)
        self._windows = windows[self.tokens]

    def __len__(self) -> int:
        return len(self.tokens) * self._per_token

    def positions(self, rows: range) -> Ints:
        """Returns [(y, x), rows] in the grid of patches."""
        tokens, within_token = np.divmod(np.arange(rows.start, rows.stop), self._per_token)
        across = self.width // self._merge_size
        corners = np.array(np.divmod(self.tokens[tokens], across)) * self._merge_size
        positions: Ints = (corners + np.divmod(within_token, self._merge_size)).astype(np.int32)
        return positions

    def windows(self, rows: range) -> tuple[list[int], list[int]]:
        """Returns the rows at which each row's window begins and ends."""
        own = self._windows[np.arange(rows.start, rows.stop) // self._per_token]
        begins = self._windows.searchsorted(own, "left") * self._per_token
        ends = self._windows.searchsorted(own, "right") * self._per_token
        return begins.tolist(), ends.tolist()


def runs_within(orders: Sequence[PatchOrder], rows: range) -> Iterator[PieceRows]:
    """Splits rows of a batch, in which the images' patches follow one another, by image."""
    first = 0
    for number, order in enumerate(orders):
        if own := range(max(rows.start - first, 0), min(rows.stop - first, len(order))):
            yield PieceRows(number, own)
        first += len(order)


@dataclass(frozen=True)
class ImageBatch:
    """Images whose rows go through the tower together. Each attends only to its own."""

    images: Sequence[DeviceImage]
    orders: Sequence[PatchOrder]
    keys: Sequence[int]  # How many rows each has, with any class token.
    tables: Sequence[range]  # Each one's blocks of the cache.


@dataclass(frozen=True)
class Patches:
    """The patches of some whole tokens, as a slice for the full layers and one for the windowed."""

    tokens: slice | None  # Its rows of the result. A class token has none.
    full: Slice
    windowed: Slice


class Vit:
    """The `Encoder` of images and video frames.

    The last block's output goes through any `final_norm` and then the `projector`. Each of
    `deepstack` is a layer's number, and a further projector for that layer's output. The
    projectors' results, each `out_size` wide, stand side by side. A `class_token` is one more row,
    which the other rows attend to and no projector reads. A `patch_norm` comes before the positions
    are added, and a `first_norm` after.
    """

    def __init__(
        self,
        config: VitConfig,
        patch_embedding: WeightLoader,
        blocks: Sequence[Block],
        projector: Projector,
        out_size: int,
        positions: PositionEmbedding | None = None,
        *,
        final_norm: Norm | None = None,
        deepstack: Sequence[tuple[int, Projector]] = (),
        patch_norm: Norm | None = None,
        first_norm: Norm | None = None,
        class_token: Floats | None = None,
    ) -> None:
        self.config = config
        self._ops = patch_embedding.ops
        self._projectors = [(len(blocks) - 1, final_norm, projector)]
        self._projectors += [(layer, None, extra) for layer, extra in deepstack]
        self._out_size = out_size
        self._positions = positions
        self._class_token = class_token
        self._patch_norm = patch_norm
        self._first_norm = first_norm
        kernel = [config.patch_size, config.patch_size]
        if config.frames > 1:
            kernel.insert(0, config.frames)
        self._patch_embedding = patch_embedding.convolution(
            config.hidden_size, 3, *kernel, is_flat=config.flat_patches
        )
        self._format = PatchFormat(config.patch_size, config.frames, self._pixel_values())
        self._blocks = measured_runners(patch_embedding, config, blocks, self._probe)

    def encode(self, pieces: Sequence[Pixels]) -> Generator[None, None, list[Tensor]]:
        ops = self._ops
        config = self.config
        batch = self._batch(pieces)
        patches = sum(map(len, batch.orders))
        cache = ops.kv_cache(config.heads, config.head_size, batch.tables[-1].stop)
        out = ops.empty(patches // config.patches_per_token, len(self._projectors) * self._out_size)
        parts = []
        for rows in slice_ranges(ops, config, patches, config.patches_per_token, max(batch.keys)):
            parts.append(self._patches(batch, rows))
            ops.end_slice()
            yield
        parts += self._class_tokens(batch)
        for index, block in enumerate(self._blocks):
            for finished in block.run(self._slices(index, parts), cache):
                if finished is not None:
                    self._project(index, parts[finished], out)
                ops.end_slice()
                yield
        return self._in_reading_order(out, batch.orders)

    def _pixel_values(self) -> Floats:
        """Returns what each of the 256 levels becomes in each channel."""
        gain = (1 / (255 * np.array(self.config.std))).astype(np.float32)
        offset = (-np.divide(self.config.mean, self.config.std)).astype(np.float32)
        values: Floats = np.arange(256, dtype=np.float32)[:, None] * gain + offset
        return values

    def _batch(self, pieces: Sequence[Pixels]) -> ImageBatch:
        orders = [PatchOrder(pixels, self.config) for pixels in pieces]
        keys = [len(order) + (self._class_token is not None) for order in orders]
        blocks = accumulate((math.ceil(count / self._ops.block_size) for count in keys), initial=0)
        tables = list(starmap(range, pairwise(blocks)))
        return ImageBatch(list(map(self._ops.upload_image, pieces)), orders, keys, tables)

    def _class_tokens(self, batch: ImageBatch) -> list[Patches]:
        """Returns the rows of the images' class tokens, if they have any."""
        if self._class_token is None:
            return []
        x = self._ops.tensor(np.tile(self._class_token, (len(batch.keys), 1)))
        last_rows = [PieceRows(i, range(keys - 1, keys)) for i, keys in enumerate(batch.keys)]
        whole = Slice(x, self._full_plan(batch, last_rows), runs=last_rows)
        return [Patches(None, whole, whole)]

    def _slices(self, layer: int, parts: Sequence[Patches]) -> list[Slice]:
        windowed = layer in self.config.windowed_layers
        return [part.windowed if windowed else part.full for part in parts]

    def _probe(self) -> list[list[Slice]]:
        config = self.config
        side = math.ceil(PROBE_PATCHES / config.merge_size) * config.merge_size
        batch = self._batch([probe_picture(side * config.patch_size)])
        parts = [self._patches(batch, range(side * side)), *self._class_tokens(batch)]
        return [self._slices(layer, parts) for layer in range(config.layers)]

    def _project(self, layer: int, part: Patches, out: Tensor) -> None:
        for number, (after_layer, norm, projector) in enumerate(self._projectors):
            if after_layer == layer and part.tokens:
                x = part.full.x if norm is None else self._ops.norm(part.full.x, norm)
                columns = slice(number * self._out_size, (number + 1) * self._out_size)
                self._ops.assign(out[part.tokens, columns], projector(x))

    def _in_reading_order(self, out: Tensor, orders: Sequence[PatchOrder]) -> list[Tensor]:
        """Returns each image's tokens in reading order, in memory of their own."""
        if len(orders) == 1 and not self.config.window:
            return [out]
        tokens = [order.tokens for order in orders]
        bounds = list(pairwise(accumulate(map(len, tokens), initial=0)))
        if self.config.window:
            rows = [start + np.argsort(own) for (start, _), own in zip(bounds, tokens, strict=True)]
            out = self._ops.take(out, np.concatenate(rows).astype(np.int32))
        return [self._ops.take(out, range(*own)) for own in bounds]

    def _patches(self, batch: ImageBatch, rows: range) -> Patches:
        """Embeds these rows of the batch, and plans their attention."""
        config = self.config
        runs = list(runs_within(batch.orders, rows))
        positions = [batch.orders[run.piece].positions(run.rows) for run in runs]
        full_plan = self._full_plan(batch, runs)
        window_plan = full_plan
        if config.windowed_layers:
            windows = [batch.orders[run.piece].windows(run.rows) for run in runs]
            begins, ends = (list(chain(*bounds)) for bounds in zip(*windows, strict=True))
            window_plan = self._plan(batch, runs, begins, ends)
        rotation = self._rotation(np.concatenate(positions, axis=1))
        x = self._embed(batch, [run.piece for run in runs], positions)
        per_token = config.patches_per_token
        tokens = slice(rows.start // per_token, rows.stop // per_token)
        return Patches(tokens, Slice(x, full_plan, rotation, runs), Slice(x, window_plan, rotation))

    def _rotation(self, positions: Ints) -> Rotation | None:
        return self._ops.rotation(self.config.rotary, positions) if self.config.rotary else None

    def _full_plan(self, batch: ImageBatch, runs: Sequence[PieceRows]) -> AttentionPlan:
        ends = [batch.keys[run.piece] for run in runs for _ in run.rows]
        return self._plan(batch, runs, [0] * len(ends), ends)

    def _plan(
        self, batch: ImageBatch, runs: Sequence[PieceRows], begins: list[int], ends: list[int]
    ) -> AttentionPlan:
        images = [run.piece for run in runs for _ in run.rows]
        rows = [row for run in runs for row in run.rows]
        return self._ops.plan_attention(AttentionLayout(batch.tables, images, rows, begins, ends))

    def _embed(self, batch: ImageBatch, images: Sequence[int], positions: Sequence[Ints]) -> Tensor:
        """Returns the first block's input for each image's patches at its [(y, x), patches]."""
        ops = self._ops
        places = list(zip(images, positions, strict=True))
        selections = [PatchSelection(batch.images[i], *at) for i, at in places]
        values = ops.patches(selections, self._format)
        learned = None
        if self._positions:
            orders = batch.orders
            cells = [Cells(y, x, orders[i].height, orders[i].width) for i, (y, x) in places]
            learned = self._positions.at(ops, cells)
        if self._patch_norm is None:
            x = ops.linear(values, self._patch_embedding, add_to=learned)
        else:
            x = ops.norm(
                ops.linear(values, self._patch_embedding), self._patch_norm, add_to=learned
            )
        return x if self._first_norm is None else ops.norm(x, self._first_norm)


def load_merger(
    load: WeightLoader,
    config: VitConfig,
    out_size: int,
    norm: Norm,
    names: tuple[str, str] = ("linear_1", "linear_2"),
    *,
    postshuffle_norm: bool = False,
) -> Projector:
    """Loads a two-layer MLP over a token's patches, side by side. The `norm` applies to each patch,
    or with `postshuffle_norm` to all of a token's together.
    """
    ops = load.ops
    up = load.linear({names[0]: config.merged_size}, config.merged_size, bias=True)
    down = load.linear({names[1]: out_size}, config.merged_size, bias=True)

    def merge(x: Tensor) -> Tensor:
        x = ops.join_rows(x if postshuffle_norm else ops.norm(x, norm), config.patches_per_token)
        x = ops.linear(x, up, norm=norm if postshuffle_norm else None, activation=Activation.GELU)
        return ops.linear(x, down)

    return merge
