"""Asks for each field by itself and in several ways, all in one batch on the shared prefix.

A small model reads far more when it is asked a plain question than when it fills in JSON. It also
copies digits in the order in which it sees them, so it is never held to a format.
"""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from PIL import Image

from glisk.inputs.media import Media
from glisk.outputs.results import CompletionOutput, RequestMetrics
from glisk.tasks.extraction import questions, voting
from glisk.tasks.extraction.answers import Value, steps_of, vote_of
from glisk.tasks.extraction.asking import Ask, Asker
from glisk.tasks.extraction.fields import Field, Fields, Kind
from glisk.tasks.extraction.text_layer import TextLayer
from glisk.utils.interrupts import Interrupt, never_interrupt
from glisk.utils.lazy import Lazy

MAX_LEAN = 2.5  # In log-odds. More is no lean, but the truth about a blank picture.
UNLISTED = 1e-6  # The probability of a word that is not among the likeliest.
LAYER_CHARACTERS = 100_000
MAX_CONTEXTS = 256
MIN_CAPACITY = 3


@dataclass(frozen=True)
class Extraction:
    """The fields of one input, by name."""

    values: dict[str, Value]
    flags: dict[str, str]  # Why a value is in doubt, for those that are.
    confidence: dict[str, float]
    metrics: RequestMetrics = field(default_factory=RequestMetrics, repr=False)

    @classmethod
    def of(
        cls, verdicts: Mapping[str, voting.Verdict], metrics: RequestMetrics | None = None
    ) -> Self:
        return cls(
            {name: each.value for name, each in verdicts.items()},
            {name: each.flag for name, each in verdicts.items() if each.flag},
            {name: round(each.confidence, 3) for name, each in verdicts.items()},
            metrics or RequestMetrics(),
        )

    def verdict(self, name: str) -> voting.Verdict:
        return voting.Verdict(self.values[name], self.confidence[name], self.flags.get(name, ""))


class FieldAsks(NamedTuple):
    values: Sequence[Ask]  # Whose answers vote.
    scores: Sequence[Ask]  # Whose odds count.
    subject: Sequence[Ask] = ()  # Whose odds say if what it counts or describes is there at all.


