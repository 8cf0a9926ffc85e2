"""The transformer decoder that every family shares."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from glisk.backends.ops import (
    Activation,
    AttentionLayout,
    Handle,
    LinearSource,
    Ops,
    Rotary,
    TableSource,
    Tensor,
    Tolerance,
)
from glisk.models.loader import Loader, Tolerances
from glisk.prompt.prompt import Chunk


@dataclass(frozen=True)
class LayerKind:
    """What a layer keeps and sees. Layers of one kind share a step's attention metadata."""

    rotary: Rotary
    window: int | None = None  # A query sees this many keys, itself included.


@dataclass(frozen=True)
class DecoderConfig:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_size: int
    layers: Sequence[LayerKind]
    max_positions: int
    eps: float
    activation: Activation
    tied: bool
    attention_scale: float
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False  # RMSNorm on each query and key head.
    output_norms: bool = False  # RMSNorm on what attention and the MLP add to the residual.
    norm_offset: float = 0  # Norms scale by weight + offset.
    embedding_scale: float = 1  # For text only.
    tolerances: Tolerances = field(default_factory=Tolerances)

    def block_bytes(self, ops: Ops) -> int:
        return len(self.layers) * ops.kv_block_bytes(self.kv_heads, self.head_size)


class Layer:
    def __init__(self, load: Loader, c: DecoderConfig) -> None:
        def norm(name: str, width: int = c.width) -> Handle:
            return load.norm(name, width, c.eps, centred=False, offset=c.norm_offset)

        self.ops, self.config = load.ops, c
        attention, mlp, bits = load.under("self_attn"), load.under("mlp"), c.tolerances
        queries, keys = c.heads * c.head_size, c.kv_heads * c.head_size
        qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.qkv = attention.linear(qkv, c.width, bias=c.qkv_bias, tolerance=bits.qkv)
        self.out = attention.linear(
            {"o_proj": c.width}, queries, bias=c.out_bias, tolerance=bits.out
        )
        up = {"gate_proj": c.mlp_width, "up_proj": c.mlp_width}
        self.up = mlp.linear(up, c.width, bias=c.mlp_bias, gated=True, tolerance=bits.up)
        self.down = mlp.linear(
            {"down_proj": c.width}, c.mlp_width, bias=c.mlp_bias, tolerance=bits.down
        )
        self.query_norm = norm("self_attn.q_norm", c.head_size) if c.head_norms else None
        self.key_norm = norm("self_attn.k_norm", c.head_size) if c.head_norms else None
        self.qkv_norm = norm("input_layernorm")
        self.out_norm = norm("post_attention_layernorm") if c.output_norms else None
        self.up_norm = norm(
            f"{'pre_feedforward' if c.output_norms else 'post_attention'}_layernorm"
        )
        self.down_norm = norm("post_feedforward_layernorm") if c.output_norms else None
        self.cache: Handle = None

    def remember(self, x: Tensor, plan: Handle, rotation: Handle) -> Tensor:
        """Caches the keys and values of x, and returns its queries for `update`."""
        qkv = self.ops.linear(x, self.qkv, norm=self.qkv_norm)
        self.ops.store_kv(qkv, self.cache, plan, rotation, self.query_norm, self.key_norm)
        return qkv

    def update(self, x: Tensor, qkv: Tensor, plan: Handle) -> None:
        ops, c = self.ops, self.config
        self._add(x, ops.attend(qkv, self.cache, plan, c.attention_scale), self.out, self.out_norm)
        hidden = ops.linear(x, self.up, norm=self.up_norm, activation=c.activation)
        self._add(x, hidden, self.down, self.down_norm)

    def _add(self, x: Tensor, source: Tensor, weights: Handle, norm: Handle | None) -> None:
        if norm is None:
            self.ops.linear(source, weights, add_to=x)
        else:
            self.ops.norm(self.ops.linear(source, weights), norm, add_to=x)


