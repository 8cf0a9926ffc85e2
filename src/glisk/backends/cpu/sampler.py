"""Chooses a token from one row of logits."""

import math

import numpy as np

from glisk.backends.sampling import NEGLIGIBLE_LOGIT, SampledToken, SamplingRule, TokenLogprob
from glisk.utils.types import Floats


def sample(logits: Floats, rule: SamplingRule) -> SampledToken | None:
    """Samples a token by the rule, or returns None if no allowed token has a finite logit."""
    adjusted = _adjust(logits, rule) if _needs_adjusting(logits, rule) else logits
    if rule.pooled_from is not None:
        adjusted = _pool(adjusted, rule.pooled_from)
    token = int(adjusted.argmax())  # The first NaN, if there is one.
    if not math.isfinite(adjusted.item(token)):
        return None
    if rule.forced is not None:
        token = rule.forced
    elif rule.temperature > 0:
        token = _draw((adjusted - adjusted[token]) / np.float32(rule.temperature), rule)
    if rule.logprobs is None:
        return SampledToken(token)
    scored = adjusted if rule.scores_adjusted else logits
    return SampledToken(token, _logprobs(scored, token, rule.logprobs))


def _needs_adjusting(logits: Floats, rule: SamplingRule) -> bool:
    if rule.repeated or rule.offsets or rule.allowed is not None or rule.scores_adjusted:
        return True
    if not rule.banned:
        return False
    return rule.temperature > 0 or int(logits.argmax()) in rule.banned


def _adjust(logits: Floats, rule: SamplingRule) -> Floats:
    """Returns a copy with the rule's penalty, offsets and bans applied."""
    logits = logits.copy()
    if rule.repeated:
        ids = np.fromiter(rule.repeated, np.intp)
        seen = logits[ids]
        penalty = rule.repetition_penalty
        logits[ids] = np.where(seen > 0, seen / penalty, seen * penalty)
    if rule.offsets:
        logits[list(rule.offsets)] += np.fromiter(rule.offsets.values(), np.float32)
    banned = list(rule.banned)
    if rule.allowed is not None:
        allowed = np.unpackbits(rule.allowed, count=len(logits), bitorder="little").view(bool)
        logits[~allowed] = -np.inf
        if allowed.sum() == allowed[banned].sum():  # The bans would leave nothing.
            return logits
    logits[banned] = -np.inf
    return logits


def _pool(logits: Floats, first: int) -> Floats:
    if not np.logaddexp.reduce(logits[first:]) > logits[:first].max():
        return logits
    pooled = logits.copy()
    pooled[:first] = -np.inf
    return pooled


def _draw(scaled: Floats, rule: SamplingRule) -> int:
    """Applies min-p, top-k and top-p to logits whose largest is 0, and draws a token."""
    floor = max(NEGLIGIBLE_LOGIT, np.log(rule.min_p)) if rule.min_p else NEGLIGIBLE_LOGIT
    ids = np.flatnonzero(scaled >= floor)
    if 0 < rule.top_k < len(ids):
        kth_largest = np.partition(scaled[ids], -rule.top_k)[-rule.top_k]
        ids = ids[scaled[ids] >= kth_largest]
    weights = np.exp(scaled[ids])
    if rule.top_p < 1:
        ranked = np.sort(weights)[::-1]
        mass = ranked.cumsum(dtype=np.float64)
        kept = weights >= ranked[mass.searchsorted(rule.top_p * mass[-1])]
        ids = ids[kept]
        weights = weights[kept]
    mass = weights.cumsum(dtype=np.float64)
    index = int(mass.searchsorted(rule.draw * mass[-1], "right"))
    return int(ids[min(index, len(ids) - 1)])


def _logprobs(logits: Floats, token: int, count: int) -> tuple[TokenLogprob, ...]:
    """Returns the logprobs of the chosen token, and then of the `count` likeliest."""
    top = logits.max()
    log_total = float(top) + float(np.log(np.exp(logits - top).sum(dtype=np.float64)))
    rank = int((logits > logits[token]).sum()) + 1
    scores = [TokenLogprob(token, float(logits[token]) - log_total, rank)]
    if count := min(count, len(logits)):
        ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        best = ids[np.argsort(-logits[ids], kind="stable")[:count]].tolist()
        for rank, i in enumerate(best, 1):
            scores.append(TokenLogprob(i, float(logits[i]) - log_total, rank))
    return tuple(scores)
