"""Whisper: an encoder of 30 s of audio, and a decoder that attends to it."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from typing import cast

import numpy as np

from glisk.backends.ops import Tensor
from glisk.backends.sources import ActivationBits
from glisk.checkpoint.folder import Checkpoint
from glisk.models.audio.whisper import EPS, WhisperTower
from glisk.models.config import DecoderConfig
from glisk.models.decoder import Decoder
from glisk.models.encoder import SerialEncoder
from glisk.models.family import Family
from glisk.models.layers.attention import attention_layout
from glisk.models.layers.cross_attention import CrossAttention, CrossAttentionSpec
from glisk.models.layers.decoder_layer import PlainMlp
from glisk.models.loader import WeightLoader, activation_named, table_source
from glisk.models.processor import Processor
from glisk.models.stack import InputEmbeddings, StackOutput, all_rows
from glisk.prompt.prompt import AUDIO
from glisk.step import CacheKind, Chunk
from glisk.utils.types import Floats, Json

BLOCK_TOKENS = 16


class WhisperEncoder(SerialEncoder):
    """The `Encoder` of a window's features. Zeros pad its result to the decoder's source tokens.

    The rows of a shorter excerpt are repeated, which leaves attention to them as it is.
    """

    def __init__(self, checkpoint: Checkpoint, config: DecoderConfig, load: WeightLoader) -> None:
        self._ops = load.ops
        self._tower = WhisperTower(load.under("model.encoder"), checkpoint.config)
        self._rows = checkpoint.config["max_source_positions"]
        self._shape = (config.source_tokens, config.hidden_size)

    def encode_piece(self, features: Floats) -> Generator[None, None, Tensor]:
        x = yield from self._tower.run(features)
        if x.shape[0] < self._rows:
            x = self._ops.take(x, np.arange(self._rows, dtype=np.int32) % x.shape[0])
        padded = self._ops.zeros(*self._shape)
        self._ops.norm(x, self._tower.final_norm, add_to=padded[: x.shape[0]])
        return padded


class WhisperDecoder(Decoder):
    """Whisper's decoder. A chunk may have source tokens, text, or both."""

    def __init__(self, config: DecoderConfig, load: WeightLoader) -> None:
        own = load.under("model.decoder")
        super().__init__(own, load.under("proj_out"), config)
        positions = own.take("embed_positions.weight", config.max_positions, config.hidden_size)
        self._positions = self.ops.load_table(table_source(positions), None)
        self._mixers = [cast(CrossAttention, layer.mixer) for layer in self._layers]

    def forward(self, chunks: Sequence[Chunk]) -> StackOutput:
        source_tokens = self.config.source_tokens
        for chunk in chunks:
            if chunk.start < source_tokens:
                self._cache_source(chunk)
        texts = {
            number: _text_of(chunk, source_tokens)
            for number, chunk in enumerate(chunks)
            if chunk.start + len(chunk.token_ids) > source_tokens
        }
        if not texts:
            return StackOutput(self.ops.empty(0, self.config.vocab_size))
        logits = super().forward(list(texts.values())).logits
        attention = {}
        first_row = 0
        for number, text in texts.items():
            rows = slice(first_row, first_row + len(text.token_ids))
            first_row = rows.stop
            if text.readout.heads:
                attention[number] = self._source_weights(text, rows)
        return StackOutput(logits, attention=attention)

    def _cache_source(self, chunk: Chunk) -> None:
        (span,) = chunk.embedding_rows
        source = replace(chunk, token_ids=chunk.token_ids[: len(span.rows)])
        plan = self.ops.plan_attention(attention_layout([source], None, bidirectional=False))
        rows = self.ops.take(span.embeddings, span.rows)
        self.ops.use_adapters(all_rows(chunk.adapter))
        for mixer in self._mixers:
            mixer.cache_source(rows, plan)

    def _embed(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> InputEmbeddings:
        positions = [position for chunk in chunks for position in chunk.positions[0].tolist()]
        x = self.ops.lookup(self.table, token_ids, self.config.embedding_scale)
        self.ops.assign(x, self.ops.lookup(self._positions, positions, 1), add=True)
        return InputEmbeddings(x)

    def _source_weights(self, text: Chunk, rows: slice) -> Floats:
        table = text.tables[CacheKind.FULL]
        heads = text.readout.heads
        return np.stack([self._mixers[layer].source_weights(rows, table, h) for layer, h in heads])


def _text_of(chunk: Chunk, source_tokens: int) -> Chunk:
    """Returns the part of a chunk that follows the source tokens."""
    skipped = max(0, source_tokens - chunk.start)
    if not skipped:
        return chunk
    ids, positions = chunk.token_ids[skipped:], chunk.positions[:, skipped:]
    return replace(
        chunk, start=source_tokens, token_ids=ids, positions=positions, embedding_rows=()
    )


def decoder_config(config: Json) -> DecoderConfig:
    size = config["d_model"]
    heads = config["decoder_attention_heads"]
    rows = config["max_source_positions"]
    padded_rows = math.ceil(rows / BLOCK_TOKENS) * BLOCK_TOKENS
    spec = CrossAttentionSpec(heads, size // heads, rows, padded_rows)
    return DecoderConfig(
        vocab_size=config["vocab_size"],
        hidden_size=size,
        intermediate_size=config["decoder_ffn_dim"],
        layers=[spec] * config["decoder_layers"],
        max_positions=config["max_target_positions"],
        eps=EPS,
        activation=activation_named(config.get("activation_function", "gelu")),
        tied_embeddings=True,
        layer_norm=True,
        head_bits=ActivationBits.SENSITIVE,  # The head makes half of the logits' error.
        source_tokens=spec.source_tokens,
        load_feed_forward=PlainMlp,
    )


FAMILY = Family(
    processor=Processor,
    config=decoder_config,
    decoder=WhisperDecoder,
    encoders={AUDIO: WhisperEncoder},
    renames=lambda _: {r"^model\.decoder\.layer_norm\.": "model.decoder.norm."},
)
