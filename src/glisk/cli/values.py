"""Parses the values of flags. On a ValueError, argparse's message names the function."""

import argparse
import json
from typing import Any

from glisk.config.checks import count
from glisk.errors import InputError
from glisk.media.pages import PageRanges
from glisk.media.times import parse_time

MIN_INTERVAL_SECONDS = 0.01


def json_object(text: str) -> dict[str, Any]:
    if not isinstance(value := json.loads(text), dict):
        raise ValueError(text)
    return value


def encoding(name: str) -> str:
    try:
        "".encode(name)
    except LookupError as error:
        raise ValueError(name) from error
    return name


def positive(text: str) -> int:
    if (number := count(text)) < 1:
        raise ValueError(text)
    return number


def pages(text: str) -> str:
    try:
        PageRanges.parse(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(error) from error
    return text


def seconds(text: str) -> float:
    try:
        return parse_time(text, "it")
    except InputError as error:
        raise argparse.ArgumentTypeError(error) from error


def interval(text: str) -> float:
    if (length := seconds(text)) < MIN_INTERVAL_SECONDS:
        raise argparse.ArgumentTypeError(f"it must be at least {MIN_INTERVAL_SECONDS} seconds")
    return length
