"""Tells a model's reasoning, which stands between two marker tokens, from its answer."""

import codecs
from collections.abc import Sequence

from glisk.prompt.tokenizer import Tokenizer

OPEN, CLOSE = "<think>", "</think>"
PROMPT_TAIL = 3  # A template that opens the reasoning itself ends with OPEN and a little space.


class Reasoning:
    """Follows one answer. With a model that has no markers, it is never `open`."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        markers = [tokenizer.token_id(text) if tokenizer else None for text in (OPEN, CLOSE)]
        self._open_id, self._close_id = (m if None not in markers else None for m in markers)
        self.open = False
        self._may_open = True
        self._trimming = False  # The space after a marker is only layout.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def begin(self, prompt: Sequence[int]) -> None:
        markers = [t for t in prompt[-PROMPT_TAIL:] if t in (self._open_id, self._close_id)]
        self.open = markers[-1:] == [self._open_id]

    def split(self, token: int, data: bytes) -> tuple[str, bytes]:
        """The token's text as reasoning, and its bytes as part of the answer."""
        opens, self._may_open = self._may_open and token == self._open_id, False
        if opens or (self.open and token == self._close_id):
            self.open, self._trimming = opens, True
            return self._decoder.decode(b"", True), b""
        if self._trimming:
            data = data.lstrip(b"\n")
            self._trimming = not data
        return (self._decoder.decode(data), b"") if self.open else ("", data)
