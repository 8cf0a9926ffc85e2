"""Ovis2.5: SigLIP2 at native resolution, whose tokens are mixtures of a visual vocabulary."""

from collections.abc import Sequence
from dataclasses import replace

from PIL import Image

from glisk.backends.ops import Tensor
from glisk.checkpoint.folder import Checkpoint
from glisk.checkpoint.stored import StoredTensor
from glisk.media.video import Video
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.rotary import tower_rotary
from glisk.models.loader import WeightLoader
from glisk.models.processor import FrameGroup, ProcessedMedia, SizeOptions, spread_frames
from glisk.models.stack import InputEmbeddings
from glisk.models.vision import siglip
from glisk.models.vision.blocks import VitConfig, load_blocks
from glisk.models.vision.grids import GridProcessor, pixel_bounds
from glisk.models.vision.resampling import cubic
from glisk.models.vision.vit import Projector, Vit
from glisk.prompt.layout import Layout, Placeholder
from glisk.prompt.positions import sequential
from glisk.prompt.prompt import VISION
from glisk.step import Chunk
from glisk.utils.types import Json

VISION_DEFAULTS: Json = siglip.SO400M | {"image_size": 512, "patch_size": 16, "window_size": 112}
# The tokens around media, which Ovis's own tokenizer lacks. They are the last visual words.
DELIMITERS = {
    f"{name}_token_id": index
    for index, name in enumerate(["image_start", "image_end", "video_start", "video_end"], 151_670)
}
PADS = {"image_token_id": 151_655, "video_token_id": 151_656}
FRAMES = 8  # As in the model card's example.
TABLE = "vte.weight"
TRANSPOSED_TABLE = "model.multi_modal_projector.visual_embeddings_table.weight"
RENAMES = {
    r"^model\.language_model\.": "llm.model.",
    r"^lm_head\.": "llm.lm_head.",
    r"^model\.vision_tower\.layers\.": "model.vision_tower.encoder.layers.",
    r"^model\.vision_tower\.": "visual_tokenizer.vit.vision_model.",
    r"^model\.multi_modal_projector\.visual_tokenizer\.linear\.": "visual_tokenizer.head.0.",
    r"^model\.multi_modal_projector\.visual_tokenizer\.norm\.": "visual_tokenizer.head.1.",
}


def _vision(config: Json) -> Json:
    """Returns the tower's settings, from Ovis's own layout of the config or from transformers'."""
    vision = VISION_DEFAULTS | dict(config.get("vit_config") or config["vision_config"])
    vision.setdefault("spatial_merge_size", vision.get("hidden_stride", 2))
    return vision


def _windowed_layers(vision: Json) -> frozenset[int]:
    if listed := vision.get("fullatt_block_indexes"):
        full = map(int, listed.split("|") if isinstance(listed, str) else listed)
        return frozenset(range(vision["num_hidden_layers"])).difference(full)
    kinds = vision.get("layer_types") or ()
    return frozenset(index for index, kind in enumerate(kinds) if kind != "full_attention")


def _delimiter_ids(config: Json) -> list[int]:
    return [config.get(key, default) for key, default in DELIMITERS.items()]


class OvisProcessor(GridProcessor):
    position_rule = staticmethod(sequential)
    resampling = Image.Resampling.BILINEAR
    enlarges_thin = True
    group_size = 1

    def __init__(self, checkpoint: Checkpoint) -> None:
        image, self.video_token = checkpoint.token_texts(PADS)
        default = 448 * 448, 1344 * 1792
        bounds = pixel_bounds(checkpoint.processor("image"), *default)
        super().__init__(_vision(checkpoint.config), image, bounds)
        self.video_bounds = pixel_bounds(checkpoint.processor("video"), *default)
        names = dict(zip(_delimiter_ids(checkpoint.config), DELIMITERS, strict=True))
        self.extra_tokens = {
            index: f"<ovis_{key.removesuffix('_token_id')}>"
            for index, key in names.items()
            if index not in checkpoint.added_tokens
        }
        self._delimiters = [(checkpoint.added_tokens | self.extra_tokens)[index] for index in names]
        self.control_tokens = self._delimiters
        self.placeholders = {"image": image, "video": self.video_token}
        if "<image>" in (checkpoint.chat_template() or ""):
            self.placeholders = {"image": "<image>", "video": "<video>"}

    def image(self, image: Image.Image, options: SizeOptions) -> ProcessedMedia:
        processed = super().image(image, options)
        start, end = self._delimiters[:2]
        return replace(processed, layout=(start, *processed.layout, end))

    def sample_indices(self, video: Video, options: SizeOptions, limit: int) -> list[int]:
        return spread_frames(video, replace(options, max_frames=limit), FRAMES, 1)

    def video_layout(self, grid: Placeholder, groups: Sequence[FrameGroup], fps: float) -> Layout:
        return (self._delimiters[2], *[grid] * len(groups), self._delimiters[3])


