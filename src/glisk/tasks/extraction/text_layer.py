"""Checks values against the text that a PDF holds."""

import contextlib
import difflib
import functools
from collections.abc import Iterator

from glisk.tasks.extraction.answers import Value, Vote, dates_in
from glisk.tasks.extraction.fields import Fields, Kind
from glisk.tasks.extraction.printed import NUMBER, UnclearValueError, read_date, read_number
from glisk.tasks.extraction.voting import ALIKE, letters

NOT_IN_TEXT = "not in the file's text"
MIN_CHARACTERS = 40  # Less is a stamp or a page number on a scan.
MIN_CORRECTED_DIGITS = 3


class TextLayer:
    def __init__(self, text: str, fields: Fields) -> None:
        self._text = text
        self._words = text.split()
        self._fields = fields

    def __bool__(self) -> bool:
        return len(self._text) >= MIN_CHARACTERS

    def checked(self, vote: Vote, kind: Kind) -> Vote:
        """Returns a vote in the file's own spelling. One that it lacks gives way to any other."""
        if vote.value == "" or (vote.problem and kind is not Kind.TEXT):
            return vote
        printed = (
            self._nearest_text(str(vote.value))
            if kind is Kind.TEXT
            else self._nearest(vote.value, kind)
        )
        if printed is None:
            return vote._replace(problem=NOT_IN_TEXT, is_reading=False)
        return vote._replace(value=printed)

    def _nearest(self, value: Value, kind: Kind) -> Value | None:
        """Returns the value as it is printed, or the only one that differs from it in one digit."""
        printed = self._dates if kind is Kind.DATE else self._numbers
        if value in printed:
            return printed[printed.index(value)]
        if isinstance(value, int | float) and -value in printed:  # Its sign may stand apart.
            return value
        near = {each for each in printed if _differ_in_a_digit(str(each), str(value))}
        return near.pop() if len(near) == 1 else None

    def _nearest_text(self, text: str) -> str | None:
        """Returns the run of words that is most like a text, if any is like it."""
        wanted = letters(text)
        runs = {letters(run): run for run in self._runs(len(text.split()))}
        if close := difflib.get_close_matches(wanted, runs, 1, ALIKE):
            return (
                text if close[0] == wanted and text in self._text else runs[close[0]].strip(",;:")
            )
        return text if wanted and wanted in letters(self._text) else None

    def _runs(self, words: int) -> Iterator[str]:
        for count in (words + 1, max(1, words - 1), words):  # Of equal ones, the last is kept.
            for start in range(len(self._words) - count + 1):
                yield " ".join(self._words[start : start + count])

    @functools.cached_property
    def _dates(self) -> list[Value]:
        found: list[Value] = []
        for printed in set(dates_in(self._text)):
            with contextlib.suppress(UnclearValueError):
                found.append(read_date(printed, self._fields.date_order))
        return found

    @functools.cached_property
    def _numbers(self) -> list[Value]:
        found: list[Value] = []
        whole = NUMBER.findall(self._text)  # A space may be within a number, or between two.
        for printed in sorted({*whole, *" ".join(whole).split()}):
            for mark in self._fields.decimal_mark or ".,":
                with contextlib.suppress(UnclearValueError):
                    found.append(read_number(printed, mark))
        return found


def _differ_in_a_digit(first: str, second: str) -> bool:
    if len(first) != len(second) or sum(map(str.isdigit, first)) < MIN_CORRECTED_DIGITS:
        return False
    return sum(one != other for one, other in zip(first, second, strict=True)) == 1
