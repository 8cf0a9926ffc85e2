"""Reads a value out of a model's answer in words."""

import functools
import math
import re
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple, TypeAlias

from glisk.outputs.results import CompletionOutput, Logprob
from glisk.tasks.extraction.fields import Field, Fields, Kind
from glisk.tasks.extraction.printed import (
    AmbiguousValueError,
    UnclearValueError,
    read_date,
    read_number,
)

Value: TypeAlias = str | int | float | bool

MAX_CHARACTERS = 200
MAX_DIGITS = 15  # A float, and a spreadsheet, hold no more.
USUAL_YEARS = range(1800, date.today().year + 50)
DATE = re.compile(
    r"""(?<!\d)(?:
        \d{1,4} ([-/.]) \d\d? \1 \d{2,4}                       # 25/12/2018
      | \d\d? (?:st|nd|rd|th|\.)? (?:\ of|\ de)? [\ -]?        # 3 de marzo de 2020
        [^\W\d]{3,10} \.? (?:\ de)? [\ ,-]{0,2} \d{2,4}
      | [^\W\d]{3,10} \.? \ \d\d? (?:st|nd|rd|th)? ,? \ \d{4}  # March 4, 2026
      | \d{2,4} \ ?[年년]\ ? \d\d? \ ?[月월]\ ? \d\d? \ ?[日일]
    )(?!\d)""",
    re.VERBOSE,
)
PREAMBLE = re.compile(
    r"(?i)(?:the|it|this) (?:[^.:]{0,80}? )??(?:is|are|was)(?: called| named)?:? +"
)
NOTHING = re.compile(
    r"(?i)|none|nothing|unknown|unanswerable|n/?a|null|(?:there (?:is|are) no|i can(?:not|'t))\b.*"
    r"|not (?:\w+ )?(?:available|given|found|visible|shown|mentioned|specified|provided|stated)\b.*"
)
NUMBER_WORDS = "zero one two three four five six seven eight nine ten eleven twelve".split()


class Vote(NamedTuple):
    """One answer. If it could not be converted, its value is as it was written."""

    value: Value
    weight: float  # The geometric mean of the probabilities of its tokens.
    problem: str = ""
    is_reading: bool = True  # Of the field's type, though perhaps an ambiguous one.


def vote_of(answer: CompletionOutput, field: Field, fields: Fields, *, is_count: bool) -> Vote:
    """Returns what an answer says. Its value is empty if it says that there is none."""
    text = _bare(answer.text)
    weight = _weight(answer)
    if is_count and (count := _count_in(answer.text)) is not None:
        return Vote(count, weight)
    if NOTHING.fullmatch(text):
        return Vote("", weight)
    try:
        value = _converted(text, field.kind, fields.date_order, fields.decimal_mark)
    except UnclearValueError as error:
        return Vote(text, weight, str(error), isinstance(error, AmbiguousValueError))
    is_cut = answer.finish_reason != "stop" and field.kind is Kind.TEXT
    return Vote(value, weight, "cut short" if is_cut else _implausibility(value, field.kind))


def _bare(answer: str) -> str:
    """Returns an answer's first line, without the sentence, the quotes or the bold around it."""
    text = answer.strip().partition("\n")[0].replace("**", "")
    if preamble := PREAMBLE.match(text):
        text = text[preamble.end() :]
    is_quoted = text.startswith('"') or text.count('"') == 1
    text = text.removeprefix('"').partition('"')[0] if is_quoted else text
    return text.strip().removesuffix(".")[:MAX_CHARACTERS]


def steps_of(answer: CompletionOutput) -> list[tuple[int, dict[int, Logprob]]]:
    """Returns each token after the reasoning, with the logprobs at its place."""
    steps = list(zip(answer.token_ids, answer.logprobs or (), strict=True))
    return steps[answer.reasoning_tokens :]


def _weight(answer: CompletionOutput) -> float:
    steps = steps_of(answer)[: -1 if answer.finish_reason == "stop" else None]
    chosen = [logprobs[token] for token, logprobs in steps]
    worded = [each.logprob for each in chosen if re.search(r"\w", each.decoded_token)]
    return math.exp(sum(worded) / len(worded)) if worded else 0


def _count_in(text: str) -> int | None:
    for word in re.findall(r"\d+(?:[.,]\d+)*|[a-z]+", text.lower()):
        if word[0].isdigit():
            return int(word) if word.isdigit() and len(word) <= MAX_DIGITS else None
        if word in ("no", "none", "nobody"):
            return 0
        if word in NUMBER_WORDS:
            return NUMBER_WORDS.index(word)
    return None


@functools.lru_cache(1024)  # Votes mostly agree, and dates are slow to read.
def _converted(text: str, kind: Kind, date_order: str | None, decimal_mark: str | None) -> Value:
    if kind is Kind.TEXT:
        return text
    if kind is Kind.DATE:
        if len(printed := set(dates_in(text))) != 1:
            raise UnclearValueError("several dates" if printed else "not a whole date")
        return read_date(printed.pop(), date_order)
    number = read_number(text, decimal_mark)
    if kind is Kind.INTEGER and number != int(number):
        raise UnclearValueError("not a whole number")
    return int(number) if kind is Kind.INTEGER else number


def dates_in(text: str) -> Iterator[str]:
    return (found[0] for found in DATE.finditer(text))


def _implausibility(value: Value, kind: Kind) -> str:
    if kind is Kind.DATE and int(str(value)[:4]) not in USUAL_YEARS:
        return "an unlikely year"
    is_long = not isinstance(value, str) and abs(value) >= 10**MAX_DIGITS
    return "implausibly long" if is_long else ""
