"""Cuts the ends of an input's texts, the longest first, as transformers cuts a pair."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from glisk.inputs.conversation import RawPrompt
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.inputs.processor import TRUNCATABLE_CHARACTERS
from glisk.media.limits import require_at_most
from glisk.prompt.tokenizer import Tokenizer
from glisk.tasks.pooling.inputs import PromptInput


class Verbatim(str):
    """A part of a template that the caller has applied. It is neither escaped nor cut."""


class Tokenized(NamedTuple):
    text: str  # Escaped, unless it is a raw prompt.
    ends: list[int]  # The character offset at which each of its tokens ends.


def parts_of(turn: Turn) -> Sequence[str | Media]:
    return [turn.content] if isinstance(turn.content, str) else turn.content


def texts_of(given: PromptInput) -> list[str]:
    if isinstance(given, RawPrompt):
        return [given.content] if isinstance(given.content, str) else []
    return [part for turn in given.turns for part in parts_of(turn) if isinstance(part, str)]


class Truncator:
    """Cuts inputs, one after another. No more than `max_characters` of a text are read."""

    def __init__(self, tokenizer: Tokenizer, max_characters: int) -> None:
        self._tokenizer = tokenizer
        self._max_characters = max_characters
        self._latest: dict[tuple[str, bool], Tokenized] = {}  # So a query is tokenized only once.

    def shortened(self, given: PromptInput, room: int) -> tuple[PromptInput, int]:
        """Returns the input with at most `room` tokens in its texts, and how many they have."""
        if isinstance(given, RawPrompt) and not isinstance(given.content, str):
            return replace(given, content=given.content[:room]), min(room, len(given.content))
        tokenized = self._tokenize_all(given)
        texts = [each.text for each in tokenized]
        kept = 0
        for left, index in enumerate(
            sorted(range(len(texts)), key=lambda i: len(tokenized[i].ends))
        ):
            ends = tokenized[index].ends
            count = min(len(ends), (room - kept) // (len(texts) - left))
            if count < len(ends):
                texts[index] = texts[index][: ends[count - 1] if count else 0]
            kept += count
        if isinstance(given, RawPrompt):
            return replace(given, content=texts[0]), kept
        cut = map(self._tokenizer.unescape, texts)
        turns = [
            replace(turn, content=[next(cut) if _can_be_cut(p) else p for p in parts_of(turn)])
            for turn in given.turns
        ]
        return replace(given, turns=turns), kept

    def in_parts(self, text: str, size: int) -> list[str]:
        """Returns parts of at most `size` tokens. Each has the last quarter of the one before."""
        require_at_most(len(text), TRUNCATABLE_CHARACTERS, "characters in a document")
        escaped = self._tokenizer.escape(text)
        edges = [0, *self._tokenizer.token_ends(escaped)[:-1], len(escaped)]
        step = size - size // 4
        starts = range(0, max(1, len(edges) - 1 - size + step), step)
        parts = (escaped[edges[at] : edges[min(at + size, len(edges) - 1)]] for at in starts)
        return list(map(self._tokenizer.unescape, parts))

    def _tokenize_all(self, given: PromptInput) -> list[Tokenized]:
        texts = list(filter(_can_be_cut, texts_of(given)))
        require_at_most(
            sum(min(len(text), self._max_characters) for text in texts),
            max(TRUNCATABLE_CHARACTERS, 2 * self._max_characters),
            "characters in an input to be truncated",
        )
        keys = [(text, isinstance(given, RawPrompt)) for text in texts]
        self._latest = {key: self._latest.get(key) or self._tokenize(*key) for key in keys}
        return [self._latest[key] for key in keys]

    def _tokenize(self, text: str, is_raw: bool) -> Tokenized:
        head = text[: self._max_characters]
        escaped = head if is_raw else self._tokenizer.escape(head)
        return Tokenized(escaped, self._tokenizer.token_ends(escaped))


def _can_be_cut(part: str | Media) -> bool:
    return isinstance(part, str) and not isinstance(part, Verbatim)
