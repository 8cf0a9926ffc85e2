"""BLOOM: LayerNorm, an MLP without a gate, and ALiBi in place of positions."""

from collections.abc import Sequence

import numpy as np

from glisk.backends.sources import Activation
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.family import Family
from glisk.models.layers.attention import Attention, AttentionSpec
from glisk.models.layers.decoder_layer import PlainMlp
from glisk.models.loader import WeightLoader, WeightsAndBiases
from glisk.models.processor import Processor
from glisk.models.stack import InputEmbeddings
from glisk.step import Chunk
from glisk.utils.types import Json

RENAMES = {
    r"^transformer\.": "",
    r"^word_embeddings\.": "embed_tokens.",
    r"^ln_f\.": "norm.",
    r"^h\.": "layers.",
    r"\.self_attention\.dense\.": ".self_attn.o_proj.",
    r"\.self_attention\.": ".self_attn.",
    r"\.post_attention_layernorm\.": ".final_layer_norm.",
    r"\.mlp\.dense_h_to_4h\.": ".fc1.",
    r"\.mlp\.dense_4h_to_h\.": ".fc2.",
}


class BloomAttention(Attention):
    def _projections(self, load: WeightLoader, config: DecoderConfig) -> WeightsAndBiases:
        """Sorts the fused projection's rows, which are stored head by head, into q, k and v."""
        count = 3 * config.hidden_size
        (weight,), (bias,) = load.parts({"query_key_value": count}, config.hidden_size, bias=True)
        rows = np.arange(count).reshape(self._spec.heads, 3, -1).swapaxes(0, 1).ravel()
        return [weight.select(rows)], [bias.select(rows)]


class Bloom(Decoder):
    """The shared decoder, with a norm after the embeddings."""

    def __init__(self, config: DecoderConfig, load: WeightLoader) -> None:
        super().__init__(load, load.under("lm_head"), config)
        self._first_norm = config.load_norm(load, "word_embeddings_layernorm")

    def _embed(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> InputEmbeddings:
        return InputEmbeddings(self.ops.norm(super()._embed(chunks, token_ids).x, self._first_norm))


def _config(config: Json) -> DecoderConfig:
    if config.get("apply_residual_connection_post_layernorm"):
        raise ModelError("BLOOM with apply_residual_connection_post_layernorm is not supported")
    size = config.get("n_embed") or config["hidden_size"]
    heads = config.get("num_attention_heads") or config["n_head"]
    head_size = size // heads
    spec = AttentionSpec(
        heads, heads, head_size, head_size**-0.5, None, has_alibi=True, subclass=BloomAttention
    )
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=size,
        intermediate_size=4 * size,
        layers=[spec] * (config.get("num_hidden_layers") or config["n_layer"]),
        max_positions=config.get("max_position_embeddings") or config.get("seq_length", 2048),
        eps=config.get("layer_norm_epsilon", 1e-5),
        activation=Activation.GELU_TANH,
        tied_embeddings=True,
        out_bias=True,
        layer_norm=True,
        load_feed_forward=PlainMlp,
    )


FAMILY = Family(Processor, _config, Bloom, renames=lambda _: RENAMES)
