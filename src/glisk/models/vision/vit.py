"""The vision transformer that every family shares. It can be paused every few milliseconds."""

from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from glisk.backends.ops import Activation, AttentionLayout, Floats, Handle, Ints, Rotary, Tensor
from glisk.models.loader import BlockActivationBits, Loader
from glisk.models.vision.resampling import Resampling, corners, resample
from glisk.prompt.prompt import Pixels


@dataclass(frozen=True)
class VitConfig:
    width: int
    mlp_width: int
    heads: int
    layers: int
    patch: int
    merge: int  # A token is made from a square of merge x merge patches.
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


@dataclass(frozen=True)
class BlockNames:
    norms: tuple[str, str]
    qkv: tuple[str, ...]
    out: str
    up: tuple[str, ...]  # Two names make it gated.
    down: str


@dataclass(frozen=True)
class Head:
    """Makes tokens from patches, which come in groups of merge x merge."""

    after_layer: int
    apply: Callable[[Tensor], Tensor]


class Block:
    def __init__(self, load: Loader, names: BlockNames, c: VitConfig) -> None:
        bits, bias = c.activation_bits, c.other_biases
        self.norms = [
            load.norm(name, c.width, c.eps, layer_norm=c.layer_norm) for name in names.norms
        ]
        qkv = dict.fromkeys(names.qkv, 3 * c.width // len(names.qkv))
        self.qkv = load.linear(qkv, c.width, bias=c.qkv_bias, activation_bits=bits.qkv)
        self.out = load.linear({names.out: c.width}, c.width, bias=bias, activation_bits=bits.out)
        up = dict.fromkeys(names.up, c.mlp_width)
        self.up = load.linear(up, c.width, bias=bias, gated=len(up) == 2, activation_bits=bits.up)
        self.down = load.linear(
            {names.down: c.width}, c.mlp_width, bias=bias, activation_bits=bits.down
        )


@dataclass(frozen=True)
class Slice:
    """Rows that go through a layer together."""

    start: int
    x: Tensor
    rotation: Handle | None
    plans: Mapping[bool, Handle]  # By whether the layer is windowed.


class Vit:
    """Patches are ordered by window, then by token, so that both are runs of rows.

    `table` is the learned position embedding, [side, side, width]. The heads' outputs, each
    `out_width` wide, stand side by side in the result.
    """

    def __init__(
        self,
        config: VitConfig,
        patches: Loader,
        blocks: Sequence[Block],
        table: Floats | None,
        heads: Sequence[Head],
        out_width: int,
        patch_norm: Handle | None = None,
    ) -> None:
        self.ops, self.config = patches.ops, config
        self._blocks, self._table, self._heads, self._out_width = blocks, table, heads, out_width
        c = config
        kernel = (c.frames, c.patch, c.patch) if c.frames > 1 else (c.patch, c.patch)
        self._embedding, self._patch_norm = patches.convolution("", c.width, 3, *kernel), patch_norm
        values = c.frames * c.patch**2
        self._gain = np.tile(1 / (255 * np.array(c.std)), values).astype(np.float32)
        self._offset = np.tile(-np.divide(c.mean, c.std), values).astype(np.float32)

    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        ops, c = self.ops, self.config
        grid = pixels.shape[1] // c.patch, pixels.shape[2] // c.patch
        order, windows = _token_order(grid[0] // c.merge, grid[1] // c.merge, c.window)
        count, group, size = len(order) * c.merge**2, c.merge**2, c.width // c.heads
        cache = ops.kv_cache(c.heads, size, -(-count // ops.block_size))
        out = ops.empty(len(order), len(self._heads) * self._out_width)
        slices = []
        step = self._slice_rows(count)
        for start in range(0, count, step):
            slices.append(
                self._embed(pixels, order, windows, range(start, min(count, start + step)))
            )
            ops.synchronize()
            yield
        for index, block in enumerate(self._blocks):
            windowed, queries = index in c.windowed_layers, []
            for part in slices:
                queries.append(ops.linear(part.x, block.qkv, norm=block.norms[0]))
                ops.store_kv(queries[-1], cache, part.plans[windowed], part.rotation)
                ops.synchronize()
                yield
            for part in slices:
                seen = ops.attend(queries.pop(0), cache, part.plans[windowed], size**-0.5)
                ops.linear(seen, block.out, add_to=part.x)
                hidden = ops.linear(part.x, block.up, norm=block.norms[1], activation=c.activation)
                ops.linear(hidden, block.down, add_to=part.x)
                rows = out[part.start // group : (part.start + step) // group]
                for column, head in zip(
                    range(0, out.shape[1], self._out_width), self._heads, strict=True
                ):
                    if head.after_layer == index:
                        ops.assign(rows[:, column : column + self._out_width], head.apply(part.x))
                ops.synchronize()
                yield
        return ops.take(out, np.argsort(order).astype(np.int32)) if c.window else out

    def _slice_rows(self, count: int) -> int:
        """Equal slices of whole tokens, not so short that reading the weights would dominate."""
        c, group = self.config, self.config.merge**2
        per_row = 2 * c.width * (c.width + 2 * c.mlp_width + 2 * count)
        slices = -(-count // max(96, int(self.ops.slice_operations / per_row)))
        return -(-count // (slices * group)) * group

    def _embed(self, pixels: Pixels, order: Ints, windows: Ints, rows: range) -> Slice:
        ops, c = self.ops, self.config
        height, width, group = pixels.shape[1] // c.patch, pixels.shape[2] // c.patch, c.merge**2
        token, inner = np.divmod(np.arange(rows.start, rows.stop), group)
        corner = np.array(np.divmod(order[token], width // c.merge)) * c.merge
        y, x = positions = (corner + np.divmod(inner, c.merge)).astype(np.int32)
        cells = pixels[:, : height * c.patch, : width * c.patch]
        cells = cells.reshape(-1, height, c.patch, width, c.patch, 3).transpose(1, 3, 0, 2, 4, 5)
        patches = np.broadcast_to(cells[y, x], (len(rows), c.frames, *cells.shape[3:]))
        values = patches.reshape(len(rows), -1) * self._gain
        values += self._offset
        learned = None
        if self._table is not None:
            learned = ops.tensor(resample(self._table, c.resampling, y, x, height, width))
        if self._patch_norm is None:
            embedded = ops.linear(ops.tensor(values), self._embedding, add_to=learned)
        else:
            embedded = ops.linear(ops.tensor(values), self._embedding)
            embedded = ops.norm(embedded, self._patch_norm, add_to=learned)
        count = len(order) * group
        table, zeros = [range(-(-count // ops.block_size))], [0] * len(rows)
        key_ranges = {False: (zeros, [count] * len(rows))}
        if c.windowed_layers:
            begins, ends = (
                windows.searchsorted(windows[token], side) for side in ("left", "right")
            )
            key_ranges[True] = (begins * group).tolist(), (ends * group).tolist()
        plans = {
            windowed: ops.plan_attention(AttentionLayout(table, zeros, rows, *sight))
            for windowed, sight in key_ranges.items()
        }
        return Slice(rows.start, embedded, c.rotary and ops.rotation(c.rotary, positions), plans)


def _token_order(height: int, width: int, window: int) -> tuple[Ints, Ints]:
    """Token numbers in processing order, and each one's window."""
    y, x = np.indices((height, width), np.int32).reshape(2, -1) // (window or max(height, width))
    windows = y * width + x
    order = np.argsort(windows, kind="stable").astype(np.int32)
    return order, windows[order]
