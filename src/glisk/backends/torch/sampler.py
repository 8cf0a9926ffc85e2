"""Chooses a batch's tokens on the device, by the same rules and draws as the CPU's sampler."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glisk.backends.sampling import NEGLIGIBLE, Sampled, SamplingRule, Scored
from glisk.backends.torch.staging import Staging


def sample(logits: Tensor, rules: Sequence[SamplingRule], staging: Staging) -> list[Sampled]:
    """Waits for the device once, for one small table."""
    if not rules:
        return []
    logits = logits.float()
    knobs = [
        (r.temperature, max(NEGLIGIBLE, math.log(r.min_p or 1e-99)), r.top_k, r.top_p, r.draw)
        for r in rules
    ]
    drawing = staging.add(knobs, np.float64) if any(r.temperature for r in rules) else None
    adjusted = _adjust(logits, rules, staging)
    best, tokens = adjusted.max(1, keepdim=True)
    if drawing:
        ranked = any(r.temperature and (r.top_k or r.top_p < 1) for r in rules)
        drawn = _draw(adjusted - best, drawing.device, ranked=ranked)
        tokens = torch.where(drawing.device[:, :1] > 0, drawn, tokens)
    columns = [best, tokens]
    wanted = [rule.logprobs for rule in rules if rule.logprobs is not None]
    if wanted:
        logprobs = logits.log_softmax(1)
        own = logprobs.gather(1, tokens)
        columns += [own, (logprobs > own).sum(1, keepdim=True) + 1]
        columns += logprobs.topk(min(max(wanted), logits.shape[1]))
    table = torch.cat([column.double() for column in columns], 1).cpu().tolist()
    return [_read(row, rule) for row, rule in zip(table, rules, strict=True)]


def _read(row: list[float], rule: SamplingRule) -> Sampled:
    best, token, *rest = row
    if not math.isfinite(best):
        raise ArithmeticError("the model gave no finite logit for any allowed token")
    if rule.logprobs is None:
        return Sampled(int(token))
    logprob, rank, *top = rest
    pairs = list(zip(top[len(top) // 2 :], top, strict=False))[: rule.logprobs]
    others = (Scored(int(i), value, place) for place, (i, value) in enumerate(pairs, 1))
    return Sampled(int(token), (Scored(int(token), logprob, int(rank)), *others))


def _adjust(logits: Tensor, rules: Sequence[SamplingRule], staging: Staging) -> Tensor:
    size = logits.shape[1]
    penalties: dict[int, float] = {}  # By index into the flattened logits.
    offsets: dict[int, float] = {}
    masks = {}
    for row, rule in enumerate(rules):
        first, banned = row * size, list(rule.banned)
        penalties |= {first + token: rule.repetition_penalty for token in rule.repeated}
        offsets |= {first + token: offset for token, offset in rule.offsets.items()}
        if rule.allowed is not None:
            masks[row] = np.unpackbits(rule.allowed, count=size, bitorder="little")
            if masks[row].sum() == masks[row][banned].sum():
                continue
        offsets |= {first + token: -math.inf for token in banned}
    if not (penalties or offsets or masks):
        return logits
    repeated, moved, masked = (staging.add(list(d), np.int64) for d in (penalties, offsets, masks))
    penalty, offset = (staging.add(list(d.values()), np.float32) for d in (penalties, offsets))
    allowed = staging.add(np.reshape(list(masks.values()), (-1, size)), np.bool_)
    logits = logits.clone(memory_format=torch.contiguous_format)
    flat = logits.view(-1)
    seen = flat[repeated.device]
    flat[repeated.device] = torch.where(seen > 0, seen / penalty.device, seen * penalty.device)
    flat[moved.device] += offset.device
    logits[masked.device] = logits[masked.device].masked_fill(~allowed.device, -math.inf)
    return logits


def _draw(shifted: Tensor, knobs: Tensor, *, ranked: bool) -> Tensor:
    """`shifted` is at most 0. Sorting is needed only for top-k and top-p."""
    temperature, floor, top_k, top_p, draw = knobs[:, :, None].unbind(1)
    scaled, size = shifted / temperature.clamp(min=1e-5).float(), shifted.shape[1]
    weights = torch.where(scaled >= floor.float(), scaled.exp(), 0)
    if ranked:
        order = weights.sort(descending=True).values
        least = order.gather(1, torch.where(top_k > 0, top_k, size).clamp(max=size).long() - 1)
        mass = torch.where(order >= least, order, 0).cumsum(1, dtype=torch.float64)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp(max=size - 1)
        weights = torch.where(weights >= least.maximum(order.gather(1, last)), weights, 0)
    mass = weights.cumsum(1, dtype=torch.float64)
    # A parallel sum need not be monotonic, so a token of no weight is excluded outright.
    passed = (mass > draw * mass[:, -1:]) & (weights > 0)
    found, tokens = passed.to(torch.uint8).max(1, keepdim=True)
    return torch.where(found > 0, tokens, weights.argmax(1, keepdim=True))
