"""Turns a stream of token bytes into text that is safe to show."""

import codecs
from collections.abc import Sequence


class TextStream:
    """Holds back an incomplete character, and whatever could still become a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self.stopped_by: str | None = None
        self._stops = stops
        self._include_stop = include_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""

    def push(self, data: bytes, *, may_stop: bool, last: bool) -> str:
        text = self._held + self._decoder.decode(data, last)
        # The stop that is completed first wins, however the text was cut into tokens.
        new = len(self._held)
        places = ((text.find(stop, max(0, new - len(stop) + 1)), stop) for stop in self._stops)
        found = [(at + len(stop), at, stop) for at, stop in places if at >= 0 and may_stop]
        if found:
            end, start, self.stopped_by = min(found)
            return text[: end if self._include_stop else start]
        safe = len(text)
        if not last:
            safe = min((unfinished(text, stop) for stop in self._stops), default=safe)
        self._held = text[safe:]
        return text[:safe]


def unfinished(text: str, stop: str) -> int:
    """Where the longest ending of `text` starts that is a proper beginning of `stop`."""
    at = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return len(text) if at < 0 else at
