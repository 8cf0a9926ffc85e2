"""Calls an endpoint, does the work that it asks for, and sends its reply."""

import asyncio
import contextlib

from fastapi import Response

from glisk import json_text
from glisk.api.dialect import (
    Endpoint,
    Generate,
    Json,
    Pool,
    ServedModel,
    Stream,
    Tokenize,
    Transcribe,
)
from glisk.api.forms import is_form
from glisk.errors import EngineError
from glisk.interrupts import Interrupt, abandonable, result_of
from glisk.outputs.results import RequestOutput
from glisk.pooling.pooler import Pooler
from glisk.runtime.asynchronous import AsyncRuntime
from glisk.server.exchange import Exchange, json_response
from glisk.server.metrics import Metrics
from glisk.speech.transcriber import Transcriber
from glisk.speech.transcript import Transcript

FREE_VALUES = 10_000  # Of JSON. A body with more is charged for what they take once parsed.
LOGPROB_BYTES = 600  # For one entry, as it is kept and then as it is sent.
VALUE_BYTES = 80  # The same for one of an embedding's numbers.


class Answerer:
    def __init__(self, model: ServedModel, metrics: Metrics) -> None:
        self._model = model
        self._metrics = metrics
        self._async = AsyncRuntime(model.runtime)
        self._transcriber = Transcriber(model.runtime)

    async def answer(self, endpoint: Endpoint, exchange: Exchange) -> Response | None:
        await self._charge_values(exchange)
        work = await self._async.offload(lambda _: endpoint(self._model, exchange.call))
        if isinstance(work, Generate):
            return await self._generate(work, exchange)
        if isinstance(work, Pool):
            return await self._pool(work, exchange)
        if isinstance(work, Transcribe):
            return await self._transcribe(work, exchange)
        if isinstance(work, Stream):
            await self._stream(work, exchange)
            return None
        if isinstance(work, Tokenize):
            return json_response(await self._tokenize(work, exchange))
        return json_response(work)

    async def _charge_values(self, exchange: Exchange) -> None:
        body = exchange.call.body
        if len(body) > FREE_VALUES and not is_form(exchange.call):
            count = await self._async.offload(lambda _: json_text.count_values(body, FREE_VALUES))
            if FREE_VALUES < count <= json_text.VALUES:  # More will be refused unparsed.
                exchange.charge((count - FREE_VALUES) * json_text.VALUE_BYTES)

    async def _tokenize(self, work: Tokenize, exchange: Exchange) -> Json:
        build = self._model.runtime.prompter.build
        await self._async.fetch(work.request, exchange.charge)
        return await self._async.offload(
            lambda interrupt: work.reply(build(work.request.given, interrupt, must_fit=False))
        )

    async def _pool(self, work: Pool, exchange: Exchange) -> Response:
        runtime = self._model.runtime
        await self._async.fetch_all(work.inputs, exchange.charge)
        exchange.charge(VALUE_BYTES * runtime.config.hidden_size * len(work.inputs))

        def answer(interrupt: Interrupt) -> Response:
            pooler = Pooler(runtime, work.params, work.adapter, work.priority, interrupt)
            return json_response(work.answer(pooler))

        return await self._async.offload(answer)

    async def _transcribe(self, work: Transcribe, exchange: Exchange) -> Response | None:
        reply = work.reply
        offload = self._async.offload
        await offload(lambda _: self._transcriber.check(work.options))
        sound = await offload(lambda interrupt: self._transcriber.open(work.media, interrupt))
        transcript = Transcript(sound.seconds)
        if reply.streams:
            await exchange.begin_stream(reply.content_type)
        with abandonable() as abandoned:
            stream = self._transcriber.stream(sound, work.options, abandoned)
            while progress := await offload(lambda _: next(stream, None)):
                progress.add_to(transcript)
                for segment in progress.segments if reply.streams else ():
                    await exchange.stream(reply.chunk(segment))
        rest = await asyncio.to_thread(reply.end, transcript)
        if not reply.streams:
            return Response(rest, media_type=reply.content_type)
        await exchange.stream(rest, last=True)
        return None

    async def _stream(self, work: Stream, exchange: Exchange) -> None:
        loop = asyncio.get_running_loop()

        async def send(data: bytes, interrupt: Interrupt) -> None:
            interrupt()  # The reply may have ended since the thread asked for this.
            if not exchange.begun:
                await exchange.begin_stream("text/event-stream")
            await exchange.stream(data)

        def run(interrupt: Interrupt) -> None:
            def wait_to_send(data: bytes) -> None:
                result_of(asyncio.run_coroutine_threadsafe(send(data, interrupt), loop), interrupt)

            work.run(wait_to_send, interrupt)

        await self._async.offload(run)
        await exchange.stream(b"", last=True)

    async def _generate(self, work: Generate, exchange: Exchange) -> Response | None:
        if stopped := self._model.runtime.thread.stopped:
            raise EngineError(str(stopped))
        reply = work.reply
        prepared = [await self._async.prepare(one, exchange.charge) for one in work.requests]
        for request in prepared:
            work.check(request)
            if (alternatives := request.rules.params.prompt_logprobs) is not None:
                exchange.charge(LOGPROB_BYTES * len(request.prompt) * (1 + alternatives))
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(self._async.running(request)) for request in prepared]
            if reply.stream_type:
                await exchange.begin_stream(reply.stream_type)
            if reply.stream_type and work.progress:
                async for progress in streams[0].progress():
                    await exchange.stream(work.progress(progress))
            # All run at once. The events of the later ones wait for their turn.
            for number, stream in enumerate(streams):
                async for output in stream:
                    exchange.charge(LOGPROB_BYTES * _logprob_count(output))
                    if stream.request.token_gap is not None:
                        self._metrics.between_tokens(stream.request.token_gap)
                    if reply.stream_type and (chunk := reply.chunk(number, output)):
                        await exchange.stream(chunk)
        results = [stream.request.whole() for stream in streams]
        for result in results:
            self._metrics.finished(result)
        if not reply.stream_type:
            return json_response(await asyncio.to_thread(reply.whole, results))
        await exchange.stream(reply.end(results), last=True)
        return None


def _logprob_count(output: RequestOutput) -> int:
    return sum(len(entries) for answer in output.outputs for entries in answer.logprobs or ())
