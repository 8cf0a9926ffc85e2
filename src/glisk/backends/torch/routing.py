"""Chooses each token's experts, on the device."""

import torch
from torch import Tensor

from glisk.backends.sources import Routing


def _best(scores: Tensor, count: int) -> Tensor:
    """Of equals, the first comes first."""
    return scores.argsort(dim=-1, descending=True, stable=True)[..., :count]


def _within_best_groups(scores: Tensor, routing: Routing) -> Tensor:
    grouped = torch.unflatten(scores, 1, (routing.groups, -1))
    merits = grouped.gather(2, _best(grouped, 2)).sum(2)
    shut = torch.full_like(merits, -torch.inf).scatter_(1, _best(merits, routing.top_groups), 0)
    return (grouped + shut[..., None]).flatten(1)


def route(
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
