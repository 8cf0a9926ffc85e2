"""The transformer decoder that every family shares."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from glisk.backends.ops import Tensor
from glisk.backends.sources import Activation, WeightSensitivity
from glisk.checkpoint.stored import StoredTensor
from glisk.models.config import DecoderConfig
from glisk.models.loader import WeightLoader, table_source
from glisk.models.stack import Deepstack, InputEmbeddings, LayerStack
from glisk.step import Chunk


def _as_head(table: StoredTensor) -> StoredTensor:
    """Renames tied embeddings to `lm_head`, which is what adapters call them."""
    return replace(table, origin=table.origin and replace(table.origin, name="lm_head.weight"))


class Decoder(LayerStack):
    """The token embeddings, the layers and the LM head. `load` is under the decoder's own prefix,
    and `head` under that of `lm_head`.
    """

    def __init__(self, load: WeightLoader, head: WeightLoader, config: DecoderConfig) -> None:
        load = replace(load, sensitivity=WeightSensitivity.LOW)
        normed = config.after_norm(load, "norm")
        super().__init__(load, config)
        shape = (config.vocab_size, config.hidden_size)
        held = config.shard.partition(config.vocab_size)
        table = load.take("embed_tokens.weight", *shape).row_range(held.start, held.stop)
        tied = config.tied_embeddings and not head.has("weight")
        shared = None
        if config.generates and config.shard.has_vocabulary:
            rows = _as_head(table)
            if not tied:
                rows = head.take("weight", *shape).row_range(held.start, held.stop)
            self.head = normed.layer("head", [rows], activation_bits=config.head_bits)
            shared = self.head if tied else None
        else:
            head.skip("")
        if config.shard.has_vocabulary:
            self.table = self.ops.load_table(table_source(table), shared)

    def logits(self, x: Tensor) -> Tensor:
        shard = self.config.shard
        if not shard.has_vocabulary:  # Only the first stage's result is read.
            return x
        logits = self.ops.linear(x, self.head, norm=self._norm)
        logits = shard.all_gather(logits, self.config.vocab_size)
        if self.config.logit_scale != 1:
            self.ops.scale(logits, self.config.logit_scale)
        if cap := self.config.logit_cap:
            self.ops.scale(logits, 1 / cap)
            logits = self.ops.activate(logits, Activation.TANH)
            self.ops.scale(logits, cap)
        return logits

    def _lookup(self, token_ids: Sequence[int]) -> Tensor:
        config = self.config
        if not config.shard.has_vocabulary:  # The previous stage will fill it.
            return self.ops.empty(len(token_ids), config.hidden_size)
        scale = config.embedding_scale
        return config.shard.lookup(self.ops, self.table, config.vocab_size, token_ids, scale)

    def _embed(self, chunks: Sequence[Chunk], token_ids: Sequence[int]) -> InputEmbeddings:
        """Looks the tokens up, and overwrites the rows of media with their embeddings. Embeddings
        that are wider than the decoder carry a deepstack feature in each further `hidden_size`
        columns.
        """
        ops = self.ops
        size = self.config.hidden_size
        x = self._lookup(token_ids)
        deepstack: dict[int, list[Deepstack]] = defaultdict(list)
        media_rows = []
        first_row = 0
        for chunk in chunks:
            for span in chunk.embedding_rows:
                source = ops.take(span.embeddings, span.rows)
                start = first_row + span.offset
                media_rows.append(slice(start, start + len(span.rows)))
                rows = x[media_rows[-1]]
                ops.assign(rows, source[:, :size])
                for layer, column in enumerate(range(size, source.shape[1], size)):
                    deepstack[layer].append(Deepstack(rows, source[:, column : column + size]))
            first_row += len(chunk.token_ids)
        inputs = self._layer_inputs.lookup(token_ids, media_rows) if self._layer_inputs else None
        return InputEmbeddings(x, deepstack, inputs)
