"""The transformer decoder that every family shares."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from glisk.backends.ops import ActivationBits, Cache, ReplayInput, TableSource, Tensor
from glisk.models import precision
from glisk.models.config import DecoderConfig, LayerPlan
from glisk.models.layers import Layer
from glisk.models.loader import Loader
from glisk.step import CacheKind, Chunk


class Deepstack(NamedTuple):
    """Features from a tower that are added to some rows of the residual after an early layer."""

    rows: Tensor
    features: Tensor


class Decoder:
    """`load` is under the decoder's own prefix, and `head` under that of `lm_head`."""

    def __init__(self, load: Loader, head: Loader, config: DecoderConfig) -> None:
        bits = precision.activation_bits(load.peek("norm.weight", config.hidden_size).floats())
        config = replace(config, activation_bits=bits)
        load = replace(load, decoding=True)
        self.ops = load.ops
        self.config = config
        shape = (config.vocab_size, config.hidden_size)
        table = load.take("embed_tokens.weight", *shape)
        self._layers = [
            Layer(load.under(f"layers.{index}"), config, index)
            for index in range(len(config.layers))
        ]
        self._norm = config.load_norm(load, "norm")
        tied = config.tied_embeddings and not head.has("weight")
        head_weight = table if tied else head.take("weight", *shape)
        self._head = load.layer("head", [head_weight], activation_bits=ActivationBits.MODERATE)
        source = TableSource(*shape, table.blocks, table.take, table.file.require_unchanged)
        self._table = self.ops.load_table(source, self._head if tied else None)
        self._specs = list(dict.fromkeys(config.layers))
        self._spec_numbers = [self._specs.index(spec) for spec in config.layers]

    def allocate(self, sizes: Mapping[CacheKind, int]) -> None:
        """Makes each layer's cache, with the number of blocks that is given for its kind."""
        for layer in self._layers:
            layer.mixer.allocate(sizes[layer.spec.cache])

    def free_caches(self) -> None:
        for layer in self._layers:
            layer.mixer.free()

    def caches(self, kind: CacheKind) -> list[Cache]:
        return [layer.mixer.cache for layer in self._layers if layer.spec.cache is kind]

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Returns the logits of the rows that the chunks' readouts ask for, in order."""
        ops = self.ops
        token_ids: list[int] = []
        wanted: list[int] = []
        for chunk in chunks:
            token_ids += chunk.token_ids
            wanted += range(len(token_ids) - chunk.readout.rows, len(token_ids))
        plans = [spec.plan(ops, chunks) for spec in self._specs]
        # Nothing reads the last layer's output for the other tokens.
        last_plan = None
        if len(wanted) < len(token_ids):
            last_plan = self._layers[-1].spec.plan_rows(ops, chunks, wanted)
        # This comes after all the plans, so that a GPU gets them in one copy.
        x, deepstack = self._embed(chunks, token_ids)
        one_token_each = len(chunks) == len(token_ids) == len(wanted)
        # The experts that run differ from step to step.
        if one_token_each and not deepstack and not self.config.load_moe:
            return ops.run_replayable(self._decode, x, *chain.from_iterable(plans))
        for index, layer in enumerate(self._layers):
            plan = plans[self._spec_numbers[index]]
            projected = layer.mixer.project_and_cache(x, plan)
            if last_plan and layer is self._layers[-1]:
                x = ops.take(x, wanted)
                wanted_ids = [token_ids[row] for row in wanted]
                layer.attend_and_add(x, ops.take(projected, wanted), last_plan, wanted_ids)
                break
            layer.attend_and_add(x, projected, plan, token_ids)
            for rows, features in deepstack.get(index, ()):
                ops.assign(rows, features, add=True)
        return ops.linear(x, self._head, norm=self._norm)

    def _decode(self, x: Tensor, *inputs: ReplayInput) -> Tensor:
        """Runs the usual step of generation. `inputs` are the fields of each spec's plan."""
        size = len(LayerPlan._fields)
        plans: list[LayerPlan[Any]] = [
            LayerPlan._make(inputs[at : at + size]) for at in range(0, len(inputs), size)
        ]
        for layer, number in zip(self._layers, self._spec_numbers, strict=True):
            projected = layer.mixer.project_and_cache(x, plans[number])
            layer.attend_and_add(x, projected, plans[number], ())
        return self.ops.linear(x, self._head, norm=self._norm)

    def _embed(
        self, chunks: Sequence[Chunk], token_ids: Sequence[int]
    ) -> tuple[Tensor, Mapping[int, list[Deepstack]]]:
        """Returns the first layer's input, and what to add after each layer, by its index.

        A piece's embeddings that are wider than the decoder carry one such feature for each further
        `hidden_size` columns.
        """
        ops = self.ops
        size = self.config.hidden_size
        x = ops.lookup(self._table, token_ids, self.config.embedding_scale)
        deepstack: dict[int, list[Deepstack]] = defaultdict(list)
        first_row = 0
        for chunk in chunks:
            for span in chunk.embedding_rows:
                source = ops.take(span.embeddings, span.rows)
                start = first_row + span.offset
                rows = x[start : start + len(span.rows)]
                ops.assign(rows, source[:, :size])
                for layer, column in enumerate(range(size, source.shape[1], size)):
                    deepstack[layer].append(Deepstack(rows, source[:, column : column + size]))
            first_row += len(chunk.token_ids)
        return x, deepstack
