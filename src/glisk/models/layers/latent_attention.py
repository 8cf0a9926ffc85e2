"""Multi-head latent attention, as DeepSeek introduced it.

All heads make their keys and values from one short vector a token, the latent, and share one rotary
key. Only those two are cached. Each query is carried into the latent's space, attends there, and
its result is carried back, so the kernels see one wide KV head whose keys are also its values.
"""

from dataclasses import dataclass

import numpy as np

from glisk.backends.ops import CacheOps, KvCache, Tensor
from glisk.backends.sources import ActivationBits, Linear
from glisk.checkpoint.stored import StoredTensor
from glisk.models.config import DecoderConfig, EarlierMixers, Mixer
from glisk.models.layers.attention import AttentionSpec, PagedPlan
from glisk.models.layers.decoder_layer import add_projection
from glisk.models.loader import WeightLoader
from glisk.models.shard import Shard, unit_rows
from glisk.utils.types import Floats

EPS = 1e-6  # The two inner norms have this epsilon, whatever the decoder's is.


@dataclass(frozen=True, kw_only=True)
class LatentSpec(AttentionSpec):
    """The `LayerSpec` of latent attention. Its cached head is the rotary key, then the latent."""

    latent_size: int
    key_size: int  # The part of an expanded key that is not rotated.
    value_size: int
    query_rank: int | None  # The size of the queries' own latent, if they have one.

    @property
    def rotary_size(self) -> int:
        return self.head_size - self.latent_size

    def block_bytes(self, caches: CacheOps, shard: Shard) -> int:
        return caches.kv_block_bytes(1, self.head_size, keys_are_values=True)

    def load(self, layer: WeightLoader, config: DecoderConfig, earlier: EarlierMixers) -> Mixer:
        return LatentAttention(layer, config, self)


class LatentAttention:
    """The `Mixer` of latent attention. Ranks divide the heads, and each caches the whole latent."""

    cache: KvCache

    def __init__(self, layer: WeightLoader, config: DecoderConfig, spec: LatentSpec) -> None:
        self._ops = layer.ops
        self._spec = spec
        self._shard = config.shard
        load = layer.under("self_attn")
        bits = ActivationBits.MODERATE
        queries = spec.heads * (spec.key_size + spec.rotary_size)
        first = {"q_a_proj": spec.query_rank} if spec.query_rank else {"q_proj": queries}
        parts = first | {"kv_a_proj_with_mqa": spec.head_size}
        (query, latent), _ = load.parts(parts, config.hidden_size, bias=False)
        rotary_first = latent.select(np.roll(np.arange(spec.head_size), spec.rotary_size))
        heads = config.shard.heads(spec.heads)
        own_queries = [unit_rows(heads, spec.key_size + spec.rotary_size)]
        if not spec.query_rank:
            (query,) = config.shard.rows([query], own_queries)
        self._input_norm = config.load_norm(layer, "input_layernorm")
        self._down = load.layer("down", [query, rotary_first], activation_bits=bits)
        self._latent_norm = load.rms_norm("kv_a_layernorm", spec.latent_size, EPS)
        self._query_up = None
        if rank := spec.query_rank:
            own = config.shard.rows([load.take("q_b_proj.weight", queries, rank)], own_queries)
            weights = load.layer("q_b_proj", own, activation_bits=bits)
            self._query_up = load.rms_norm("q_a_layernorm", rank, EPS), weights
        rows = spec.heads * (spec.key_size + spec.value_size)
        expansion = load.take("kv_b_proj.weight", rows, spec.latent_size)
        self._heads = [self._load_head(load, expansion, head) for head in heads]
        shape = (config.hidden_size, spec.heads * spec.value_size)
        self._out = config.shard.load_row_parallel(
            load, "o_proj", shape, unit_rows(heads, spec.value_size), bits, bias=False
        )

    def _load_head(
        self, load: WeightLoader, expansion: StoredTensor, head: int
    ) -> tuple[Linear, Linear]:
        """Returns the layers that project a head into the latent's space, and out of it."""
        spec = self._spec
        keys = head * (spec.key_size + spec.value_size)
        values = keys + spec.key_size
        shape = (spec.head_size, spec.key_size + spec.rotary_size)

        def inward() -> Floats:
            matrix = np.eye(*shape, k=spec.key_size, dtype=np.float32)  # The rotary part, as it is.
            matrix[spec.rotary_size :, : spec.key_size] = expansion.rows(keys, values).T
            return matrix

        outward = expansion.derived(
            (spec.value_size, spec.latent_size),
            lambda: expansion.rows(values, values + spec.value_size),
        )
        into = load.layer(f"{head}.in", [expansion.derived(shape, inward)])
        return into, load.layer(f"{head}.out", [outward])

    def allocate(self, blocks: int) -> None:
        self.cache = self._ops.kv_cache(1, self._spec.head_size, blocks, keys_are_values=True)

    def free(self) -> None:
        del self.cache

    def project_and_cache(self, x: Tensor, plan: PagedPlan) -> Tensor:
        ops = self._ops
        spec = self._spec
        heads = len(self._heads)
        projected = ops.linear(x, self._down, norm=self._input_norm)
        queries = projected[:, : -spec.head_size]
        if self._query_up:
            norm, weights = self._query_up
            queries = ops.linear(queries, weights, norm=norm)
        ops.norm_heads(projected[:, -spec.latent_size :], self._latent_norm)
        qkv = ops.empty(x.shape[0], (heads + 2) * spec.head_size)
        *wide, key, value = _columns(qkv, heads + 2)
        narrow = _columns(queries, heads)
        for (inward, _), query, out in zip(self._heads, narrow, wide, strict=True):
            ops.linear(query, inward, out=out)
        for copy in (key, value):
            ops.assign(copy, projected[:, -spec.head_size :])
        ops.store_kv(qkv, self.cache, plan.cache, plan.rotation)
        return qkv[:, : heads * spec.head_size]

    def attend_and_add(self, x: Tensor, projected: Tensor, plan: PagedPlan) -> None:
        ops = self._ops
        spec = self._spec
        heads = len(self._heads)
        attended = _columns(ops.attend(projected, self.cache, plan.cache, spec.scale), heads)
        values = ops.empty(x.shape[0], heads * spec.value_size)
        outputs = _columns(values, heads)
        for (_, outward), head, out in zip(self._heads, attended, outputs, strict=True):
            ops.linear(head[:, spec.rotary_size :], outward, out=out)
        add_projection(ops, x, values, self._out, None, self._shard)


def _columns(x: Tensor, count: int) -> list[Tensor]:
    """Returns views of `count` equal runs of columns."""
    width = x.shape[1] // count
    return [x[:, start : start + width] for start in range(0, x.shape[1], width)]
