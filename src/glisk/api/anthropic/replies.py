"""Shapes an answer as a message, whole or as its events."""

import uuid
from collections.abc import Iterator

from glisk.api.anthropic.protocol import MessagesBody
from glisk.api.blocks import BlockReply, ContentBlock, Events
from glisk.chat.tools.calls import JSON, JSON_ERRORS, parse_partial_json
from glisk.outputs.results import CompletionOutput, RequestOutput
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


def _stop(result: RequestOutput, max_tokens: int, max_length: int) -> Json:
    (answer,) = result.outputs
    if isinstance(answer.stop_reason, str) and answer.finish_reason == "stop":
        return {"stop_reason": "stop_sequence", "stop_sequence": answer.stop_reason}
    reason = "tool_use" if answer.tool_calls else "end_turn"
    if answer.finish_reason != "stop" or max_tokens == 0:
        length = len(result.prompt_token_ids) + len(answer.token_ids)
        is_full = length >= max_length and len(answer.token_ids) < max_tokens
        reason = "model_context_window_exceeded" if is_full else "max_tokens"
    return {"stop_reason": reason, "stop_sequence": None}


class MessageReply(BlockReply):
    def __init__(self, model: str, body: MessagesBody, max_length: int) -> None:
        super().__init__(streams=body.stream, shows_reasoning=body.thinks)
        self._max_tokens = max_length if body.max_tokens is None else body.max_tokens
        self._max_length = max_length
        self._head = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }

    def whole_reply(self, result: RequestOutput) -> Json:
        content = list(map(_content_block, self.blocks))
        return (
            self._head
            | {"content": content, "usage": _usage(result)}
            | _stop(result, self._max_tokens, self._max_length)
        )

    def ping(self) -> bytes:
        return self.encode([{"type": "ping"}])

    def blocks_in(self, answer: CompletionOutput) -> Iterator[ContentBlock]:
        """A request for no tokens only fills the cache. Its one token is not shown."""
        return super().blocks_in(answer) if self._max_tokens else iter(())

    def start_events(self, prompt_tokens: int) -> Events:
        unfinished: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        unknown = ("cache_read_input_tokens", "cache_creation_input_tokens", "output_tokens")
        usage = {"input_tokens": prompt_tokens} | dict.fromkeys(unknown, 0)  # The end corrects it.
        yield {"type": "message_start", "message": self._head | unfinished | {"usage": usage}}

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
        yield {
            "type": "message_delta",
            "delta": _stop(result, self._max_tokens, self._max_length),
            "usage": _usage(result),
        }
        yield {"type": "message_stop"}

    def _event(self, kind: str) -> Json:
        return {"type": kind, "index": len(self.blocks) - 1}
