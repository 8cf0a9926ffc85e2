"""A mixture of experts in six launches, whose shapes do not depend on what is chosen.

Each token's choices are made and then listed by expert. Two grouped matmuls with a gate between
them give a row for each choice, and a token's rows are summed in the order of its choices.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from glisk.backends.torch.handles import TorchExperts
from glisk.backends.torch.kernels.matmul import Grouping, grouped_linear
from glisk.backends.torch.kernels.rows import act_and_mul

BLOCK_CHOICES = 1024
SUM_COLUMNS = 1024


@triton.jit
def _first_best(scores: tl.tensor, among: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """Returns the lowest number that has the highest score. No score may be NaN."""
    best = tl.max(tl.where(among, scores, float("-inf")))
    return tl.min(tl.where(among & (scores == best), numbers, 2147483647))


@triton.jit
def _route(
    logits: tl.tensor,
    biases: tl.tensor,
    gains: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    COUNT: tl.constexpr,
    PADDED: tl.constexpr,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    TOP_K: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISES: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    """Chooses a token's experts, each as an index among the held ones, or -1. The choices differ
    even if the logits are not finite, as those of a graph's padding may be.
    """
    token = tl.program_id(0).to(tl.int64)
    number = tl.arange(0, PADDED)
    valid = number < COUNT
    logit = tl.load(logits + token * COUNT + number, valid, float("-inf")).to(tl.float32)
    if SIGMOID:
        probabilities = tl.sigmoid(logit)
    else:
        probabilities = tl.exp(logit - tl.max(logit))
        probabilities /= tl.sum(probabilities)
    scores = probabilities + tl.load(biases + number, valid, 0.0)
    scores = tl.where(scores == scores, scores, 0.0)
    if TOP_GROUPS < GROUPS:
        group = number // (COUNT // GROUPS)
        group_scores = tl.zeros((PADDED,), tl.float32)  # Of each expert's group.
        for index in range(GROUPS):
            inside = group == index
            first = number == _first_best(scores, inside, number)
            second = number == _first_best(scores, inside & ~first, number)
            best_two = tl.sum(tl.where(first | second, scores, 0.0))
            group_scores = tl.where(inside, best_two, group_scores)
        masked = valid
        for _ in range(TOP_GROUPS):
            masked &= group != _first_best(group_scores, masked, group)
        scores = tl.where(masked, float("-inf"), scores)
    order = tl.full((PADDED,), -1, tl.int32)  # Among the token's choices.
    for rank in range(TOP_K):
        order = tl.where(number == _first_best(scores, valid & (order < 0), number), rank, order)
    chosen = order >= 0
    if NORMALISES:
        probabilities /= tl.maximum(tl.sum(tl.where(chosen, probabilities, 0.0)), 1e-12)
    at = token * TOP_K + order
    is_held = (number >= FIRST) & (number < FIRST + HELD)
    tl.store(choices + at, tl.where(is_held, number - FIRST, -1), chosen)
    tl.store(weights + at, probabilities * tl.load(gains + number, valid, 0.0), chosen)


@triton.jit(do_not_specialize=["tokens"])
def _list_members(
    choices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    tokens: tl.tensor,
    TOP_K: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    expert = tl.program_id(0)
    count = tl.zeros((), tl.int32)
    for start in range(0, tokens * TOP_K, WIDTH):
        row = start + tl.arange(0, WIDTH)
        own = tl.load(choices + row, row < tokens * TOP_K, -1) == expert
        ones = own.to(tl.int32)
        tl.store(members + expert * tokens + count + tl.cumsum(ones, 0) - 1, row, own)
        count += tl.sum(ones)
    tl.store(counts + expert, count)


@triton.jit
def _add_results(
    results: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = column < WIDTH
    total = tl.load(out + token * stride + column, inside, 0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        row = token * TOP_K + rank
        is_held = tl.load(choices + row) >= 0
        result = tl.load(results + row * WIDTH + column, inside & is_held, 0.0).to(tl.float32)
        if weights is not None:
            result *= tl.load(weights + row)
        total += result
    tl.store(out + token * stride + column, total.to(out.dtype.element_ty), inside)


def add_experts(x: Tensor, logits: Tensor, experts: TorchExperts, add_to: Tensor) -> None:
    tokens, width = x.shape
    if not tokens:
        return
    choices, weights = _choose(logits, experts)
    grouping = _group(choices, experts)
    before, after = (weights, None) if experts.routing.scales_input else (None, weights)
    hidden = act_and_mul(grouped_linear(x, experts.gate_up, grouping, before), experts.activation)
    results = grouped_linear(hidden, experts.down, grouping)
    _add_results[tokens, triton.cdiv(width, SUM_COLUMNS)](
        *(results, choices, after, add_to, add_to.stride(0)),
        WIDTH=width,
        TOP_K=experts.top_k,
        COLUMNS=SUM_COLUMNS,
    )


def _choose(logits: Tensor, experts: TorchExperts) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    choices = logits.new_empty(tokens, experts.top_k, dtype=torch.int32)
    weights = logits.new_empty(tokens, experts.top_k, dtype=torch.float32)
    _route[(tokens,)](
        *(logits.contiguous(), experts.biases, experts.gains, choices, weights),
        COUNT=count,
        PADDED=triton.next_power_of_2(count),
        FIRST=experts.held.start,
        HELD=len(experts.held),
        TOP_K=experts.top_k,
        SIGMOID=experts.routing.sigmoid,
        NORMALISES=experts.routing.normalises,
        GROUPS=experts.routing.groups,
        TOP_GROUPS=experts.routing.top_groups,
        num_warps=1,
    )
    return choices, weights


def _group(choices: Tensor, experts: TorchExperts) -> Grouping:
    tokens, top_k = choices.shape
    padded = triton.next_power_of_2(max(2, len(experts.held)))
    members = choices.new_empty(padded, tokens)
    counts = choices.new_empty(padded)
    _list_members[(padded,)](choices, members, counts, tokens, TOP_K=top_k, WIDTH=BLOCK_CHOICES)
    rows = tokens * top_k
    return Grouping(members, counts, len(experts.held), rows, rows / len(experts.biases))
