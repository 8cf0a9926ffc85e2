"""Cuts the ends of an input's texts, the longest first, as transformers cuts a pair."""

from collections.abc import Sequence
from dataclasses import replace

from glisk.inputs.conversation import Conversation, RawPrompt
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.pooling.inputs import Given
from glisk.prompt.tokenizer import Tokenizer


def parts_of(turn: Turn) -> Sequence[str | Media]:
    return [turn.content] if isinstance(turn.content, str) else turn.content


def texts_of(given: Given) -> list[str]:
    if isinstance(given, RawPrompt):
        return [given.content] if isinstance(given.content, str) else []
    return [part for turn in given.turns for part in parts_of(turn) if isinstance(part, str)]


def shortened(
    given: Given, room: int, tokenizer: Tokenizer, most_characters: int
) -> tuple[Given, int]:
    """Returns the input with at most `room` tokens in its texts, and how many they have."""
    if isinstance(given, RawPrompt) and not isinstance(given.content, str):
        return replace(given, content=given.content[:room]), min(room, len(given.content))
    texts = [text[:most_characters] for text in texts_of(given)]
    if isinstance(given, Conversation):
        texts = list(map(tokenizer.escape, texts))
    ends = list(map(tokenizer.token_ends, texts))
    kept = 0
    for left, index in enumerate(sorted(range(len(texts)), key=lambda i: len(ends[i]))):
        count = min(len(ends[index]), (room - kept) // (len(texts) - left))
        if count < len(ends[index]):
            texts[index] = texts[index][: ends[index][count - 1] if count else 0]
        kept += count
    if isinstance(given, RawPrompt):
        return replace(given, content=texts[0]), kept
    cut = map(tokenizer.unescape, texts)
    turns = [
        replace(turn, content=[next(cut) if isinstance(p, str) else p for p in parts_of(turn)])
        for turn in given.turns
    ]
    return replace(given, turns=turns), kept
