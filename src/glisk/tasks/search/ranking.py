"""Puts the matches of two models and of exact words on one scale.

Models' cosines differ in both size and spread. So each is counted in standard deviations of what
unrelated queries, the probes, get from the same entries. Zero is the best that a typical probe
finds there, so it is as good as luck, among a thousand passages as among ten photos.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from glisk.tasks.search.entries import Space
from glisk.tasks.search.index import Ids, SearchIndex
from glisk.utils.types import Floats

# Among thousands of photos the probes find real matches, which begin at about this many deviations.
MAX_LUCK = {Space.PICTURES: 2.5, Space.TEXTS: math.inf}
MIN_SPREAD = 0.01
# In standard deviations: for a passage that has all the words, and for having them in a row.
WORDS_WORTH, PHRASE_WORTH = 4, 3
MIN_PHRASE_TERMS = 3
MAX_TERMS = 32


class Matches(NamedTuple):
    ids: Ids  # Ascending.
    scores: Floats


def cosines(index: SearchIndex, space: Space, query: Floats) -> Matches:
    """Returns each entry's cosine with a vector, or with each column of a matrix."""
    parts = [(ids, vectors @ query) for ids, vectors in index.vectors(space)]
    return Matches(*map(np.concatenate, zip(*parts, strict=True)))


def margins(index: SearchIndex, space: Space, query: Floats, probes: Floats) -> Matches:
    """Returns by how much each entry is nearer to the query than chance would bring one."""
    queries = np.vstack([query, probes]).T
    ids, found = cosines(index, space, queries)
    by_chance = found[:, 1:]
    deviations = (found - by_chance.mean()) / max(by_chance.std(), MIN_SPREAD)
    luck = np.median(deviations[:, 1:].max(axis=0))
    return Matches(ids, deviations[:, 0] - min(luck, MAX_LUCK[space]))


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
