"""Writes random weights in Qwen3-VL-2B's shape (4.3 GB), or asks them about a photo.

    python benchmarks/qwen3_vl_2b.py write FOLDER
    python benchmarks/qwen3_vl_2b.py ask FOLDER

Random weights cost the same time and memory as trained ones. The tokenizer is SmolLM2's, padded to
Qwen's size, with Qwen's control tokens; llama.cpp's converter accepts the result.
"""

import json
import resource
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
from huggingface_hub import hf_hub_download
from race import new_photo
from safetensors.numpy import save_file

from glisk import LLM, SamplingParams

VOCABULARY, WIDTH, MLP, TOWER, TOWER_MLP = 151_936, 2048, 6144, 1024, 4096
CONTROL = ["vision_start", "vision_end", "image_pad", "video_pad"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}"
    "{% else %}{% for p in m.content %}{% if p.type == 'text' %}{{ p.text }}{% else %}"
    "<|vision_start|><|{{ p.type }}_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def shapes():
    text = {"embed_tokens": (VOCABULARY, WIDTH), "norm": (WIDTH,)}
    layer = {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    layer |= {f"self_attn.{name}_norm": (128,) for name in "qk"}
    layer |= {f"self_attn.{name}_proj": (WIDTH if name in "qo" else 1024, WIDTH) for name in "qkvo"}
    layer |= {
        "mlp.gate_proj": (MLP, WIDTH),
        "mlp.up_proj": (MLP, WIDTH),
        "mlp.down_proj": (WIDTH, MLP),
    }
    text |= {f"layers.{i}.{name}": shape for i in range(28) for name, shape in layer.items()}
    block = {
        "norm1": (TOWER,),
        "norm2": (TOWER,),
        "attn.qkv": (3 * TOWER, TOWER),
        "attn.proj": (TOWER, TOWER),
    }
    block |= {"mlp.linear_fc1": (TOWER_MLP, TOWER), "mlp.linear_fc2": (TOWER, TOWER_MLP)}
    tower = {f"blocks.{i}.{name}": shape for i in range(24) for name, shape in block.items()}
    tower["patch_embed.proj"] = (TOWER, 3, 2, 16, 16)
    for name in ["merger", *(f"deepstack_merger_list.{i}" for i in range(3))]:
        tower[f"{name}.norm"] = (TOWER if name == "merger" else 4 * TOWER,)
        tower |= {
            f"{name}.linear_fc1": (4 * TOWER, 4 * TOWER),
            f"{name}.linear_fc2": (WIDTH, 4 * TOWER),
        }
    found = {f"model.language_model.{name}.weight": shape for name, shape in text.items()}
    for name, shape in tower.items():
        found |= {f"model.visual.{name}.weight": shape, f"model.visual.{name}.bias": shape[:1]}
    return found | {"model.visual.pos_embed.weight": (2304, TOWER)}


def write(folder):
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = json.loads(
        Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer.json")).read_text()
    )
    words, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    for name in CONTROL:
        words[f"<|{name}|>"] = len(words)
        added.append(added[0] | {"id": len(words) - 1, "content": f"<|{name}|>"})
    words |= {f"word{i}": i for i in range(len(words), VOCABULARY)}
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    text = {
        "model_type": "qwen3_vl_text",
        "vocab_size": VOCABULARY,
        "hidden_size": WIDTH,
        "head_dim": 128,
    }
    text |= {
        "intermediate_size": MLP,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
    }
    text |= {
        "rope_theta": 5_000_000,
        "rope_scaling": rope,
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 262_144,
    }
    vision = {"hidden_size": TOWER, "intermediate_size": TOWER_MLP, "depth": 24, "num_heads": 16}
    vision |= {"out_hidden_size": WIDTH, "deepstack_visual_indexes": [5, 11, 17], "patch_size": 16}
    vision |= {
        "num_position_embeddings": 2304,
        "spatial_merge_size": 2,
        "hidden_act": "gelu_pytorch_tanh",
    }
    config = {"architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl"}
    config |= {
        "text_config": text,
        "vision_config": vision,
        "tie_word_embeddings": True,
        "eos_token_id": 2,
    }
    pixels = {
        "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
        "patch_size": 16,
        "merge_size": 2,
    }
    for name, content in {
        "config": config
        | {f"{name.removesuffix('_pad')}_token_id": words[f"<|{name}|>"] for name in CONTROL},
        "tokenizer": tokenizer,
        "tokenizer_config": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": "<|im_end|>",
            "chat_template": TEMPLATE,
        },
        "preprocessor_config": pixels | {"image_mean": [0.5] * 3, "image_std": [0.5] * 3},
    }.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    rng = np.random.default_rng(0)
    noise = (rng.standard_normal(10_000_019, np.float32) * 0.02).astype(ml_dtypes.bfloat16)
    tensors = {
        name: np.ones(shape, noise.dtype)
        if "norm" in name and "weight" in name
        else np.resize(np.roll(noise, rng.integers(10**7)), shape).copy()
        for name, shape in shapes().items()
    }
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def ask(folder):
    conversation = [{"role": "user", "content": [new_photo(0), "Describe this picture."]}]
    result = LLM(folder).chat(
        conversation, SamplingParams(temperature=0, max_tokens=32, ignore_eos=True)
    )[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(
        f"{len(result.prompt_token_ids)} prompt tokens, peak memory {peak:.2f} GB, {result.metrics}"
    )


if __name__ == "__main__":
    {"write": write, "ask": ask}[sys.argv[1]](Path(sys.argv[2]))
