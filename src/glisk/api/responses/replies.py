"""Shapes an answer as a response, whole or as its events."""

import itertools
import time
from collections.abc import Sequence

from glisk.api.blocks import BlockReply, ContentBlock, Events
from glisk.api.responses.protocol import ResponsesBody
from glisk.api.responses.store import ResponseStore, item_id
from glisk.api.responses.tools import client_tools, text_input
from glisk.outputs.results import RequestOutput
from glisk.utils.types import Json

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
EVENT_NAMES = {
    "reasoning": "reasoning_text",
    "text": "output_text",
    "call": "function_call_arguments",
}


def _usage(result: RequestOutput) -> Json:
    (answer,) = result.outputs
    return {
        "input_tokens": len(result.prompt_token_ids),
        "input_tokens_details": {
            "cached_tokens": result.num_cached_tokens,
            "cache_write_tokens": 0,
        },
        "output_tokens": len(answer.token_ids),
        "output_tokens_details": {"reasoning_tokens": answer.reasoning_tokens},
        "total_tokens": len(result.prompt_token_ids) + len(answer.token_ids),
    }


class ResponseReply(BlockReply):
    """The Responses API's `Reply`. Unless `earlier` is None, the finished response is stored with
    those items, before the client gets it.
    """

    def __init__(
        self, body: ResponsesBody, model: str, store: ResponseStore, earlier: list[Json] | None
    ) -> None:
        super().__init__(streams=body.stream)
        self._store = store
        self._earlier = earlier
        self._tools = {tool.function_name: tool for tool in client_tools(body.tools)}
        self._numbers = itertools.count()
        self._response: Json = body.echoed() | {
            "id": store.new_id(),
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }

    def whole_reply(self, result: RequestOutput) -> Json:
        response: Json = self._response | {"status": "completed", "usage": _usage(result)}
        response["output"] = [self._item(index, "completed") for index in range(len(self.blocks))]
        if result.outputs[0].finish_reason != "stop":
            response |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
            for item in response["output"][-1:]:
                item["status"] = "incomplete"
        if self._earlier is not None:
            self._store.put(response, self._earlier)
        return response

    def ping(self) -> bytes:
        event = {"type": "response.in_progress", "response": self._response}
        return b"" if self.blocks else self.encode([event])

    def start_events(self, prompt_tokens: int) -> Events:
        yield {"type": "response.created", "response": self._response}
        yield {"type": "response.in_progress", "response": self._response}

    def open_events(self) -> Events:
        item = self._item(len(self.blocks) - 1, "in_progress")
        empty = item | {"content": []} if "content" in item else item
        yield self._about_item("response.output_item.added", empty)
        for part in item.get("content", ()):
            yield self._within_item("response.content_part.added") | {"part": part}

    def delta_events(self, text: str) -> Events:
        name = EVENT_NAMES[self.blocks[-1].kind]
        if not self._is_custom(self.blocks[-1]):  # Its input is known only once the call is whole.
            yield self._within_item(f"response.{name}.delta") | {"delta": text}

    def close_events(self) -> Events:
        block = self.blocks[-1]
        item = self._item(len(self.blocks) - 1, "completed")
        whole = {"text": block.text}
        if block.kind == "call":
            whole = {"name": item["name"], "arguments": block.text}
        name = EVENT_NAMES[block.kind]
        if self._is_custom(block):
            name, whole = "custom_tool_call_input", {"input": item["input"]}
            yield self._within_item(f"response.{name}.delta") | {"delta": item["input"]}
        yield self._within_item(f"response.{name}.done") | whole
        for part in item.get("content", ()):
            yield self._within_item("response.content_part.done") | {"part": part}
        yield self._about_item("response.output_item.done", item)

    def end_events(self, result: RequestOutput) -> Events:
        response = self.whole_reply(result)
        yield {"type": f"response.{response['status']}", "response": response}

    def encode(self, events: Sequence[Json]) -> bytes:
        return super().encode(
            [event | {"sequence_number": next(self._numbers)} for event in events]
        )

    def _id(self, index: int) -> str:
        return item_id(self._response["id"], ID_PREFIXES[self.blocks[index].kind], index)

    def _item(self, index: int, status: str) -> Json:
        block = self.blocks[index]
        item: Json = {"id": self._id(index), "status": status}
        if block.kind == "call":
            return item | self._call(block)
        if block.kind == "reasoning":
            return item | {
                "type": "reasoning",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": block.text}],
            }
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return item | {"type": "message", "role": "assistant", "content": [part]}

    def _is_custom(self, block: ContentBlock) -> bool:
        return block.name in self._tools and self._tools[block.name].is_custom

    def _call(self, block: ContentBlock) -> Json:
        call = {"call_id": block.call_id, "name": block.name}
        if (tool := self._tools.get(block.name)) and tool.namespace:
            call |= {"name": tool.definition["name"], "namespace": tool.namespace}
        if self._is_custom(block):
            return call | {"type": "custom_tool_call", "input": text_input(block.text)}
        return call | {"type": "function_call", "arguments": block.text}

    def _about_item(self, kind: str, item: Json) -> Json:
        return {"type": kind, "output_index": len(self.blocks) - 1, "item": item}

    def _within_item(self, kind: str) -> Json:
        index = len(self.blocks) - 1
        event: Json = {"type": kind, "item_id": self._id(index), "output_index": index}
        if self.blocks[index].kind != "call":
            event["content_index"] = 0
        return event | {"logprobs": []} if "output_text" in kind else event
