"""Shapes outputs as OpenAI's chat and text completions, whole or as chunks of a stream."""

import time
import uuid
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import accumulate
from typing import Any, TypeAlias

from glisk.api.openai.protocol import SamplingBody
from glisk.api.openai.tool_calls import CallPart, Splitter
from glisk.outputs.results import CompletionOutput, Logprob, RequestOutput
from glisk.prompt.tokenizer import Tokenizer

Json: TypeAlias = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity.


def usage(results: Sequence[RequestOutput]) -> Json:
    prompt = sum(len(result.prompt_token_ids) for result in results)
    completion = sum(len(answer.token_ids) for result in results for answer in result.outputs)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": sum(r.num_cached_tokens for r in results)},
    }


class Reply(ABC):
    """Choices are numbered through all of a request's prompts."""

    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: SamplingBody, model: str, top_logprobs: int) -> None:
        self.body = body
        self._top = top_logprobs
        self._head = {
            "id": f"{self.prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()

    def whole(self, results: Sequence[RequestOutput]) -> Json:
        choices = [
            self._choice(number, result, answer, streamed=False)
            for number, result in enumerate(results)
            for answer in result.outputs
        ]
        reply = self._head | {"object": self.whole_object, "choices": choices}
        return reply | self._prompt_ids(results[0]) | self._totals(results)

    def chunk(self, number: int, output: RequestOutput) -> Json | None:
        """None if the token has nothing to show yet."""
        first, delta = not self._begun, output.outputs[0]
        known = len(self._begun)
        choice = self._choice(number, output, delta, streamed=True)
        news = delta.text or delta.finish_reason or delta.logprobs or self.body.return_token_ids
        if not (news or delta.reasoning) and len(self._begun) == known:
            return None
        chunk = self._head | {"object": self.chunk_object, "choices": [choice]}
        return chunk | self._prompt_ids(output) if first else chunk

    def last_chunk(self, results: Sequence[RequestOutput]) -> Json:
        return self._head | {"object": self.chunk_object, "choices": []} | self._totals(results)

    def _totals(self, results: Sequence[RequestOutput]) -> Json:
        metrics = {"metrics": asdict(results[0].metrics)} if self.body.return_metrics else {}
        return {"usage": usage(results)} | metrics

    def _prompt_ids(self, output: RequestOutput) -> Json:
        return {"prompt_token_ids": output.prompt_token_ids} if self.body.return_token_ids else {}

    def _choice(
        self, number: int, result: RequestOutput, answer: CompletionOutput, *, streamed: bool
    ) -> Json:
        index = number * (self.body.n or 1) + answer.index
        choice: Json = {"index": index, "finish_reason": answer.finish_reason, "logprobs": None}
        if answer.finish_reason:
            choice["stop_reason"] = answer.stop_reason
        if self.body.return_token_ids:
            choice["token_ids"] = answer.token_ids
        self._fill(choice, result, answer, streamed, index not in self._begun)
        self._begun.add(index)
        return choice

    def _best(self, scores: dict[int, Logprob]) -> list[tuple[int, Logprob]]:
        return sorted(scores.items(), key=lambda entry: entry[1].rank)[: self._top]

    @abstractmethod
    def _fill(
        self,
        choice: Json,
        result: RequestOutput,
        answer: CompletionOutput,
        streamed: bool,
        first: bool,
    ) -> None: ...


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self,
        body: SamplingBody,
        model: str,
        top_logprobs: int,
        tokenizer: Tokenizer,
        splitter: Callable[[], Splitter],
    ) -> None:
        super().__init__(body, model, top_logprobs)
        self._tokenizer = tokenizer
        self._splitters: dict[int, Splitter] = defaultdict(splitter)

    def _fill(
        self,
        choice: Json,
        result: RequestOutput,
        answer: CompletionOutput,
        streamed: bool,
        first: bool,
    ) -> None:
        splitter = self._splitters[choice["index"]]
        text, calls = splitter.push(answer.text, answer.finish_reason is not None)
        message: Json = {"role": "assistant"} if first else {}
        message["content"] = text or (None if splitter.calls else "")
        if answer.reasoning:  # vLLM's name, and the older one that many clients still read.
            message["reasoning"] = message["reasoning_content"] = answer.reasoning
        if calls:
            message["tool_calls"] = [_call(part, streamed) for part in calls]
        if splitter.calls and answer.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        choice["delta" if streamed else "message"] = message
        if answer.logprobs is not None:
            choice["logprobs"] = {
                "content": [
                    self._scored(token, scores[token])
                    | {"top_logprobs": [self._scored(*entry) for entry in self._best(scores)]}
                    for token, scores in zip(answer.token_ids, answer.logprobs, strict=True)
                ]
            }

    def _scored(self, token: int, score: Logprob) -> Json:
        logprob, data = max(score.logprob, LOWEST_LOGPROB), list(self._tokenizer.token_bytes(token))
        return {"token": score.decoded_token, "logprob": logprob, "bytes": data}


def _call(part: CallPart, streamed: bool) -> Json:
    call: Json = {"function": {"arguments": part.arguments}}
    if part.name is not None:
        call |= {"id": part.id, "type": "function"}
        call["function"]["name"] = part.name
    return call | {"index": part.index} if streamed else call


class TextReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(
        self, body: SamplingBody, model: str, top_logprobs: int, echoes: Sequence[str] | None
    ) -> None:
        super().__init__(body, model, top_logprobs)
        self._echoes = echoes
        self._offsets: dict[int, int] = defaultdict(int)

    def _fill(
        self,
        choice: Json,
        result: RequestOutput,
        answer: CompletionOutput,
        streamed: bool,
        first: bool,
    ) -> None:
        index = choice["index"]
        echo = self._echoes[index // (self.body.n or 1)] if self._echoes and first else ""
        choice["text"] = echo + answer.text
        if first:
            choice |= self._prompt_ids(result)
        if answer.logprobs is None:
            return
        chosen = [
            scores[token] for token, scores in zip(answer.token_ids, answer.logprobs, strict=True)
        ]
        lengths = (len(score.decoded_token) for score in chosen)
        *offsets, self._offsets[index] = accumulate(lengths, initial=self._offsets[index])
        choice["logprobs"] = {
            "tokens": [score.decoded_token for score in chosen],
            "token_logprobs": [max(score.logprob, LOWEST_LOGPROB) for score in chosen],
            "text_offset": offsets,
            "top_logprobs": [
                {
                    score.decoded_token: max(score.logprob, LOWEST_LOGPROB)
                    for score in scores.values()
                }
                for scores in answer.logprobs
            ],
        }
