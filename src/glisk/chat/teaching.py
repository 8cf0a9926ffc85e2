"""Tools for models whose chat template has no notion of them.

They are taught the format of the Qwen templates, so that one parser reads every model's calls.
"""

import json
from collections.abc import Sequence

from glisk.chat.template import Message

OPEN, CLOSE = "<tool_call>", "</tool_call>"
INSTRUCTIONS = (
    "These functions are available, one JSON description a line:\n{tools}\n\n"
    f'To call one, write {OPEN}{{{{"name": ..., "arguments": {{{{...}}}}}}}}{CLOSE}. '
    "Its result will come back inside <tool_response></tool_response>."
)


def spelled_out(messages: Sequence[Message], tools: Sequence[object] | None) -> list[Message]:
    """The conversation with tools, calls and results as ordinary text."""
    plain: list[Message] = []
    for message in messages:
        role, content = message["role"], message["content"]
        for call in message.get("tool_calls", ()):
            content = _joined(content, f"{OPEN}\n{_line(call['function'])}\n{CLOSE}")
        if role == "tool":
            role, content = "user", _joined("<tool_response>", content, "</tool_response>")
            if plain and plain[-1]["role"] == "user":  # Some templates insist on taking turns.
                content = _joined(plain.pop()["content"], content)
        plain.append({"role": role, "content": content})
    if tools:
        system = plain.pop(0)["content"] if plain[0]["role"] == "system" else ""
        text = INSTRUCTIONS.format(tools="\n".join(map(_line, tools)))
        plain.insert(0, {"role": "system", "content": _joined(system, text)})
    return plain


def _line(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _joined(*contents: str | list[dict[str, str]]) -> str | list[dict[str, str]]:
    if all(isinstance(content, str) for content in contents):
        return "\n".join(str(content) for content in contents if content)
    lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in contents if c)
    return [part for parts in lists for part in parts]
