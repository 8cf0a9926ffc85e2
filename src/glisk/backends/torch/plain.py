"""The fused operations as plain torch calls, for any device.

A KV cache is one tensor: [keys and values, blocks, tokens in a block, heads, head size]. Where
the keys are also the values, its first axis has length 1.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from glisk.backends.sources import Activation, Routing
from glisk.backends.torch.handles import (
    BLOCK_SIZE,
    TorchAttentionPlan,
    TorchDeltaLayer,
    TorchExperts,
    TorchNorm,
    TorchRotation,
    TorchScoreTerms,
    TorchStatePlan,
    WeightMatrix,
)
from glisk.backends.torch.weights import dequantise

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.IDENTITY: lambda x: x,
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: partial(functional.gelu, approximate="tanh"),
    Activation.QUICK_GELU: lambda x: x * torch.sigmoid(1.702 * x),
    Activation.TANH: torch.tanh,
}


def _normed(x: Tensor, params: TorchNorm | None) -> Tensor:
    if params is None:
        return x
    if params.layer_norm:
        return functional.layer_norm(x, x.shape[-1:], params.weight, params.bias, params.eps)
    return functional.rms_norm(x, list(x.shape[-1:]), params.weight, params.eps)


def norm(x: Tensor, params: TorchNorm, add_to: Tensor | None) -> Tensor:
    y = _normed(x.float(), params)
    return y.to(x.dtype) if add_to is None else add_to.add_(y)


def act_and_mul(x: Tensor, activation: Activation) -> Tensor:
    """Returns the activation of the left half of x, times the right half."""
    left, right = x.float().chunk(2, dim=1)
    return (ACTIVATIONS[activation](left) * right).to(x.dtype)


def linear(x: Tensor, weights: WeightMatrix) -> Tensor:
    """Returns x @ weights.T + bias."""
    return functional.linear(x, dequantise(weights, x.dtype), weights.bias)


def _best(scores: Tensor, count: int) -> Tensor:
    """Returns the indices of the `count` highest scores. Ties go to the lower index."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _within_best_groups(scores: Tensor, routing: Routing) -> Tensor:
    grouped = torch.unflatten(scores, 1, (routing.groups, -1))
    group_scores = grouped.gather(2, _best(grouped, 2)).sum(2)
    best_groups = _best(group_scores, routing.top_groups)
    mask = torch.full_like(group_scores, -torch.inf).scatter_(1, best_groups, 0)
    return (grouped + mask[..., None]).flatten(1)


def _route(
    logits: Tensor, biases: Tensor, gains: Tensor, top_k: int, routing: Routing
) -> tuple[Tensor, Tensor]:
    """Returns each row's experts and their weights, both [rows, top_k]."""
    probabilities = logits.sigmoid() if routing.sigmoid else logits.softmax(1)
    scores = probabilities + biases
    if routing.top_groups < routing.groups:
        scores = _within_best_groups(scores, routing)
    choices = _best(scores, top_k)
    weights = probabilities.gather(1, choices)
    if routing.normalises:
        weights /= weights.sum(1, keepdim=True).clamp(min=1e-12)
    return choices, weights * gains[choices]


def add_experts(x: Tensor, logits: Tensor, experts: TorchExperts, add_to: Tensor) -> None:
    """Runs one expert after another, which makes the host wait to read the choices."""
    choices, weights = _route(logits, experts.biases, experts.gains, experts.top_k, experts.routing)
    for number in sorted(set(choices.flatten().tolist()).intersection(experts.held)):
        rows, ranks = torch.where(choices == number)
        gate_up = _expert_weights(number, experts.held, experts.gate_up)
        down = _expert_weights(number, experts.held, experts.down)
        factors = weights[rows, ranks, None]
        before, after = (factors, 1) if experts.routing.scales_input else (1, factors)
        hidden = act_and_mul(linear((x[rows] * before).to(x.dtype), gate_up), experts.activation)
        add_to.index_add_(0, rows, (linear(hidden, down) * after).to(add_to.dtype))


def _expert_weights(expert: int, held: range, stacked: WeightMatrix) -> WeightMatrix:
    outputs = len(stacked.values) // len(held)
    first = held.index(expert) * outputs
    return stacked.rows(slice(first, first + outputs))


def _rotated(x: Tensor, rotation: TorchRotation | None) -> Tensor:
    if rotation is None:
        return x
    angles = (rotation.positions.device[:, rotation.axes] * rotation.frequencies)[:, None]
    cos = angles.cos() * rotation.gain
    sin = angles.sin() * rotation.gain
    bands = angles.shape[2]
    first, second = slice(0, bands), slice(bands, 2 * bands)
    if rotation.adjacent:
        first, second = slice(0, 2 * bands, 2), slice(1, 2 * bands, 2)
    y = x.clone()
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., second] * cos + x[..., first] * sin
    return y


def _norm_rope(heads: Tensor, params: TorchNorm | None, rotation: TorchRotation | None) -> None:
    if rotation and rotation.before_norm:
        heads.copy_(_normed(_rotated(heads.float(), rotation), params))
    else:
        heads.copy_(_rotated(_normed(heads.float(), params), rotation))


def norm_heads(x: Tensor, params: TorchNorm, rotation: TorchRotation | None) -> None:
    _norm_rope(torch.unflatten(x, 1, (-1, len(params.weight))), params, rotation)


