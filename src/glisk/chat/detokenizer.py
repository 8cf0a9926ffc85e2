"""Turns a stream of token bytes into text that is safe to show."""

import codecs
from collections.abc import Sequence


class IncrementalDetokenizer:
    """Decodes a streamed answer. It holds back what may begin a character or a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, data: bytes, *, may_stop: bool, last: bool) -> str:
        """Returns the text that is now certain. With `last`, it holds nothing back."""
        text = self._held + self._decoder.decode(data, last)
        if may_stop and (found := self._first_stop(text)):
            end, start, self.stopped_by = found
            return text[:end] if self._include_stop else text[:start]
        starts = () if last else (partial_match_start(text, stop) for stop in self._stops)
        certain = min(starts, default=len(text))
        self._held = text[certain:]
        return text[:certain]

    def _first_stop(self, text: str) -> tuple[int, int, str] | None:
        """Returns the end, start and text of the stop string that the new text completes first. So
        it does not matter how the text was cut into tokens.
        """
        found = []
        for stop in self._stops:
            start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
            if start >= 0:
                found.append((start + len(stop), start, stop))
        return min(found, default=None)


def partial_match_start(text: str, marker: str) -> int:
    """Returns where an ending of `text` begins that `marker` would continue, or len(text)."""
    at = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return len(text) if at < 0 else at


def possible_match_start(text: str, marker: str) -> int:
    """Returns where the marker first is, or may turn out to be."""
    return text.find(marker) if marker in text else partial_match_start(text, marker)
