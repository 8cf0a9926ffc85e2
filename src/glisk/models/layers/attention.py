"""A decoder's attention layers, over the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import TypeAlias, cast

import numpy as np

from glisk.backends.ops import (
    AttentionLayout,
    AttentionPlan,
    CacheOps,
    KvCache,
    Ops,
    Rotary,
    Tensor,
)
from glisk.backends.sources import ActivationBits, WeightSensitivity
from glisk.checkpoint.stored import StoredTensor
from glisk.models.config import DecoderConfig, EarlierMixers, LayerPlan, Mixer
from glisk.models.layers.decoder_layer import add_projection
from glisk.models.loader import WeightLoader, WeightsAndBiases
from glisk.models.shard import Shard, unit_rows
from glisk.step import CacheKind, Chunk
from glisk.utils.types import Floats, Ints

PagedPlan: TypeAlias = LayerPlan[AttentionPlan]


@dataclass(frozen=True)
class AttentionSpec:
    """The `LayerSpec` of an attention layer."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None
    window: int | None = None  # A query sees this many keys, its own included.
    chunked: bool = False  # It sees the keys since the last multiple of `window` instead.
    has_sinks: bool = False
    has_alibi: bool = False
    output_gate: bool = False  # Each head of `q_proj` is followed by a gate on that head's output.
    bidirectional: bool = True  # The tokens of a bidirectional span see its later ones.
    norms_values: bool = False  # Values go through an RMSNorm without weights.
    bare_qk_norm: bool = False  # So do queries and keys. That commutes with the rotary.
    keys_are_values: bool = False  # `k_proj` gives both.
    owns_cache: bool = True  # If not, it reads that of the last layer that is otherwise alike.
    subclass: "type[Attention] | None" = None  # A family's own, to load in place of `Attention`.

    @property
    def cache(self) -> CacheKind:
        return CacheKind.SLIDING if self.window else CacheKind.FULL

    def held_heads(self, shard: Shard) -> tuple[range, range]:
        """Returns a rank's query heads, and the KV heads that they read."""
        return shard.heads(self.heads), shard.heads(self.kv_heads, may_repeat=True)

    def block_bytes(self, caches: CacheOps, shard: Shard) -> int:
        _, kv_heads = self.held_heads(shard)
        return caches.kv_block_bytes(len(kv_heads), self.head_size)

    def load(self, layer: WeightLoader, config: DecoderConfig, earlier: EarlierMixers) -> Mixer:
        if self.owns_cache:
            return (self.subclass or Attention)(layer, config, self)
        return KvSharingAttention(layer, config, self, earlier[replace(self, owns_cache=True)])

    def plan(self, ops: Ops, chunks: Sequence[Chunk]) -> PagedPlan:
        plan = ops.plan_attention(self._layout(chunks))
        if self.rotary is None:
            return LayerPlan(plan)
        return LayerPlan(plan, ops.rotation(self.rotary, positions_of(chunks)))

    def plan_rows(self, ops: Ops, chunks: Sequence[Chunk], rows: Sequence[int]) -> PagedPlan:
        layout = layout_of_rows(self._layout(chunks), rows)
        plan = ops.plan_attention(layout)
        if self.rotary is None or self.owns_cache:
            return LayerPlan(plan)
        return LayerPlan(plan, ops.rotation(self.rotary, positions_of(chunks)[:, list(rows)]))

    def _layout(self, chunks: Sequence[Chunk]) -> AttentionLayout:
        layout = attention_layout(chunks, self.window, self.bidirectional)
        if not (self.chunked and self.window):
            return layout
        return replace(layout, begins=[i - i % self.window for i in layout.token_indices])


@dataclass(frozen=True)
class BidirectionalSpec(AttentionSpec):
    """An encoder's attention. Each chunk is a whole text, whose tokens all see each other."""

    def plan(self, ops: Ops, chunks: Sequence[Chunk]) -> PagedPlan:
        layout = attention_layout(chunks, None, bidirectional=False)
        ends = [len(chunks[number].token_ids) for number in layout.sequences]
        return LayerPlan(ops.plan_attention(replace(layout, ends=ends)))


