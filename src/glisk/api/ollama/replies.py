"""Shapes an answer as Ollama does, whole or as lines of JSON."""

from collections.abc import Sequence
from datetime import UTC, datetime

from glisk.api.dialect import Reply, ServedModel, to_json
from glisk.api.ollama.protocol import ChatBody, SamplingBody
from glisk.api.openai.replies import scored_steps
from glisk.chat.tools.calls import JSON
from glisk.outputs.results import CompletionOutput, RequestOutput
from glisk.utils.types import Json

NANOSECONDS = 1e9


def json_line(content: Json) -> bytes:
    return f"{to_json(content)}\n".encode()


def unloaded(fields: Json) -> Json | None:
    """Returns the reply to a request without input, as `ollama stop` sends it."""
    if any(map(fields.get, ("prompt", "messages", "images", "input"))):
        return None
    nothing = {"response": "", "message": {"role": "assistant", "content": ""}}
    head = {"model": str(fields.get("model")), "created_at": datetime.now(UTC).isoformat()}
    return head | nothing | {"done": True, "done_reason": "unload"}


class OllamaReply(Reply):
    """The `Reply` of /api/chat and /api/generate."""

    def __init__(self, model: ServedModel, body: SamplingBody) -> None:
        self.stream_type = "application/x-ndjson" if body.stream else None
        self._name = model.name
        self._tokenizer = model.runtime.input_processor.tokenizer
        self._is_chat = isinstance(body, ChatBody)
        self._top_logprobs = body.top_logprobs

    def loaded(self) -> Json:
        """Answers a request without input, by which clients have a model loaded."""
        return self._shaped(CompletionOutput(0)) | {"done": True, "done_reason": "load"}

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        return self._shaped(results[0].outputs[0]) | _totals(results[0])

    def chunk(self, number: int, output: RequestOutput) -> bytes:
        (delta,) = output.outputs
        has_content = delta.content or delta.reasoning or delta.tool_calls or delta.logprobs
        return json_line(self._shaped(delta)) if has_content else b""

    def end(self, results: Sequence[RequestOutput]) -> bytes:
        return json_line(self._shaped(CompletionOutput(0)) | _totals(results[0]))

    def _shaped(self, answer: CompletionOutput) -> Json:
        shaped: Json = {
            "model": self._name,
            "created_at": datetime.now(UTC).isoformat(),
            "done": False,
        }
        if answer.logprobs:
            shaped["logprobs"] = scored_steps(self._tokenizer, answer, self._top_logprobs)
        fields: Json = {"thinking": answer.reasoning} if answer.reasoning else {}
        if not self._is_chat:
            return shaped | fields | {"response": answer.content}
        if answer.tool_calls:
            fields["tool_calls"] = [
                {
                    "id": call.id,
                    "function": {"name": call.name, "arguments": JSON.decode(call.arguments)},
                }
                for call in answer.tool_calls
            ]
        return shaped | {"message": {"role": "assistant", "content": answer.content} | fields}


def _totals(result: RequestOutput) -> Json:
    (answer,) = result.outputs
    metrics = result.metrics
    total_seconds = metrics.first_token_seconds + metrics.generate_seconds
    return {
        "done": True,
        "done_reason": "stop" if answer.finish_reason == "stop" else "length",
        "total_duration": int(total_seconds * NANOSECONDS),
        "load_duration": 0,
        "prompt_eval_count": len(result.prompt_token_ids),
        "prompt_eval_duration": int(metrics.first_token_seconds * NANOSECONDS),
        "eval_count": len(answer.token_ids),
        # Clients divide by it.
        "eval_duration": max(1, int(metrics.generate_seconds * NANOSECONDS)),
    }
