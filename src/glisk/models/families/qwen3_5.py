"""Qwen3.5: Qwen3-VL's tower, and a decoder in which three layers of four are gated DeltaNet."""

from dataclasses import replace

from glisk.backends.ops import DeltaShape
from glisk.checkpoint.folder import Checkpoint, Json
from glisk.models.config import DecoderConfig, LayerKind
from glisk.models.families import llama, qwen_vl
from glisk.models.families.qwen_media import QwenProcessor
from glisk.models.family import Family, Network
from glisk.models.loader import Loader
from glisk.models.rotary import interleaved, rope_settings

DEFAULTS: Json = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "max_position_embeddings": 32_768,
    "full_attention_interval": 4,
}


def _decoder(config: Json) -> DecoderConfig:
    text = DEFAULTS | llama.text_section(config)
    sections = rope_settings(text, 0).get("mrope_section") or [11, 11, 10]
    plain = llama.decoder_config(text, "qwen3", interleaved(sections))
    attends = [(i + 1) % text["full_attention_interval"] == 0 for i in range(len(plain.layers))]
    if text.get("layer_types"):
        attends = [kind == "full_attention" for kind in text["layer_types"]]
    names = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim"
    return replace(
        plain,
        layers=[plain.layers[0] if full else LayerKind(None) for full in attends],
        delta=DeltaShape(*(text[f"linear_{name}"] for name in names)),
        attention_gate=True,
        norm_offset=1,
    )


def _network(checkpoint: Checkpoint, config: DecoderConfig, load: Loader) -> Network:
    load.tensors.skip("mtp.")  # A head for speculative decoding.
    return qwen_vl.network(checkpoint, config, load)


FAMILY = Family(QwenProcessor, _decoder, _network)
