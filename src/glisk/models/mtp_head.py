"""A multi-token prediction (MTP) head: one more layer, which predicts the token after the next."""

from collections.abc import Sequence
from dataclasses import replace

from glisk.backends.ops import Tensor
from glisk.backends.sources import WeightSensitivity
from glisk.errors import ModelError
from glisk.models.config import DecoderConfig, LayerSpec
from glisk.models.decoder import Decoder
from glisk.models.loader import WeightLoader
from glisk.models.stack import InputEmbeddings, LayerStack
from glisk.step import CacheKind, Chunk

PREFIX = "mtp"  # Of its tensors in Qwen. Other families rename theirs to this.


def head_spec(config: DecoderConfig) -> LayerSpec:
    """Returns the spec of the head's layer, which is that of the last full-attention layer."""
    for spec in reversed(config.layers):
        if spec.cache is CacheKind.FULL:
            return spec
    raise ModelError("this model has no head for multi-token prediction")


class MtpHead(LayerStack):
    """An MTP head, which shares the decoder's embeddings and LM head. A chunk's `embedding_rows`
    hold, for each of its tokens, the hidden state of the token before.
    """

    def __init__(self, load: WeightLoader, decoder: Decoder) -> None:
        load = replace(load.under(PREFIX).unadapted(), sensitivity=WeightSensitivity.LOW)
        config = replace(decoder.config, layers=[head_spec(decoder.config)])
        super().__init__(load, config)
        size = config.hidden_size
        self._decoder = decoder
        self._token_norm = config.load_norm(load, "pre_fc_norm_embedding")
        self._state_norm = config.load_norm(load, "pre_fc_norm_hidden")
        self._join = load.linear({"fc": size}, 2 * size, bias=False)

    def logits(self, x: Tensor) -> Tensor:
        return self.ops.linear(x, self._decoder.head, norm=self._norm)

    def _embed(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> InputEmbeddings:
        ops = self.ops
        size = self.config.hidden_size
        both = ops.empty(len(token_ids), 2 * size)
        tokens = ops.lookup(self._decoder.table, token_ids, self.config.embedding_scale)
        ops.assign(both[:, :size], ops.norm(tokens, self._token_norm))
        start = 0
        for chunk in chunks:
            (span,) = chunk.embedding_rows
            states = ops.norm(ops.take(span.embeddings, span.rows), self._state_norm)
            ops.assign(both[start : start + len(span.rows), size:], states)
            start += len(span.rows)
        return InputEmbeddings(ops.linear(both, self._join))
