"""Llama, SmolLM, Mistral, Qwen2 and Qwen3: the text models from which other families start.

In each function, `text` is the decoder's section of the config, and `style` is the `model_type` of
the text model whose defaults, biases and norms the decoder has.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from glisk.backends.ops import Rotary
from glisk.checkpoint.gguf.support import GgufArchitecture, GgufSupport
from glisk.checkpoint.stored import Indices
from glisk.models.config import DecoderConfig, LayerSpec, NormNames
from glisk.models.family import Family
from glisk.models.layers.attention import AttentionSpec
from glisk.models.layers.rotary import decoder_rotary, max_context_length, rope_settings
from glisk.models.loader import activation_named
from glisk.models.processor import Processor
from glisk.utils.types import Ints, Json

Spec = TypeVar("Spec", bound=LayerSpec)


def text_section(config: Json) -> Json:
    """Returns a copy of a multimodal config's decoder settings, whether nested or flat."""
    text = dict(config.get("text_config") or config)
    if config.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    return text


def head_size(text: Json, style: str) -> int:
    default = 128 if style == "qwen3" else text["hidden_size"] // text["num_attention_heads"]
    return int(text.get("head_dim") or default)


def rotary(text: Json, style: str, axes: Ints | None = None) -> Rotary:
    """Returns the decoder's rotary. `axes` gives each band's position axis, for M-RoPE."""
    adjacent = bool(text.get("rope_interleave"))
    settings = rope_settings(text, theta=10_000)
    return decoder_rotary(settings, head_size(text, style), axes, adjacent=adjacent)


def attention_spec(text: Json, style: str, rotary: Rotary | None) -> AttentionSpec:
    """Returns the spec of a layer that has no window."""
    heads = text["num_attention_heads"]
    size = head_size(text, style)
    return AttentionSpec(heads, text.get("num_key_value_heads") or heads, size, size**-0.5, rotary)


def layer_specs(text: Json, style: str, axes: Ints | None = None) -> list[AttentionSpec]:
    """Returns each layer's spec, with a sliding window wherever the config has one."""
    full = attention_spec(text, style, rotary(text, style, axes))
    sliding = full
    if style == "mistral" or text.get("use_sliding_window"):
        sliding = replace(full, window=text.get("sliding_window"))
    if kinds := text.get("layer_types"):
        return [sliding if kind == "sliding_attention" else full for kind in kinds]
    first_sliding = 0 if style == "mistral" else text.get("max_window_layers", 28)
    return [sliding if i >= first_sliding else full for i in range(text["num_hidden_layers"])]


def hybrid_specs(text: Json, full: Spec, other: Spec, period: int) -> list[Spec]:
    """Returns each layer's spec by `layer_types`, or else makes every `period`-th layer `full`."""
    if kinds := text.get("layer_types"):
        return [full if kind == "full_attention" else other for kind in kinds]
    return [other if (index + 1) % period else full for index in range(text["num_hidden_layers"])]


def decoder_config(text: Json, style: str, layers: Sequence[LayerSpec]) -> DecoderConfig:
    """Returns the config of a Llama-style decoder that has these layers."""
    bias = bool(text.get("attention_bias"))
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        intermediate_size=text.get("intermediate_size", 0),  # Experts may be all there is.
        layers=layers,
        max_positions=max_context_length(text),
        eps=text.get("rms_norm_eps", 1e-6),
        activation=activation_named(text.get("hidden_act", "silu")),
        tied_embeddings=bool(text.get("tie_word_embeddings")),
        qkv_bias=bias or style == "qwen2",
        out_bias=bias and style != "qwen2",
        mlp_bias=bool(text.get("mlp_bias")),
        norms=NormNames(query="q_norm", key="k_norm") if style == "qwen3" else NormNames(),
    )


def plain_config(text: Json, style: str, axes: Ints | None = None) -> DecoderConfig:
    """Returns the config of a decoder that differs from the text model `style` only in its axes."""
    return decoder_config(text, style, layer_specs(text, style, axes))


def _paired_order(text: Json) -> Indices:
    """Returns the order in which llama.cpp's converter stores a head's query and key rows."""
    return np.arange(head_size(text, "llama")).reshape(2, -1).T.ravel()


GGUF_ARCHITECTURES = {
    # The converter reorders Llama's query and key rows so that neighbours rotate together.
    "llama": GgufArchitecture(
        "llama", lambda *_: {"rope_interleave": True}, head_order=_paired_order
    ),
    "qwen2": GgufArchitecture("qwen2"),
    "qwen3": GgufArchitecture("qwen3"),
}
FAMILY = Family(
    processor=Processor,
    config=lambda config: plain_config(config, config["model_type"]),
    gguf=GgufSupport(GGUF_ARCHITECTURES),
)
