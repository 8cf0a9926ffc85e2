"""The transformer decoder that every family shares."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from glisk.backends.ops import AttentionLayout, Handle, StateRun, TableSource, Tensor
from glisk.models.config import DecoderConfig
from glisk.models.layers import Layer, rms_norm
from glisk.models.loader import Loader
from glisk.step import Chunk


class Decoder:
    """`load` is under the decoder's own prefix, `head` under that of `lm_head`."""

    def __init__(self, load: Loader, head: Loader, config: DecoderConfig) -> None:
        self.ops, self.config, load = load.ops, config, replace(load, decoding=True)
        if load.tower_only:
            return
        shape, depth = (config.vocabulary, config.width), len(config.layers)
        table = load.take("embed_tokens.weight", *shape)
        self._layers = [Layer(load.under(f"layers.{i}"), config, i) for i in range(depth)]
        self._norm = rms_norm(load, config, "norm")
        own = head.take("weight", *shape) if head.has("weight") or not config.tied else None
        self._head = load.layer("head", [own or table])
        source = TableSource(*shape, table.blocks, table.take)
        self._table = self.ops.load_table(source, None if own else self._head)
        self._kinds = list(dict.fromkeys(config.layers))
        self._kind_of = [self._kinds.index(kind) for kind in config.layers]

    def allocate(self, blocks: int, states: int) -> None:
        for layer in self._layers:
            layer.mixer.allocate(blocks, states)

    def release(self) -> None:
        for layer in self._layers:
            layer.mixer.cache = None

    def caches(self, *, recurrent: bool) -> list[Handle]:
        pairs = zip(self._layers, self.config.layers, strict=True)
        return [layer.mixer.cache for layer, kind in pairs if (kind.rotary is None) == recurrent]

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Logits for the last token of each chunk that wants them."""
        ops, ids = self.ops, [token for chunk in chunks for token in chunk.token_ids]
        positions = np.concatenate([chunk.positions for chunk in chunks], axis=1)
        layouts = [kind.rotary and _layout(chunks, kind.window) for kind in self._kinds]
        plans = [ops.plan_attention(at) if at else ops.plan_states(_runs(chunks)) for at in layouts]
        rotations = [kind.rotary and ops.rotation(kind.rotary, positions) for kind in self._kinds]
        ends = accumulate(len(chunk.token_ids) for chunk in chunks)
        wanted = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.wants_logits]
        # Nothing reads the last layer's output for the other tokens.
        fewer, last = len(wanted) < len(ids), layouts[self._kind_of[-1]]
        last_plan = fewer and last and ops.plan_attention(_only(last, wanted))
        x, extras = self._embed(chunks, ids)  # After all the plans, so that a GPU gets one copy.
        if not (fewer or extras or self.config.mixture):  # Experts differ from step to step.
            return ops.run_replayable(self._every_row, x, *plans, *rotations)
        for index, (layer, kind) in enumerate(zip(self._layers, self._kind_of, strict=True)):
            plan = plans[kind]
            remembered = layer.mixer.project_and_cache(x, plan, rotations[kind])
            if layer is self._layers[-1] and fewer:
                x, remembered = ops.take(x, wanted), ops.take(remembered, wanted)
                plan, ids, extras = last_plan, [ids[row] for row in wanted], []
            layer.attend_and_add(x, remembered, plan, ids)
            for rows, features in extras[index] if index < len(extras) else ():
                ops.assign(rows, features, add=True)
        return ops.linear(x, self._head, norm=self._norm)

    def _every_row(self, x: Tensor, *by_kind: Handle) -> Tensor:
        """The usual step of generation. `by_kind` is each kind's plan, then each one's rotation."""
        for layer, kind in zip(self._layers, self._kind_of, strict=True):
            plan, rotation = by_kind[kind :: len(self._kinds)]
            layer.attend_and_add(x, layer.mixer.project_and_cache(x, plan, rotation), plan, ())
        return self.ops.linear(x, self._head, norm=self._norm)

    def _embed(
        self, chunks: Sequence[Chunk], ids: Sequence[int]
    ) -> tuple[Tensor, list[list[tuple[Tensor, Tensor]]]]:
        """Embeddings wider than the decoder carry features to add after its first layers
        (deepstack). For each such layer, this also returns rows of x and what to add to them.
        """
        ops, width = self.ops, self.config.width
        x = ops.lookup(self._table, ids, self.config.embedding_scale)
        extras: dict[int, list[tuple[Tensor, Tensor]]] = {}
        first = 0
        for chunk in chunks:
            for fill in chunk.embedding_rows:
                source = ops.take(fill.embeddings, fill.rows)
                rows = x[first + fill.offset : first + fill.offset + len(fill.rows)]
                ops.assign(rows, source[:, :width])
                for column in range(width, source.shape[1], width):
                    extras.setdefault(column, []).append((rows, source[:, column : column + width]))
            first += len(chunk.token_ids)
        return x, list(extras.values())


def _runs(chunks: Sequence[Chunk]) -> list[StateRun]:
    return [StateRun(len(chunk.token_ids), *chunk.states) for chunk in chunks]


def _layout(chunks: Sequence[Chunk], window: int | None) -> AttentionLayout:
    """A key is visible if it is causal and inside the window, or in the query's two-way range.
    The range holds the query, so the union is always one interval.
    """
    sequences: list[int] = []
    token_indices: list[int] = []
    begins: list[int] = []
    ends: list[int] = []
    for number, chunk in enumerate(chunks):
        first, own = len(token_indices), range(chunk.start, chunk.start + len(chunk.token_ids))
        sequences += [number] * len(own)
        token_indices += own
        begins += [max(0, place + 1 - window) for place in own] if window else [0] * len(own)
        ends += range(own.start + 1, own.stop + 1)
        for fill in chunk.embedding_rows:
            if fill.bidirectional:
                start, count = chunk.start + fill.offset, len(fill.rows)
                rows = slice(first + fill.offset, first + fill.offset + count)
                begins[rows] = [min(begin, start) for begin in begins[rows]]
                ends[rows] = [start + count] * count
    return AttentionLayout(
        [chunk.blocks for chunk in chunks], sequences, token_indices, begins, ends
    )


def _only(layout: AttentionLayout, rows: Sequence[int]) -> AttentionLayout:
    columns = layout.sequences, layout.token_indices, layout.begins, layout.ends
    return AttentionLayout(layout.tables, *([column[row] for row in rows] for column in columns))
