"""Draws tokens at random on the device. Only rows that have top-p without top-k are sorted."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from glisk.backends.sampling import NEGLIGIBLE_LOGIT, SamplingRule
from glisk.backends.torch.staging import Staging

RUN = 256  # Tokens whose weights are summed in float32. Only the sums of runs need float64.


class RandomSampler:
    """Samples the rows with a temperature, ordered as those with top-k, top-p, then neither."""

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
