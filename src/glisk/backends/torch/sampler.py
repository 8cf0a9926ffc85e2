"""Chooses a batch's tokens on the device, by the same rules and draws as the CPU's sampler."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glisk.backends.sampling import NEGLIGIBLE_LOGIT, SampledToken, SamplingRule, TokenLogprob
from glisk.backends.torch.staging import Staging, start_download

RUN = 256  # Tokens whose weights are summed in float32. Only the sums of runs need float64.


class PendingSamples(NamedTuple):
    tokens: Tensor  # One for each row, on the device.
    wait: Callable[[], list[SampledToken | None]]


def start(logits: Tensor, rules: Sequence[SamplingRule], staging: Staging) -> PendingSamples:
    """Queues the choice of a token from each row, and the copy of one small table to the host."""
    logits = logits.float()
    random_sampler = RandomSampler(rules, logits.shape[1], staging)
    adjusted = _pool(_adjust(logits, rules, staging), rules, staging)
    best, tokens = adjusted.max(1, keepdim=True)
    random_sampler.replace(tokens, adjusted, best)
    if any(rule.forced is not None for rule in rules):
        forced = staging.add([[-1 if r.forced is None else r.forced] for r in rules], np.int64)
        tokens = torch.where(forced.device < 0, tokens, forced.device)
    columns = [best, tokens]
    wanted = [rule.logprobs for rule in rules if rule.logprobs is not None]
    if wanted:
        logprobs = _logprob_logits(logits, adjusted, rules, staging).log_softmax(1)
        chosen = logprobs.gather(1, tokens)
        ranks = (logprobs > chosen).sum(1, keepdim=True) + 1
        top_logprobs, top_tokens = logprobs.topk(min(max(wanted), logits.shape[1]))
        columns += [chosen, ranks, top_logprobs, top_tokens]
    table = start_download(torch.cat([column.double() for column in columns], 1))
    return PendingSamples(tokens[:, 0], lambda: list(map(_read, table().tolist(), rules)))


def _read(row: list[float], rule: SamplingRule) -> SampledToken | None:
    """Unpacks one row of the table that is copied to the host."""
    best, token, *rest = row
    if not math.isfinite(best):
        return None
    if rule.logprobs is None:
        return SampledToken(int(token))
    logprob, rank, *top = rest
    count = len(top) // 2
    scores = [TokenLogprob(int(token), logprob, int(rank))]
    for index in range(min(count, rule.logprobs)):
        scores.append(TokenLogprob(int(top[count + index]), top[index], index + 1))
    return SampledToken(int(token), tuple(scores))


def _adjust(logits: Tensor, rules: Sequence[SamplingRule], staging: Staging) -> Tensor:
    """Applies each rule's penalty, offsets and bans, to a copy if there are any."""
    size = logits.shape[1]
    seen = []  # Indices into the flattened logits, like the keys of `offsets`.
    offsets: dict[int, float] = {}
    masks = {}
    for row, rule in enumerate(rules):
        first = row * size
        seen.append(first + np.fromiter(rule.repeated, np.int64, len(rule.repeated)))
        offsets |= {first + token: offset for token, offset in rule.offsets.items()}
        if rule.allowed is not None:
            masks[row] = rule.allowed[: math.ceil(size / 8)]
        if _bans_leave_a_token(rule, size):
            offsets |= {first + token: -math.inf for token in rule.banned}
    counts = list(map(len, seen))
    if not (any(counts) or offsets or masks):
        return logits
    repeated = staging.add(np.concatenate(seen), np.int64)
    penalty = staging.add(np.repeat([r.repetition_penalty for r in rules], counts), np.float32)
    shifted, masked = (staging.add(list(indices), np.int64) for indices in (offsets, masks))
    offset = staging.add(list(offsets.values()), np.float32)
    packed = staging.add(list(masks.values()), np.uint8)
    logits = logits.clone(memory_format=torch.contiguous_format)
    flat = logits.view(-1)
    before, factor = flat[repeated.device], penalty.device
    flat[repeated.device] = torch.where(before > 0, before / factor, before * factor)
    flat[shifted.device] += offset.device
    if masks:
        ruled_out = _unpack_bits(packed.device)[:, :size] == 0
        logits[masked.device] = logits[masked.device].masked_fill(ruled_out, -math.inf)
    return logits


def _bans_leave_a_token(rule: SamplingRule, size: int) -> bool:
    if rule.allowed is None or not rule.banned:
        return True
    left = np.unpackbits(rule.allowed, count=size, bitorder="little")
    left[list(rule.banned)] = 0
    return bool(left.any())


def _unpack_bits(packed: Tensor) -> Tensor:
    """Gives each bit of each row a byte, lowest bit first."""
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts & 1).flatten(1)


