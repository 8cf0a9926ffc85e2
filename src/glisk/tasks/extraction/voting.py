"""Decides a field from its answers, and says how sure that is."""

import difflib
import math
from collections.abc import Sequence
from typing import NamedTuple

from glisk.tasks.extraction.answers import Value, Vote

DOUBTFUL = 0.78  # A confidence under this is flagged.
INVENTED = 0.2  # Under this, the model was only guessing.
OVERWHELMING = 0.9  # Such a vote stands even if the model says that there is no such thing.
UNPROVEN = 0.5  # The most that a value gets which has anything else against it.
ALIKE = 0.8
MIN_PART = 4  # Characters of a text that counts as a part of a longer one.
# Averaged log-odds are timid: at twice their size they are about as often right as they say.
ODDS_GAIN = 2
NOT_FOUND = "not found"
MAYBE_ABSENT = "may not be there"


class Verdict(NamedTuple):
    value: Value
    confidence: float
    flag: str = ""

    def doubted(self, flag: str) -> "Verdict":
        return Verdict(self.value, min(self.confidence, UNPROVEN), flag)


def letters(text: str) -> str:
    return "".join(filter(str.isalnum, text.casefold()))


def _agree(first: Value, second: Value, is_text: bool) -> bool:
    if first == second or not is_text:
        return first == second
    shorter, longer = sorted([letters(str(first)), letters(str(second))], key=len)
    if shorter == longer or len(shorter) < MIN_PART:
        return shorter == longer
    if any(map(str.isdigit, shorter)):  # One wrong character makes another code.
        return shorter in longer and not longer.replace(shorter, "", 1).isdigit()
    return shorter in longer or difflib.SequenceMatcher(None, shorter, longer).ratio() > ALIKE


def by_votes(votes: Sequence[Vote], *, is_text: bool, is_present: bool) -> Verdict:
    """Returns the value that most weight agrees with. Its confidence is that weight's share."""
    candidates = [vote for vote in votes if vote.is_reading] or votes

    def support(vote: Vote) -> float:
        agreeing = (each.weight for each in candidates if _agree(vote.value, each.value, is_text))
        return sum(agreeing) / len(votes)

    best = max(candidates, key=lambda vote: (support(vote), not vote.problem, vote.weight))
    verdict = Verdict(best.value, support(best))
    least = INVENTED if is_present else OVERWHELMING
    if best.value == "" or verdict.confidence < least:
        return Verdict("", 0, NOT_FOUND)
    if best.problem or not is_present:
        return verdict.doubted(best.problem or MAYBE_ABSENT)
    if verdict.confidence >= DOUBTFUL:
        return verdict
    others = [
        each
        for each in candidates
        if each.value != "" and not _agree(best.value, each.value, is_text)
    ]
    rival = max(others, key=support, default=None)
    return verdict._replace(flag=f"also read as {str(rival.value)[:60]}" if rival else "unsure")


def probability(log_odds: float) -> float:
    return 1 / (1 + math.exp(-ODDS_GAIN * log_odds))


def by_odds(log_odds: float) -> Verdict:
    confidence = probability(abs(log_odds))
    return Verdict(log_odds > 0, confidence, "unsure" * (confidence < DOUBTFUL))


def by_likelihood(choices: Sequence[str], logprobs: Sequence[float]) -> Verdict:
    (top, best), (_, second), *_ = sorted(
        zip(logprobs, choices, strict=True), key=lambda pair: -pair[0]
    )
    confidence = 1 / sum(math.exp(each - top) for each in logprobs)
    return Verdict(best, confidence, f"may be {second}" * (confidence < DOUBTFUL))
