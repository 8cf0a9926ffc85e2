"""The work behind each POST route."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

from glisk.api.openai import protocol
from glisk.api.openai.completions import Order, chat_order, require_room, text_order
from glisk.api.openai.replies import Json, usage
from glisk.config.params import SamplingParams
from glisk.errors import EngineError
from glisk.inputs.conversation import Conversation, RawPrompt
from glisk.runtime.asynchronous import AsyncRuntime
from glisk.runtime.runtime import Request, RunningRequest, Runtime
from glisk.server.exchange import Exchange, UnknownModelError
from glisk.server.metrics import Metrics

Parsed = TypeVar("Parsed", bound=protocol.Body)
Result = TypeVar("Result")


class Handlers:
    def __init__(self, runtime: Runtime, names: Sequence[str], metrics: Metrics) -> None:
        self._runtime, self._names, self._metrics = runtime, names, metrics
        self._async = AsyncRuntime(runtime)

    async def chat(self, exchange: Exchange) -> Json | None:
        return await self._complete(exchange, protocol.ChatBody, chat_order)

    async def text(self, exchange: Exchange) -> Json | None:
        return await self._complete(exchange, protocol.CompletionBody, text_order)

    async def tokenize(self, exchange: Exchange) -> Json:
        prompter = self._runtime.prompter

        def read(body: protocol.TokenizeBody) -> tuple[Request, bool]:
            given: Conversation | RawPrompt
            if body.prompt is None:
                turns = prompter.reader(trusted=False).turns(body.messages)
                given = Conversation(turns, body.prompt_options())
            else:
                given = RawPrompt(body.prompt, body.prompt_options(), (), body.add_special_tokens)
            return Request(given, SamplingParams()), body.return_token_strs

        request, spelled = await self._read(exchange, protocol.TokenizeBody, read)
        await self._async.fetch(request, exchange.charge)
        prompt = await self._async.offload(
            lambda stop: prompter.build(request.given, stop, must_fit=False)
        )
        ids = prompt.token_ids.tolist()
        strings = list(map(prompter.tokenizer.token_text, ids)) if spelled else None
        return {
            "count": len(ids),
            "max_model_len": prompter.max_length,
            "tokens": ids,
            "token_strs": strings,
        }

    async def detokenize(self, exchange: Exchange) -> Json:
        detokenize = self._runtime.prompter.detokenize
        return {
            "prompt": await self._read(
                exchange, protocol.DetokenizeBody, lambda b: detokenize(b.tokens)
            )
        }

    async def _read(
        self, exchange: Exchange, kind: type[Parsed], then: Callable[[Parsed], Result]
    ) -> Result:
        def read(_: object) -> Result:
            body = protocol.parse(kind, exchange.body)
            exchange.body.clear()
            if body.model and body.model not in self._names:
                raise UnknownModelError(
                    f"the model {body.model:.200} is not served; {self._names[0]} is"
                )
            return then(body)

        return await self._async.offload(read)

    async def _complete(
        self, exchange: Exchange, kind: type[Parsed], make: Callable[[Runtime, Parsed, str], Order]
    ) -> Json | None:
        if stopped := self._runtime.thread.stopped:
            raise EngineError(*stopped.args)
        order = await self._read(exchange, kind, lambda b: make(self._runtime, b, self._names[0]))
        jobs = [await self._async.prepare(request, exchange.charge) for request in order.requests]
        for job in jobs:
            require_room(self._runtime, job)
        reply, options = order.reply, order.reply.body.stream_options
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(self._async.running(job)) for job in jobs]
            runs = [stream.run for stream in streams]
            if reply.body.stream:
                await exchange.begin_events()
            for number, stream in enumerate(
                streams
            ):  # All run at once; the later ones' events wait.
                last: dict[int, float] = {}
                async for output in stream:
                    self._time_token(last, output.outputs[0].index)
                    if reply.body.stream and (chunk := reply.chunk(number, output)):
                        if options.continuous_usage_stats:
                            chunk["usage"] = usage([run.whole() for run in runs])
                        await exchange.event(chunk)
        return await self._finish(exchange, order, runs)

    def _time_token(self, last: dict[int, float], index: int) -> None:
        now = time.perf_counter()
        if index in last:
            self._metrics.between_tokens(now - last[index])
        last[index] = now

    async def _finish(
        self, exchange: Exchange, order: Order, runs: Sequence[RunningRequest]
    ) -> Json | None:
        results, body = [run.whole() for run in runs], order.reply.body
        for result in results:
            self._metrics.finished(result)
        if not body.stream:
            return await asyncio.to_thread(order.reply.whole, results)
        if body.stream_options.include_usage or body.return_metrics:
            await exchange.event(order.reply.last_chunk(results))
        await exchange.end_events()
        return None
