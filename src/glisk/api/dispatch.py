"""Calls an endpoint, and does the work that it asks for. The server and `batch` share this."""

import asyncio
import contextlib
import time
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol, cast

from glisk.api.bodies import FREE_VALUES, call_endpoint, parsed_bytes
from glisk.api.dialect import (
    BlockingWork,
    Charge,
    Endpoint,
    GenerateWork,
    HttpRequest,
    PoolingWork,
    Reply,
    ServedModel,
    StreamWork,
    TokenizeWork,
    TranscribeWork,
    ignore,
    progress_event,
    to_json,
)
from glisk.api.dialects import DIALECTS
from glisk.api.errors import NotFoundError
from glisk.errors import EngineError, InputError
from glisk.inputs.conversation import Conversation
from glisk.media.limits import require_at_most
from glisk.outputs.results import RequestOutput
from glisk.runtime.async_runtime import AsyncRuntime
from glisk.runtime.request import PreparedRequest, Request
from glisk.runtime.stats import RequestStats
from glisk.tasks.pooling.pooler import Pooler
from glisk.tasks.speech.listener import LocalListener
from glisk.tasks.speech.transcriber import Transcriber
from glisk.tasks.speech.transcript import Transcript
from glisk.utils.interrupts import Interrupt, interrupt_scope, result_of
from glisk.utils.types import Json

PING_SECONDS = 10
LOGPROB_BYTES = 600  # For one entry, as it is kept and then as it is sent.
VALUE_BYTES = 80  # The same for one of an embedding's numbers.
TOKEN_BYTES = 48  # For one id in a prediction or a list, of which prompts and answers keep copies.

POST_ROUTES = {
    path: endpoint
    for dialect in DIALECTS
    for (method, path), endpoint in dialect.routes.items()
    if dialect.is_public and method == "POST"
}


class Client(Protocol):
    """Who waits for a reply. `charge` counts the bytes that their request holds, or raises."""

    begun: bool
    charge: Charge

    async def begin_stream(self, content_type: str) -> None: ...

    async def stream(self, data: bytes, *, last: bool = False) -> None: ...


class EncodedReply(NamedTuple):
    """A whole reply that is already encoded."""

    data: bytes
    content_type: str


