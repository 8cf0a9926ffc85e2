"""Teaches tools, in ordinary text, to a model whose chat template has no notion of them."""

from collections.abc import Sequence

from glisk.chat.formats import ChatFormat, to_json
from glisk.chat.roles import Message, joined

INSTRUCTIONS = (
    "These functions are available, one JSON description a line:\n{tools}\n\n"
    "To call one, write {example}. "
    "Its result will come back inside <tool_response></tool_response>."
)


def tools_as_text(
    messages: Sequence[Message], tools: Sequence[object] | None, chat_format: ChatFormat
) -> list[Message]:
    """Returns the conversation with its tools, calls and results written into its content."""
    plain: list[Message] = []
    for message in map(dict, messages):
        for call in message.pop("tool_calls", ()):
            written = chat_format.write_call(call["function"])
            message["content"] = joined(message["content"], written)
        if message["role"] != "tool":
            plain.append(message)
            continue
        result = joined("<tool_response>", message["content"], "</tool_response>")
        if plain and plain[-1]["role"] == "user":  # Some templates insist on taking turns.
            plain[-1]["content"] = joined(plain[-1]["content"], result)
        else:
            plain.append({"role": "user", "content": result})
    if tools:
        if plain[0]["role"] != "system":
            plain.insert(0, {"role": "system", "content": ""})
        listed = "\n".join(map(to_json, tools))
        instructions = INSTRUCTIONS.format(tools=listed, example=chat_format.call_example)
        plain[0]["content"] = joined(plain[0]["content"], instructions)
    return plain