def _vocabulary(load: WeightLoader) -> StoredTensor:
    """Returns the table that has a row for each visual word, and then those of the delimiters."""
    name = TABLE if load.has(TABLE) else TRANSPOSED_TABLE
    table = load.peek(name, *load.shape(name))
    return table if name == TABLE else table.transposed()


class OvisDecoder(Decoder):
    """The shared decoder, which embeds the delimiters of media from the visual vocabulary."""

    def __init__(self, config: DecoderConfig, load: WeightLoader) -> None:
        super().__init__(load.under("llm.model"), load.under("llm.lm_head"), config)
        load.skip(TABLE)
        load.skip(TRANSPOSED_TABLE)
        table = _vocabulary(load)
        count = table.shape[0]
        self._delimiters = self.ops.tensor(table.rows(count - len(DELIMITERS), count))

    def _embed(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> InputEmbeddings:
        embedded = super()._embed(chunks, token_ids)
        for row, token in enumerate(token_ids):
            if token in self.config.own_embeddings:
                number = self.config.own_embeddings.index(token)
                self.ops.assign(embedded.x[row : row + 1], self._delimiters[number : number + 1])
        return embedded


def _config(config: Json) -> DecoderConfig:
    section = config.get("llm_config") or config["text_config"]
    text = llama.text_section(config | {"text_config": section})
    return replace(llama.plain_config(text, "qwen3"), own_embeddings=_delimiter_ids(config))


def _load_projector(load: WeightLoader, config: VitConfig) -> Projector:
    ops = load.ops
    table = _vocabulary(load)
    words = table.shape[0] - len(DELIMITERS)
    scores = load.linear({"visual_tokenizer.head.0": words}, config.merged_size, bias=False)
    norm = load.layer_norm("visual_tokenizer.head.1", words, 1e-5)
    mixture = load.layer("vte", [table.row_range(0, words).transposed()])

    def project(x: Tensor) -> Tensor:
        logits = ops.norm(ops.linear(ops.join_rows(x, config.patches_per_token), scores), norm)
        return ops.linear(ops.softmax(logits), mixture)

    return project


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    vision = _vision(checkpoint.config)
    pixels = checkpoint.processor("image")
    config = siglip.tower_config(vision, pixels, vision["spatial_merge_size"])
    windowed = _windowed_layers(vision)
    config = replace(
        config,
        rotary=tower_rotary(config.head_size),
        resampling=cubic,
        window=vision["window_size"] // config.merge_size // config.patch_size if windowed else 0,
        windowed_layers=windowed,
    )
    tower = load.under("visual_tokenizer.vit.vision_model")
    side = vision["image_size"] // config.patch_size
    table = tower.take("embeddings.position_embedding.weight", side**2, config.hidden_size).floats()
    blocks = load_blocks(tower.under("encoder.layers"), siglip.NAMES, config)
    projector = _load_projector(load, config)
    positions = config.position_embedding(table, side)
    patches = tower.under("embeddings.patch_embedding")
    return Vit(config, patches, blocks, projector, decoder.hidden_size, positions)


FAMILY = Family(
    OvisProcessor,
    _config,
    OvisDecoder,
    encoders={VISION: _load_tower},
    renames=lambda _: RENAMES,
    unused_prefixes=("visual_tokenizer.vit.vision_model.post_layernorm.",),
)