class Dispatcher:
    """Answers the HTTP requests for one model."""

    def __init__(self, model: ServedModel) -> None:
        self._model = model
        self._async = AsyncRuntime(model.runtime)
        self._transcriber = Transcriber(LocalListener(model.runtime))

    async def answer_json(self, path: str, body: object) -> Json:
        """Returns a route's whole reply to a parsed JSON body, or raises as the route would."""
        if path not in POST_ROUTES:
            raise NotFoundError(f"there is no route POST {path:.200}")
        http = await self._async.call(_json_request, path, body)
        reply = await self.answer(POST_ROUTES[path], http)
        assert isinstance(reply, dict)  # The routes that answer otherwise refuse JSON.
        return reply

    async def answer(
        self, endpoint: Endpoint, http: HttpRequest, client: Client | None = None
    ) -> Json | EncodedReply | None:
        """Returns the whole reply, or None once it has been streamed, which needs a client."""
        charge = client.charge if client else ignore
        if len(http.body) > FREE_VALUES:
            charge(await self._async.call(parsed_bytes, http))
        model = replace(self._model, charge=charge)
        work = await self._async.call(call_endpoint, endpoint, model, http)
        if isinstance(work, GenerateWork):
            return await self._generate(work, charge, client)
        if isinstance(work, PoolingWork):
            return await self._pool(work, charge)
        if isinstance(work, TranscribeWork):
            return await self._transcribe(work, client)
        if isinstance(work, BlockingWork):
            return await self._async.offload(work.run)
        if isinstance(work, StreamWork):
            assert client
            await self._async.offload(_run_stream, work, client, asyncio.get_running_loop())
            await client.stream(b"", last=True)
            return None
        if isinstance(work, TokenizeWork):
            return await self._tokenize(work, charge)
        return work

    async def _tokenize(self, work: TokenizeWork, charge: Charge) -> Json:
        await self._async.fetch(work.request, charge)
        build = partial(self._model.runtime.input_processor.build, must_fit=False)
        prompt = await self._async.offload(build, work.request.given)
        return await self._async.call(work.reply, prompt)

    async def _pool(self, work: PoolingWork, charge: Charge) -> Json:
        runtime = self._model.runtime
        arrival = time.perf_counter()
        inputs = [*work.queries, *work.inputs]
        await self._async.fetch_all(inputs, charge)
        fetch_seconds = time.perf_counter() - arrival
        charge(VALUE_BYTES * runtime.config.hidden_size * len(inputs))
        finished = []

        def on_finish(stats: RequestStats) -> None:
            stats.times.fetch_seconds = fetch_seconds
            stats.times.first_token_seconds = time.perf_counter() - arrival
            finished.append(stats)

        pooler = Pooler(runtime, work.params, work.adapter, work.priority, on_finish=on_finish)
        reply = await self._async.offload(_run_pooler, pooler, work)
        for stats in finished:
            self._model.on_finish(stats)
        return reply

    async def _transcribe(self, work: TranscribeWork, client: Client | None) -> EncodedReply | None:
        """Transcribes a recording. For the metrics, its first window counts as the first token."""
        reply = work.reply
        channel = client if reply.streams else None
        arrival = time.perf_counter()
        stats = RequestStats()
        times = stats.times
        transcriber = self._transcriber
        await self._async.call(transcriber.check, work.options)
        audio = await self._async.offload(transcriber.open, work.media)
        with audio, interrupt_scope() as abandoned:
            times.media_seconds = time.perf_counter() - arrival
            transcript = Transcript(audio.seconds)
            if channel:
                await channel.begin_stream(reply.content_type)
            stream = transcriber.stream(audio, replace(work.options, stats=stats), abandoned)
            while window := await self._async.call(next, stream, None):
                window.add_to(transcript)
                if not times.first_token_seconds:
                    times.first_token_seconds = time.perf_counter() - arrival
                if channel:
                    for segment in window.segments:
                        await channel.stream(reply.chunk(segment))
        elapsed = time.perf_counter() - arrival
        times.first_token_seconds = times.first_token_seconds or elapsed
        times.generate_seconds = elapsed - times.first_token_seconds
        self._model.on_finish(stats)
        rest = await asyncio.to_thread(reply.end, transcript)
        if not channel:
            return EncodedReply(rest, reply.content_type)
        await channel.stream(rest, last=True)
        return None

    async def _prepare(
        self, request: Request, work: GenerateWork, charge: Charge
    ) -> PreparedRequest:
        """Prepares and checks one of the requests, and charges for what it will hold."""
        params = request.params
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            count = len(getattr(params, name) or ())
            require_at_most(count, self._model.runtime.vocabulary.size, f"token ids in {name}")
            charge(TOKEN_BYTES * count * params.n)
        prepared = await self._async.prepare(request, charge)
        if work.requires_room:
            _require_room(prepared, self._model.runtime.input_processor.max_length)
        if params.prediction:
            charge(TOKEN_BYTES * len(prepared.prediction))
        if (alternatives := params.prompt_logprobs) is not None:
            charge(LOGPROB_BYTES * len(prepared.prompt) * (1 + alternatives))
        return prepared

    async def _generate(
        self, work: GenerateWork, charge: Charge, client: Client | None
    ) -> Json | None:
        if stopped := self._model.runtime.stopped:
            raise EngineError(str(stopped))
        reply = work.reply
        channel = client if reply.stream_type else None
        prepared = [await self._prepare(request, work, charge) for request in work.requests]
        with contextlib.ExitStack() as stack:
            streams = [stack.enter_context(self._async.running(request)) for request in prepared]
            if channel and reply.stream_type:
                await channel.begin_stream(reply.stream_type)
                if opening := reply.opening(prepared[0].prompt.pruned_length):
                    await channel.stream(opening)
                stack.callback(asyncio.create_task(_keep_alive(channel, reply)).cancel)
            if channel and work.sends_progress:
                async for progress in streams[0].progress():
                    await channel.stream(progress_event(progress))
            # All run at once. The events of the later ones wait for their turn.
            for number, stream in enumerate(streams):
                async for output in stream:
                    charge(LOGPROB_BYTES * _logprob_count(output))
                    if stream.request.token_gap is not None:
                        self._model.on_token_gap(stream.request.token_gap)
                    if channel and (chunk := reply.chunk(number, output)):
                        await channel.stream(chunk)
        results = [stream.request.whole() for stream in streams]
        for result in results:
            self._model.on_finish(RequestStats.of(result))
        if not channel:
            return await asyncio.to_thread(reply.whole, results)
        await channel.stream(reply.end(results), last=True)
        return None


async def _keep_alive(channel: Client, reply: Reply) -> None:
    """Pings a client, which may give up on a stream that is silent while a long prompt is read."""
    while True:
        await asyncio.sleep(PING_SECONDS)
        if ping := reply.ping():
            await channel.stream(ping)


def _run_pooler(pooler: Pooler, work: PoolingWork, interrupt: Interrupt) -> Json:
    pooler = replace(pooler, interrupt=interrupt)
    if work.queries:
        return work.reply(pooler.score(work.queries, cast(list[Conversation], work.inputs)))
    return work.reply(pooler.embed(work.inputs))


def _run_stream(
    work: StreamWork, channel: Client, loop: asyncio.AbstractEventLoop, interrupt: Interrupt
) -> None:
    """Runs the work on this thread, which waits while the loop sends each event."""

    async def send(data: bytes) -> None:
        interrupt()  # The reply may have ended since the thread asked for this.
        if not channel.begun:
            await channel.begin_stream("text/event-stream")
        await channel.stream(data)

    def send_and_wait(data: bytes) -> None:
        result_of(asyncio.run_coroutine_threadsafe(send(data), loop), interrupt)

    work.run(send_and_wait, interrupt)


def _json_request(path: str, body: object) -> HttpRequest:
    return HttpRequest("POST", path, body=bytearray(to_json(body), "ascii"))


def _require_room(prepared: PreparedRequest, max_length: int) -> None:
    """Refuses a `max_tokens` that does not fit, as OpenAI and vLLM do. The library lowers it."""
    length = prepared.prompt.pruned_length
    wanted = prepared.rules.params.max_tokens or 0
    if length + wanted > max_length:
        raise InputError(
            f"the maximum context length is {max_length} tokens, but the prompt has {length} and "
            f"max_tokens asks for {wanted} more"
        )


def _logprob_count(output: RequestOutput) -> int:
    return sum(len(entries) for answer in output.outputs for entries in answer.logprobs or ())
