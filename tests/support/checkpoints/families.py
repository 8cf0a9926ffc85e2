"""The settings of a tiny checkpoint for each family.

They are in the layout of published checkpoints (transformers 4.x keys), because save_pretrained
would write the 5.x one.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

Json = dict[str, Any]

BYTES = 256  # Ids below this are bytes; special tokens follow in list order.

# head_dim is 32. Only Qwen2/2.5 tie it to hidden_size / heads.
TEXT = {
    "vocab_size": 272,
    "hidden_size": 128,
    "intermediate_size": 160,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
}

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}

QWEN_TOKENS = [
    f"<|{name}|>"
    for name in [
        "endoftext",
        "im_start",
        "im_end",
        "vision_start",
        "vision_end",
        "image_pad",
        "video_pad",
    ]
]
GEMMA_TOKENS = [
    f"<{name}>"
    for name in [
        "pad",
        "eos",
        "bos",
        "start_of_turn",
        "end_of_turn",
        "start_of_image",
        "end_of_image",
        "image_soft_token",
    ]
]


@dataclass(frozen=True)
class Family:
    specials: list[str]
    template: str
    files: dict[str, Json]  # File name without ".json" -> content.
    merges: tuple[tuple[str, str], ...] = ()
    bos: str | None = None
    without_ties: Json | None = (
        None  # Changes to its decoder after which a token takes every expert.
    )


def chat_template(start: str, end: str, assistant: str, **media: str) -> str:
    """Turns are START role, newline, content, END, newline; media maps a part type to text."""
    return (
        f"{{% set media = {json.dumps(media, ensure_ascii=False)} %}}"
        "{% for m in messages %}"
        f"{start}{{{{ '{assistant}' if m.role == 'assistant' else m.role }}}}\n"
        "{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ p.text if p.type == 'text' else media[p.type] }}{% endfor %}"
        f"{{% endif %}}{end}\n{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{start}{assistant}\n{{% endif %}}"
    )


def qwen(model_type: str) -> Family:
    ids = {token.strip("<|>"): BYTES + i for i, token in enumerate(QWEN_TOKENS)}
    third = model_type == "qwen3_vl"
    patch = 16 if third else 14
    stop = {"bos_token_id": ids["endoftext"], "eos_token_id": ids["im_end"]}
    # A small theta, so that even the slowest band turns across a few image rows.
    text = TEXT | stop | {"rope_theta": 100.0, "hidden_act": "silu"}
    vision: Json = {"depth": 4, "num_heads": 2, "patch_size": patch}
    vision |= {"spatial_merge_size": 2, "temporal_patch_size": 2}
    sized = {"hidden_size": 32, "intermediate_size": 48, "out_hidden_size": TEXT["hidden_size"]}
    flat = text | {"rope_scaling": {"type": "mrope", "mrope_section": [4, 6, 6]}}
    config: Json
    if model_type == "qwen2_vl":
        name, config = "Qwen2VL", flat | {"tie_word_embeddings": True}
        vision |= {"embed_dim": 32, "mlp_ratio": 2, "hidden_size": TEXT["hidden_size"]}
    elif model_type == "qwen2_5_vl":
        name, config = "Qwen2_5_VL", flat | {"tie_word_embeddings": False}
        vision |= sized | {"window_size": 56, "fullatt_block_indexes": [1, 3]}
        vision |= {"tokens_per_second": 2, "hidden_act": "silu"}
    else:
        rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [8, 4, 4]}
        text |= {"model_type": "qwen3_vl_text", "hidden_size": 96, "head_dim": 32}
        name = "Qwen3VL"
        config = {"text_config": text | {"rope_scaling": rope}, "tie_word_embeddings": False}
        vision |= sized | {"out_hidden_size": 96, "hidden_act": "gelu_pytorch_tanh"}
        vision |= {"num_position_embeddings": 36, "deepstack_visual_indexes": [0, 2]}
    config |= {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "vision_config": vision,
        "image_token_id": ids["image_pad"],
        "video_token_id": ids["video_pad"],
        "vision_start_token_id": ids["vision_start"],
        "vision_end_token_id": ids["vision_end"],
    }
    low, high = 4 * (2 * patch) ** 2, 64 * (2 * patch) ** 2  # 4 to 64 tokens an image.
    pixels: Json = {
        "processor_class": f"{name}Processor",
        "patch_size": patch,
        "temporal_patch_size": 2,
        "merge_size": 2,
        "image_mean": [0.5] * 3 if third else [0.48145466, 0.4578275, 0.40821073],
        "image_std": [0.5] * 3 if third else [0.26862954, 0.26130258, 0.27577711],
    }
    image = pixels | {"image_processor_type": "Qwen2VLImageProcessor"}
    files = {
        "config": config,
        "generation_config": stop | {"pad_token_id": ids["endoftext"]},
        "tokenizer_config": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
        "preprocessor_config": image | {"min_pixels": low, "max_pixels": high},
    }
    if third:
        files["preprocessor_config"] = image | {
            "size": {"shortest_edge": low, "longest_edge": high}
        }
        files["video_preprocessor_config"] = pixels | {
            "video_processor_type": "Qwen3VLVideoProcessor",
            "size": {"shortest_edge": low, "longest_edge": 4 * high},
        }
    media = {m: f"<|vision_start|><|{m}_pad|><|vision_end|>" for m in ("image", "video")}
    template = chat_template("<|im_start|>", "<|im_end|>", "assistant", **media)
    return Family(QWEN_TOKENS, template, files)


def gemma3() -> Family:
    ids = {token.strip("<>"): BYTES + i for i, token in enumerate(GEMMA_TOKENS)}
    stop = {"bos_token_id": ids["bos"], "pad_token_id": ids["pad"]}
    eos = {"eos_token_id": [ids["eos"], ids["end_of_turn"]]}
    # Keep tokens <= sliding_window, as in the real models (256 and 1024). Past that,
    # transformers windows the inside of an image and vLLM does not.
    tokens, side = 16, 112
    text = TEXT | stop | {"model_type": "gemma3_text", "hidden_size": 96, "head_dim": 32}
    text |= {"query_pre_attn_scalar": 24, "sliding_window": 16, "sliding_window_pattern": 2}
    text |= {"rope_theta": 1000.0, "rope_local_base_freq": 100.0}
    text |= {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision: Json = {"model_type": "siglip_vision_model", "vision_use_head": False}
    vision |= {"hidden_size": 32, "intermediate_size": 48, "image_size": side, "patch_size": 14}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    files: dict[str, Json] = {
        "config": eos
        | {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "text_config": text,
            "vision_config": vision,
            "mm_tokens_per_image": tokens,
            "boi_token_index": ids["start_of_image"],
            "eoi_token_index": ids["end_of_image"],
            "image_token_index": ids["image_soft_token"],
        },
        "generation_config": stop | eos,
        "tokenizer_config": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad")}
        | {
            "extra_special_tokens": {
                "boi_token": "<start_of_image>",
                "eoi_token": "<end_of_image>",
                "image_token": "<image_soft_token>",
            }
        },
        "preprocessor_config": {
            "image_processor_type": "Gemma3ImageProcessor",
            "size": {"height": side, "width": side},
            "resample": 2,
            "image_mean": [0.5] * 3,
            "image_std": [0.5] * 3,
        },
        "processor_config": {"processor_class": "Gemma3Processor", "image_seq_length": tokens},
    }
    turns = chat_template("<start_of_turn>", "<end_of_turn>", "model", image="<start_of_image>")
    # Gemma's vocabulary has tokens for runs of newlines, and they fuse across the edge of an
    # image's expansion. Two merges ("Ċ" is byte 10) keep that trap in the tiny model.
    merges = (("Ċ", "Ċ"), ("ĊĊ", "Ċ"))
    return Family(GEMMA_TOKENS, "{{ bos_token }}" + turns, files, merges, bos="<bos>")


def smolvlm() -> Family:
    specials = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>"]
    specials += ["<global-img>", *(f"<row_{r}_col_{c}>" for r in (1, 2, 3) for c in (1, 2, 3))]
    stop = {"bos_token_id": BYTES, "eos_token_id": BYTES + 1, "pad_token_id": BYTES}
    vision = {"hidden_size": 32, "intermediate_size": 48, "image_size": 32, "patch_size": 4}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    files: dict[str, Json] = {
        "config": {
            "model_type": "smolvlm",
            "text_config": TEXT | stop | {"model_type": "llama", "rope_theta": 100.0},
            "vision_config": vision,
            "scale_factor": 2,
            "image_token_id": BYTES + 2,
            "pad_token_id": BYTES,
            "tie_word_embeddings": False,
        },
        "generation_config": stop,
        "tokenizer_config": {
            "bos_token": specials[0],
            "eos_token": specials[1],
            "pad_token": specials[0],
        },
        "preprocessor_config": {
            "image_processor_type": "SmolVLMImageProcessor",
            "size": {"longest_edge": 96},
            "max_image_size": {"longest_edge": 32},
            "video_sampling": {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 32}},
        },
        "processor_config": {"processor_class": "SmolVLMProcessor", "image_seq_len": 16},
    }
    # Shaped like the real one, which has no branch for video.
    template = (
        "<|im_start|>{% for m in messages %}{{ m.role | capitalize }}"
        "{% if m.content is string %}: {{ m.content }}{% else %}"
        "{{ ':' if m.content[0].type == 'image' else ': ' }}"
        "{% for p in m.content %}{{ {'text': p.text, 'image': '<image>'}.get(p.type, '') }}"
        "{% endfor %}{% endif %}<end_of_utterance>\n{% endfor %}"
        "{% if add_generation_prompt %}Assistant:{% endif %}"
    )
    return Family(specials, template, files)


def named(family: Family, model_type: str, name: str, **text: Any) -> Family:
    """The same family as another type of model, with these changes to its decoder."""
    config = family.files["config"]
    config |= {"model_type": model_type, "architectures": [f"{name}ForConditionalGeneration"]}
    config["text_config"] |= {"model_type": f"{model_type}_text"} | text
    return family


def qwen_moe() -> Family:
    return named(qwen("qwen3_vl"), "qwen3_vl_moe", "Qwen3VLMoe", mlp_only_layers=[1], **EXPERTS)


def qwen3_5_moe() -> Family:
    family = named(
        qwen3_5(), "qwen3_5_moe", "Qwen3_5Moe", shared_expert_intermediate_size=64, **EXPERTS
    )
    del family.files["config"]["text_config"]["intermediate_size"]
    return family


def qwen3_5() -> Family:
    family = named(qwen("qwen3_vl"), "qwen3_5", "Qwen3_5", mtp_num_hidden_layers=1)
    config = family.files["config"]
    text = config["text_config"]
    rope = {
        "mrope_section": [3, 3, 2],
        "partial_rotary_factor": 0.5,
        "rope_theta": text.pop("rope_theta"),
    }
    text |= {"rope_parameters": text.pop("rope_scaling") | rope}
    text |= {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_conv_kernel_dim": 4}
    text |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16}
    text |= {"linear_num_value_heads": 4, "linear_value_head_dim": 32}
    config["vision_config"]["deepstack_visual_indexes"] = []
    return replace(family, specials=[*QWEN_TOKENS, "<think>", "</think>"])


def gridded(
    name: str,
    tokens: dict[str, str],
    media: dict[str, str],
    config: Json,
    roles: Json,
    patch: int = 14,
) -> Family:
    """`tokens` are by the config's key for their ids, and `roles` by the tokenizer's for them."""
    specials = [*QWEN_TOKENS[:3], *tokens.values()]
    stop = {"bos_token_id": BYTES, "eos_token_id": BYTES + 2, "pad_token_id": BYTES}
    config |= {key: specials.index(token) + BYTES for key, token in tokens.items()}
    config.get("text_config", config).update(TEXT | stop | {"rope_theta": 100.0})
    size = {"shortest_edge": 8 * (2 * patch) ** 2, "longest_edge": 64 * (2 * patch) ** 2}
    pixels = {"processor_class": f"{name}Processor", "patch_size": patch, "size": size}
    files = {
        "config": config | {"architectures": [f"{name}ForConditionalGeneration"]},
        "generation_config": stop,
        "tokenizer_config": {
            "eos_token": "<|im_end|>",
            "pad_token": "<|endoftext|>",
            "extra_special_tokens": roles,
        },
        "preprocessor_config": pixels | {"image_processor_type": f"{name}ImageProcessor"},
    }
    if "video" in media:
        files["video_preprocessor_config"] = pixels | {
            "video_processor_type": f"{name}VideoProcessor"
        }
    return Family(
        specials, chat_template("<|im_start|>", "<|im_end|>", "assistant", **media), files
    )


def glm() -> Family:
    tokens, media = {}, {}
    for kind in ("image", "video"):
        own = {f"{kind}_start": f"begin_of_{kind}", kind: kind, f"{kind}_end": f"end_of_{kind}"}
        tokens |= {f"{key}_token_id": f"<|{text}|>" for key, text in own.items()}
        media[kind] = "".join(f"<|{text}|>" for text in own.values())
    rope = {
        "partial_rotary_factor": 0.5,
        "rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]},
    }
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2}
    vision |= {"image_size": 84, "out_hidden_size": TEXT["hidden_size"]}
    config = {"model_type": "glm4v", "text_config": rope, "vision_config": vision}
    family = gridded("Glm4v", tokens, media, config, {})
    video = family.files["video_preprocessor_config"]
    video["size"] = {edge: 3 * pixels for edge, pixels in video["size"].items()}
    return family


def glm_ocr() -> Family:
    family = named(glm(), "glm_ocr", "GlmOcr", head_dim=16, num_nextn_predict_layers=1)
    family.files["config"]["text_config"]["partial_rotary_factor"] = 1.0
    for kind, file in [("Image", "preprocessor_config"), ("Video", "video_preprocessor_config")]:
        family.files[file] |= {
            "processor_class": "Glm46VProcessor",
            f"{kind.lower()}_processor_type": f"Glm46V{kind}Processor",
        }
    return family


def internvl(text: Json, **vision: Any) -> Family:
    roles = {"start_image_token": "<img>", "end_image_token": "</img>"}
    roles |= {"context_image_token": "<IMG_CONTEXT>", "video_token": "<video>"}
    vision |= {"hidden_size": 32, "intermediate_size": 48, "image_size": [32, 32]}
    vision |= {"patch_size": [4, 4], "num_hidden_layers": 2, "num_attention_heads": 2}
    family = text_model(**text)
    pixels = {
        "size": {"height": 32, "width": 32},
        "image_mean": [0.485, 0.456, 0.406],
        "image_std": [0.229, 0.224, 0.225],
    }
    family.files["tokenizer_config"]["extra_special_tokens"] = roles
    files = family.files | {
        "config": {
            "model_type": "internvl",
            "text_config": family.files["config"],
            "vision_config": vision,
            "image_token_id": BYTES + 5,
            "tie_word_embeddings": False,
        },
        "preprocessor_config": pixels
        | {"image_processor_type": "GotOcr2ImageProcessor", "max_patches": 6},
        "video_preprocessor_config": pixels
        | {"video_processor_type": "InternVLVideoProcessor", "num_frames": 4},
        "processor_config": {"processor_class": "InternVLProcessor", "image_seq_length": 16},
    }
    template = chat_template(
        "<|im_start|>", "<|im_end|>", "assistant", image="<IMG_CONTEXT>\n", video="<video>\n"
    )
    return Family([*QWEN_TOKENS[:3], *roles.values()], template, files)


def gemma4(text: Json, **vision: Any) -> Family:
    roles = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
    roles |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
    specials = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|video|>", *roles.values()]
    ids = {f"{key}_id": BYTES + specials.index(token) for key, token in roles.items()}
    stop = {"pad_token_id": BYTES, "eos_token_id": BYTES + 1, "bos_token_id": BYTES + 2}
    text = (
        TEXT
        | stop
        | {
            "model_type": "gemma4_text",
            "hidden_size": 96,
            "head_dim": 16,
            "global_head_dim": 32,
            "sliding_window": 24,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "final_logit_softcapping": 6.0,
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
                "full_attention": {
                    "rope_type": "proportional",
                    "partial_rotary_factor": 0.25,
                    "rope_theta": 1000.0,
                },
            },
        }
        | text
    )
    vision |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    vision |= {
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "patch_size": 4,
        "position_embedding_size": 500,
    }
    pixels = {"patch_size": 4, "max_soft_tokens": 70, "image_mean": [0] * 3, "image_std": [1] * 3}
    files = {
        "config": ids
        | {
            "architectures": ["Gemma4ForConditionalGeneration"],
            "model_type": "gemma4",
            "text_config": text,
            "vision_config": vision,
            "video_token_id": BYTES + 5,
        },
        "generation_config": stop,
        "tokenizer_config": {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad")}
        | {"extra_special_tokens": roles},
        "processor_config": {
            "processor_class": "Gemma4Processor",
            "feature_extractor": {"feature_extractor_type": "Gemma4AudioFeatureExtractor"},
            "image_processor": pixels | {"image_processor_type": "Gemma4ImageProcessor"},
            "video_processor": pixels
            | {"video_processor_type": "Gemma4VideoProcessor", "num_frames": 2},
        },
    }
    turns = chat_template("<|turn>", "<turn|>", "model", image="<|image|>", video="<|video|>")
    # A prefix hit cannot end inside a bidirectional image, so a block of text comes before any.
    return Family(specials, "{{ bos_token }}Be brief. " + turns, files, bos="<bos>")


def small_gemma4() -> Family:
    """Like E2B."""
    text = {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": TEXT["vocab_size"]}
    text |= {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "num_hidden_layers": 6}
    text |= {"layer_types": ["sliding_attention", "full_attention"] * 3}
    return gemma4(text, use_clipped_linears=True)


def large_gemma4() -> Family:
    """Like 26B-A4B."""
    text = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0}
    text |= {
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "use_bidirectional_attention": "vision",
    }
    text |= {
        "enable_moe_block": True,
        "num_experts": 4,
        "top_k_experts": 2,
        "moe_intermediate_size": 64,
    }
    return gemma4(text, standardize=True)


def unified_gemma4() -> Family:
    """Like 12B. That its images are bidirectional is left to the default."""
    text = {"model_type": "gemma4_unified_text", "num_kv_shared_layers": 0}
    family = gemma4(text | {"attention_k_eq_v": True, "num_global_key_value_heads": 1})
    family.files["config"] |= {
        "architectures": ["Gemma4UnifiedForConditionalGeneration"],
        "model_type": "gemma4_unified",
        "vision_config": {"patch_size": 4, "pooling_kernel_size": 3}
        | {"mm_embed_dim": 96, "output_proj_dims": 96, "mm_posemb_size": 300},
        "audio_config": {"audio_embed_dim": 640},
    }
    processors = json.dumps(family.files["processor_config"]).replace("Gemma4", "Gemma4Unified")
    family.files["processor_config"] = json.loads(processors)
    return replace(family, template=family.template.replace('{"', '{"audio": "<|audio|>", "', 1))


def text_only(make: Callable[[], Family]) -> Family:
    family = make()
    kept = {name: family.files[name] for name in ("generation_config", "tokenizer_config")}
    return replace(family, files=kept | {"config": family.files["config"]["text_config"]})


def ernie() -> Family:
    keys = [f"{kind}{part}_token" for kind in ("image", "video") for part in ("_start", "", "_end")]
    roles = {key: f"<|{key.upper()}|>" for key in keys}
    texts = list(roles.values())
    media = {"image": "".join(texts[:3]), "video": "".join(texts[3:])}
    text = {"rope_scaling": {"type": "default", "mrope_section": [5, 5, 6]}, "use_bias": False}
    text |= {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": [48, 32]}
    vision = {"hidden_size": 32, "intermediate_size": 48, "depth": 2, "num_heads": 2}
    config = {"model_type": "ernie4_5_vl_moe", "text_config": text, "vision_config": vision}
    tokens = {f"{key}_id": token for key, token in roles.items()}
    family = gridded("Ernie4_5_VLMoe", tokens, media, config, roles)
    family.files["video_preprocessor_config"] |= {"font": "font.ttf", "min_frames": 4}
    return family


def paddle() -> Family:
    tokens = {
        "vision_start_token_id": "<|IMAGE_START|>",
        "image_token_id": "<|IMAGE_PLACEHOLDER|>",
        "vision_end_token_id": "<|IMAGE_END|>",
    }
    vision = {"hidden_size": 32, "intermediate_size": 48, "image_size": 90, "patch_size": 14}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2}
    config = {"model_type": "paddleocr_vl", "head_dim": 32, "vision_config": vision}
    config |= {"rope_scaling": {"type": "default", "mrope_section": [4, 6, 6]}}
    media, roles = {"image": "".join(tokens.values())}, {"image_token": tokens["image_token_id"]}
    return gridded("PaddleOCRVL", tokens, media, config, roles)


def hunyuan() -> Family:
    numbers = {"image_start_token": 100, "image_token": 102, "image_end_token": 101}
    roles = {key: f"<｜hy_place▁holder▁no▁{n}｜>" for key, n in numbers.items()}  # noqa: RUF001
    tokens = dict(zip(["im_start_id", "image_token_id", "im_end_id"], roles.values(), strict=True))
    vision = {"hidden_size": 32, "intermediate_size": 48, "max_image_size": 160}
    vision |= {
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "text_hidden_size": TEXT["hidden_size"],
    }
    config = {"model_type": "hunyuan_vl", "head_dim": 32, "vision_config": vision}
    config |= {
        "rope_scaling": {"type": "xdrope", "alpha": 1.5, "factor": 1.0, "xdrope_section": [4] * 4}
    }
    return gridded("HunYuanVL", tokens, {"image": "".join(roles.values())}, config, roles, 16)


def text_model(model_type: str, **changes: Any) -> Family:
    stop = {"bos_token_id": BYTES, "eos_token_id": BYTES + 2, "pad_token_id": BYTES}
    files = {
        "config": TEXT | stop | {"model_type": model_type, "rope_theta": 100.0} | changes,
        "generation_config": stop,
        "tokenizer_config": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
    }
    return Family(QWEN_TOKENS, chat_template("<|im_start|>", "<|im_end|>", "assistant"), files)


def deepseek(**changes: Any) -> Family:
    text = {"num_key_value_heads": 4, "q_lora_rank": 64, "kv_lora_rank": 64, "v_head_dim": 32}
    text |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 24, "first_k_dense_replace": 1}
    text |= {"n_routed_experts": 12, "n_group": 3, "topk_group": 2, "num_experts_per_tok": 3}
    text |= {"moe_intermediate_size": 32, "n_shared_experts": 2, "routed_scaling_factor": 1.5}
    text["rope_scaling"] = {"type": "yarn", "factor": 4.0, "mscale": 1.0, "mscale_all_dim": 1.0}
    text["rope_scaling"] |= {"original_max_position_embeddings": 1024}
    every = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 12}
    return replace(text_model("deepseek_v3", **text | changes), without_ties=every)


def llama4_text() -> Family:
    text = {"head_dim": 32, "intermediate_size": 96, "intermediate_size_mlp": 160}
    text |= {"num_local_experts": 4, "num_experts_per_tok": 1, "interleave_moe_layer_step": 2}
    text |= {"no_rope_layers": [1, 0, 1, 1], "attention_chunk_size": 24}
    text |= {"floor_scale": 10, "attn_scale": 0.2}
    return replace(text_model("llama4_text", **text), without_ties={"num_experts_per_tok": 4})


def with_tower(
    family: Family, tokens: list[str], config: Json, media: Json, **files: Json
) -> Family:
    """A text model with a tower. `tokens` follow its first three special ones."""
    config = config | {"text_config": family.files["config"], "tie_word_embeddings": False}
    return replace(
        family,
        specials=[*QWEN_TOKENS[:3], *tokens],
        template=chat_template("<|im_start|>", "<|im_end|>", "assistant", **media),
        files=family.files | files | {"config": config},
    )


def llama4() -> Family:
    names = ["patch", "image", "image_start", "image_end", "tile_x_separator", "tile_y_separator"]
    vision = {"hidden_size": 32, "intermediate_size": 128, "image_size": 32, "patch_size": 4}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "rope_theta": 50.0}
    vision |= dict.fromkeys(
        ["projector_input_dim", "projector_output_dim", "vision_output_dim"], 64
    )
    pixels = {"size": {"height": 32, "width": 32}, "max_patches": 6}
    return with_tower(
        llama4_text(),
        [f"<|{name}|>" for name in names],
        {"model_type": "llama4", "vision_config": vision, "image_token_index": BYTES + 3},
        {"image": "<|image|>"},
        preprocessor_config=pixels | {"image_processor_type": "Llama4ImageProcessor"},
        processor_config={"processor_class": "Llama4Processor", "patch_size": 4},
    )


def ovis() -> Family:
    kinds = ["image", "video", "image_start", "image_end", "video_start", "video_end"]
    roles = {f"{kind}_token": f"<ovis_{kind}>" for kind in kinds}
    vision = {"hidden_size": 32, "intermediate_size": 48, "image_size": 48, "patch_size": 8}
    vision |= {"num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 36}
    vision |= {"window_size": 32, "layer_types": ["window_attention", "full_attention"]}
    ids = {f"{role}_id": BYTES + 3 + number for number, role in enumerate(roles)}
    pixels = {"patch_size": 8, "size": {"shortest_edge": 4 * 16**2, "longest_edge": 48 * 16**2}}
    family = text_model("qwen3", head_dim=32)
    family.files["tokenizer_config"]["extra_special_tokens"] = roles
    return with_tower(
        family,
        list(roles.values()),
        {"model_type": "ovis2_5", "vision_config": vision} | ids,
        {kind: roles[f"{kind}_token"] + "\n" for kind in ("image", "video")},
        preprocessor_config=pixels | {"image_processor_type": "Ovis2_5ImageProcessor"},
        video_preprocessor_config=pixels | {"video_processor_type": "Ovis2_5VideoProcessor"},
        processor_config={"processor_class": "Ovis2_5Processor"},
    )


def granite() -> Family:
    text = {"sliding_window": 11, "layer_rope_theta": [0, 100.0, 30.0, 100.0]}
    text |= {"embedding_multiplier": 1.5, "residual_multiplier": 0.7, "logits_scaling": 0.8}
    return text_model("granite_swa", attention_multiplier=0.15, **text)


def bloom() -> Family:
    """Six heads are no power of two."""
    family = text_model("bloom")
    stop = family.files["generation_config"]
    config = {"model_type": "bloom", "vocab_size": 272, "n_embed": 96, "n_layer": 4}
    return replace(family, files=family.files | {"config": config | stop | {"n_head": 6}})


QWEN3_MOE = EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True}
FAMILIES: dict[str, Callable[[], Family]] = {
    **{name: partial(qwen, name) for name in ("qwen2_vl", "qwen2_5_vl", "qwen3_vl")},
    "qwen3_vl_moe": qwen_moe,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "glm4v": glm,
    "glm_ocr": glm_ocr,
    "internvl": partial(internvl, {"model_type": "qwen3", "head_dim": 32}, attention_bias=True),
    "internvl_moe": partial(
        internvl, QWEN3_MOE, use_qk_norm=True, norm_type="rms_norm", use_mean_pooling=False
    ),
    "gemma4": small_gemma4,
    "gemma4_moe": large_gemma4,
    "gemma4_unified": unified_gemma4,
    "ernie4_5_vl_moe": ernie,
    "paddleocr_vl": paddle,
    "hunyuan_vl": hunyuan,
    "gemma3": gemma3,
    "smolvlm": smolvlm,
    "llama4": llama4,
    "ovis2_5": ovis,
    "llama4_text": llama4_text,
    "deepseek_v3": deepseek,
    "granite_swa": granite,
    "bloom": bloom,
    "llama": partial(text_model, "llama", attention_bias=True, mlp_bias=True),
    "mistral": partial(text_model, "mistral", sliding_window=12),
    "qwen2": partial(
        text_model, "qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=2
    ),
    "qwen3": partial(text_model, "qwen3", head_dim=24, tie_word_embeddings=True),
    "qwen3_moe": partial(text_model, **QWEN3_MOE),
    "qwen3_5_text": partial(text_only, qwen3_5),
    "qwen3_5_moe_text": partial(text_only, qwen3_5_moe),
    "gemma4_text": partial(text_only, small_gemma4),
    "gemma4_unified_text": partial(text_only, unified_gemma4),
    "glm4": partial(text_model, "glm4", head_dim=32),
    "gemma3_text": partial(
        text_model, "gemma3_text", head_dim=32, sliding_window=8, sliding_window_pattern=2
    ),
}