class Decoder:
    """`load` is under the decoder's own prefix, `head` under that of `lm_head`."""

    def __init__(self, load: Loader, head: Loader, config: DecoderConfig) -> None:
        self.ops, self.config = load.ops, config
        shape = config.vocabulary, config.width
        table = load.take("embed_tokens.weight", *shape)
        self._layers = [Layer(load.under(f"layers.{i}"), config) for i in range(len(config.layers))]
        self._norm = load.norm(
            "norm", config.width, config.eps, centred=False, offset=config.norm_offset
        )
        own = head.take("weight", *shape) if head.has("weight") or not config.tied else None
        self._head = self.ops.load_linear(
            LinearSource(
                "head", *shape[::-1], False, (own or table).blocks, None, Tolerance.SENSITIVE
            )
        )
        source = TableSource(*shape, table.blocks, table.take)
        self._table = self.ops.load_table(source, None if own else self._head)
        self._kinds = list(dict.fromkeys(config.layers))
        self._kind_of = [self._kinds.index(kind) for kind in config.layers]

    def allocate(self, blocks: int) -> None:
        for layer in self._layers:
            layer.cache = self.ops.kv_cache(self.config.kv_heads, self.config.head_size, blocks)

    def release(self) -> None:
        for layer in self._layers:
            layer.cache = None

    def forward(self, chunks: Sequence[Chunk]) -> Tensor:
        """Logits for the last token of each chunk that wants them."""
        ops = self.ops
        positions = np.concatenate([chunk.positions for chunk in chunks], axis=1)
        layouts = [_layout(chunks, kind.window) for kind in self._kinds]
        plans = [ops.plan_attention(layout) for layout in layouts]
        rotations = [ops.rotation(kind.rotary, positions) for kind in self._kinds]
        ends = accumulate(len(chunk.token_ids) for chunk in chunks)
        wanted = [end - 1 for end, chunk in zip(ends, chunks, strict=True) if chunk.wants_logits]
        # Nothing reads the last layer's output for the other tokens.
        fewer = len(wanted) < positions.shape[1]
        last_plan = fewer and ops.plan_attention(_only(layouts[self._kind_of[-1]], wanted))
        x, extras = self._embed(chunks)  # After all the plans, so that a GPU gets one copy.
        if not fewer and not extras:
            return ops.repeat(self._every_row, x, *plans, *rotations)
        for index, (layer, kind) in enumerate(zip(self._layers, self._kind_of, strict=True)):
            plan = plans[kind]
            qkv = layer.remember(x, plan, rotations[kind])
            if layer is self._layers[-1] and fewer:
                x, qkv, extras = ops.take(x, wanted), ops.take(qkv, wanted), []
                plan = last_plan
            layer.update(x, qkv, plan)
            for rows, features in extras[index] if index < len(extras) else ():
                ops.assign(rows, features, add=True)
        return ops.linear(x, self._head, norm=self._norm)

    def _every_row(self, x: Tensor, *by_kind: Handle) -> Tensor:
        """The usual step of generation. `by_kind` is each kind's plan, then each one's rotation."""
        for layer, kind in zip(self._layers, self._kind_of, strict=True):
            plan, rotation = by_kind[kind :: len(self._kinds)]
            layer.update(x, layer.remember(x, plan, rotation), plan)
        return self.ops.linear(x, self._head, norm=self._norm)

    def _embed(self, chunks: Sequence[Chunk]) -> tuple[Tensor, list[list[tuple[Tensor, Tensor]]]]:
        """Embeddings wider than the decoder carry features to add after its first layers
        (deepstack). For each such layer, this also returns rows of x and what to add to them.
        """
        ops, width = self.ops, self.config.width
        ids = [token for chunk in chunks for token in chunk.token_ids]
        x = ops.lookup(self._table, ids, self.config.embedding_scale)
        extras: dict[int, list[tuple[Tensor, Tensor]]] = {}
        first = 0
        for chunk in chunks:
            for fill in chunk.fills:
                source = ops.take(fill.embeddings, fill.rows)
                rows = x[first + fill.offset : first + fill.offset + len(fill.rows)]
                ops.assign(rows, source[:, :width])
                for column in range(width, source.shape[1], width):
                    extras.setdefault(column, []).append((rows, source[:, column : column + width]))
            first += len(chunk.token_ids)
        return x, list(extras.values())


def _layout(chunks: Sequence[Chunk], window: int | None) -> AttentionLayout:
    """A key is visible if it is causal and inside the window, or in the query's two-way range.
    The range holds the query, so the union is always one interval.
    """
    sequences: list[int] = []
    places: list[int] = []
    begins: list[int] = []
    ends: list[int] = []
    for number, chunk in enumerate(chunks):
        first, own = len(places), range(chunk.start, chunk.start + len(chunk.token_ids))
        sequences += [number] * len(own)
        places += own
        begins += [max(0, place + 1 - window) for place in own] if window else [0] * len(own)
        ends += range(own.start + 1, own.stop + 1)
        for fill in chunk.fills:
            if fill.two_way:
                start, count = chunk.start + fill.offset, len(fill.rows)
                rows = slice(first + fill.offset, first + fill.offset + count)
                begins[rows] = [min(begin, start) for begin in begins[rows]]
                ends[rows] = [start + count] * count
    return AttentionLayout([chunk.blocks for chunk in chunks], sequences, places, begins, ends)


def _only(layout: AttentionLayout, rows: Sequence[int]) -> AttentionLayout:
    columns = layout.sequences, layout.places, layout.begins, layout.ends
    return AttentionLayout(layout.tables, *([column[row] for row in rows] for column in columns))
