"""What one image or clip becomes in a prompt, and how layouts and text are put together."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from glisk.errors import InputError
from glisk.prompt.prompt import Ints, Piece, Prompt, Pruning, Span
from glisk.prompt.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Placeholder:
    """Room for one piece's embeddings, which form a grid in reading order."""

    height: int
    width: int
    token: str  # Stands for each embedding among the token ids.
    bidirectional: bool = False
    time: int | None = None  # If set, a later layer of the previous slot's grid, this far on.
    frame: int = 0  # Embeddings before the grid, and as many after it.
    row_end: int = 0  # Of `width`, those that show no part of the picture.

    @property
    def tokens(self) -> int:
        return self.height * self.width + 2 * self.frame


Layout: TypeAlias = tuple[str | Placeholder, ...]

# From the prompt's length and each placeholder's first token: positions, and the next one.
PositionRule: TypeAlias = Callable[[int, Sequence[tuple[int, Placeholder]]], tuple[Ints, int]]


def placeholders_of(layout: Layout) -> list[Placeholder]:
    return [part for part in layout if isinstance(part, Placeholder)]


@dataclass(frozen=True)
class Item:
    """An image or a clip, ready to take its place."""

    kind: str
    layout: Layout
    pieces: Sequence[Piece]  # One per slot.
    keep: int | None = None  # How many of its embeddings are to survive pruning, if not all.


@dataclass(frozen=True)
class Assembler:
    tokenizer: Tokenizer
    placeholders: Mapping[str, str]  # What stands in rendered text for each kind of item.
    position_rule: PositionRule

    def from_ids(self, token_ids: Sequence[int], salt: bytes) -> Prompt:
        ids = np.array(token_ids, np.int32)
        return Prompt(ids, *self.position_rule(len(ids), ()), salt=salt)

    def from_text(self, text: str, items: Sequence[Item], salt: bytes, *, add_bos: bool) -> Prompt:
        """Layouts are spliced in as text, because their newlines can merge with their neighbours.
        Each slot is tokenized as one token, found by its recorded offset and then repeated.
        """
        parts: list[str] = []
        slots: list[Placeholder] = []
        pieces: list[Piece] = []
        prunings: list[Pruning] = []
        offsets, length = [], 0
        for part in self._splice(text, items):
            for bit in [part] if isinstance(part, str) else part.layout:
                if isinstance(bit, Placeholder):
                    slots.append(bit)
                    offsets.append(length)
                parts.append(bit if isinstance(bit, str) else bit.token)
                length += len(parts[-1])
            if isinstance(part, Item):
                if part.keep is not None:
                    prunings.append(Pruning(range(len(pieces), len(slots)), part.keep))
                pieces += part.pieces
        ids, places = self.tokenizer.encode_marked("".join(parts), offsets, add_bos=add_bos)
        repeats = np.ones(len(ids), np.intp)
        repeats[places] = [slot.tokens for slot in slots]
        starts = (repeats.cumsum() - repeats)[places].tolist()
        token_ids = np.repeat(np.array(ids, np.int32), repeats)
        placed = list(zip(starts, slots, strict=True))
        spans = tuple(
            Span(start, piece, range(slot.tokens), slot.bidirectional)
            for (start, slot), piece in zip(placed, pieces, strict=True)
            if slot.tokens
        )
        positions, next_position = self.position_rule(len(token_ids), placed)
        return Prompt(token_ids, positions, next_position, spans, tuple(prunings), salt)

    def _splice(self, text: str, items: Sequence[Item]) -> list[str | Item]:
        for kind, placeholder in self.placeholders.items():
            given, found = sum(item.kind == kind for item in items), text.count(placeholder)
            if given != found:
                raise InputError(
                    f"{given} {kind}s were given, but the prompt has {found} {placeholder}"
                )
        if not items:
            return [text]
        queues = {
            placeholder: iter([item for item in items if item.kind == kind])
            for kind, placeholder in self.placeholders.items()
        }
        parts = re.split(f"({'|'.join(map(re.escape, queues))})", text)
        return [next(queues[part]) if i % 2 else part for i, part in enumerate(parts)]
