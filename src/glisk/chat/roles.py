"""Rearranges a conversation that a template would refuse or cut, and keeps all of it in order."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise, takewhile
from typing import Any, TypeAlias

# A string, or a list of parts like {"type": "text", "text": ...} and {"type": "image"}. Typed text
# is already escaped.
MessageContent: TypeAlias = str | list[dict[str, str]]
Message: TypeAlias = dict[str, Any]


def arrangements(messages: Sequence[Message]) -> Iterator[Sequence[Message]]:
    """Yields the conversation as it is, and then in forms that ever stricter templates take."""
    yield messages
    for change in (_alternating, _one_call_each, _answered_results, _without_system):
        messages = change(messages)
        yield messages


def joined(*contents: MessageContent, separator: str = "\n") -> MessageContent:
    """Joins the contents of several messages. The result is a string if they all are."""
    if all(isinstance(content, str) for content in contents):
        return separator.join(str(content) for content in contents if content)
    parts: list[dict[str, str]] = []
    for content in filter(None, contents):
        own = [{"type": "text", "text": content}] if isinstance(content, str) else content
        if parts and parts[-1]["type"] == own[0]["type"] == "text":
            parts[-1] = {"type": "text", "text": parts[-1]["text"] + separator}
        parts += own
    return parts


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Leaves one system message, at the start. Then the user begins, and the sides take turns."""
    leading = len(list(takewhile(lambda message: message["role"] == "system", messages[:-1])))
    later = [_as_user(message) for message in messages[leading:]]
    if later[0]["role"] != "user":
        later.insert(0, {"role": "user", "content": ""})
    arranged = []
    for role, run in groupby([*messages[:leading], *later], lambda message: message["role"]):
        together = list(run)
        calling = next((i for i, each in enumerate(together) if "tool_calls" in each), 0)
        if calling:  # Some templates would drop the text of a message that calls.
            arranged += [_merged(together[:calling]), {"role": "user", "content": ""}]
        arranged += together if role == "tool" else [_merged(together[calling:])]
    return arranged


def _as_user(message: Message) -> Message:
    return message | {"role": "user"} if message["role"] == "system" else message


def _merged(run: Sequence[Message]) -> Message:
    merged = run[0] | {"content": joined(*(each["content"] for each in run), separator="\n\n")}
    if calls := [call for message in run for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    if reasoning := [each["reasoning_content"] for each in run if "reasoning_content" in each]:
        merged["reasoning_content"] = "\n\n".join(reasoning)
    return merged


def _one_call_each(messages: Sequence[Message]) -> list[Message]:
    """Gives each call a message of its own, just before its result."""
    arranged: list[Message] = []
    waiting: deque[Message] = deque()
    for message in messages:
        if message["role"] != "tool":
            arranged += [_call_message(call) for call in waiting]
            waiting = deque(message.get("tool_calls", ()))
            arranged.append(message | {"tool_calls": [waiting.popleft()]} if waiting else message)
            continue
        if waiting and arranged[-1]["role"] == "tool":
            arranged.append(_call_message(waiting.popleft()))
        arranged.append(message)
    return arranged + [_call_message(call) for call in waiting]


def _call_message(call: Message) -> Message:
    return {"role": "assistant", "content": "", "tool_calls": [call]}


def _answered_results(messages: Sequence[Message]) -> list[Message]:
    """Puts an empty answer between a call or its result and the user's next message."""
    arranged = [messages[0]]
    for earlier, later in pairwise(messages):
        if later["role"] == "user" and (earlier["role"] == "tool" or "tool_calls" in earlier):
            arranged.append({"role": "assistant", "content": " "})
        arranged.append(later)
    return arranged


def _without_system(messages: Sequence[Message]) -> list[Message]:
    if messages[0]["role"] != "system":
        return list(messages)
    return [_merged([_as_user(messages[0]), messages[1]]), *messages[2:]]
