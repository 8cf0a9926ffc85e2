"""HunyuanOCR: XD-RoPE, and learned embeddings that end each row and frame the picture."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.models.config import DecoderConfig, LayerKind, NormNames
from glisk.models.decoder import Decoder
from glisk.models.families import llama
from glisk.models.family import Family, Network
from glisk.models.loader import Loader
from glisk.models.rotary import chunked, decoder_rotary, rope_settings
from glisk.models.vision import siglip
from glisk.models.vision.grids import CLIP_MEAN, CLIP_STD, GridProcessor, bounds
from glisk.models.vision.resampling import centres
from glisk.models.vision.vit import Block, BlockNames, Head, Vit
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import Ints, Pixels

TEXT: Json = {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}
VISION: Json = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27}
VISION |= {"num_attention_heads": 16, "patch_size": 16, "spatial_merge_size": 2}
VISION |= {"hidden_act": "gelu", "rms_norm_eps": 1e-5, "max_image_size": 2048}
TOKENS = {"im_start_id": 120_118, "image_token_id": 120_120, "im_end_id": 120_119}
NAMES = BlockNames(
    norms=("input_layernorm", "post_attention_layernorm"),
    qkv=siglip.NAMES.qkv,
    out="self_attn.o_proj",
    up=("mlp.dense_h_to_4h",),
    down="mlp.dense_4h_to_h",
)
# From the names of transformers' own modules, which it can also save, to the published ones.
RENAMES = {r"^model\.language_model": "model", r"^model\.(vision_tower|vit)": "vit"}
RENAMES |= {"patch_merger": "perceive", "proj_conv": "proj.0", "proj_out": "proj.2"}
RENAMES |= {"layer_norm1": NAMES.norms[0], "layer_norm2": NAMES.norms[1]}
RENAMES |= {"mlp.fc1": NAMES.up[0], "mlp.fc2": NAMES.down}


def xd_positions(length: int, slots: Sequence[tuple[int, Placeholder]]) -> tuple[Ints, int]:
    """The token's index on all four axes, but within a grid the last three are its column, its row
    and the picture's number. So pictures do not shift the text after them.
    """
    positions = np.tile(np.arange(length, dtype=np.int32), (4, 1))
    for number, (start, slot) in enumerate(slots):
        grid = positions[1:, start + slot.frame : start + slot.tokens - slot.frame]
        grid[1], grid[0] = np.divmod(np.arange(grid.shape[1]), slot.width)
        grid[2] = number
    return positions, length


class HunyuanProcessor(GridProcessor):
    position_rule = staticmethod(xd_positions)
    least_tokens = 4

    def __init__(self, checkpoint: Checkpoint) -> None:
        config, vision = checkpoint.config, VISION | checkpoint.config["vision_config"]
        tokens = checkpoint.spelled([config.get(key, default) for key, default in TOKENS.items()])
        limits = bounds(checkpoint.processor("image"), 512 * 512, 2048 * 2048)
        super().__init__(vision["patch_size"] * vision["spatial_merge_size"], tokens[1], limits)
        self.placeholders, self.markers = {"image": tokens[1]}, {"image": "".join(tokens)}

    def slot(self, columns: int, rows: int) -> Placeholder:
        return Placeholder(rows, columns + 1, self.image_token, frame=1, row_end=1)


def _decoder(config: Json) -> DecoderConfig:
    text = TEXT | llama.text_section(config)
    text["head_dim"] = text.get("head_dim") or text.get("attention_head_dim")
    plain, rope = llama.decoder_config(text, "llama"), rope_settings(text, 10_000)
    sections = rope.get("xdrope_section") or rope["mrope_section"]
    axes = chunked(sections) + np.int32(4 - len(sections))
    rotary = replace(decoder_rotary(rope, plain.head_size, axes), before_norm=True)
    norms = NormNames(heads=("query_layernorm", "key_layernorm"))
    return replace(plain, layers=[LayerKind(rotary)] * len(plain.layers), norms=norms)


class Tower:
    def __init__(self, checkpoint: Checkpoint, width: int, load: Loader) -> None:
        vision = VISION | checkpoint.config["vision_config"]
        pixels = {"image_mean": CLIP_MEAN, "image_std": CLIP_STD} | checkpoint.processor("image")
        vision["layer_norm_eps"] = vision["rms_norm_eps"]
        c = siglip.tower_config(vision, pixels, vision["spatial_merge_size"])
        c, self._ops, merger = replace(c, resampling=centres), load.ops, load.under("perceive")
        ops, side = load.ops, vision["max_image_size"] // c.patch
        before = merger.norm("before_rms", c.width, c.eps, layer_norm=False)
        join = merger.convolution("proj.0", 2 * c.width, c.width, c.merge, c.merge)
        widen = merger.convolution("proj.2", 4 * c.width, 2 * c.width, 1, 1)
        out = merger.linear({"mlp": width}, 4 * c.width, bias=True)
        after = merger.norm("after_rms", width, c.eps, layer_norm=False)

        def apply(x: Tensor) -> Tensor:
            x = ops.join_rows(ops.norm(x, before), c.merge**2)
            x = ops.linear(ops.linear(x, join, activation=c.activation), widen)
            return ops.norm(ops.linear(x, out), after)

        table = load.take("embeddings.position_embedding.weight", side * side + 1, c.width)
        blocks = [Block(load.under(f"layers.{i}"), NAMES, c) for i in range(c.layers)]
        patches, heads = load.under("embeddings.patch_embedding"), [Head(c.layers - 1, apply)]
        self._vit = Vit(
            c, patches, blocks, table.floats()[1:].reshape(side, side, -1), heads, width
        )
        newline = ops.linear(
            ops.tensor(merger.take("image_newline", 4 * c.width).floats()[None]), out
        )
        ends = [merger.take(f"image_{name}", width).floats() for name in ("begin", "end", "sep")]
        learned = np.stack([ends[0], ops.numpy(newline)[0], ends[1]])
        self._learned = ops.norm(ops.tensor(learned), after)

    def encode(self, pixels: Pixels) -> Generator[None, None, Tensor]:
        ops, grid = self._ops, (yield from self._vit.encode(pixels))
        rows = pixels.shape[1] // (self._vit.config.patch * self._vit.config.merge)
        both = ops.empty(3 + grid.shape[0], grid.shape[1])
        ops.assign(both[:3], self._learned)
        ops.assign(both[3:], grid)
        lines = np.arange(3, both.shape[0]).reshape(rows, -1)
        return ops.take(both, [0, *np.pad(lines, [(0, 0), (0, 1)], constant_values=1).flat, 2])


def _network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    load.tensors.rename(RENAMES)
    tower = Tower(checkpoint, config.width, load.under("vit"))
    return Network(Decoder(load.under("model"), load.under("lm_head"), config), tower)


FAMILY = Family(HunyuanProcessor, _decoder, _network)
