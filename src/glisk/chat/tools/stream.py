"""Passes a call's arguments on while they are being written, whatever the model's format."""

from dataclasses import replace

from glisk.chat.formats import to_json
from glisk.chat.tools.calls import ARGUMENT_KEYS, JSON_ERRORS, ToolCall, ToolParser

# A call is read anew when it has grown by this share, so that a long one takes linear time.
GROWTH = 1 / 200


class CallStream:
    """Streams the arguments of calls. What it sends is always a prefix of the arguments that the
    parser will find. If the call is never finished, they stay incomplete.
    """

    def __init__(self, parser: ToolParser) -> None:
        self._parser = parser
        self._sent: ToolCall | None = None
        self._unread = 0  # Characters.

    def finish(self, calls: list[ToolCall]) -> list[ToolCall]:
        """Returns these finished calls, without what has already been sent of them."""
        if not calls or self._sent is None:
            return calls
        rest = self._unsent_part(calls[0])
        self._sent = None
        return [rest or calls[0], *calls[1:]]

    def advance(self, characters: int) -> list[ToolCall]:
        """Returns what so many new characters have added to an unfinished call."""
        self._unread += characters
        if self._sent and self._unread < GROWTH * len(self._sent.arguments):
            return []
        self._unread = 0
        call = self._unfinished()
        if call is None:
            return []
        if self._sent is None:
            self._sent = call
            return [call]
        rest = self._unsent_part(call)
        if rest is None or not rest.arguments:
            return []
        self._sent = replace(call, id=rest.id)
        return [rest]

    def _unsent_part(self, call: ToolCall) -> ToolCall | None:
        sent = self._sent
        if not sent or call.name != sent.name or not call.arguments.startswith(sent.arguments):
            return None
        return replace(sent, arguments=call.arguments.removeprefix(sent.arguments))

    def _unfinished(self) -> ToolCall | None:
        value = self._parser.unfinished_call()
        if not isinstance(value, dict) or list(value)[:1] != ["name"]:
            return None
        arguments = next((value[key] for key in ARGUMENT_KEYS if key in value), None)
        if not isinstance(arguments, dict) or str(value["name"]) not in self._parser.functions:
            return None
        try:
            return ToolCall(self._parser.new_id(), str(value["name"]), _stable_prefix(arguments))
        except JSON_ERRORS:
            return None


def _stable_prefix(value: object) -> str:
    """Returns the part of a value's JSON that no continuation of its last element would change."""
    if isinstance(value, str):
        return to_json(value)[:-1]
    if not isinstance(value, dict | list):
        return ""
    if not value:
        return to_json(value)[:-1]
    if isinstance(value, list):
        return to_json([*value[:-1], 0])[:-2] + _stable_prefix(value[-1])
    last = next(reversed(value))
    return to_json(value | {last: 0})[:-2] + _stable_prefix(value[last])
