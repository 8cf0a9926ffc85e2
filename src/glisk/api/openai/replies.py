"""Shapes outputs as OpenAI's chat and text completions, whole or as server-sent events."""

import time
import uuid
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from itertools import accumulate
from typing import TypeAlias

from glisk.api.dialect import DONE, Reply, ServedModel, sse_event
from glisk.api.openai.protocol import CompletionBody, SamplingBody
from glisk.chat.tools.calls import ToolCall
from glisk.outputs.results import CompletionOutput, Logprob, RequestOutput
from glisk.prompt.tokenizer import Tokenizer
from glisk.utils.types import Json

ScoredToken: TypeAlias = tuple[int, dict[int, Logprob] | None]

MIN_LOGPROB = -9999.0  # JSON has no infinity.


def _usage(outputs: Collection[RequestOutput], completion_tokens: int) -> Json:
    """Returns OpenAI's `usage`. `outputs` has one entry for each prompt."""
    prompt_tokens = sum(len(output.prompt_token_ids) for output in outputs)
    cached_tokens = sum(output.num_cached_tokens for output in outputs)
    usage: Json = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }
    accepted = sum(output.metrics.accepted_prediction_tokens for output in outputs)
    rejected = sum(output.metrics.rejected_prediction_tokens for output in outputs)
    if accepted or rejected:
        usage["completion_tokens_details"] = {
            "accepted_prediction_tokens": accepted,
            "rejected_prediction_tokens": rejected,
        }
    return usage


def _finite(score: Logprob) -> float:
    return max(score.logprob, MIN_LOGPROB)


def scored_steps(tokenizer: Tokenizer, answer: CompletionOutput, count: int) -> list[Json]:
    """Shapes each token's logprob, with those of the `count` likeliest."""

    def scored(token: int, score: Logprob) -> Json:
        data = list(tokenizer.token_bytes(token))
        return {"token": score.decoded_token, "logprob": _finite(score), "bytes": data}

    def step(token: int, scores: dict[int, Logprob]) -> Json:
        best = sorted(scores, key=lambda candidate: scores[candidate].rank)[:count]
        alternatives = [scored(candidate, scores[candidate]) for candidate in best]
        return scored(token, scores[token]) | {"top_logprobs": alternatives}

    return [step(*pair) for pair in zip(answer.token_ids, answer.logprobs or (), strict=True)]


