"""What an image, a video or audio becomes in a prompt, and how layouts and text are joined."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from glisk.errors import InputError
from glisk.prompt.prompt import VISION, Piece, Prompt, Pruning, Span
from glisk.prompt.tokenizer import Tokenizer
from glisk.utils.types import Ints


@dataclass(frozen=True, slots=True)
class Placeholder:
    """Room for one piece's embeddings, which form a grid in reading order. Audio is one row."""

    height: int
    width: int
    token: str  # Stands for each embedding among the token ids.
    bidirectional: bool = False
    time: float | None = None  # If set, it continues the previous grid, so long after its start.
    border: int = 0  # Embeddings before the grid, and as many after it.
    row_end: int = 0  # How many of a row's `width` embeddings show no part of the image.
    encoder: str = VISION
    part: range | None = None  # Its share of the embeddings, if other placeholders have the rest.

    @property
    def rows(self) -> range:
        """Which of the piece's embeddings it has room for."""
        return self.part or range(self.height * self.width + 2 * self.border)

    @property
    def tokens(self) -> int:
        return len(self.rows)

    @property
    def resumes(self) -> bool:
        """Whether its piece is that of the encoder's previous placeholder."""
        return self.rows.start > 0

    def split(self, tokens: int) -> "tuple[Placeholder, Placeholder]":
        """Returns room for the first so many tokens, and room for the others."""
        return replace(self, part=self.rows[:tokens]), replace(self, part=self.rows[tokens:])


Layout: TypeAlias = tuple[str | Placeholder, ...]
Placed: TypeAlias = Sequence[tuple[int, Placeholder]]  # Each with the index of its first token.
# Takes the prompt's length and its placeholders. Returns all positions, and the next.
PositionRule: TypeAlias = Callable[[int, Placed], tuple[Ints, int]]


def placeholders_of(layout: Layout) -> list[Placeholder]:
    return [part for part in layout if isinstance(part, Placeholder)]


@dataclass(frozen=True)
class MediaItem:
    """A processed image, video or audio item, ready to be put into a prompt."""

    kind: str
    layout: Layout
    pieces: Sequence[Piece]  # One per placeholder.
    keep: int | None = None  # How many of its frames' embeddings pruning retains, if not all.
    size: tuple[int, int] = (0, 0)  # The width and height to which it was resized.

    @property
    def tokens(self) -> int:
        """How many tokens its embeddings take, after any pruning."""
        placeholders = placeholders_of(self.layout)
        if self.keep is None:
            return sum(part.tokens for part in placeholders)
        return self.keep + sum(part.tokens for part in placeholders if part.encoder != VISION)


@dataclass(frozen=True)
class PromptAssembler:
    """Makes a `Prompt` from token ids, or from rendered text and its media."""

    tokenizer: Tokenizer
    placeholders: Mapping[str, str]  # What stands in rendered text for each kind of item.
    position_rule: PositionRule
    position_unit: int = 1

    def from_ids(self, token_ids: Sequence[int], salt: bytes) -> Prompt:
        ids = np.array(token_ids, np.int32)
        positions, next_position = self.position_rule(len(ids), ())
        return Prompt(ids, positions, next_position, salt=salt, position_unit=self.position_unit)

    def from_text(
        self,
        text: str,
        items: Sequence[MediaItem],
        salt: bytes,
        *,
        add_bos: bool,
        keep: int | None = None,
    ) -> Prompt:
        """Puts each item's layout in the place of its marker, and tokenizes the whole. With `keep`,
        only so many of the last tokens stay.
        """
        layout: list[str | Placeholder] = []
        pieces: list[Piece] = []
        prunings = []
        for part in self._splice(text, items):
            if isinstance(part, str):
                layout.append(part)
                continue
            layout += part.layout
            if part.keep is not None:
                numbered = enumerate(part.pieces, len(pieces))
                frames = [index for index, piece in numbered if piece.encoder == VISION]
                prunings.append(Pruning(frames, part.keep))
            pieces += part.pieces
        token_ids, placed = self._tokenize(tuple(layout), add_bos)
        if keep and (cut := len(token_ids) - keep) > 0:
            if placed and placed[0][0] < cut:
                raise InputError("truncate_prompt_tokens would cut a picture, a clip or a sound")
            token_ids = token_ids[cut:]
            placed = [(start - cut, placeholder) for start, placeholder in placed]
        spans = tuple(
            Span(start, piece, placeholder.rows, placeholder.bidirectional, placeholder.resumes)
            for (start, placeholder), piece in zip(placed, pieces, strict=True)
            if placeholder.tokens
        )
        positions, next_position = self.position_rule(len(token_ids), placed)
        sizes = tuple(item.size for item in items if item.kind == "image")
        text = self.tokenizer.unescape(text)
        unit = self.position_unit
        return Prompt(
            token_ids, positions, next_position, spans, tuple(prunings), salt, sizes, text, unit
        )

    def _tokenize(self, layout: Layout, add_bos: bool) -> tuple[Ints, Placed]:
        """Returns the token ids, and each placeholder with the index of its first token.

        The layout is tokenized as one text, because its newlines can merge with their neighbours.
        A placeholder is one token there, which is found by its offset and then repeated.
        """
        texts = []
        offsets = []
        length = 0
        for part in layout:
            if isinstance(part, Placeholder):
                offsets.append(length)
            texts.append(part if isinstance(part, str) else part.token)
            length += len(texts[-1])
        ids, indices = self.tokenizer.encode_marked("".join(texts), offsets, add_bos=add_bos)
        placeholders = placeholders_of(layout)
        repeats = np.ones(len(ids), np.intp)
        repeats[indices] = [placeholder.tokens for placeholder in placeholders]
        starts = (repeats.cumsum() - repeats)[indices].tolist()
        token_ids = np.repeat(np.array(ids, np.int32), repeats)
        return token_ids, list(zip(starts, placeholders, strict=True))

    def _splice(self, text: str, items: Sequence[MediaItem]) -> list[str | MediaItem]:
        """Splits the text at the markers of media, and puts the items there in order."""
        queues = {}
        for kind, marker in self.placeholders.items():
            given = [item for item in items if item.kind == kind]
            found = text.count(marker)
            if len(given) != found:
                message = f"{len(given)} {kind}s were given, but the prompt has {found} {marker}"
                raise InputError(message)
            queues[marker] = iter(given)
        if not items:
            return [text]
        parts = re.split(f"({'|'.join(map(re.escape, queues))})", text)
        return [next(queues[part]) if i % 2 else part for i, part in enumerate(parts)]
