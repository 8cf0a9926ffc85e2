"""Times words by where the alignment heads of cross-attention look while they are written."""

import codecs
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from glisk.utils.types import Floats

MEDIAN_WIDTH = 7


class WordTokens(NamedTuple):
    """A word is spoken in tokens [start, stop). Punctuation after it is in its text alone."""

    text: str
    start: int
    stop: int


def entry_columns(weights: Floats) -> NDArray[np.intp]:
    """Takes [heads, tokens, source rows]. Returns the source row at which each token starts."""
    deviations = weights - weights.mean(axis=1, keepdims=True)
    standard = deviations / np.maximum(weights.std(axis=1, keepdims=True), 1e-20)
    return _best_path(-np.mean([_median_filtered(head) for head in standard], axis=0))


def _median_filtered(rows: Floats) -> Floats:
    reach = MEDIAN_WIDTH // 2
    padded = np.pad(rows, [(0, 0), (reach, reach)], "reflect")
    return np.sort(sliding_window_view(padded, MEDIAN_WIDTH, axis=1))[..., reach]


def _best_path(costs: Floats) -> NDArray[np.intp]:
    """Dynamic time warping: finds the cheapest path between opposite corners that only goes right,
    down or both. Returns the column at which it enters each row.
    """
    rows, columns = costs.shape
    sums = np.pad(costs.cumsum(axis=1, dtype=np.float64), [(0, 0), (1, 0)])
    totals = np.full((rows + 1, columns + 1), np.inf)  # With a border before the first cell.
    totals[0, 0] = 0
    entries = np.empty((rows, columns))  # To enter at a column, less the row's costs before it.
    for row in range(rows):
        entries[row] = np.minimum(totals[row, :-1], totals[row, 1:]) - sums[row, :-1]
        totals[row + 1, 1:] = np.minimum.accumulate(entries[row]) + sums[row, 1:]
    path = np.empty(rows, np.intp)
    column = columns - 1
    for row in reversed(range(rows)):
        path[row] = column = int(entries[row, : column + 1].argmin())
        if totals[row, column] <= totals[row, column + 1]:
            column -= 1
    return path


def split_words(tokens: Sequence[bytes], *, spaced: bool) -> list[WordTokens]:
    """In a language that is not `spaced`, each token that completes a character ends a word."""
    words: list[WordTokens] = []
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    start = 0
    text = ""
    for stop, data in enumerate(tokens, 1):
        text += decoder.decode(data, final=stop == len(tokens))
        if decoder.getstate()[0]:  # A character is not yet whole.
            continue
        is_mark = all(unicodedata.category(character)[0] == "P" for character in text)
        if not words or text.startswith(" ") or not (spaced or is_mark):
            words.append(WordTokens(text, start, stop))
        else:
            last = words[-1]
            words[-1] = WordTokens(last.text + text, last.start, last.stop if is_mark else stop)
        start = stop
        text = ""
    return words