class Attention:
    """The attention `Mixer`. One product gives the queries, keys, values and any output gates."""

    _cache: KvCache

    def __init__(self, layer: WeightLoader, config: DecoderConfig, spec: AttentionSpec) -> None:
        self._ops = layer.ops
        self._spec = spec
        self._shard = config.shard
        heads, kv_heads = spec.held_heads(config.shard)
        self._kv_heads = len(kv_heads)
        self._q_size = len(heads) * spec.head_size
        self._kv_size = len(kv_heads) * spec.head_size
        self._qkv_size = self._q_size + 2 * self._kv_size
        load = layer.under("self_attn")
        normed = config.after_norm(layer, "input_layernorm").under("self_attn")
        bits = ActivationBits.MODERATE
        weights, biases = map(self._held_rows, self._projections(load, config))
        normed = normed.at_least(WeightSensitivity.MEDIUM)
        self._qkv = normed.layer("qkv", weights, biases, activation_bits=bits)
        shape = (config.hidden_size, spec.heads * spec.head_size)
        self._out = config.shard.load_row_parallel(
            load, "o_proj", shape, unit_rows(heads, spec.head_size), bits, bias=config.out_bias
        )
        bare = load.bare_norm(spec.head_size, config.eps) if spec.bare_qk_norm else None
        query_norm = config.norms.query
        self._query_norm = bare or config.load_optional_norm(load, query_norm, spec.head_size)
        key_norm = config.norms.key if spec.owns_cache else None
        self._key_norm = bare or config.load_optional_norm(load, key_norm, spec.head_size)
        self._value_norm = load.bare_norm(spec.head_size, config.eps) if spec.norms_values else None
        self._input_norm = config.load_norm(layer, "input_layernorm")
        self._output_norm = config.load_optional_norm(layer, config.norms.after_attention)
        self._terms = None
        if spec.has_sinks or spec.has_alibi:
            sinks = load.take("sinks", spec.heads).floats()[heads] if spec.has_sinks else None
            slopes = alibi_slopes(spec.heads)[heads] if spec.has_alibi else None
            self._terms = layer.ops.load_score_terms(sinks, slopes)

    def _projections(self, load: WeightLoader, config: DecoderConfig) -> WeightsAndBiases:
        """Returns the weights and the biases of all queries, keys, values and gates, in order."""
        spec = self._spec
        q_size = spec.heads * spec.head_size
        kv_size = spec.kv_heads * spec.head_size
        parts = {"q_proj": 2 * q_size if spec.output_gate else q_size, "k_proj": kv_size}
        if not spec.keys_are_values:
            parts["v_proj"] = kv_size
        weights, biases = load.parts(parts, config.hidden_size, bias=config.qkv_bias)
        for tensors in filter(None, (weights, biases)):
            if spec.keys_are_values:
                tensors.append(tensors[-1])
            if spec.output_gate:
                queries, gates = tensors[0].alternating(spec.head_size)
                tensors[:] = [queries, *tensors[1:], gates]
        return weights, biases

    def _held_rows(self, projections: Sequence[StoredTensor]) -> list[StoredTensor]:
        """Returns this rank's rows of the queries, keys, values and gates."""
        spec = self._spec
        heads, kv_heads = spec.held_heads(self._shard)
        firsts = accumulate([spec.heads, spec.kv_heads, spec.kv_heads], initial=0)
        runs = [
            unit_rows(own, spec.head_size, first * spec.head_size)
            for own, first in zip([heads, kv_heads, kv_heads, heads], firsts, strict=True)
        ]
        return self._shard.rows(projections, runs)

    @property
    def cache(self) -> KvCache:
        return self._cache

    def allocate(self, blocks: int) -> None:
        self._cache = self._ops.kv_cache(self._kv_heads, self._spec.head_size, blocks)

    def free(self) -> None:
        del self._cache

    def project_and_cache(self, x: Tensor, plan: PagedPlan) -> Tensor:
        ops = self._ops
        projected = self._project(x)
        qkv = projected[:, : self._qkv_size]
        if self._value_norm:
            ops.norm_heads(qkv[:, -self._kv_size :], self._value_norm)
        ops.store_kv(qkv, self._cache, plan.cache, plan.rotation, self._query_norm, self._key_norm)
        if plan.query_gains is not None:
            ops.multiply(qkv[:, : self._q_size], plan.query_gains)
        return projected

    def _project(self, x: Tensor) -> Tensor:
        return self._ops.linear(x, self._qkv, norm=self._input_norm)

    def attend_and_add(self, x: Tensor, projected: Tensor, plan: PagedPlan) -> None:
        queries = projected[:, : self._q_size]
        attended = self._ops.attend(queries, self.cache, plan.cache, self._spec.scale, self._terms)
        if self._spec.output_gate:
            self._ops.gate(attended, projected[:, self._qkv_size :])
        add_projection(self._ops, x, attended, self._out, self._output_norm, self._shard)