class Extractor:
    """Extracts the same fields from any number of inputs, on any number of threads."""

    def __init__(self, asker: Asker, fields: Fields) -> None:
        self.asker = asker
        self.fields = fields
        self._asks = {each: self._asks_for(each) for each in fields.each}
        self._leans: dict[str, Lazy[dict[Ask, float]]] = {}

    @property
    def capacity(self) -> int:
        """How many inputs in flight keep the engine full."""
        count = sum(len(asks) for each in self._asks.values() for asks in each)
        return max(MIN_CAPACITY, 2 * self.asker.runtime.max_num_seqs // count)

    def extract(
        self,
        parts: Sequence[str | Media],
        context: str = "",
        interrupt: Interrupt = never_interrupt,
    ) -> Extraction:
        """Reads a message's parts, whose URLs were fetched. Each question follows `context`."""
        asks = [ask for each in self._asks.values() for ask in itertools.chain(*each)]
        answers, metrics = self.asker.answers(parts, context, asks, interrupt)
        has_media = any(isinstance(part, Media) for part in parts)
        leans = self._blank_scores(context) if has_media else {}
        layer = TextLayer(self.asker.text_layers(parts, LAYER_CHARACTERS, interrupt), self.fields)
        verdicts = {}
        for each, own in self._asks.items():
            verdict = self._verdict(each, answers, leans, layer)
            if has_media and own.subject:
                verdict = _given_subject(each, verdict, _log_odds(own.subject, answers, leans))
            verdicts[each.name] = verdict
        return Extraction.of(verdicts, metrics)

    def _asks_for(self, field: Field) -> FieldAsks:
        prompts = self.asker.prompts
        if field.kind is Kind.CHOICE:
            question = questions.for_choice(field, prompts)
            return FieldAsks([], [Ask(question, forced=choice) for choice in field.choices])
        subject = _yes_or_no(questions.for_subject(field, prompts) if self.asker.sees else [])
        if field.kind is Kind.BOOLEAN:
            return FieldAsks([], _yes_or_no(questions.for_boolean(field, prompts)), subject)
        values = list(map(Ask, questions.for_value(field, prompts)))
        return FieldAsks(values, _yes_or_no(questions.for_presence(field, prompts)), subject)

    def _blank_scores(self, context: str) -> dict[Ask, float]:
        """Returns the model's lean: its odds on a picture that shows nothing."""

        def measure() -> dict[Ask, float]:
            if not self.asker.sees:
                return {}
            blank = Media("a blank picture", Image.new("RGB", (512, 512), "grey"), "image", "low")
            asks = [ask for each in self._asks.values() for ask in (*each.scores, *each.subject)]
            answers, _ = self.asker.answers([blank], context, asks, never_interrupt)
            return {ask: _score(ask, answer) for ask, answer in answers.items()}

        if len(self._leans) > MAX_CONTEXTS:  # A manifest may have a prompt for each row.
            self._leans = {}
        return self._leans.setdefault(context, Lazy(measure)).get()

    def _verdict(
        self,
        field: Field,
        answers: Mapping[Ask, CompletionOutput],
        leans: Mapping[Ask, float],
        layer: TextLayer,
    ) -> voting.Verdict:
        asks = self._asks[field]
        scores = [_score(ask, answers[ask]) for ask in asks.scores]
        blank = [leans.get(ask, 0) for ask in asks.scores]
        if field.kind is Kind.CHOICE:
            corrected = [
                own + _lean(max(blank) - lean) for own, lean in zip(scores, blank, strict=True)
            ]
            return voting.by_likelihood(field.choices, corrected)
        if field.kind is Kind.BOOLEAN:
            return voting.by_odds(_log_odds(asks.scores, answers, leans))
        is_count = questions.counted(field) is not None
        votes = [
            vote_of(answers[ask], field, self.fields, is_count=is_count) for ask in asks.values
        ]
        if layer and not is_count:
            votes = [layer.checked(vote, field.kind) for vote in votes]
        is_present = not scores or any(
            own > _lean(lean) for own, lean in zip(scores, blank, strict=True)
        )
        return voting.by_votes(votes, is_text=field.kind is Kind.TEXT, is_present=is_present)


def _given_subject(field: Field, verdict: voting.Verdict, log_odds: float) -> voting.Verdict:
    """Weighs a state or a count against the odds that its subject is to be seen at all.

    A small model denies some things that it counts rightly, so a sure count is only flagged.
    """
    is_state = field.kind is Kind.BOOLEAN
    chance = voting.probability(log_odds) * (verdict.confidence if is_state else 1)
    if verdict.value == 0 or chance >= 0.5:
        return verdict
    if not is_state and verdict.confidence >= voting.DOUBTFUL:
        return verdict.doubted(voting.MAYBE_ABSENT)
    nothing = False if is_state else 0
    return voting.Verdict(nothing, voting.UNPROVEN, f"no {questions.subject(field)} seen")


def _yes_or_no(asked: Sequence[questions.Question]) -> list[Ask]:
    return [Ask(each, is_yes_or_no=True) for each in asked]


def _log_odds(
    asks: Sequence[Ask], answers: Mapping[Ask, CompletionOutput], leans: Mapping[Ask, float]
) -> float:
    """Returns the mean log-odds of yes, less the model's lean."""
    own = statistics.mean(_score(ask, answers[ask]) for ask in asks)
    return own - _lean(statistics.mean(leans.get(ask, 0) for ask in asks))


def _lean(log_odds: float) -> float:
    """Returns the part of a blank picture's odds that is only a lean. A no to it is just right."""
    return min(max(log_odds, 0), MAX_LEAN)


def _score(ask: Ask, answer: CompletionOutput) -> float:
    """Returns the logprob of a forced answer, or else the log-odds of yes against no."""
    steps = steps_of(answer)
    if ask.forced:
        return sum(logprobs[token].logprob for token, logprobs in steps)
    worded = (logprobs for token, logprobs in steps if logprobs[token].decoded_token.strip(" \n*"))
    likeliest = next(worded, {}).values()

    def probability(word: str) -> float:
        spellings = (each for each in likeliest if each.decoded_token.strip().lower() == word)
        return UNLISTED + sum(math.exp(each.logprob) for each in spellings)

    return math.log(probability("yes") / probability("no"))
