"""Puts the matches of two models and of exact words on one scale.

Models' cosines differ in both size and spread. So each is counted in standard deviations above what
unrelated queries get from the same entries, less what the best of so many would get by chance. Zero
is thus as good as luck, for a thousand passages as for ten photos.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glisk.tasks.search.entries import Space
from glisk.tasks.search.index import Ids, SearchIndex
from glisk.utils.types import Floats

SAMPLED_ROWS = 256  # Of each batch of vectors, for the probes.
MIN_SPREAD = 0.01
# In standard deviations: for a passage that has all the words, and for having them in a row.
WORDS_WORTH, PHRASE_WORTH = 4, 3
MIN_PHRASE_TERMS = 3
MAX_TERMS = 32


class Matches(NamedTuple):
    ids: Ids  # Ascending.
    scores: Floats


def cosines(index: SearchIndex, space: Space, query: Floats) -> Matches:
    parts = [(ids, vectors @ query) for ids, vectors in index.vectors(space)]
    return Matches(*map(np.concatenate, zip(*parts, strict=True)))


def margins(index: SearchIndex, space: Space, query: Floats, probes: Floats) -> Matches:
    """Returns by how much each entry is nearer to the query than chance would bring one."""
    parts = []
    for ids, vectors in index.vectors(space):
        sample = vectors[:: math.ceil(len(vectors) / SAMPLED_ROWS)]
        parts.append((ids, vectors @ query, sample @ probes.T))
    ids, own, by_chance = map(np.concatenate, zip(*parts, strict=True))
    deviations = (own - by_chance.mean()) / max(by_chance.std(), MIN_SPREAD)
    return Matches(ids, deviations - math.sqrt(2 * math.log(len(ids))))


def terms_of(query: str) -> list[str]:
    return [term for term in query.split() if any(map(str.isalnum, term))][:MAX_TERMS]


def with_exact_words(index: SearchIndex, matches: Matches, terms: Sequence[str]) -> Matches:
    """Raises the passages that have the query's words. Rare ones count more than common ones."""
    count = len(matches.ids)
    matched = np.zeros(count, np.float32)
    total = 0.0
    for term in set(terms):
        has_it = np.isin(matches.ids, index.having(term))
        rarity = math.log((count + 1) / (has_it.sum() + 0.5))
        matched += rarity * has_it
        total += rarity
    scores = matches.scores + WORDS_WORTH * (matched / (total or 1)) ** 2
    if len(terms) >= MIN_PHRASE_TERMS:
        scores += PHRASE_WORTH * np.isin(matches.ids, index.having(" ".join(terms)))
    return Matches(matches.ids, scores)


def as_score(margin: float) -> float:
    """Maps a margin to between 0 and 1, where a half is what chance would give."""
    return (1 + math.tanh(margin / 4)) / 2
