"""Chooses a batch's tokens on the device, by the same rules and draws as the CPU's sampler."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from glisk.backends.sampling import NEGLIGIBLE, Sampled, SamplingRule, Scored
from glisk.backends.torch.staging import Staging


def sample(logits: Tensor, rules: Sequence[SamplingRule], staging: Staging) -> list[Sampled | None]:
    """Chooses a token from each row. It waits for the device once, for one small table."""
    if not rules:
        return []
    logits = logits.float()
    settings = None
    if any(rule.temperature for rule in rules):
        settings = staging.add([_draw_settings(rule) for rule in rules], np.float64)
    adjusted = _pool(_adjust(logits, rules, staging), rules, staging)
    best, tokens = adjusted.max(1, keepdim=True)
    if settings:
        needs_sort = any(rule.temperature and (rule.top_k or rule.top_p < 1) for rule in rules)
        drawn = _draw(adjusted - best, settings.device, needs_sort=needs_sort)
        temperatures = settings.device[:, :1]
        tokens = torch.where(temperatures > 0, drawn, tokens)
    if any(rule.forced is not None for rule in rules):
        forced = staging.add([[-1 if r.forced is None else r.forced] for r in rules], np.int64)
        tokens = torch.where(forced.device < 0, tokens, forced.device)
    columns = [best, tokens]
    wanted = [rule.logprobs for rule in rules if rule.logprobs is not None]
    if wanted:
        logprobs = _scored(logits, adjusted, rules, staging).log_softmax(1)
        chosen = logprobs.gather(1, tokens)
        ranks = (logprobs > chosen).sum(1, keepdim=True) + 1
        top_logprobs, top_tokens = logprobs.topk(min(max(wanted), logits.shape[1]))
        columns += [chosen, ranks, top_logprobs, top_tokens]
    table = torch.cat([column.double() for column in columns], 1).cpu().tolist()
    return [_read(row, rule) for row, rule in zip(table, rules, strict=True)]


def _draw_settings(rule: SamplingRule) -> tuple[float, ...]:
    floor = max(NEGLIGIBLE, math.log(rule.min_p)) if rule.min_p else NEGLIGIBLE
    return rule.temperature, floor, rule.top_k, rule.top_p, rule.draw


def _read(row: list[float], rule: SamplingRule) -> Sampled | None:
    """Unpacks one row of the table that `sample` copies to the host."""
    best, token, *rest = row
    if not math.isfinite(best):
        return None
    if rule.logprobs is None:
        return Sampled(int(token))
    logprob, rank, *top = rest
    count = len(top) // 2
    scores = [Scored(int(token), logprob, int(rank))]
    for index in range(min(count, rule.logprobs)):
        scores.append(Scored(int(top[count + index]), top[index], index + 1))
    return Sampled(int(token), tuple(scores))


def _adjust(logits: Tensor, rules: Sequence[SamplingRule], staging: Staging) -> Tensor:
    """Applies each rule's penalty, offsets and bans, to a copy if there are any."""
    size = logits.shape[1]
    penalties: dict[int, float] = {}  # By index into the flattened logits.
    offsets: dict[int, float] = {}
    masks = {}
    for row, rule in enumerate(rules):
        first = row * size
        banned = list(rule.banned)
        penalties |= {first + token: rule.repetition_penalty for token in rule.repeated}
        offsets |= {first + token: offset for token, offset in rule.offsets.items()}
        if rule.allowed is not None:
            masks[row] = np.unpackbits(rule.allowed, count=size, bitorder="little")
            if masks[row].sum() == masks[row][banned].sum():  # The bans would leave nothing.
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


def _pool(logits: Tensor, rules: Sequence[SamplingRule], staging: Staging) -> Tensor:
    if all(rule.pooled_from is None for rule in rules):
        return logits
    firsts = staging.add([[rule.pooled_from or 0] for rule in rules]).device
    is_pooled = torch.arange(logits.shape[1], device=logits.device) >= firsts
    pooled = logits.masked_fill(~is_pooled, -math.inf)
    best_other = logits.masked_fill(is_pooled, -math.inf).amax(1, keepdim=True)
    return torch.where(pooled.logsumexp(1, keepdim=True) > best_other, pooled, logits)


def _scored(
    logits: Tensor, adjusted: Tensor, rules: Sequence[SamplingRule], staging: Staging
) -> Tensor:
    """Returns the logits that each row's scores are taken from."""
    choices = [[rule.scores_adjusted] for rule in rules]
    if not any(rule.scores_adjusted for rule in rules):
        return logits
    return torch.where(staging.add(choices, np.bool_).device, adjusted, logits)


def _draw(shifted: Tensor, settings: Tensor, *, needs_sort: bool) -> Tensor:
    """Draws from logits whose largest is 0. Only top-k and top-p need a sort."""
    temperature, floor, top_k, top_p, draw = settings[:, :, None].unbind(1)
    size = shifted.shape[1]
    scaled = shifted / temperature.clamp(min=1e-5).float()
    weights = torch.where(scaled >= floor.float(), scaled.exp(), 0)
    if needs_sort:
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
