"""Drafters that find the answer's last tokens in some text, and propose what follows there.

They compare their next draft token with every token that comes, whether or not a step verified it.
So they learn how often they are right for free, and a useless one never costs the model a row.

Tokens are kept as the characters of a `str`, for its fast search.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from glisk.engine.drafts.drafter import NO_DRAFT, AcceptanceRate, Draft

# The acceptance rate after a match of 0, 1, 2... tokens, until an answer shows its own.
NGRAM_PRIORS = (0.0, 0.05, 0.2, 0.35, 0.45, 0.55, 0.6, 0.65, 0.8)
PREDICTION_PRIORS = (0.0, 0.3, 0.6, 0.8, 0.9, 0.95)
PREDICTION_NGRAM = 4
SURE_MATCH = 3  # A match of this many tokens shows where in its prediction an answer is.


def _as_text(tokens: Sequence[int]) -> str:
    return "".join(map(chr, tokens))


class LookupDrafter(ABC):
    """A drafter that follows a match in `_source` until a token differs, then finds another."""

    def __init__(self, priors: Sequence[float]) -> None:
        self._source = ""
        self._cursor: int | None = None  # The place in `_source` of the next draft token.
        self._matched = 0  # This many tokens before the cursor are the answer's last.
        self._priors = priors
        self._rates = [AcceptanceRate() for _ in priors]
        # Where matches of some lengths do worse than their priors, those of the others will too.
        self._hits = 1.0
        self._expected_hits = 1.0

    def propose(self, max_draft_tokens: int) -> Draft:
        if self._cursor is None:
            return NO_DRAFT
        continuation = self._continuation(self._cursor, max_draft_tokens)
        lengths = range(self._matched, self._matched + len(continuation))
        return Draft(list(map(ord, continuation)), list(map(self._probability, lengths)))

    def _continuation(self, cursor: int, max_draft_tokens: int) -> str:
        return self._source[cursor : cursor + max_draft_tokens]

    def _follow(self, token: int) -> int | None:
        """Moves on by one token. Returns its place in the source, if it was the one expected."""
        place = self._cursor
        if place is not None and place < len(self._source):
            hit = self._source[place] == chr(token)
            self._record(self._matched, hit)
            if hit:
                self._cursor = place + 1
                self._matched += 1
                return place
        self._cursor, self._matched = self._find_match()
        return None

    def _probability(self, matched: int) -> float:
        index = min(matched, len(self._priors) - 1)
        trust = min(self._hits / self._expected_hits, 1)
        return self._rates[index].probability(self._priors[index] * trust)

    def _record(self, matched: int, hit: bool) -> None:
        index = min(matched, len(self._priors) - 1)
        self._rates[index].record(hit)
        self._hits += hit
        self._expected_hits += self._priors[index]

    @abstractmethod
    def _find_match(self) -> tuple[int | None, int]:
        """Returns where a match of the answer's last tokens ends in the source, and its length."""


class NgramDrafter(LookupDrafter):
    """Searches the prompt and the answer for n-grams of `min_ngram` to `max_ngram` tokens."""

    def __init__(self, min_ngram: int, max_ngram: int) -> None:
        super().__init__(NGRAM_PRIORS)
        self._lengths = range(min_ngram, max_ngram + 1)

    def begin(self, prompt: Sequence[int]) -> None:
        self._source = _as_text(prompt)

    def accept(self, token: int) -> None:
        self._source += chr(token)
        self._follow(token)

    def _continuation(self, cursor: int, max_draft_tokens: int) -> str:
        """Repeats a match near the source's end, since accepted tokens will join the source."""
        repeated = super()._continuation(cursor, max_draft_tokens) * max_draft_tokens
        return repeated[:max_draft_tokens]

    def _find_match(self) -> tuple[int | None, int]:
        """Finds the latest of the longest matches."""
        text = self._source
        found: tuple[int | None, int] = (None, 0)
        end = len(text) - 1
        for length in self._lengths:
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length
            found = (end, length)
        return found


class PredictionDrafter(LookupDrafter):
    """Searches the text that the caller expects the answer to be."""

    def __init__(self, prediction: Sequence[int]) -> None:
        super().__init__(PREDICTION_PRIORS)
        self._source = _as_text(prediction)
        self._cursor = 0
        self._recent = ""  # The answer's last tokens.
        self._reached = 0  # Where the latest sure match ended.
        self._accepted: set[int] = set()

    @property
    def accepted_tokens(self) -> int:
        """How many of the prediction's tokens the answer had where they were expected."""
        return len(self._accepted)

    @property
    def rejected_tokens(self) -> int:
        return len(self._source) - len(self._accepted)

    def begin(self, prompt: Sequence[int]) -> None:
        pass

    def accept(self, token: int) -> None:
        self._recent = (self._recent + chr(token))[-PREDICTION_NGRAM:]
        place = self._follow(token)
        if place is None:
            return
        self._accepted.add(place)
        if self._matched >= SURE_MATCH:
            self._reached = place + 1

    def _find_match(self) -> tuple[int | None, int]:
        """Finds the first of the longest matches from where the answer was, or else one before."""
        for length in range(len(self._recent), 0, -1):
            ngram = self._recent[-length:]
            start = self._source.find(ngram, max(self._reached - length + 1, 0))
            if start < 0:
                start = self._source.rfind(ngram, 0, self._reached)
            if start >= 0:
                return start + length, length
        return None, 0
