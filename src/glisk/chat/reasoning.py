"""Tells a model's reasoning, which stands between two marker tokens, from its answer."""

import codecs
from collections.abc import Sequence

from glisk.chat.formats import ReasoningTags
from glisk.prompt.tokenizer import Tokenizer

PROMPT_TAIL = 3  # A template that opens the reasoning itself ends with the tag and a little space.


class Reasoning:
    """Follows one answer. If the model has none of the `tags` as tokens, it is never `open`."""

    def __init__(self, tokenizer: Tokenizer, tags: Sequence[ReasoningTags]) -> None:
        ids = [(tokenizer.token_id(pair.open), tokenizer.token_id(pair.close)) for pair in tags]
        self._open_id, self._close_id = next((i for i in ids if None not in i), (None, None))
        self.open = False
        self._at_start = True
        self._trimming = False  # The newlines after a marker are only layout.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def begin(self, prompt: Sequence[int]) -> None:
        for token in prompt[-PROMPT_TAIL:]:
            if token in (self._open_id, self._close_id):
                self.open = token == self._open_id

    def split(self, token: int, data: bytes) -> tuple[str, bytes]:
        """Returns the token's text if it is reasoning, and its bytes if it is the answer's."""
        opens = self._at_start and token == self._open_id
        closes = self.open and token == self._close_id
        self._at_start = False
        if opens or closes:
            self.open = opens
            self._trimming = True
            return self._decoder.decode(b"", final=True), b""
        if self._trimming:
            data = data.lstrip(b"\n")
            self._trimming = not data
        if self.open:
            return self._decoder.decode(data), b""
        return "", data
