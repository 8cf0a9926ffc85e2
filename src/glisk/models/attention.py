"""A decoder's attention layers, over the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from glisk.backends.ops import AttentionLayout, AttentionPlan, Caches, KvCache, Ops, Rotary, Tensor
from glisk.models.config import DecoderConfig, LayerPlan
from glisk.models.layers import add_projection
from glisk.models.loader import Loader
from glisk.step import CacheKind, Chunk


@dataclass(frozen=True)
class AttentionSpec:
    """A `LayerSpec`."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    rotary: Rotary | None
    window: int | None = None  # A query sees this many keys, its own included.
    output_gate: bool = False  # Each head of `q_proj` is followed by a gate on that head's output.

    @property
    def cache(self) -> CacheKind:
        return CacheKind.FULL

    def block_bytes(self, caches: Caches) -> int:
        return caches.kv_block_bytes(self.kv_heads, self.head_size)

    def load(self, layer: Loader, config: DecoderConfig) -> "Attention":
        return Attention(layer, config, self)

    def plan(self, ops: Ops, chunks: Sequence[Chunk]) -> LayerPlan[AttentionPlan]:
        plan = ops.plan_attention(attention_layout(chunks, self.window))
        if self.rotary is None:
            return LayerPlan(plan)
        positions = np.concatenate([chunk.positions for chunk in chunks], axis=1)
        return LayerPlan(plan, ops.rotation(self.rotary, positions))

    def plan_rows(
        self, ops: Ops, chunks: Sequence[Chunk], rows: Sequence[int]
    ) -> LayerPlan[AttentionPlan]:
        whole = attention_layout(chunks, self.window)
        layout = AttentionLayout(
            whole.tables,
            sequences=[whole.sequences[row] for row in rows],
            token_indices=[whole.token_indices[row] for row in rows],
            begins=[whole.begins[row] for row in rows],
            ends=[whole.ends[row] for row in rows],
        )
        return LayerPlan(ops.plan_attention(layout))


class Attention:
    """A `Mixer`. One product gives each token's query, key and value, and then any output gate."""

    cache: KvCache

    def __init__(self, layer: Loader, config: DecoderConfig, spec: AttentionSpec) -> None:
        self._ops = layer.ops
        self._spec = spec
        load = layer.under("self_attn")
        bits = config.activation_bits
        q_size = spec.heads * spec.head_size
        kv_size = spec.kv_heads * spec.head_size
        q_rows = 2 * q_size if spec.output_gate else q_size
        parts = {"q_proj": q_rows, "k_proj": kv_size, "v_proj": kv_size}
        weights, biases = load.parts(parts, config.hidden_size, bias=config.qkv_bias)
        if spec.output_gate:
            for tensors in filter(None, (weights, biases)):
                queries, gates = tensors[0].alternating(spec.head_size)
                tensors[:] = [queries, *tensors[1:], gates]
        self._qkv = load.layer("qkv", weights, biases, activation_bits=bits.qkv)
        self._qkv_size = q_size + 2 * kv_size
        self._out = load.linear(
            {"o_proj": config.hidden_size}, q_size, bias=config.out_bias, activation_bits=bits.out
        )
        self._query_norm = config.load_optional_norm(load, config.norms.query, spec.head_size)
        self._key_norm = config.load_optional_norm(load, config.norms.key, spec.head_size)
        self._input_norm = config.load_norm(layer, "input_layernorm")
        self._output_norm = config.load_optional_norm(layer, config.norms.after_attention)

    def allocate(self, blocks: int) -> None:
        self.cache = self._ops.kv_cache(self._spec.kv_heads, self._spec.head_size, blocks)

    def free(self) -> None:
        del self.cache

    def project_and_cache(self, x: Tensor, plan: LayerPlan[AttentionPlan]) -> Tensor:
        projected = self._ops.linear(x, self._qkv, norm=self._input_norm)
        qkv = projected[:, : self._qkv_size]
        self._ops.store_kv(
            qkv, self.cache, plan.cache, plan.rotation, self._query_norm, self._key_norm
        )
        return projected

    def attend_and_add(self, x: Tensor, projected: Tensor, plan: LayerPlan[AttentionPlan]) -> None:
        qkv = projected[:, : self._qkv_size]
        attended = self._ops.attend(qkv, self.cache, plan.cache, self._spec.scale)
        if self._spec.output_gate:
            self._ops.gate(attended, projected[:, self._qkv_size :])
        add_projection(self._ops, x, attended, self._out, self._output_norm)


def attention_layout(chunks: Sequence[Chunk], window: int | None) -> AttentionLayout:
    """Lets a query see the earlier keys in its window, and all those of its bidirectional span.
    The span holds the query, so together they are always one interval.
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
            if span.bidirectional:
                start = chunk.start + span.offset
                count = len(span.rows)
                rows = slice(first_row + span.offset, first_row + span.offset + count)
                begins[rows] = [min(begin, start) for begin in begins[rows]]
                ends[rows] = [start + count] * count
    tables = [chunk.tables[CacheKind.FULL] for chunk in chunks]
    return AttentionLayout(tables, sequences, token_indices, begins, ends)
