"""Tiny checkpoints of the families that transformers lacks, and their oracles.

Each oracle is a model of transformers' with some modules changed. It is kept in the subfolder
"oracle", and its tensors are written beside that under the family's published names.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from glisk.debug.reference import Reference
from support.checkpoints import families, tiny
from support.checkpoints.families import BYTES, QWEN_TOKENS, TEXT, Family, chat_template

TOWER = "vision_tower"  # Kimi's, which transformers itself turns into its published layout.


class Composition(NamedTuple):
    host: Family
    published: Family
    renames: dict[str, str]
    change: Callable[[Any], Any] = lambda model: None


def _published(host, config, **pixels):
    files = {"config": config, "preprocessor_config": host.files["preprocessor_config"] | pixels}
    kept = {name: host.files[name] for name in ("generation_config", "tokenizer_config")}
    return replace(host, files=kept | files)


def _change_to_dots(model):
    tower = model.model.visual
    size = tower.config.hidden_size
    for block in tower.blocks:
        block.norm1, block.norm2 = nn.RMSNorm(size, 1e-5), nn.RMSNorm(size, 1e-5)
        for layer in block.modules():
            if isinstance(layer, nn.Linear):
                layer.bias = None
    patches = nn.Conv2d(3, size, 14, 14)
    tower.patch_embed = nn.Sequential(
        nn.Unflatten(1, (3, 14, 14)), patches, nn.Flatten(), nn.RMSNorm(size, 1e-5)
    )
    tower.merger.ln_q = nn.Sequential(nn.RMSNorm(size, 1e-5), nn.LayerNorm(size, 1e-6))

    def sequential(input_ids, *_, **__):
        return torch.arange(input_ids.shape[1]).expand(3, 1, -1), torch.zeros(1, 1, dtype=int)

    model.model.get_rope_index = sequential


def dots():
    host = families.qwen("qwen2_5_vl")
    config = host.files["config"]
    config["vision_config"] |= {"temporal_patch_size": 1, "fullatt_block_indexes": [0, 1, 2, 3]}
    host.files["preprocessor_config"]["temporal_patch_size"] = 1
    host.files["tokenizer_config"]["extra_special_tokens"] = {"image_token": "<|imgpad|>"}
    host = replace(
        host,
        specials=[*QWEN_TOKENS[:3], "<|img|>", "<|endofimg|>", "<|imgpad|>", QWEN_TOKENS[-1]],
        template=chat_template(
            *QWEN_TOKENS[1:3], "assistant", image="<|img|><|imgpad|><|endofimg|>"
        ),
    )
    vision = {"embed_dim": 32, "intermediate_size": 48, "hidden_size": TEXT["hidden_size"]}
    vision |= {"num_hidden_layers": 4, "num_attention_heads": 2}
    own = config | {"model_type": "dots_ocr", "vision_config": vision, "rope_scaling": None}
    renames = {
        r"^model\.language_model": "model",
        r"^model\.visual": "vision_tower",
        r"patch_embed\.1": "patch_embed.patchifier.proj",
        r"patch_embed\.3": "patch_embed.patchifier.norm",
        r"merger\.ln_q\.0": "post_trunk_norm",
        r"ln_q\.1": "ln_q",
        r"(blocks.*)gate_proj": r"\1fc1",
        r"(blocks.*)down_proj": r"\1fc2",
        r"(blocks.*)up_proj": r"\1fc3",
    }
    return Composition(host, _published(host, own), renames, _change_to_dots)


def _change_to_keye(model):
    config = Qwen3Config(**TEXT, head_dim=32, attn_implementation="sdpa")
    for index, layer in enumerate(model.model.language_model.layers):
        layer.self_attn = Qwen3Attention(config, index)


def keye():
    host = families.paddle()
    config = host.files["config"]
    config["tie_word_embeddings"] = False
    host.files["preprocessor_config"]["resample"] = 2
    host.files["tokenizer_config"]["extra_special_tokens"] = {"image_token": "<|image_pad|>"}
    qwen = families.qwen("qwen2_vl")
    config |= {key: qwen.files["config"][key] for key in config if re.match("(vis|im).*_id", key)}
    host = replace(host, specials=qwen.specials, template=qwen.template)
    renames = {r"^model\.language_model": "model", r"^model\.projector": "mlp_AR"}
    renames[r"^model\.visual"] = "visual"
    return Composition(
        host, _published(host, config | {"model_type": "Keye"}), renames, _change_to_keye
    )


def kimi():
    tokens = ["<|media_pad|>", "<|media_start|>", "<|media_content|>", "<|media_end|>"]
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2}
    config = {"model_type": "kimi_k25", "projection_hidden_size": 32, "image_token_id": BYTES + 3}
    config["vision_config"] = vision | {"pos_emb_height": 6, "pos_emb_width": 6}
    text = families.deepseek(q_lora_rank=None, n_group=1, topk_group=1, rope_scaling=None)
    text.files["config"]["num_nextn_predict_layers"] = 0
    text.files["tokenizer_config"]["extra_special_tokens"] = {"image_token": tokens[0]}
    pixels = {"max_patches": 120, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    host = families.with_tower(
        text,
        tokens,
        config,
        {"image": "<|media_start|>image<|media_content|><|media_pad|><|media_end|>"},
        preprocessor_config=pixels | {"image_processor_type": "Kimi_K25ImageProcessor"},
        processor_config={"processor_class": "Kimi_K25Processor"},
    )
    own = {"model_type": "kimi_vl", "vision_config": vision | {"init_pos_emb_height": 6}}
    own["text_config"] = text.files["config"]
    renames = {r"^model\.language_model": "language_model.model", "^lm_": "language_model.lm_"}
    renames |= {r"^model\.mm_": "multi_modal_", "in_proj": "linear_1", "out_proj": "linear_2"}
    renames |= {r"encoder\.patch_embed": "patch_embed"}
    return Composition(host, _published(host, own, in_token_limit=120, pad_input=True), renames)


COMPOSED = {"dots_ocr": dots, "Keye": keye, "kimi_vl": kimi}


class ComposedOracle(Reference):
    def __init__(self, family, folder):
        super().__init__(folder / "oracle")
        COMPOSED[family]().change(self.model)
        tiny.randomize(self.model, seed=0)


def write(family, out, **options):
    host, published, renames, _ = COMPOSED[family]()
    tiny.write(host, out / "oracle", **options)
    weights = out / "oracle" / "model.safetensors"
    tensors = {name: value.clone() for name, value in load_file(weights).items() if TOWER in name}
    save_file(tensors, weights)  # It cannot read back the rest, which the oracle draws anew anyway.
    state = ComposedOracle(family, out).model.state_dict()
    tensors |= {name: value.clone() for name, value in state.items() if TOWER not in name}
    for pattern, replacement in renames.items():
        tensors = {re.sub(pattern, replacement, name): value for name, value in tensors.items()}
    save_file(tensors, out / "model.safetensors")
    tiny.write_settings(published, out)
