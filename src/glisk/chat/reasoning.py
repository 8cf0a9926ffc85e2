"""Tells a model's reasoning, which stands between two marker tokens, from its answer."""

import codecs
from collections.abc import Sequence

from glisk.chat.formats import ReasoningTags
from glisk.prompt.tokenizer import Tokenizer

ANSWER_TAGS = (("<answer>", "</answer>"), ("<response>", "</response>"))  # GLM's and ERNIE's.


def supported_tags(tokenizer: Tokenizer, tags: Sequence[ReasoningTags]) -> ReasoningTags | None:
    """Returns the first pair that the model has tokens for."""
    return next((pair for pair in tags if None not in map(tokenizer.token_id, pair[:2])), None)


class ReasoningParser:
    """Splits an answer into reasoning and text. A model without the `tags` is never `open`."""

    def __init__(self, tokenizer: Tokenizer, tags: Sequence[ReasoningTags]) -> None:
        own = supported_tags(tokenizer, tags) or ReasoningTags("", "")
        self.open_id = tokenizer.token_id(own.open)
        self.close_id = tokenizer.token_id(own.close)
        self.tokens = 0  # Of reasoning, so far.
        self._special_ids = tokenizer.special_ids
        self._label = own.label
        self._unseen_label = b""
        pairs = (tuple(map(tokenizer.token_id, pair)) for pair in ANSWER_TAGS if own.open)
        self._answer_closers = {first: last for first, last in pairs if None not in (first, last)}
        self._answer_closer: int | None = None
        self._answer_has_begun = False
        self.open = False
        self._at_start = True
        self._trimming = False  # The newlines after a marker are only layout.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def begin(self, prompt: Sequence[int]) -> None:
        """Notes whether the template, or a continued message, has opened the reasoning."""
        for token in reversed(prompt if self.open_id is not None else ()):
            if token in (self.open_id, self.close_id) or token in self._special_ids:
                self.open = token == self.open_id
                return

    def split(self, token: int, data: bytes) -> tuple[str, bytes]:
        """Returns the token's text if it is reasoning, and its bytes if it is the answer's."""
        opens = self._at_start and token == self.open_id
        closes = self.open and token == self.close_id
        self.tokens += opens or self.open
        self._at_start = False
        if opens or closes:
            self.open = opens
            self._trimming = True
            self._unseen_label = self._label if opens else b""
            return self._decoder.decode(b"", final=True), b""
        if self._is_answer_tag(token):
            return "", b""
        if self._unseen_label:
            data = self._without_label(data)
        if self._trimming:
            data = data.lstrip(b"\n")
            self._trimming = not data
        if self.open:
            return self._decoder.decode(data), b""
        self._answer_has_begun |= bool(data)
        return "", data

    def _is_answer_tag(self, token: int) -> bool:
        """Notes the tags that some models put around their whole answer."""
        if not self.open and not self._answer_has_begun and token in self._answer_closers:
            self._answer_closer = self._answer_closers[token]
            self._trimming = True
            return True
        return token == self._answer_closer

    def _without_label(self, data: bytes) -> bytes:
        label = self._unseen_label
        if label.startswith(data):
            self._unseen_label = label.removeprefix(data)
            return b""
        self._unseen_label = b""
        if data.startswith(label):
            return data.removeprefix(label)
        return self._label.removesuffix(label) + data
