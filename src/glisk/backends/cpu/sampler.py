"""Chooses a token from one row of logits."""

import math

import numpy as np

from glisk.backends.ops import Floats
from glisk.backends.sampling import NEGLIGIBLE, Sampled, SamplingRule, Scored


def sample(logits: Floats, rule: SamplingRule) -> Sampled:
    adjusted = _adjust(logits, rule)
    token = int(adjusted.argmax())  # The first NaN, if there is one.
    if not math.isfinite(adjusted.item(token)):
        raise ArithmeticError("the model gave no finite logit for any allowed token")
    if rule.temperature > 0:
        token = _draw((adjusted - adjusted[token]) / np.float32(rule.temperature), rule)
    return Sampled(token, () if rule.logprobs is None else _score(logits, token, rule.logprobs))


def _adjust(logits: Floats, rule: SamplingRule) -> Floats:
    moved = rule.repeated or rule.offsets or rule.allowed is not None
    if not (moved or (rule.banned and (rule.temperature or int(logits.argmax()) in rule.banned))):
        return logits
    logits = logits.copy()
    if rule.repeated:
        ids = np.fromiter(rule.repeated, np.intp)
        seen, penalty = logits[ids], rule.repetition_penalty
        logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
    if rule.offsets:
        logits[list(rule.offsets)] += np.fromiter(rule.offsets.values(), np.float32)
    banned = list(rule.banned)
    if rule.allowed is not None:
        allowed = np.unpackbits(rule.allowed, count=len(logits), bitorder="little").view(bool)
        logits[~allowed] = -np.inf
        if allowed.sum() == allowed[banned].sum():
            return logits
    logits[banned] = -np.inf
    return logits


def _draw(scaled: Floats, rule: SamplingRule) -> int:
    """`scaled` is at most 0."""
    floor = max(NEGLIGIBLE, np.log(rule.min_p)) if rule.min_p else NEGLIGIBLE
    ids = np.flatnonzero(scaled >= floor)
    if 0 < rule.top_k < len(ids):
        ids = ids[scaled[ids] >= np.partition(scaled[ids], -rule.top_k)[-rule.top_k]]
    weights = np.exp(scaled[ids])
    if rule.top_p < 1:
        ranked = np.sort(weights)[::-1]
        mass = ranked.cumsum(dtype=np.float64)
        kept = weights >= ranked[mass.searchsorted(rule.top_p * mass[-1])]
        ids, weights = ids[kept], weights[kept]
    mass = weights.cumsum(dtype=np.float64)
    return int(ids[min(int(mass.searchsorted(rule.draw * mass[-1], "right")), len(ids) - 1)])


def _score(logits: Floats, token: int, count: int) -> tuple[Scored, ...]:
    top = logits.max()
    log_total = float(top) + float(np.log(np.exp(logits - top).sum(dtype=np.float64)))
    scores = [
        Scored(token, float(logits[token]) - log_total, int((logits > logits[token]).sum()) + 1)
    ]
    if count := min(count, len(logits)):
        ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        best = ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()
        scores += [Scored(i, float(logits[i]) - log_total, rank) for rank, i in enumerate(best, 1)]
    return tuple(scores)