def store_kv(
    qkv: Tensor,
    cache: Tensor,
    plan: TorchAttentionPlan,
    rotation: TorchRotation | None,
    query_norm: TorchNorm | None,
    key_norm: TorchNorm | None,
) -> None:
    heads, size = cache.shape[3:]
    split = torch.unflatten(qkv, 1, (-1, size))
    queries = split[:, : -2 * heads]
    keys = split[:, -2 * heads : -heads]
    values = split[:, -heads:]
    _norm_rope(queries, query_norm, rotation)
    _norm_rope(keys, key_norm, rotation)
    slots = plan.key_ranges.device[:, 0] - 1
    cache.flatten(1, 2)[:, slots] = torch.stack([keys, values][: len(cache)])


def attend(
    queries: Tensor, cache: Tensor, plan: TorchAttentionPlan, scale: float, terms: TorchScoreTerms
) -> Tensor:
    queries = torch.unflatten(queries, 1, (-1, cache.shape[4]))
    out = queries.new_empty(queries.shape)
    for first, count in plan.runs.host.tolist():
        rows = slice(first, first + count)
        _, offsets, begins, ends = plan.key_ranges.host[rows].T
        seen = torch.arange(int(begins.min()), int(ends.max()), device=queries.device)
        pages = plan.table.device[int(offsets[0]) + seen // BLOCK_SIZE]
        stored = cache[:, pages, seen % BLOCK_SIZE].transpose(1, 2)
        # Zero times a non-finite key or value would put NaN in the rows that do not see it.
        is_invalid = ~stored.isfinite().all(3).all(1).all(0)
        stored = stored.nan_to_num(0, 0, 0)
        if terms.sinks is not None:  # A sink is a key and a value of zeros.
            stored = functional.pad(stored, (0, 0, 0, 1))
        key_ranges = plan.key_ranges.device[rows]
        visible = (key_ranges[:, 2:3] <= seen) & (seen < key_ranges[:, 3:4])
        mask = _mask(visible, seen + 1 - key_ranges[:, 3:4], terms, queries.dtype)
        own_queries = queries[rows].transpose(0, 1)
        out[rows] = functional.scaled_dot_product_attention(
            own_queries[None], stored[:1], stored[-1:], mask, scale=scale, enable_gqa=True
        )[0].transpose(0, 1)
        out[rows].masked_fill_((visible & is_invalid).any(1)[:, None, None], torch.nan)
    return out.flatten(1)


def _mask(visible: Tensor, distances: Tensor, terms: TorchScoreTerms, dtype: torch.dtype) -> Tensor:
    """Returns which keys each query sees, or what is added to each head's scores. `distances`
    count from the last key that a query sees.
    """
    if terms.sinks is None and terms.slopes is None:
        return visible
    added = torch.where(visible, 0.0, -torch.inf)
    if terms.slopes is not None:
        added = added + terms.slopes[:, None, None] * distances
    if terms.sinks is not None:
        sinks = terms.sinks[:, None, None].expand(-1, len(visible), 1)
        added = torch.cat([added.expand(len(sinks), -1, -1), sinks], 2)
    return added.to(dtype)[None]


def delta_rule(x: Tensor, layer: TorchDeltaLayer, states: Tensor, plan: TorchStatePlan) -> Tensor:
    """Runs DeltaNet. A row of `states` is the convolution's history, then each head's matrix."""
    kernel_size, channels = layer.convolution.shape
    heads = len(layer.rates)
    size = len(layer.norm.weight)
    inputs, gates, betas, dt = torch.split(x.float(), [channels, heads * size, heads, heads], 1)
    decays = (-layer.rates * functional.softplus(dt + layer.biases)).exp()
    betas = betas.sigmoid()
    out = inputs.new_empty(len(x), heads, size)
    past = (kernel_size - 1) * channels
    for first, count, source, target in plan.runs.host.tolist():
        before = states[source - 1] if source else torch.zeros_like(states[0])
        history = torch.cat([before[:past].view(-1, channels), inputs[first : first + count]])
        mixed = functional.silu((history.unfold(0, kernel_size, 1) * layer.convolution.T).sum(2))
        both = mixed[:, : -heads * size].reshape(count, 2, layer.key_heads, -1)
        both = both * (both.square().sum(3, keepdim=True) + 1e-6).rsqrt()
        queries, keys = both.repeat_interleave(heads // layer.key_heads, 2)[..., None].unbind(1)
        values = mixed[:, -heads * size :].reshape(count, heads, size)
        state = before[past:].view(heads, -1, size)
        for t in range(count):
            state = state * decays[first + t, :, None, None]
            change = (values[t] - (state * keys[t]).sum(1)) * betas[first + t, :, None]
            state = state + keys[t] * change[:, None]
            out[first + t] = (state * queries[t]).sum(1)
        states[target] = torch.cat([history[count:].flatten(), state.flatten()])
    normed = _normed(out * layer.key_size**-0.5, layer.norm).flatten(1)
    return (normed * functional.silu(gates)).to(x.dtype)


def attend_relative(qkv: Tensor, positions: Tensor, biases: Tensor, heads: int) -> Tensor:
    """Does `Ops.attend_relative` for one sequence."""

    def by_head(x: Tensor) -> Tensor:
        return torch.unflatten(x, 1, (heads, -1)).transpose(0, 1)

    queries, keys, values = map(by_head, qkv.chunk(3, 1))
    by_distance = (queries + by_head(biases)) @ by_head(positions).mT
    indices = torch.arange(len(qkv), device=qkv.device)
    columns = len(positions) // 2 - indices[:, None] + indices
    scores = queries @ keys.mT + by_distance.gather(2, columns.expand(heads, -1, -1))
    weights = (scores.float() / queries.shape[2] ** 0.5).softmax(2)
    mixed: Tensor = weights.to(values.dtype) @ values
    return mixed.transpose(0, 1).flatten(1)
