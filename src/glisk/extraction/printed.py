"""Reads dates and amounts as documents print them, and never guesses between two readings."""

import re

DATE_ORDERS = ("DMY", "MDY", "YMD")
NUMBER = re.compile(r"(?:(?<!\w)[.,])?\d(?:[.,]?\d|['\u2019\s](?=\d{3})\d)*")
LONE_SEPARATOR = re.compile(r"(\d*)([.,])(\d+)")
NEGATIVE = re.compile(r"[-\u2212\u2013]\s*\D{0,4}\d|\d\s*[-\u2212]$|^\(.*\)$")


class UnclearValueError(ValueError):
    """A value has no reading, or several. The message is the flag that its row gets."""


def read_date(printed: str, order: str | None) -> str:
    """Returns the date as YYYY-MM-DD."""
    from dateparser.date import DateDataParser

    readings = set()
    for candidate in [order] if order else DATE_ORDERS:
        settings = {"DATE_ORDER": candidate, "STRICT_PARSING": True, "PARSERS": ["absolute-time"]}
        if moment := DateDataParser(settings=settings).get_date_data(printed).date_obj:
            readings.add(moment.date().isoformat())
    if not readings:
        raise UnclearValueError("not a whole date")
    if len(readings) > 1:
        raise UnclearValueError(f"may be {' or '.join(sorted(readings))}; give --date-order")
    return str(readings.pop())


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
            raise UnclearValueError(f"the {decimal_mark} may mark thousands; give --decimal-mark")
    amount = Price.fromstring(digits, decimal_separator=decimal_mark).amount
    if amount is None or not _is_grouped_plainly(digits, int(amount)):
        raise UnclearValueError("not a number")
    if NEGATIVE.search(printed.strip()):
        amount = -amount
    return int(amount) if amount.as_tuple().exponent == 0 else float(amount)


def _is_grouped_plainly(digits: str, whole: int) -> bool:
    """Returns whether the marks that were taken for thousands stand before three digits."""
    groups = re.split("[.,]", digits)
    counts = [count for count in range(2, len(groups) + 1) if int("".join(groups[:count])) == whole]
    return whole == 0 or not counts or len(groups[counts[0] - 1]) == 3