class CompletionReply(Reply):
    """The `Reply` that chat and text completions share. Choices are numbered across prompts."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: ServedModel, body: SamplingBody, top_logprobs: int) -> None:
        self.stream_type = "text/event-stream; charset=utf-8" if body.stream else None
        self._body = body
        self._tokenizer = model.runtime.input_processor.tokenizer
        self._top_logprobs = top_logprobs
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model.name,
        }
        self._begun: set[int] = set()  # The choices that have had a chunk.
        self._latest: dict[int, RequestOutput] = {}  # Of each prompt that has had one.
        self._streamed_tokens = 0

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        choices = [
            self._choice(number, result, answer, streamed=False)
            for number, result in enumerate(results)
            for answer in result.outputs
        ]
        reply = self._head | {"object": self.whole_object, "choices": choices}
        return reply | self._about_prompt(results[0]) | self._totals(results)

    def chunk(self, number: int, output: RequestOutput) -> bytes:
        (delta,) = output.outputs
        self._latest[number] = output
        self._streamed_tokens += len(delta.token_ids)
        if self._index(number, delta) in self._begun and not self._has_content(delta):
            return b""
        chunk: Json = self._head | {"object": self.chunk_object}
        if not self._begun:
            chunk |= self._about_prompt(output)
        chunk["choices"] = [self._choice(number, output, delta, streamed=True)]
        if self._body.stream_options.continuous_usage_stats:
            chunk["usage"] = _usage(self._latest.values(), self._streamed_tokens)
        return sse_event(chunk)

    def end(self, results: Sequence[RequestOutput]) -> bytes:
        if not (self._body.stream_options.include_usage or self._body.return_metrics):
            return DONE
        last = self._head | {"object": self.chunk_object, "choices": []}
        return sse_event(last | self._totals(results)) + DONE

    def _has_content(self, delta: CompletionOutput) -> bool:
        has_text = delta.text or delta.content or delta.reasoning or delta.tool_calls
        has_tokens = delta.logprobs or self._body.return_token_ids
        return bool(has_text or has_tokens or delta.finish_reason)

    def _totals(self, results: Sequence[RequestOutput]) -> Json:
        tokens = sum(len(answer.token_ids) for result in results for answer in result.outputs)
        totals: Json = {"usage": _usage(results, tokens)}
        if reasoning := sum(answer.reasoning_tokens for answer in results[0].outputs):
            details = totals["usage"].setdefault("completion_tokens_details", {})
            details["reasoning_tokens"] = reasoning
        if sizes := results[0].image_sizes:
            totals["image_sizes"] = sizes
        if self._body.return_metrics:
            totals["metrics"] = asdict(results[0].metrics)
        return totals

    def _about_prompt(self, output: RequestOutput) -> Json:
        about: Json = {}
        if self._body.return_token_ids:
            about["prompt_token_ids"] = output.prompt_token_ids
        if self._body.prompt_logprobs is not None:
            about["prompt_logprobs"] = [
                scores and {t: asdict(s) | {"logprob": _finite(s)} for t, s in scores.items()}
                for scores in output.prompt_logprobs or ()
            ]
        return about

    def _index(self, number: int, answer: CompletionOutput) -> int:
        return number * (self._body.n or 1) + answer.index

    def _choice(
        self, number: int, result: RequestOutput, answer: CompletionOutput, *, streamed: bool
    ) -> Json:
        index = self._index(number, answer)
        choice: Json = {"index": index, "finish_reason": answer.finish_reason, "logprobs": None}
        if answer.finish_reason:
            choice["stop_reason"] = answer.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = answer.token_ids
        choice |= self._content(index, result, answer, streamed)
        self._begun.add(index)
        return choice

    @abstractmethod
    def _content(
        self, index: int, result: RequestOutput, answer: CompletionOutput, streamed: bool
    ) -> Json:
        """Returns the fields of a choice that depend on the route."""


class ChatReply(CompletionReply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, model: ServedModel, body: SamplingBody, top_logprobs: int) -> None:
        super().__init__(model, body, top_logprobs)
        self._call_ids: dict[int, list[str]] = defaultdict(list)  # Of each choice, so far.

    def _content(
        self, index: int, result: RequestOutput, answer: CompletionOutput, streamed: bool
    ) -> Json:
        calls = [self._call(index, call, streamed) for call in answer.tool_calls]
        has_called = bool(self._call_ids[index])
        message: Json = {} if index in self._begun else {"role": "assistant"}
        message["content"] = answer.content or (None if has_called else "")
        if answer.reasoning:
            message["reasoning"] = answer.reasoning
            message["reasoning_content"] = answer.reasoning  # Many clients read this older name.
        if calls:
            message["tool_calls"] = calls
        fields: Json = {"delta" if streamed else "message": message}
        if has_called and answer.finish_reason == "stop":
            fields["finish_reason"] = "tool_calls"
        if answer.logprobs is not None:
            steps = scored_steps(self._tokenizer, answer, self._top_logprobs)
            fields["logprobs"] = {"content": steps}
        return fields

    def _call(self, index: int, call: ToolCall, streamed: bool) -> Json:
        """Shapes a call. Only its first part has the id and the name."""
        ids = self._call_ids[index]
        shaped: Json = {"function": {"arguments": call.arguments}}
        if call.id not in ids:
            ids.append(call.id)
            shaped |= {"id": call.id, "type": "function"}
            shaped["function"]["name"] = call.name
        if streamed:
            shaped["index"] = ids.index(call.id)
        return shaped


class TextReply(CompletionReply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, model: ServedModel, body: CompletionBody, echoes: list[str] | None) -> None:
        super().__init__(model, body, body.logprobs or 0)
        self._echoes = echoes
        self._only_echoes = body.only_echoes
        self._text_lengths: dict[int, int] = defaultdict(int)  # Of each choice, so far.

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        return super().whole(list(map(self._trimmed, results)))

    def chunk(self, number: int, output: RequestOutput) -> bytes:
        return super().chunk(number, self._trimmed(output))

    def end(self, results: Sequence[RequestOutput]) -> bytes:
        return super().end(list(map(self._trimmed, results)))

    def _trimmed(self, output: RequestOutput) -> RequestOutput:
        """Drops the one token that the engine makes for a request that wants none."""
        if not self._only_echoes:
            return output
        answers = [
            CompletionOutput(each.index, logprobs=each.logprobs and [], finish_reason="length")
            for each in output.outputs
        ]
        return replace(output, outputs=answers)

    def _content(
        self, index: int, result: RequestOutput, answer: CompletionOutput, streamed: bool
    ) -> Json:
        fields: Json = {"text": answer.text}
        steps: list[ScoredToken] = list(zip(answer.token_ids, answer.logprobs or (), strict=False))
        if index not in self._begun:
            fields |= self._about_prompt(result)
            if self._echoes:
                fields["text"] = self._echoes[index // (self._body.n or 1)] + answer.text
                steps[:0] = zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=False)
        if answer.logprobs is not None:
            fields["logprobs"] = self._logprobs(index, steps)
        return fields

    def _logprobs(self, index: int, steps: Sequence[ScoredToken]) -> Json:
        texts = [self._tokenizer.token_bytes(token).decode(errors="replace") for token, _ in steps]
        offsets = list(accumulate(map(len, texts), initial=self._text_lengths[index]))
        self._text_lengths[index] = offsets.pop()
        return {
            "tokens": texts,
            "token_logprobs": [scores and _finite(scores[token]) for token, scores in steps],
            "text_offset": offsets,
            "top_logprobs": [scores and _by_text(scores.values()) for _, scores in steps],
        }


def _by_text(scores: Collection[Logprob]) -> dict[str, float]:
    """Returns logprobs by their tokens' text. Of tokens that read alike, the likeliest counts."""
    best: dict[str, float] = {}
    for score in scores:
        best[score.decoded_token] = max(_finite(score), best.get(score.decoded_token, MIN_LOGPROB))
    return best
