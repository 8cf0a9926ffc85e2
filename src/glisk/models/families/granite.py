"""Granite with sliding windows: Llama with four multipliers, and a sink for each head."""

from dataclasses import replace

from glisk.models.config import DecoderConfig
from glisk.models.families.llama import llama
from glisk.models.family import Family
from glisk.models.layers.attention import AttentionSpec
from glisk.models.layers.rotary import decoder_rotary, rope_settings
from glisk.models.processor import Processor
from glisk.utils.types import Json

DEFAULTS: Json = {
    "attention_multiplier": 1,
    "embedding_multiplier": 1,
    "residual_multiplier": 1,
    "logits_scaling": 1,
    "rms_norm_eps": 1e-5,
    "sliding_window": 128,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
}


def _layers(text: Json) -> list[AttentionSpec]:
    count = text["num_hidden_layers"]
    rope = rope_settings(text, theta=10_000)
    size = llama.head_size(text, "llama")
    thetas = text.get("layer_rope_theta") or [rope["rope_theta"]] * count
    rotaries = {base: decoder_rotary(rope | {"rope_theta": base}, size) for base in thetas if base}
    kinds = text.get("layer_types") or ["sliding_attention" if i % 4 else "" for i in range(count)]
    return [
        replace(
            llama.attention_spec(text, "llama", rotaries.get(theta)),
            scale=text["attention_multiplier"],
            window=text["sliding_window"] if kind == "sliding_attention" else None,
            has_sinks=True,
        )
        for theta, kind in zip(thetas, kinds, strict=True)
    ]


def _config(config: Json) -> DecoderConfig:
    """Keeps the residual divided by its multiplier, which every norm cancels."""
    text = DEFAULTS | config
    multiplier = text["residual_multiplier"]
    return replace(
        llama.decoder_config(text, "llama", _layers(text)),
        embedding_scale=text["embedding_multiplier"] / multiplier,
        eps=text["rms_norm_eps"] / multiplier**2,
        logit_scale=1 / text["logits_scaling"],
    )


FAMILY = Family(Processor, _config)
