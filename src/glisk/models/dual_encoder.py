"""The text side of a model that embeds texts and pictures in one space, as CLIP and SigLIP do."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from glisk.backends.ops import Tensor
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.layers.attention import AttentionSpec
from glisk.models.layers.decoder_layer import PlainMlp
from glisk.models.loader import WeightLoader, activation_named
from glisk.models.stack import InputEmbeddings, StackOutput
from glisk.step import Chunk
from glisk.utils.types import Json

TEXT_RENAMES = {
    r"^text_model\.embeddings\.token_embedding\.": "embed_tokens.",
    r"^text_model\.embeddings\.position_embedding\.": "embed_positions.",
    r"^text_model\.final_layer_norm\.": "norm.",
    r"^(text_model\.head|text_projection)\.": "projection.",
    r"^text_model\.encoder\.": "",
    r"^(layers\.\d+)\.layer_norm1\.": r"\1.input_layernorm.",
    r"^(layers\.\d+)\.layer_norm2\.": r"\1.final_layer_norm.",
    r"^(layers\.\d+\.self_attn)\.out_proj\.": r"\1.o_proj.",
    r"^(layers\.\d+)\.mlp\.": r"\1.",
}
UNUSED = ("logit_", "text_model.embeddings.position_ids", "vision_model.embeddings.position_ids")


class DualEncoder(Decoder):
    """Gives a vector for each token, whose mean is the prompt's embedding.

    A text's tokens all get its last token's projected state. A picture is one token, whose vector
    comes finished from the tower and goes through no layer.
    """

    def __init__(self, config: DecoderConfig, load: WeightLoader) -> None:
        load = load.unadapted()
        super().__init__(load, load.under("lm_head"), config)
        size = config.hidden_size
        positions = load.take("embed_positions.weight", config.max_positions, size)
        self._positions = self.ops.tensor(positions.floats())
        self._vector_size = load.shape("projection.weight")[0]
        parts = {"projection": self._vector_size}
        self._projection = load.linear(parts, size, bias=load.has("projection.bias"))

    def forward(self, chunks: Sequence[Chunk]) -> StackOutput:
        ops = self.ops
        texts = [chunk for chunk in chunks if not chunk.embedding_rows]
        of_texts = iter(self._text_vectors(texts) if texts else ())
        out = ops.empty(sum(len(chunk.token_ids) for chunk in chunks), self._vector_size)
        start = 0
        for chunk in chunks:
            rows = out[start : start + len(chunk.token_ids)]
            for span in chunk.embedding_rows:
                ops.assign(rows[span.offset : span.offset + 1], span.embeddings)
            if not chunk.embedding_rows:
                ops.assign(rows, ops.take(next(of_texts), [0] * len(chunk.token_ids)))
            start += len(chunk.token_ids)
        return StackOutput(ops.empty(0, self.config.vocab_size), out)

    def states(self, x: Tensor) -> Tensor:
        return x

    def _text_vectors(self, chunks: Sequence[Chunk]) -> list[Tensor]:
        hidden = super().forward(chunks).hidden
        assert hidden is not None
        last_rows = [end - 1 for end in accumulate(len(chunk.token_ids) for chunk in chunks)]
        last = self.ops.take(hidden, last_rows)
        vectors = self.ops.linear(last, self._projection, norm=self._norm)
        return [vectors[row : row + 1] for row in range(len(chunks))]

    def _embed(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> InputEmbeddings:
        x = self.ops.take(self._positions, np.concatenate([each.positions[0] for each in chunks]))
        self.ops.assign(x, self.ops.lookup(self.table, token_ids, 1), add=True)
        return InputEmbeddings(x)


def text_config(text: Json, spec_type: type[AttentionSpec]) -> DecoderConfig:
    heads = text["num_attention_heads"]
    size = text["hidden_size"] // heads
    return DecoderConfig(
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        intermediate_size=text["intermediate_size"],
        layers=[spec_type(heads, heads, size, size**-0.5, None)] * text["num_hidden_layers"],
        max_positions=text["max_position_embeddings"],
        eps=text["layer_norm_eps"],
        activation=activation_named(text["hidden_act"]),
        tied_embeddings=False,
        qkv_bias=True,
        out_bias=True,
        layer_norm=True,
        generates=False,
        is_encoder_only=True,
        is_dual_encoder=True,
        load_feed_forward=PlainMlp,
    )
