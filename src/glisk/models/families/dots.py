"""dots.ocr: a tower like Qwen2.5-VL's, without windows, before Qwen2."""

import json
import re
from dataclasses import replace
from functools import partial

from glisk.checkpoint.folder import Checkpoint
from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.loader import WeightLoader
from glisk.models.prompts import Markup, OcrPrompt
from glisk.models.vision import rotary_tower
from glisk.models.vision.blocks import load_blocks
from glisk.models.vision.grids import GridProcessor, pixel_bounds
from glisk.models.vision.vit import Vit, load_merger
from glisk.prompt.positions import sequential
from glisk.prompt.prompt import VISION
from glisk.utils.types import Json

VISION_DEFAULTS: Json = {
    "embed_dim": 1536,
    "intermediate_size": 4224,
    "num_hidden_layers": 42,
    "num_attention_heads": 12,
    "patch_size": 14,
    "spatial_merge_size": 2,
    "rms_norm_eps": 1e-5,
    "use_bias": False,
    "post_norm": True,
}
IMAGE = "<|imgpad|>"
# The prompt on which the model was trained.
LAYOUT_PROMPT = (
    "Please output the layout information from the PDF image, including each layout element's "
    "bbox, its category, and the corresponding text content within the bbox.\n\n"
    "1. Bbox format: [x1, y1, x2, y2]\n\n"
    "2. Layout Categories: The possible categories are ['Caption', 'Footnote', 'Formula', "
    "'List-item', 'Page-footer', 'Page-header', 'Picture', 'Section-header', 'Table', 'Text', "
    "'Title'].\n\n"
    "3. Text Extraction & Formatting Rules:\n"
    "    - Picture: For the 'Picture' category, the text field should be omitted.\n"
    "    - Formula: Format its text as LaTeX.\n"
    "    - Table: Format its text as HTML.\n"
    "    - All Others (Text, Title, etc.): Format their text as Markdown.\n\n"
    "4. Constraints:\n"
    "    - The output text must be the original text from the image, with no translation.\n"
    "    - All layout elements must be sorted according to human reading order.\n\n"
    "5. Final Output: The entire output must be a single JSON object.\n"
)
BETWEEN_ELEMENTS = re.compile(r"[\s,\[\]]*")


def as_markdown(answer: str) -> str:
    """Joins the texts of a page's elements. If the JSON breaks off, the rest is kept as it is."""
    decoder = json.JSONDecoder(strict=False)
    blocks = []
    rest = answer
    while rest := BETWEEN_ELEMENTS.sub("", rest, count=1):
        try:
            element, end = decoder.raw_decode(rest)
            blocks.append(_block(element))
        except (ValueError, TypeError, KeyError, RecursionError):
            return "\n\n".join(filter(None, [*blocks, rest])) if blocks else answer
        rest = rest[end:]
    return "\n\n".join(filter(None, blocks))


def _block(element: Json) -> str:
    is_formula = element["category"] == "Formula"
    text = str(element.get("text", "")).strip()
    return f"$$\n{text}\n$$" if is_formula and text and not text.startswith("$") else text


class DotsProcessor(GridProcessor):
    position_rule = staticmethod(sequential)
    control_tokens = (IMAGE,)
    boxes_in_pixels = True
    takes_typed_markers = True
    ocr_prompt = OcrPrompt(LAYOUT_PROMPT, Markup.MARKDOWN, as_markdown)

    def __init__(self, checkpoint: Checkpoint) -> None:
        vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
        bounds = pixel_bounds(checkpoint.processor("image"), 3136, 11_289_600)
        super().__init__(vision, IMAGE, bounds)
        self.markers = {"image": f"<|img|>{IMAGE}<|endofimg|>"}


def _load_tower(checkpoint: Checkpoint, decoder: DecoderConfig, load: WeightLoader) -> Vit:
    load = load.under("vision_tower")
    vision = VISION_DEFAULTS | checkpoint.config["vision_config"]
    vision["depth"] = vision["num_hidden_layers"]
    vision["num_heads"] = vision["num_attention_heads"]
    vision |= {"hidden_size": vision["embed_dim"], "hidden_act": "silu"}
    config = rotary_tower.tower_config(vision, checkpoint.processor("image"))
    bias = vision["use_bias"]
    config = replace(config, layer_norm=False, qkv_bias=bias, other_biases=bias)
    names = rotary_tower.block_names(("mlp.fc1", "mlp.fc3"), "mlp.fc2")
    norm = load.layer_norm("merger.ln_q", config.hidden_size, 1e-6)
    return Vit(
        config,
        load.under("patch_embed.patchifier.proj"),
        load_blocks(load.under("blocks"), names, config),
        load_merger(load.under("merger"), config, decoder.hidden_size, norm, ("mlp.0", "mlp.2")),
        decoder.hidden_size,
        final_norm=config.load_norm(load, "post_trunk_norm") if vision["post_norm"] else None,
        patch_norm=config.load_norm(load, "patch_embed.patchifier.norm"),
    )


FAMILY = Family(
    DotsProcessor, partial(llama.plain_config, style="qwen2"), encoders={VISION: _load_tower}
)
