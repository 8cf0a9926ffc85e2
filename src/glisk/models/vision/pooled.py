"""Towers that make one vector of a whole picture, and the processor for them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from itertools import accumulate, pairwise, starmap

from PIL import Image

from glisk.backends.ops import AttentionLayout, Tensor
from glisk.checkpoint.folder import Checkpoint
from glisk.media.appearance import Size
from glisk.media.video import Video
from glisk.models.loader import WeightLoader
from glisk.models.processor import (
    WHOLE,
    ProcessedMedia,
    Processor,
    SizeOptions,
    as_pixels,
    group_frames,
    spread_frames,
)
from glisk.models.vision.blocks import BlockConfig
from glisk.models.vision.vit import Patches, PatchOrder, Vit
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import Pixels

IMAGE, VIDEO = "<|picture|>", "<|clip|>"
FRAMES = 8  # Of a clip, by default.


class PooledProcessor(Processor, ABC):
    """Makes each picture, page or frame one token. Its id is never read."""

    default_resampling = Image.Resampling.BICUBIC

    def __init__(self, checkpoint: Checkpoint, side: int) -> None:
        pixels = checkpoint.processor("image")
        self._side = side
        self._resampling = Image.Resampling(pixels.get("resample", self.default_resampling))
        self.placeholders = {"image": IMAGE, "video": VIDEO}
        self._placeholder = Placeholder(1, 1, checkpoint.named_tokens()["eos_token"])
        self.enough_side = 2 * side

    @abstractmethod
    def _resized(self, image: Image.Image) -> Image.Image: ...

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        return ProcessedMedia((self._placeholder,), [as_pixels(self._resized(image))], [WHOLE])

    def video(self, video: Video, options: SizeOptions) -> ProcessedMedia:
        frames = video.sample(spread_frames(video, options, FRAMES, 1, phase=0.5))
        groups = group_frames(frames, 1, self._resized, options.frame_pruning)
        kept = [group.pixels for group in groups if group.kept]
        return ProcessedMedia((self._placeholder,) * len(kept), kept, groups=groups)

    def image_pixels(self, size: Size, options: SizeOptions) -> int:
        return self._side**2

    def video_pixels(self, video: Video, options: SizeOptions) -> int:
        return len(spread_frames(video, options, FRAMES, 1)) * self._side**2


class ClassTokenVit(Vit):
    """The `Encoder` whose result is its projected class token, and none of the patches."""

    def _project(self, layer: int, part: Patches, out: Tensor) -> None:
        if part.tokens is None:
            pictures = slice(0, part.full.x.shape[0])
            super()._project(layer, Patches(pictures, part.full, part.windowed), out)

    def _in_reading_order(self, out: Tensor, orders: Sequence[PatchOrder]) -> list[Tensor]:
        return [self._ops.take(out, [row]) for row in range(len(orders))]


class AttentionPooling:
    """SigLIP's head: one learned query attends to a picture's patches, and an MLP follows."""

    def __init__(self, load: WeightLoader, config: BlockConfig) -> None:
        size = config.hidden_size
        self._ops = load.ops
        self._config = config
        weight = load.take("attention.in_proj_weight", 3 * size, size)
        bias = load.take("attention.in_proj_bias", 3 * size)
        probe = load.take("probe", 1, 1, size).floats().ravel()
        query = (weight.rows(0, size) * probe).sum(axis=1) + bias.rows(0, size)
        self._query = load.ops.tensor(query[None])
        rest = size, 3 * size
        self._kv = load.layer("kv", [weight.row_range(*rest)], [bias.row_range(*rest)])
        self._out = load.linear({"attention.out_proj": size}, size, bias=True)
        self._norm = config.load_norm(load, "layernorm")
        self._up = load.linear({"mlp.fc1": config.intermediate_size}, size, bias=True)
        self._down = load.linear({"mlp.fc2": size}, config.intermediate_size, bias=True)

    def keys_and_values(self, x: Tensor) -> Tensor:
        """The tower's `Projector`."""
        return self._ops.linear(x, self._kv)

    def pool(self, pictures: Sequence[Tensor]) -> Tensor:
        """Returns a row for each picture, from the `keys_and_values` of its patches."""
        ops = self._ops
        config = self._config
        counts = [picture.shape[0] for picture in pictures]
        blocks = accumulate((math.ceil(count / ops.block_size) for count in counts), initial=0)
        tables = list(starmap(range, pairwise(blocks)))
        cache = ops.kv_cache(config.heads, config.head_size, tables[-1].stop)
        for picture, table, count in zip(pictures, tables, counts, strict=True):
            zeros = [0] * count
            layout = AttentionLayout([table], zeros, range(count), zeros, [count] * count)
            ops.store_kv(picture, cache, ops.plan_attention(layout), None)
        zeros = [0] * len(pictures)
        layout = AttentionLayout(tables, range(len(pictures)), zeros, zeros, counts)
        queries = ops.take(self._query, zeros)
        attended = ops.attend(queries, cache, ops.plan_attention(layout), config.head_size**-0.5)
        x = ops.linear(attended, self._out)
        hidden = ops.linear(x, self._up, norm=self._norm, activation=config.activation)
        return ops.linear(hidden, self._down, add_to=x)


class AttentionPooledVit:
    """The `Encoder` of a tower and its `AttentionPooling`."""

    def __init__(self, load: WeightLoader, tower: Vit, head: AttentionPooling) -> None:
        self._ops = load.ops
        self._tower = tower
        self._head = head

    def encode(self, pieces: Sequence[Pixels]) -> Generator[None, None, list[Tensor]]:
        vectors = self._head.pool((yield from self._tower.encode(pieces)))
        return [self._ops.take(vectors, [row]) for row in range(len(pieces))]
