"""BERT and RoBERTa, the encoder-only models that embed and rerank text.

Their norms follow each branch and act on the residual itself. So under the decoder's names, each
norm here is the first step of the next branch, and the last one is the final norm.
"""

from collections.abc import Sequence

import numpy as np

from glisk.backends.ops import Tensor
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig, RowInputs
from glisk.models.decoder import Decoder
from glisk.models.family import Family
from glisk.models.layers.attention import Attention, BidirectionalSpec
from glisk.models.layers.decoder_layer import PlainMlp
from glisk.models.loader import WeightLoader, activation_named
from glisk.models.processor import Processor
from glisk.models.stack import InputEmbeddings
from glisk.step import Chunk
from glisk.utils.types import Ints, Json

RENAMES = {
    r"^(bert|roberta)\.": "",
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"^embeddings\.word_embeddings\.": "embed_tokens.",
    r"^embeddings\.LayerNorm\.": "layers.0.input_layernorm.",
    r"^encoder\.layer\.": "layers.",
    r"\.attention\.self\.([qkv])\w+\.": r".self_attn.\1_proj.",
    r"\.attention\.output\.dense\.": ".self_attn.o_proj.",
    r"\.attention\.output\.LayerNorm\.": ".final_layer_norm.",
    r"\.intermediate\.dense\.": ".fc1.",
    r"\.output\.dense\.": ".fc2.",
    r"^classifier\.dense\.": "pooler.dense.",
    r"^classifier\.(out_proj\.)?": "score.",
}


class PostNormAttention(Attention):
    """Attention whose input norm also replaces the residual."""

    def _project(self, x: Tensor) -> Tensor:
        self._ops.norm_in_place(x, self._input_norm)
        return self._ops.linear(x, self._qkv)


class PostNormMlp(PlainMlp):
    """An MLP whose input norm also replaces the residual."""

    def add(self, x: Tensor, rows: RowInputs) -> None:
        ops = self._ops
        ops.norm_in_place(x, self._norm)
        ops.linear(ops.linear(x, self._up, activation=self._activation), self._down, add_to=x)


class BertProcessor(Processor):
    """Gives each token two positions: its index, and its token type, which is 0 by default."""

    @staticmethod
    def position_rule(length: int, _: object) -> tuple[Ints, int]:
        return np.array([range(length), [0] * length], np.int32), length


class Bert(Decoder):
    """The shared decoder, with learned embeddings for positions and token types."""

    def __init__(self, config: DecoderConfig, load: WeightLoader) -> None:
        super().__init__(load, load.under("lm_head"), config)
        size = config.hidden_size
        names = "embeddings.position_embeddings.weight", "embeddings.token_type_embeddings.weight"
        positions, types = (load.take(name, load.shape(name)[0], size).floats() for name in names)
        sums = types[:, None] + positions[-config.max_positions :]
        self._position_and_type = self.ops.tensor(sums.reshape(-1, size))

    def _embed(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> InputEmbeddings:
        indices, types = np.concatenate([chunk.positions for chunk in chunks], axis=1)
        rows = types * self.config.max_positions + indices
        rows %= self._position_and_type.shape[0]  # RoBERTa has one type for both texts.
        x = self.ops.take(self._position_and_type, rows)
        self.ops.assign(x, self.ops.lookup(self.table, token_ids, 1), add=True)
        return InputEmbeddings(x)


def decoder_config(config: Json) -> DecoderConfig:
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("auto_map"):
        raise ModelError("only the plain BERT and RoBERTa are supported, with absolute positions")
    heads = config["num_attention_heads"]
    size = config["hidden_size"] // heads
    spec = BidirectionalSpec(heads, heads, size, size**-0.5, None, subclass=PostNormAttention)
    first_position = 0 if config["model_type"] == "bert" else config.get("pad_token_id", 1) + 1
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        layers=[spec] * config["num_hidden_layers"],
        max_positions=config["max_position_embeddings"] - first_position,
        eps=config.get("layer_norm_eps", 1e-12),
        activation=activation_named(config.get("hidden_act", "gelu")),
        tied_embeddings=False,
        qkv_bias=True,
        out_bias=True,
        layer_norm=True,
        generates=False,
        is_encoder_only=True,
        load_feed_forward=PostNormMlp,
    )


def renames(config: Json) -> dict[str, str]:
    count = config["num_hidden_layers"]
    following = [*(f"layers.{index}.input_layernorm." for index in range(1, count)), "norm."]
    return RENAMES | {
        rf"^layers\.{index}\.output\.LayerNorm\.": name for index, name in enumerate(following)
    }


UNUSED = ("pooler.", "cls.", "embeddings.token_type_ids")
FAMILY = Family(BertProcessor, decoder_config, Bert, renames=renames, unused_prefixes=UNUSED)
