"""Describes tools in ordinary text, for a model whose chat template has no notion of them."""

from collections.abc import Sequence

from glisk.chat.formats import ChatFormat, to_json
from glisk.chat.roles import Message, MessageContent, joined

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
    contents: list[list[MessageContent]] = []  # Of each message in `plain`, to be joined once.
    for message in map(dict, messages):
        calls = [chat_format.write_call(call["function"]) for call in message.pop("tool_calls", ())]
        if message["role"] != "tool":
            plain.append(message)
            contents.append([message["content"], *calls])
            continue
        if not plain or plain[-1]["role"] != "user":  # Some templates insist on taking turns.
            plain.append({"role": "user"})
            contents.append([])
        result = joined("<tool_response>", message["content"], *calls, "</tool_response>")
        contents[-1].append(result)
    for message, own in zip(plain, contents, strict=True):
        message["content"] = joined(*own) if len(own) > 1 else own[0]
    if tools:
        if plain[0]["role"] != "system":
            plain.insert(0, {"role": "system", "content": ""})
        listed = "\n".join(map(to_json, tools))
        instructions = INSTRUCTIONS.format(tools=listed, example=chat_format.call_example)
        plain[0]["content"] = joined(plain[0]["content"], instructions)
    return plain