class KvSharingAttention(Attention):
    """Attention that reads the KV cache of an earlier layer. Its queries must have a norm."""

    def __init__(
        self, layer: WeightLoader, config: DecoderConfig, spec: AttentionSpec, source: Mixer
    ) -> None:
        super().__init__(layer, config, spec)
        self._source = source

    def _projections(self, load: WeightLoader, config: DecoderConfig) -> WeightsAndBiases:
        load.skip("k_")  # Some checkpoints have these, though nothing reads them.
        load.skip("v_")
        size = self._spec.heads * self._spec.head_size
        return load.parts({"q_proj": size}, config.hidden_size, bias=config.qkv_bias)

    @property
    def cache(self) -> KvCache:
        return cast(KvCache, self._source.cache)

    def project_and_cache(self, x: Tensor, plan: PagedPlan) -> Tensor:
        assert self._query_norm
        queries = self._ops.linear(x, self._qkv, norm=self._input_norm)
        self._ops.norm_heads(queries, self._query_norm, plan.rotation)
        return queries


def alibi_slopes(heads: int) -> Floats:
    """Returns each head's slope. Heads past a power of two take every other one of the next."""
    whole = 1 << (heads.bit_length() - 1)
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    return np.exp2(-8 * steps / whole).astype(np.float32)


def positions_of(chunks: Sequence[Chunk]) -> Ints:
    return np.concatenate([chunk.positions for chunk in chunks], axis=1)


def layout_of_rows(whole: AttentionLayout, rows: Sequence[int]) -> AttentionLayout:
    """Returns the layout of only these rows of a batch."""
    columns = whole.sequences, whole.token_indices, whole.begins, whole.ends
    return AttentionLayout(whole.tables, *([column[row] for row in rows] for column in columns))


def attention_layout(
    chunks: Sequence[Chunk], window: int | None, bidirectional: bool
) -> AttentionLayout:
    """Returns the interval of keys that each query sees: the earlier keys in its window, and if
    `bidirectional`, the later keys of its bidirectional span.
    """
    sequences: list[int] = []
    token_indices: list[int] = []
    begins: list[int] = []
    ends: list[int] = []
    for number, chunk in enumerate(chunks):
        first_row = len(token_indices)
        indices = range(chunk.start, chunk.start + len(chunk.token_ids))
        sequences += [number] * len(indices)
        token_indices += indices
        if window:
            begins += [max(0, index + 1 - window) for index in indices]
        else:
            begins += [0] * len(indices)
        ends += range(indices.start + 1, indices.stop + 1)
        for span in chunk.embedding_rows:
            if span.bidirectional and bidirectional:
                start = chunk.start + span.offset
                count = len(span.rows)
                rows = slice(first_row + span.offset, first_row + span.offset + count)
                ends[rows] = [start + count] * count
    kind = CacheKind.SLIDING if window else CacheKind.FULL
    tables = [chunk.tables[kind] for chunk in chunks]
    return AttentionLayout(tables, sequences, token_indices, begins, ends)
