"""Per-head norms, the rotary embedding on any number of axes, and the write into the cache."""

import triton
import triton.language as tl
from torch import Tensor

from glisk.backends.torch.handles import TorchAttentionPlan, TorchNorm, TorchRotation

BLOCK_HEADS = 16


@triton.jit
def _store(
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_ranges: tl.tensor,
    positions: tl.tensor,
    frequencies: tl.tensor,
    axes: tl.tensor,
    query_weight: tl.tensor,
    key_weight: tl.tensor,
    stride: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    HEADS: tl.constexpr,
    AXES: tl.constexpr,
    BANDS: tl.constexpr,
    ADJACENT: tl.constexpr,
    NORM_LAST: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * HEADS + tl.arange(0, HEADS))[:, None]
    channel = tl.arange(0, PADDED)[None, :]
    within = channel < SIZE
    inside = within & (head < QUERY_HEADS + KV_HEADS)
    is_query = head < QUERY_HEADS
    rotates = channel < 2 * BANDS
    if ADJACENT:
        band = channel // 2
        is_first = channel % 2 == 0
        partner = channel ^ 1
    else:
        is_first = channel < BANDS
        band = tl.where(is_first, channel, channel - BANDS)
        partner = tl.where(is_first, channel + BANDS, channel - BANDS)
    source = qkv + token * stride + head * SIZE
    x = tl.load(source + channel, inside, 0.0).to(tl.float32)
    other = tl.load(source + partner, inside & rotates, 0.0).to(tl.float32)
    if query_weight is not None:
        weights = tl.where(
            is_query,
            tl.load(query_weight + channel, within, 0.0),
            tl.load(key_weight + channel, within, 0.0),
        )
        if not NORM_LAST:
            scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps)
            x *= scale * weights
            other *= scale * tl.where(
                is_query,
                tl.load(query_weight + partner, rotates, 0.0),
                tl.load(key_weight + partner, rotates, 0.0),
            )
    if BANDS > 0:
        position = tl.load(positions + token * AXES + tl.load(axes + band, rotates, 0))
        angle = position.to(tl.float32) * tl.load(frequencies + band, rotates, 0.0)
        rotated = x * tl.cos(angle) + tl.where(is_first, -other, other) * tl.sin(angle)
        x = tl.where(rotates, rotated * gain, x)
    if query_weight is not None and NORM_LAST:
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / SIZE + eps) * weights
    result = x.to(qkv.dtype.element_ty)
    tl.debug_barrier()  # Every partner must have been read before a query is overwritten.
    tl.store(source + channel, result, inside & is_query)
    if KV_HEADS > 0:
        slot = tl.load(key_ranges + 4 * token).to(tl.int64) - 1
        offset = (slot * KV_HEADS + head - QUERY_HEADS) * SIZE + channel
        stored = inside & ~is_query & (slot >= 0)
        if values is not None:
            # A value that is not finite would reach even the rows that give it no weight. So it is
            # stored as zero, and its key as NaN, which reaches only the rows that see it.
            value = tl.load(source + KV_HEADS * SIZE + channel, stored, 0.0)
            is_finite = tl.abs(value) < float("inf")
            result = tl.where(is_finite, x, float("nan")).to(qkv.dtype.element_ty)
            kept = tl.where(is_finite, value, tl.zeros_like(value))
            tl.store(values + offset, kept, stored)
        tl.store(keys + offset, result, stored)


def norm_heads(x: Tensor, params: TorchNorm, rotation: TorchRotation | None) -> None:
    _launch(x, (None, None, None), 0, len(params.weight), rotation, params, params)


def store_kv(
    qkv: Tensor,
    cache: Tensor,
    plan: TorchAttentionPlan,
    rotation: TorchRotation | None,
    query_norm: TorchNorm | None,
    key_norm: TorchNorm | None,
) -> None:
    """Does `Ops.store_kv`. The two norms are RMSNorms with one epsilon, or both absent."""
    heads, size = cache.shape[3:]
    targets = cache[0], cache[1] if len(cache) > 1 else None, plan.key_ranges.device
    _launch(qkv, targets, heads, size, rotation, query_norm, key_norm)


def _launch(
    qkv: Tensor,
    targets: tuple[Tensor | None, ...],
    heads: int,
    size: int,
    rotation: TorchRotation | None,
    query_norm: TorchNorm | None,
    key_norm: TorchNorm | None,
) -> None:
    all_heads = qkv.shape[1] // size
    rope = (rotation.positions.device, rotation.frequencies, rotation.axes) if rotation else ()
    _store[len(qkv), triton.cdiv(all_heads - heads, BLOCK_HEADS)](
        *(qkv, *targets),
        *(rope or (None, None, None)),
        *(norm.weight if norm else None for norm in (query_norm, key_norm)),
        *(qkv.stride(0), rotation.gain if rotation else 1.0, key_norm.eps if key_norm else 0.0),
        QUERY_HEADS=all_heads - 2 * heads,
        KV_HEADS=heads,
        SIZE=size,
        PADDED=triton.next_power_of_2(size),
        HEADS=BLOCK_HEADS,
        AXES=rotation.positions.host.shape[1] if rotation else 0,
        BANDS=len(rotation.axes) if rotation else 0,
        ADJACENT=bool(rotation and rotation.adjacent),
        NORM_LAST=bool(rotation and rotation.before_norm),
    )
