"""The model's confidence in each value of its answer."""

import json
import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import accumulate

from glisk.outputs.results import CompletionOutput
from glisk.prompt.tokenizer import Tokenizer


def confidences(
    answer: CompletionOutput, tokenizer: Tokenizer, by_field: bool
) -> dict[str, float] | float:
    """Returns the probability of the least likely token: of each field's value, or of them all.

    The product of all tokens would rank a long value that is right below a short one that is not.
    """
    steps = zip(answer.token_ids, answer.logprobs or (), strict=True)
    probabilities = [math.exp(logprobs[token].logprob) for token, logprobs in steps]
    if not by_field:
        return round(min(probabilities), 3)
    token_bytes = [tokenizer.token_bytes(token) for token in answer.token_ids]
    ends = list(accumulate(map(len, token_bytes)))
    written = b"".join(token_bytes)
    found = {}
    for name, span in _value_spans(written, written.rindex(answer.text.strip().encode())):
        first, last = bisect_right(ends, span.start), bisect_left(ends, span.stop)
        found[name] = round(min(probabilities[first : last + 1]), 3)  # The tokens that overlap it.
    return found


def _value_spans(written: bytes, start: int) -> Iterator[tuple[str, range]]:
    """Yields each name in the JSON object at `start`, with the range of its value's bytes.

    A string's quotes are left out unless it is empty, since their tokens also hold the JSON's
    spacing, which says nothing of the value.
    """
    text = written.decode("latin-1")  # So that offsets count bytes.
    decoder = json.JSONDecoder()
    at = _skip(text, start, "{")
    while text[at] != "}":
        _, name_end = decoder.raw_decode(text, at)
        name = json.loads(written[at:name_end])
        first = _skip(text, name_end, ":")
        value, end = decoder.raw_decode(text, first)
        quoted = isinstance(value, str) and bool(value)
        yield name, range(first + quoted, end - quoted)
        at = _skip(text, end, ",")


def _skip(text: str, at: int, punctuation: str) -> int:
    return len(text) - len(text[at:].lstrip(" \t\r\n" + punctuation))
