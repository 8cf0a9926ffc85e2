"""Checks of values that users give. Each raises an error that names the value."""

import math
import re
from numbers import Integral, Real
from typing import cast

from glisk.config.defaults import AUTO_LENGTH
from glisk.errors import InputError, LimitError

UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
TIME_PART = re.compile(r"(\d{1,9}(?:\.\d{1,9})?)(ns|us|ms|s|m|h)")


def count(text: str) -> int:
    """Reads a number like 4096, 32k (32,000) or 2G (2 GiB)."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG]?)", text)):
        raise ValueError(text)
    return int(float(match[1]) * UNITS[match[2]])


def duration(text: str) -> float:
    """Reads seconds, or a time like 1h30m, as Ollama does. A negative one is for ever."""
    if re.fullmatch(f"-?({TIME_PART.pattern}){{1,6}}", text):
        seconds = sum(float(number) * SECONDS[unit] for number, unit in TIME_PART.findall(text))
    elif math.isnan(seconds := abs(float(text))):
        raise ValueError(text)
    return math.inf if seconds and (text.startswith("-") or seconds > 1e9) else seconds


def context_length(text: str) -> int:
    return AUTO_LENGTH if text in ("auto", "-1") else count(text)


def require_int(name: str, value: object, minimum: int, maximum: float = math.inf) -> None:
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (is_whole and minimum <= cast(int, value) <= maximum):
        bounds = f"from {minimum} to {maximum}" if maximum < math.inf else f"of at least {minimum}"
        raise InputError(f"{name} must be a whole number {bounds}, not {value!r:.40}")


def require_between(name: str, value: object, minimum: float, maximum: float) -> None:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and minimum <= cast(float, value) <= maximum):
        raise InputError(
            f"{name} must be a number from {minimum:g} to {maximum:g}, not {value!r:.40}"
        )


def require_max_depth(value: object, limit: int, what: str) -> None:
    """Refuses more than `limit` levels of lists and objects. It uses no recursion."""
    level = [value]
    for _ in range(limit + 1):
        containers = [item for item in level if isinstance(item, list | tuple | dict)]
        if not containers:
            return
        level = []
        for container in containers:
            level += container.values() if isinstance(container, dict) else container
    raise LimitError(f"{what} is nested deeper than the limit of {limit} levels")
