"""Video pruning: choosing tokens (EVS) or whole frame groups, and removing the rest."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np
from PIL import Image

from glisk.prompt.prompt import Pixels, Prompt
from glisk.utils.types import Floats, Ints

THUMBNAIL = (64, 64)  # Coarse enough to average away sensor and codec noise.


def retained_count(total: int, rate: float, minimum: int) -> int:
    """Returns floor(total * (1 - rate)), exactly: in floats, 10 * (1 - 0.9) is below 1."""
    return max(minimum, math.floor(total * (1 - Fraction(str(rate)))))


def dissimilarity(previous: Floats, current: Floats) -> Floats:
    """Returns 1 - cosine between the embeddings of each cell in two consecutive frame groups."""
    a, b = previous.astype(np.float64), current.astype(np.float64)
    lengths = np.sqrt((a * a).sum(1) * (b * b).sum(1))
    return np.asarray(1 - (a * b).sum(1) / np.maximum(lengths, 1e-30), np.float32)


def select_tokens(scores: Sequence[Floats], keep: int) -> list[Ints]:
    """Returns the retained rows of each group after the first, given their dissimilarity. The first
    is kept whole, and counts towards `keep`. This is Efficient Video Sampling (arXiv 2510.14624).
    """
    size = len(scores[0])
    chosen = np.zeros(len(scores) * size, bool)
    most_dissimilar = np.argsort(-np.concatenate(scores), kind="stable")
    chosen[most_dissimilar[: keep - size]] = True
    return [np.flatnonzero(group).astype(np.int32) for group in chosen.reshape(-1, size)]


def prune(prompt: Prompt, rows: Mapping[int, Ints]) -> Prompt:
    """Keeps only these rows of these spans. Each retained token keeps its position."""
    kept = np.ones(len(prompt), bool)
    spans = []
    dropped = 0
    for index, span in enumerate(prompt.spans):
        shorter = replace(span, start=span.start - dropped)
        if index in rows:
            is_retained = np.isin(span.rows, rows[index])
            kept[span.start : span.stop] = is_retained
            shorter = replace(shorter, rows=np.array(span.rows, np.int32)[is_retained])
            dropped += len(span.rows) - len(shorter.rows)
        if len(shorter.rows):
            spans.append(shorter)
    ids = prompt.token_ids[kept]
    positions = prompt.positions[:, kept]
    return replace(prompt, token_ids=ids, positions=positions, spans=tuple(spans), prunings=())


def select_frame_groups(groups: Sequence[Pixels], rate: float) -> list[int]:
    """Returns the frame groups that survive. The first always does. The one that differs least from
    the kept one before it is dropped, and its successor is compared anew, so slow change adds up.
    """
    keep = retained_count(len(groups), rate, 1)
    kept = list(range(len(groups)))
    if keep == len(groups):
        return kept
    small = [
        np.array([Image.fromarray(f).resize(THUMBNAIL, Image.Resampling.BOX) for f in group], float)
        for group in groups
    ]

    def change(index: int) -> float:
        return float(np.abs(small[kept[index]] - small[kept[index - 1]]).mean())

    changes = [math.inf, *map(change, range(1, len(kept)))]
    while len(kept) > keep:
        index = int(np.argmin(changes))
        del kept[index]
        del changes[index]
        if index < len(kept):
            changes[index] = change(index)
    return kept
