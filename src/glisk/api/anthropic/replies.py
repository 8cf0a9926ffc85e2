"""Shapes an answer as a message, whole or as its events."""

import uuid

from glisk.api.blocks import BlockReply, ContentBlock, Events
from glisk.chat.tools.calls import JSON, JSON_ERRORS, parse_partial_json
from glisk.outputs.results import RequestOutput
from glisk.utils.types import Json

DELTAS = {  # For each kind of block, its delta's type and the key of its text.
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
SIGNATURE = "unsigned"  # Clients send it back, and some need it not to be empty.


def _content_block(block: ContentBlock) -> Json:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": SIGNATURE}
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    try:
        arguments = JSON.decode(block.text)
    except JSON_ERRORS:  # It has only begun, or was cut off.
        arguments = parse_partial_json(block.text) or {}
    return {"type": "tool_use", "id": block.call_id, "name": block.name, "input": arguments}


def _usage(output: RequestOutput) -> Json:
    return {
        "input_tokens": len(output.prompt_token_ids) - output.num_cached_tokens,
        "cache_read_input_tokens": output.num_cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": len(output.outputs[0].token_ids),
    }


def _stop(result: RequestOutput) -> Json:
    (answer,) = result.outputs
    if isinstance(answer.stop_reason, str) and answer.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_reason}
    reason = "tool_use" if answer.tool_calls else "end_turn"
    return {
        "stop_reason": reason if answer.finish_reason == "stop" else "max_tokens",
        "stop_sequence": None,
    }


class MessageReply(BlockReply):
    def __init__(self, model: str, *, streams: bool, shows_reasoning: bool) -> None:
        super().__init__(streams=streams, shows_reasoning=shows_reasoning)
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def whole_reply(self, result: RequestOutput) -> Json:
        content = list(map(_content_block, self.blocks))
        return self._head | {"content": content, "usage": _usage(result)} | _stop(result)

    def start_events(self, output: RequestOutput) -> Events:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield {
            "type": "message_start",
            "message": self._head | unfinished | {"usage": _usage(output)},
        }

    def open_events(self) -> Events:
        yield self._event("content_block_start") | {
            "content_block": _content_block(self.blocks[-1])
        }

    def delta_events(self, text: str) -> Events:
        kind, key = DELTAS[self.blocks[-1].kind]
        yield self._event("content_block_delta") | {"delta": {"type": kind, key: text}}

    def close_events(self) -> Events:
        if self.blocks[-1].kind == "reasoning":
            delta = {"type": "signature_delta", "signature": SIGNATURE}
            yield self._event("content_block_delta") | {"delta": delta}
        yield self._event("content_block_stop")

    def end_events(self, result: RequestOutput) -> Events:
        yield {"type": "message_delta", "delta": _stop(result), "usage": _usage(result)}
        yield {"type": "message_stop"}

    def _event(self, kind: str) -> Json:
        return {"type": kind, "index": len(self.blocks) - 1}
