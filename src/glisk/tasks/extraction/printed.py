"""Reads dates and amounts as documents print them, and never guesses between two readings."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Self

DATE_ORDERS = ("DMY", "MDY", "YMD")
YEAR_FIRST = re.compile(r"\D*\d{4}[-/. ]\d")
YEAR_LAST = re.compile(r"\d[-/. ]\d{4}\b")
MAX_YEARS_AHEAD = 15  # For a year of two digits. Passports and cards expire sooner.
# A parser takes the end of 9:00-12:00 for an offset. A real one follows a T or seconds.
TIME_RANGE = re.compile(r"(?<![\d:T])\d?\d:\d\d\s*(?:[ap]m\s*)?[-\u2013]\s*\d?\d:\d\d", re.I)
TIME_OF_DAY = re.compile(r"\d:\d\d|\d\s*[ap]\.?m\b", re.IGNORECASE)
NUMBER = re.compile(r"(?:(?<!\w)[.,])?\d(?:[.,]?\d|['\u2019\s](?=\d{3})\d)*")
LONE_SEPARATOR = re.compile(r"(\d*)([.,])(\d+)")
NEGATIVE = re.compile(r"[-\u2212\u2013]\s*\D{0,4}\d|\d\s*[-\u2212]$|^\(.*\)$")


class UnclearValueError(ValueError):
    """A value has no reading, or several. The message is the flag that its row gets."""


class AmbiguousValueError(UnclearValueError):
    """A value has several readings."""


class Amount(float):
    """A number that is written with its decimals, as 8.20, but for in JSON."""

    _digits: str

    def __new__(cls, digits: str) -> Self:
        amount = super().__new__(cls, digits)
        amount._digits = digits
        return amount

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (self._digits,)

    def __str__(self) -> str:
        return self._digits


def read_date(printed: str, order: str | None) -> str:
    """Returns the date as YYYY-MM-DD."""
    return _only_reading({moment.date().isoformat() for moment in _moments(printed, order)})


def read_date_time(printed: str, order: str | None) -> str:
    """Returns a date and a time of day in ISO 8601, with an offset only if one is printed."""
    _require_one_time(printed)
    reading = _only_reading({moment.isoformat() for moment in _moments(printed, order)})
    if not TIME_OF_DAY.search(printed):
        raise UnclearValueError("has no time of day")
    return reading


def read_time(printed: str) -> str:
    """Returns a time of day as HH:MM:SS, with an offset only if one is printed."""
    from dateparser.date import DateDataParser

    _require_one_time(printed)
    parser = DateDataParser(settings={"PARSERS": ["absolute-time"]})
    moment = parser.get_date_data(printed).date_obj if TIME_OF_DAY.search(printed) else None
    if moment is None:
        raise UnclearValueError("not a time of day")
    return str(moment.timetz().isoformat())


def _require_one_time(printed: str) -> None:
    if TIME_RANGE.search(printed):
        raise UnclearValueError("a range of times")


def _moments(printed: str, order: str | None) -> Iterator[datetime]:
    """Yields the reading in each order that is possible."""
    from dateparser.date import DateDataParser

    if YEAR_FIRST.match(printed):  # Nobody prints the year and then the day.
        order = "YMD"
    elif order == "YMD" and YEAR_LAST.search(printed):
        order = None
    for candidate in [order] if order else DATE_ORDERS:
        settings = {"DATE_ORDER": candidate, "STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
        if moment := DateDataParser(settings=settings).get_date_data(printed).date_obj:
            yield moment
            is_far_ahead = moment.year > datetime.now().year + MAX_YEARS_AHEAD
            if is_far_ahead and str(moment.year) not in printed:
                yield moment.replace(year=moment.year - 100)


def _only_reading(readings: set[str]) -> str:
    if not readings:
        raise UnclearValueError("not a whole date")
    if len(readings) > 1:
        differ_in_order = len({reading[2:] for reading in readings}) > 1
        advice = "; give --date-order" if differ_in_order else ""
        raise AmbiguousValueError(f"may be {' or '.join(sorted(readings))}{advice}")
    return readings.pop()


def read_number(printed: str, decimal_mark: str | None) -> int | float:
    """Reads an amount with any currency. A minus at either end, or brackets, make it negative."""
    from price_parser import Price

    numbers = NUMBER.findall(printed)
    if len(numbers) != 1:
        raise UnclearValueError("not one number")
    digits = re.sub(r"['\u2019\s]", "", numbers[0])
    if decimal_mark is None and (lone := LONE_SEPARATOR.fullmatch(digits)):
        whole, decimal_mark, fraction = lone.groups()
        if len(fraction) == 3 and 1 <= len(whole) <= 3 and int(whole) > 0:
            raise AmbiguousValueError(f"the {decimal_mark} may mark thousands; give --decimal-mark")
    amount = Price.fromstring(digits, decimal_separator=decimal_mark).amount
    if amount is None or not _is_grouped_plainly(digits, int(amount)):
        raise UnclearValueError("not a number")
    if NEGATIVE.search(printed.strip()):
        amount = -amount
    return int(amount) if amount.as_tuple().exponent == 0 else Amount(f"{amount:f}")


def _is_grouped_plainly(digits: str, whole: int) -> bool:
    """Returns whether the marks that were taken for thousands stand before three digits."""
    groups = re.split("[.,]", digits)
    counts = [count for count in range(2, len(groups) + 1) if int("".join(groups[:count])) == whole]
    return whole == 0 or not counts or len(groups[counts[0] - 1]) == 3
