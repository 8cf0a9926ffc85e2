"""Converts a schema or grammar, and compiles it once, in a worker process.

llguidance follows references by recursion, so a long chain of them overflows its stack. Others take
minutes or gigabytes. What has passed here is safe to compile in the engine's process.
"""

import functools
from typing import TYPE_CHECKING

from glisk.errors import InputError, LimitError
from glisk.outputs.structured.sources import Grammar, GrammarSource, ToolCallSource
from glisk.utils.workers.pool import JobLimits, WorkerPool

if TYPE_CHECKING:
    from llguidance import LLParserLimits

SUBJECT = "the output's schema or grammar"
MAX_CHARACTERS = 1 << 20
MAX_SECONDS = 10
MAX_MEMORY_BYTES = 256 << 20
MAX_ALTERNATIVES = 20_000  # At one place. An object has four for each optional property.

CAUSES = {  # By a part of llguidance's message. They hold whatever the tokenizer.
    "NoExtensionBias": "no text can satisfy it, as when it only refers to itself",
    "Current row has": "it has too many alternatives or optional properties in one place",
    "symbols.len()": "it has too many rules or properties",
}

WORKERS = WorkerPool(4, repeatable=True)


def grammar_error(message: str) -> InputError:
    """Returns an error for llguidance's message."""
    cause = " ".join(message.partition("<state>")[0].split())
    cause = next((plain for part, plain in CAUSES.items() if part in cause), cause)
    return InputError(f"{SUBJECT} cannot be used: {cause:.300}")


def parser_limits() -> "LLParserLimits":
    from llguidance import LLParserLimits

    return LLParserLimits(max_items_in_row=MAX_ALTERNATIVES)


@functools.lru_cache(16)
def precompile(source: GrammarSource | ToolCallSource) -> Grammar:
    _check_size(source.text)
    return WORKERS.call(JobLimits(SUBJECT, MAX_SECONDS, MAX_MEMORY_BYTES), _try, source)


def _try(source: GrammarSource | ToolCallSource) -> Grammar:
    from llguidance import LLMatcher, LLTokenizer

    try:
        grammar = source.convert()
        grammar.text.encode()  # Half of a surrogate pair cannot be passed on.
        trial = source.spelled_out().convert() if isinstance(source, ToolCallSource) else grammar
    except Exception as error:  # The converters raise plain exceptions.
        raise InputError(f"{SUBJECT} is not valid: {error!s:.300}") from error
    _check_size(grammar.text)
    matcher = LLMatcher(LLTokenizer("byte"), trial.text, log_level=0, limits=parser_limits())
    matcher.compute_bitmask()
    if any(part in matcher.get_error() for part in CAUSES):
        raise grammar_error(matcher.get_error())
    return grammar


def _check_size(text: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise LimitError(f"the grammar is over the limit of {MAX_CHARACTERS:,} characters")
