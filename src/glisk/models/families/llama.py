"""Llama-style text models: Llama, SmolLM, Mistral, Qwen2 and Qwen3. Others start from these."""

from dataclasses import replace

from glisk.backends.ops import Ints
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.models.config import DecoderConfig, LayerKind, NormNames
from glisk.models.decoder import Decoder
from glisk.models.family import Family, Network
from glisk.models.loader import Loader, activation_named
from glisk.models.processor import Processor
from glisk.models.rotary import decoder_rotary, rope_settings


def decoder_config(text: Json, style: str, axes: Ints | None = None) -> DecoderConfig:
    """`style` is a text model's type. `axes` maps rotary bands to position axes."""
    width, heads, depth = (
        text["hidden_size"],
        text["num_attention_heads"],
        text["num_hidden_layers"],
    )
    head_size = text.get("head_dim") or (128 if style == "qwen3" else width // heads)
    rope, adjacent = rope_settings(text, 10_000), bool(text.get("rope_interleave"))
    full = LayerKind(decoder_rotary(rope, head_size, axes, adjacent=adjacent))
    window = (
        text.get("sliding_window") if style == "mistral" or text.get("use_sliding_window") else None
    )
    slides = [style == "mistral" or i >= text.get("max_window_layers", 28) for i in range(depth)]
    if text.get("layer_types"):
        slides = [kind == "sliding_attention" for kind in text["layer_types"]]
    bias = bool(text.get("attention_bias"))
    return DecoderConfig(
        vocabulary=text["vocab_size"],
        width=width,
        mlp_width=text["intermediate_size"],
        heads=heads,
        kv_heads=text.get("num_key_value_heads") or heads,
        head_size=head_size,
        layers=[replace(full, window=window if sliding else None) for sliding in slides],
        max_positions=text.get("max_position_embeddings", 2048),
        eps=text.get("rms_norm_eps", 1e-6),
        activation=activation_named(text.get("hidden_act", "silu")),
        tied=bool(text.get("tie_word_embeddings")),
        attention_scale=head_size**-0.5,
        qkv_bias=bias or style == "qwen2",
        out_bias=bias and style != "qwen2",
        mlp_bias=bool(text.get("mlp_bias")),
        norms=NormNames(heads=("q_norm", "k_norm") if style == "qwen3" else None),
    )


def text_section(config: Json) -> Json:
    """A multimodal config's decoder settings, whether nested or flat."""
    text = dict(config.get("text_config") or config)
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    return text


def text_network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    return Network(Decoder(load.under("model"), load.under("lm_head"), config))


FAMILY = Family(lambda _: Processor(), lambda c: decoder_config(c, c["model_type"]), text_network)