def _pool(logits: Tensor, rules: Sequence[SamplingRule], staging: Staging) -> Tensor:
    if all(rule.pooled_from is None for rule in rules):
        return logits
    firsts = staging.add([[rule.pooled_from or 0] for rule in rules]).device
    is_pooled = torch.arange(logits.shape[1], device=logits.device) >= firsts
    pooled = logits.masked_fill(~is_pooled, -math.inf)
    best_other = logits.masked_fill(is_pooled, -math.inf).amax(1, keepdim=True)
    return torch.where(pooled.logsumexp(1, keepdim=True) > best_other, pooled, logits)


def _logprob_logits(
    logits: Tensor, adjusted: Tensor, rules: Sequence[SamplingRule], staging: Staging
) -> Tensor:
    """Returns the logits from which each row's logprobs are computed."""
    if not any(rule.scores_adjusted for rule in rules):
        return logits
    choices = staging.add([[rule.scores_adjusted] for rule in rules], np.bool_)
    return torch.where(choices.device, adjusted, logits)


class RandomSampler:
    """Samples the rows with a temperature, ordered as those with top-k, top-p, then neither.
    Only rows that have top-p without top-k are sorted.
    """

    def __init__(self, rules: Sequence[SamplingRule], size: int, staging: Staging) -> None:
        drawn = {row: rule for row, rule in enumerate(rules) if rule.temperature}
        top_k = [row for row, rule in drawn.items() if 0 < rule.top_k < size]
        top_p = [row for row in sorted(drawn.keys() - top_k) if drawn[row].top_p < 1]
        rows = [*top_k, *top_p, *sorted(drawn.keys() - top_k - set(top_p))]
        self._top_k = slice(0, len(top_k))
        self._top_p = slice(len(top_k), len(top_k) + len(top_p))
        self._largest_k = max((drawn[row].top_k for row in top_k), default=0)
        settings = [_settings(row, drawn[row], size) for row in rows]
        self._settings = staging.add(settings, np.float64) if rows else None

    def replace(self, tokens: Tensor, logits: Tensor, best: Tensor) -> None:
        """Puts drawn tokens in place of the greedy `tokens`, whose logits are `best`."""
        if self._settings is None:
            return
        row, temperature, floor, top_k, top_p, draw = self._settings.device[:, :, None].unbind(1)
        rows = row[:, 0].long()
        scaled = (logits[rows] - best[rows]) / temperature.float()
        weights = torch.where(scaled >= floor.float(), scaled.exp(), 0)
        if self._largest_k:
            own = self._top_k
            largest = weights[own].topk(self._largest_k).values
            _truncate(weights[own], largest, top_k[own], top_p[own])
        if self._top_p.stop > self._top_p.start:
            own = self._top_p
            largest = weights[own].sort(descending=True).values
            _truncate(weights[own], largest, top_k[own], top_p[own])
        tokens[rows] = _draw(weights, draw).clamp(max=logits.shape[1] - 1)


def _settings(row: int, rule: SamplingRule, size: int) -> tuple[float, ...]:
    floor = max(NEGLIGIBLE_LOGIT, math.log(rule.min_p)) if rule.min_p else NEGLIGIBLE_LOGIT
    top_k = min(rule.top_k or size, size)
    return row, max(rule.temperature, 1e-5), floor, top_k, rule.top_p, rule.draw


def _truncate(weights: Tensor, largest: Tensor, top_k: Tensor, top_p: Tensor) -> None:
    """Zeroes what top-k and then top-p leave out, but keeps ties with a kept token. `largest` has
    at least each row's k largest weights, in descending order.
    """
    weights.masked_fill_(weights < largest.gather(1, top_k.long() - 1), 0)
    wanted = top_p * _runs(weights).sum(2).double().sum(1, keepdim=True)
    last = torch.searchsorted(largest.cumsum(1, dtype=torch.float64), wanted)
    minimum = largest.gather(1, last.clamp(max=largest.shape[1] - 1))
    weights.masked_fill_((weights < minimum) & (top_p < 1), 0)


def _runs(weights: Tensor) -> Tensor:
    return functional.pad(weights, (0, -weights.shape[1] % RUN)).view(len(weights), -1, RUN)


def _draw(weights: Tensor, draw: Tensor) -> Tensor:
    """Finds the run that holds each row's draw, and then the token within that run."""
    runs = _runs(weights)
    sums = runs.sum(2).double()
    wanted = draw * sums.sum(1, keepdim=True)
    run = _first_past(sums, wanted)
    before = (sums.cumsum(1) - sums).gather(1, run)
    own = runs.gather(1, run[:, :, None].expand(-1, 1, RUN))[:, 0]
    return run * RUN + _first_past(own.double(), wanted - before)


def _first_past(weights: Tensor, wanted: Tensor) -> Tensor:
    """Returns where the running sum first exceeds `wanted`, or else the largest weight's index."""
    # A parallel sum need not be monotonic, so an index of zero weight is excluded outright.
    passed = (weights.cumsum(1) > wanted) & (weights > 0)
    found, indices = passed.to(torch.uint8).max(1, keepdim=True)
    return torch.where(found > 0, indices, weights.argmax(1, keepdim=True))
