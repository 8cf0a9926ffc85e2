"""Layers that attend to their own text, and then to an encoder's output: the source.

The source fills a sequence's first tokens. These go through no layer, and only leave their keys and
values in each layer's paged cache, before those of the text. So the cache of cross-attention is
filled in chunks, shared by prefix and preempted like any other.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from glisk.backends.ops import AttentionLayout, AttentionPlan, CacheOps, KvCache, Ops, Tensor
from glisk.backends.sources import ActivationBits, Linear, WeightSensitivity
from glisk.models.config import DecoderConfig, EarlierMixers, LayerPlan, Mixer
from glisk.models.layers.attention import PagedPlan, attention_layout, layout_of_rows
from glisk.models.loader import WeightLoader
from glisk.models.shard import Shard
from glisk.step import CacheKind, Chunk
from glisk.utils.types import Floats


@dataclass(frozen=True)
class CrossAttentionSpec:
    """The `LayerSpec` of Whisper's decoder layers. It plans for chunks after the source."""

    heads: int
    head_size: int
    source_rows: int
    source_tokens: int  # The rows, and padding up to a whole block.

    cache = CacheKind.FULL
    owns_cache = True
    window = None

    def block_bytes(self, caches: CacheOps, shard: Shard) -> int:
        return caches.kv_block_bytes(self.heads, self.head_size)

    def load(self, layer: WeightLoader, config: DecoderConfig, earlier: EarlierMixers) -> Mixer:
        return CrossAttention(layer, config, self)

    def plan(self, ops: Ops, chunks: Sequence[Chunk]) -> PagedPlan:
        return self._plan(ops, attention_layout(chunks, None, bidirectional=False))

    def plan_rows(self, ops: Ops, chunks: Sequence[Chunk], rows: Sequence[int]) -> PagedPlan:
        causal = attention_layout(chunks, None, bidirectional=False)
        return self._plan(ops, layout_of_rows(causal, rows))

    def _plan(self, ops: Ops, causal: AttentionLayout) -> PagedPlan:
        count = len(causal.ends)
        text = replace(causal, begins=[self.source_tokens] * count)
        source = replace(causal, ends=[self.source_rows] * count)
        return LayerPlan(ops.plan_attention(text), source=ops.plan_attention(source))


class CrossAttention:
    """A `Mixer` of self-attention and then cross-attention, with Whisper's module names."""

    cache: KvCache
    _queries: Tensor  # The latest step's cross-attention queries.

    def __init__(
        self, layer: WeightLoader, config: DecoderConfig, spec: CrossAttentionSpec
    ) -> None:
        self._ops = layer.ops
        self._spec = spec
        self._scale = spec.head_size**-0.5
        self._text_norm = config.load_norm(layer, "self_attn_layer_norm")
        self._source_norm = config.load_norm(layer, "encoder_attn_layer_norm")
        self._qkv = _projection(layer.under("self_attn"), config, "q", "k", "v")
        self._text_out = _projection(layer.under("self_attn"), config, "out")
        source = layer.under("encoder_attn")
        self._source_query = _projection(source, config, "q")
        self._source_kv = _projection(source.at_least(WeightSensitivity.HIGH), config, "k", "v")
        self._source_out = _projection(source, config, "out")

    def allocate(self, blocks: int) -> None:
        self.cache = self._ops.kv_cache(self._spec.heads, self._spec.head_size, blocks)

    def free(self) -> None:
        del self.cache

    def cache_source(self, source: Tensor, plan: AttentionPlan) -> None:
        """Stores the keys and values of rows of the encoder's output."""
        self._ops.store_kv(self._ops.linear(source, self._source_kv), self.cache, plan, None)

    def project_and_cache(self, x: Tensor, plan: PagedPlan) -> Tensor:
        qkv = self._ops.linear(x, self._qkv, norm=self._text_norm)
        self._ops.store_kv(qkv, self.cache, plan.cache, None)
        return qkv

    def attend_and_add(self, x: Tensor, projected: Tensor, plan: PagedPlan) -> None:
        assert plan.source
        ops = self._ops
        attended = ops.attend(projected[:, : x.shape[1]], self.cache, plan.cache, self._scale)
        ops.linear(attended, self._text_out, add_to=x)
        self._queries = ops.linear(x, self._source_query, norm=self._source_norm)
        attended = ops.attend(self._queries, self.cache, plan.source, self._scale)
        ops.linear(attended, self._source_out, add_to=x)

    def source_weights(self, rows: slice, table: Sequence[int], head: int) -> Floats:
        """Returns one head's weights for these rows of the latest step: [rows, source rows]."""
        size = self._spec.head_size
        queries = self._ops.numpy(self._queries[rows, head * size : (head + 1) * size])
        keys = self._ops.read_keys(self.cache, table, head)[: self._spec.source_rows]
        scores = np.einsum("qc,kc->qk", queries * np.float32(self._scale), keys)
        weights: Floats = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        return weights


def _projection(load: WeightLoader, config: DecoderConfig, *names: str) -> Linear:
    size = config.hidden_size
    parts = {f"{name}_proj": size for name in names}
    bits = ActivationBits.MODERATE
    return load.linear(parts, size, bias=True, unbiased=["k_proj"], activation_bits=bits)
