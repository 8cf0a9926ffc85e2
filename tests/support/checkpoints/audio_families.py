"""Tiny checkpoints of the audio families, in their published layouts, and audio for them."""

import io
import json
import re
import wave
from dataclasses import replace

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

from glisk.debug.verification import AudioCase
from support.checkpoints import families, tiny
from support.checkpoints.families import BYTES, EXPERTS, TEXT, Family, chat_template
from support.media.visual import movie

RATE = 16_000
TOWER = {"d_model": 32, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
TOWER |= {"num_mel_bins": 40}
# Pieces of two seconds, where the real ones have eight or thirty.
THIRD_TOWER = TOWER | {"n_window": 50, "n_window_infer": 200, "downsample_hidden_size": 6}
WHISPER_TOWER = TOWER | {"max_source_positions": 100}
FEATURES = {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 40}
DECODER = TEXT | {"num_hidden_layers": 3, "rope_theta": 100.0}
TURNS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
ROLES = ["audio_bos", "audio", "audio_eos", "vision_bos", "image", "video", "vision_eos"]
OLD_NAMES = ["audio_bos", "AUDIO", "audio_eos", "vision_bos", "IMAGE", "VIDEO", "vision_eos"]
NEW_NAMES = ["audio_start", "audio_pad", "audio_end"]
NEW_NAMES += ["vision_start", "image_pad", "video_pad", "vision_end"]
IDS = {role: BYTES + len(TURNS) + index for index, role in enumerate(ROLES)}


def audio(seconds, seed=0):
    """Notes over noise, with a pause: every frame and band differs, and some are at the floor."""
    rng = np.random.default_rng(seed)
    count = round(seconds * RATE)
    hertz, loudness = np.repeat(rng.uniform([100, 0.01], [5000, 0.5], (400, 2)), 1300, 0)[:count].T
    samples = loudness * np.sin(2 * np.pi * hertz.cumsum() / RATE) + rng.normal(0, 0.01, count)
    samples[count // 3 : count // 3 + count // 20] = 0
    return AudioCase((np.round(samples * 32768) / 32768).astype(np.float32))


def wav(recording):
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((1, 2, RATE, 0, "NONE", ""))
        out.writeframes((recording.samples * 32768).astype("<i2").tobytes())
    return file.getvalue()


def video_with_audio(frames, fps, seconds, seed=0):
    """A video that has this much audio."""
    return replace(movie(84, 56, frames, fps, seed), audio=audio(seconds, seed).samples)


def qwen_like(config, names, settings, *more_tokens):
    tokens = {f"{role}_token": f"<|{name}|>" for role, name in zip(ROLES, names, strict=True)}
    texts = list(tokens.values())
    media = {"audio": "".join(texts[:3])}
    media |= {kind: texts[3] + tokens[f"{kind}_token"] + texts[6] for kind in ("image", "video")}
    files = {
        "config": config,
        "generation_config": {"pad_token_id": BYTES},
        "tokenizer_config": {"eos_token": TURNS[2], "pad_token": TURNS[0]}
        | {"extra_special_tokens": tokens},
        "preprocessor_config": FEATURES | settings,
    }
    template = chat_template(*TURNS[1:], "assistant", **media)
    return Family([*TURNS, *texts, *more_tokens], template, files)


def omni(model_type, sight, names, processor, text, audio, **thinker):
    files = families.qwen(sight).files
    vision = files["config"]["vision_config"] | {"out_hidden_size": TEXT["hidden_size"]}
    thinker |= {
        "model_type": f"{model_type}_thinker",
        "text_config": DECODER | text | {"tie_word_embeddings": False},
        "vision_config": vision,
        "audio_config": audio | {"output_dim": TEXT["hidden_size"]},
        "audio_start_token_id": IDS["audio_bos"],
        "vision_start_token_id": IDS["vision_bos"],
    }
    settings = files["preprocessor_config"] | {"processor_class": processor, "chunk_length": 10}
    return qwen_like({"model_type": model_type, "thinker_config": thinker}, names, settings)


def qwen2_5_omni():
    text = {"rope_scaling": {"type": "default", "mrope_section": [4, 6, 6]}}
    ids = {f"{kind}_token_index": IDS[kind] for kind in ("audio", "image", "video")}
    return omni("qwen2_5_omni", "qwen2_5_vl", OLD_NAMES, "Qwen2_5OmniProcessor", text, TOWER, **ids)


def qwen3_omni():
    rope = {"type": "default", "mrope_interleaved": True, "mrope_section": [8, 4, 4]}
    text = EXPERTS | {"rope_scaling": rope, "head_dim": 32, "shared_expert_intermediate_size": 0}
    more = {f"{kind}_token_id": IDS[kind] for kind in ("audio", "image", "video")}
    more["position_id_per_seconds"] = 13
    processor = "Qwen3OmniMoeProcessor"
    return omni("qwen3_omni_moe", "qwen3_vl", NEW_NAMES, processor, text, THIRD_TOWER, **more)


def qwen3_asr():
    config = {
        "model_type": "qwen3_asr",
        "text_config": DECODER | {"model_type": "qwen3", "head_dim": 32},
        "audio_config": THIRD_TOWER | {"output_dim": TEXT["hidden_size"]},
        "audio_token_id": IDS["audio"],
    }
    settings = {"feature_extractor_type": "Qwen3ASRFeatureExtractor"}
    settings["processor_class"] = "Qwen3ASRProcessor"
    family = qwen_like(config, NEW_NAMES, settings, "<asr_text>")
    # Like the published one, it always has a system message.
    return replace(family, template="<|im_start|>system\n<|im_end|>\n" + family.template)


def qwen2_audio():
    config = {
        "model_type": "qwen2_audio",
        "text_config": DECODER | {"model_type": "qwen2"},
        "audio_config": WHISPER_TOWER | {"model_type": "qwen2_audio_encoder"},
        "audio_token_index": IDS["audio"],
    }
    settings = {"processor_class": "Qwen2AudioProcessor", "chunk_length": 2}
    return qwen_like(config, OLD_NAMES, settings)


def gemma4():
    family = families.small_gemma4()
    audio = {"model_type": "gemma4_audio", "hidden_size": 32, "num_hidden_layers": 2}
    audio |= {"num_attention_heads": 2, "subsampling_conv_channels": [32, 8]}
    audio |= {"output_proj_dims": 48, "attention_logit_cap": 5.0}
    family.files["config"]["audio_config"] = audio
    family.files["processor_config"]["feature_extractor"]["feature_size"] = 32
    return replace(family, template=family.template.replace('{"', '{"audio": "<|audio|>", "', 1))


FAMILIES = {
    "qwen2_5_omni": qwen2_5_omni,
    "qwen3_omni_moe": qwen3_omni,
    "qwen3_asr": qwen3_asr,
    "qwen2_audio": qwen2_audio,
    "gemma4": gemma4,
    "gemma4_unified": families.unified_gemma4,
}


def write(name, out):
    """An Omni model is a thinker beside a part that speaks."""
    family = FAMILIES[name]()
    settings = family.files["config"].get("thinker_config", family.files["config"])
    config = transformers.AutoConfig.for_model(**json.loads(json.dumps(settings)))
    kind = "AutoModelForImageTextToText" if "omni" in name else "AutoModelForMultimodalLM"
    model = getattr(transformers, kind).from_config(config)
    tiny.randomize(model, seed=0)
    model.save_pretrained(out)
    if "omni" in name:
        tensors = {
            "thinker." + re.sub(r"^thinker\.|(?<=model\.)language_model\.", "", key): tensor
            for key, tensor in load_file(out / "model.safetensors").items()
        }
        tensors["talker.codec_head.weight"] = torch.ones(2, 2)
        save_file(tensors, out / "model.safetensors", metadata={"format": "pt"})
    tiny.write_settings(family, out)
