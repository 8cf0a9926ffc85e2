"""Converts a schema or grammar, and compiles it once, in a worker process.

llguidance follows references by recursion, so a long chain of them overflows its stack. Others take
minutes or gigabytes. What has passed here is safe to compile in the engine's process.
"""

import functools
from typing import TYPE_CHECKING

from glisk.errors import InputError, LimitError
from glisk.outputs.structured.sources import CallsSource, Grammar, Source
from glisk.utils.workers.pool import Allowance, Workers

if TYPE_CHECKING:
    from llguidance import LLParserLimits

SUBJECT = "the output's schema or grammar"
CHARACTERS = 1 << 20
SECONDS = 10
MEMORY = 256 << 20
ALTERNATIVES = 20_000  # At one place. An object has four for each optional property.

CAUSES = {  # By a part of llguidance's message. They hold whatever the tokenizer.
    "NoExtensionBias": "no text can satisfy it, as when it only refers to itself",
    "Current row has": "it has too many alternatives or optional properties in one place",
    "symbols.len()": "it has too many rules or properties",
}

WORKERS = Workers(4, repeatable=True)


def refusal(message: str) -> InputError:
    """Returns an error for llguidance's message."""
    cause = " ".join(message.partition("<state>")[0].split())
    cause = next((plain for part, plain in CAUSES.items() if part in cause), cause)
    return InputError(f"{SUBJECT} cannot be used: {cause:.300}")


def parser_limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(max_items_in_row=ALTERNATIVES)


@functools.lru_cache(16)
def tried(source: Source | CallsSource) -> Grammar:
    _check_size(source.text)
    return WORKERS.call(Allowance(SUBJECT, SECONDS, MEMORY), _try, source)


def _try(source: Source | CallsSource) -> Grammar:
    from llguidance import LLMatcher, LLTokenizer

    try:
        grammar = source.convert()
        grammar.text.encode()  # Half of a surrogate pair cannot be passed on.
        trial = source.spelled_out().convert() if isinstance(source, CallsSource) else grammar
    except Exception as error:  # The converters raise plain exceptions.
        raise InputError(f"{SUBJECT} is not valid: {error!s:.300}") from error
    _check_size(grammar.text)
    matcher = LLMatcher(LLTokenizer("byte"), trial.text, log_level=0, limits=parser_limits())
    matcher.compute_bitmask()
    if any(part in matcher.get_error() for part in CAUSES):
        raise refusal(matcher.get_error())
    return grammar


def _check_size(text: str) -> None:
    if len(text) > CHARACTERS:
        raise LimitError(f"the grammar is over the limit of {CHARACTERS:,} characters")
