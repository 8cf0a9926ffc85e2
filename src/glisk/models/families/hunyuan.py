"""HunyuanOCR: XD-RoPE, and learned embeddings that end each row of an image and enclose it."""

from collections.abc import Generator, Sequence
from dataclasses import replace

import numpy as np

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.gguf import support
from glisk.models.config import DecoderConfig, NormNames
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.rotary import chunked, decoder_rotary, rope_settings
from glisk.models.loader import WeightLoader
from glisk.models.processor import Processor
from glisk.models.prompts import Markup, OcrPrompt
from glisk.models.vision import siglip
from glisk.models.vision.blocks import VitConfig, load_blocks
from glisk.models.vision.grids import CLIP_NORMALIZATION, GridProcessor, pixel_bounds
from glisk.models.vision.resampling import centres
from glisk.models.vision.vit import Vit
from glisk.prompt.layout import Placeholder
from glisk.prompt.prompt import VISION, Pixels
from glisk.utils.types import Ints, Json

TEXT_DEFAULTS: Json = {"rms_norm_eps": 1e-5, "tie_word_embeddings": True}
VISION_DEFAULTS: Json = siglip.SO400M | {
    "patch_size": 16,
    "spatial_merge_size": 2,
    "hidden_act": "gelu",
    "rms_norm_eps": 1e-5,
    "max_image_size": 2048,
}
# The prompt that the model was trained on for whole pages.
PAGE_PROMPT = (
    "提取文档图片中正文的所有信息用markdown格式表示，其中页眉、页脚部分忽略，"  # noqa: RUF001
    "表格用html格式表达，文档中公式用latex格式表示，按照阅读顺序组织进行解析。"  # noqa: RUF001
)
TOKEN_IDS = {"im_start_id": 120_118, "image_token_id": 120_120, "im_end_id": 120_119}
BLOCK_NAMES = replace(
    siglip.DECODER_LIKE_NAMES, up=("mlp.dense_h_to_4h",), down="mlp.dense_4h_to_h"
)
RENAMES = {
    r"^model\.language_model": "model",
    r"^model\.(vision_tower|vit)": "vit",
    "patch_merger": "perceive",
    "proj_conv": "proj.0",
    "proj_out": "proj.2",
    "layer_norm1": "input_layernorm",
    "layer_norm2": "post_attention_layernorm",
    "mlp.fc1": "mlp.dense_h_to_4h",
    "mlp.fc2": "mlp.dense_4h_to_h",
}
GGUF_TOKENS = {
    key: f"<｜hy_place▁holder▁no▁{number}｜>"  # noqa: RUF001
    for key, number in zip(TOKEN_IDS, (100, 102, 101), strict=True)
}
GGUF_BLOCKS = siglip.GGUF_BLOCK_NAMES | {
    "ln1": BLOCK_NAMES.attention_norm,
    "ln2": BLOCK_NAMES.mlp_norm,
    "attn_out": BLOCK_NAMES.out,
    "ffn_up": BLOCK_NAMES.up[0],
    "ffn_down": BLOCK_NAMES.down,
}
GGUF_MODULES = {
    "v.patch_embd": "vit.embeddings.patch_embedding",
    "v.position_embd": "vit.embeddings.position_embedding",
    "mm.pre_norm": "vit.perceive.before_rms",
    "mm.0": "vit.perceive.proj.0",
    "mm.2": "vit.perceive.proj.2",
    "mm.model.fc": "vit.perceive.mlp",
    "mm.post_norm": "vit.perceive.after_rms",
    "mm": "vit.perceive",
    "v": "vit.perceive",
}
PIXEL_BOUNDS = 512 * 512, 2048 * 2048
AXES = 4
BEGIN, NEWLINE, END = range(3)  # The rows of the learned embeddings.


def xd_positions(length: int, placed: Sequence[tuple[int, Placeholder]]) -> tuple[Ints, int]:
    """Gives a token its index on all four axes, except that within a grid the last three are its
    column, its row and the image's number. So images do not shift the text after them.
    """
    positions = np.tile(np.arange(length, dtype=np.int32), (AXES, 1))
    for number, (start, placeholder) in enumerate(placed):
        cells = placeholder.height * placeholder.width
        grid = slice(start + placeholder.border, start + placeholder.border + cells)
        rows, columns = np.divmod(np.arange(cells), placeholder.width)
        positions[1, grid] = columns
        positions[2, grid] = rows
        positions[3, grid] = number
    return positions, length


class HunyuanProcessor(GridProcessor):
    position_rule = staticmethod(xd_positions)
    ocr_prompt = OcrPrompt(PAGE_PROMPT, Markup.MARKDOWN)
    min_image_tokens = 4

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        start, image, end = checkpoint.token_texts(TOKEN_IDS)
        bounds = pixel_bounds(checkpoint.processor("image"), *PIXEL_BOUNDS)
        super().__init__(vision, image, bounds)
        self.markers = {"image": start + image + end}

    def image_placeholder(self, columns: int, rows: int) -> Placeholder:
        return Placeholder(rows, columns + 1, self.image_token, border=1, row_end=1)


def _config(config: Json) -> DecoderConfig:
    text = TEXT_DEFAULTS | llama.text_section(config)
    text["head_dim"] = text.get("head_dim") or text.get("attention_head_dim")
    rope = rope_settings(text, theta=10_000)
    sections = rope.get("xdrope_section") or rope["mrope_section"]
    axes = chunked(sections) + np.int32(AXES - len(sections)) if "vision_config" in config else None
    rotary = decoder_rotary(rope, llama.head_size(text, "llama"), axes)
    spec = llama.attention_spec(text, "llama", replace(rotary, before_norm=True))
    decoder = llama.decoder_config(text, "llama", [spec] * text["num_hidden_layers"])
    return replace(decoder, norms=NormNames(query="query_layernorm", key="key_layernorm"))


class Merger:
    """Makes a token from each square of patches. `learned` has the embeddings around the grid."""

    def __init__(self, load: WeightLoader, config: VitConfig, out_size: int) -> None:
        ops = load.ops
        size = config.hidden_size
        self._ops = ops
        self._config = config
        self._first_norm = load.rms_norm("before_rms", size, config.eps)
        kernel = (config.merge_size, config.merge_size)
        self._join = load.under("proj.0").convolution(2 * size, size, *kernel)
        self._widen = load.under("proj.2").convolution(4 * size, 2 * size, 1, 1)
        self._out = load.linear({"mlp": out_size}, 4 * size, bias=True)
        self._last_norm = load.rms_norm("after_rms", out_size, config.eps)
        newline = ops.tensor(load.take("image_newline", 4 * size).floats()[None])
        learned = np.empty((3, out_size), np.float32)
        learned[BEGIN] = load.take("image_begin", out_size).floats()
        learned[NEWLINE] = ops.numpy(ops.linear(newline, self._out))
        learned[END] = load.take("image_end", out_size).floats()
        self.learned = ops.norm(ops.tensor(learned), self._last_norm)

    def __call__(self, x: Tensor) -> Tensor:
        ops = self._ops
        x = ops.join_rows(ops.norm(x, self._first_norm), self._config.patches_per_token)
        x = ops.linear(x, self._join, activation=self._config.activation)
        x = ops.linear(x, self._widen)
        return ops.norm(ops.linear(x, self._out), self._last_norm)


class HunyuanTower:
    """The `Encoder` of images: the shared ViT, with the learned embeddings put around its grid."""

    def __init__(self, checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> None:
        load = load.under("vit")
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        vision["layer_norm_eps"] = vision["rms_norm_eps"]
        pixels = CLIP_NORMALIZATION | checkpoint.processor("image")
        config = siglip.tower_config(vision, pixels, vision["spatial_merge_size"])
        config = replace(config, resampling=centres)
        merger = Merger(load.under("perceive"), config, decoder.hidden_size)
        side = vision["max_image_size"] // config.patch_size
        table = load.take("embeddings.position_embedding.weight", 1 + side**2, config.hidden_size)
        self._ops = load.ops
        self._learned = merger.learned
        patches = load.under("embeddings.patch_embedding")
        blocks = load_blocks(load.under("layers"), BLOCK_NAMES, config)
        positions = config.position_embedding(table.floats()[1:], side)
        self._vit = Vit(config, patches, blocks, merger, decoder.hidden_size, positions)

    def encode(self, pieces: Sequence[Pixels]) -> Generator[None, None, list[Tensor]]:
        grids = yield from self._vit.encode(pieces)
        return list(map(self._with_learned_rows, pieces, grids))

    def _with_learned_rows(self, pixels: Pixels, grid: Tensor) -> Tensor:
        ops = self._ops
        config = self._vit.config
        first = self._learned.shape[0]
        both = ops.empty(first + grid.shape[0], grid.shape[1])
        ops.assign(both[:first], self._learned)
        ops.assign(both[first:], grid)
        rows = pixels.shape[1] // (config.patch_size * config.merge_size)
        lines = np.arange(first, both.shape[0]).reshape(rows, -1)
        lines = np.pad(lines, [(0, 0), (0, 1)], constant_values=NEWLINE)
        return ops.take(both, [BEGIN, *lines.flat, END])


def _gguf_text_config(_: Json, file: support.LanguageModelFile) -> Json:
    rope = {"xdrope_section": file.settings["rope.dimension_sections"]}
    if alpha := file.settings.get("rope.scaling.alpha"):
        rope |= {"rope_type": "xdrope", "alpha": alpha}
    return {"rope_scaling": rope}


def _from_gguf(projector: support.ProjectorFile) -> support.ConvertedProjector:
    vision = siglip.gguf_config(projector) | {"max_image_size": projector.settings["image_size"]}
    tensors = projector.tensors
    tensors.pop("v.view_seperator", None)
    table = tensors["v.position_embd.weight"]  # Without its first row, which nothing reads.
    tensors["v.position_embd.weight"] = table.select(np.arange(-1, table.shape[0]))
    modules = projector.block_names(GGUF_BLOCKS, "vit.layers") | GGUF_MODULES
    config = {"model_type": "hunyuan_vl", "vision_config": vision}
    config |= projector.token_ids(GGUF_TOKENS)
    return projector.converted(config, modules, projector.pixel_settings(*PIXEL_BOUNDS))


GGUF_ARCHITECTURE = support.GgufArchitecture(
    "hunyuan_vl_text",
    _gguf_text_config,
    names={"attn_q_norm": "self_attn.query_layernorm", "attn_k_norm": "self_attn.key_layernorm"},
    control_tokens=tuple(GGUF_TOKENS.values()),
)
GGUF_PROJECTOR = support.ProjectorType(("hunyuan_vl",), _from_gguf)
GGUF_SUPPORT = support.GgufSupport({"hunyuan_vl": GGUF_ARCHITECTURE}, {"hunyuanvl": GGUF_PROJECTOR})
TEXT_FAMILY = Family(Processor, _config, gguf=GGUF_SUPPORT)
FAMILY = Family(
    HunyuanProcessor,
    _config,
    encoders={VISION: HunyuanTower},
    renames=lambda _: RENAMES,
    unused_prefixes=("vit.perceive.image_sep",),
)
