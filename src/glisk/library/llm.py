"""The public library."""

import asyncio
import math
import os
import queue
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeAlias, Unpack

from glisk.config.defaults import DEFAULT_MODEL
from glisk.config.params import LoRARequest, PoolingParams, SamplingParams
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, links, parse_raw_prompt
from glisk.inputs.messages import MessageParser
from glisk.library.arguments import (
    ChatOptions,
    GenerateOptions,
    Messages,
    PoolingOptions,
    PromptType,
    TranscribeOptions,
    WatchOptions,
    as_conversations,
    as_prompts,
    broadcast,
    embedding_inputs,
    prompt_options,
    require_known,
    watch_settings,
)
from glisk.library.tokenizer import LibraryTokenizer
from glisk.outputs.generation import Event
from glisk.outputs.results import RequestOutput
from glisk.prompt.prompt import Adapter
from glisk.runtime.async_runtime import AsyncRuntime, run_on_new_loop
from glisk.runtime.request import Request, RunningRequest
from glisk.runtime.runtime import Runtime
from glisk.tasks.pooling.inputs import PromptInput, read_contents
from glisk.tasks.pooling.pooler import Pooler
from glisk.tasks.pooling.results import EmbeddingRequestOutput, ScoringRequestOutput
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcriber import Transcriber
from glisk.tasks.speech.transcript import Transcript
from glisk.tasks.watch.observation import Observation
from glisk.tasks.watch.sources import WatchSource
from glisk.tasks.watch.watcher import Watcher
from glisk.utils.interrupts import Interrupt, interrupt_scope, never_interrupt
from glisk.utils.progress import progress

Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
RequestFactory: TypeAlias = Callable[[], Request]  # Reading one may take long, and much memory.
Watch: TypeAlias = Callable[[Interrupt], Generator[Observation, None, None]]

WATCH_TOKENS = 512


class _Library:
    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """Loads a hub name or a folder. docs/options.md lists the options."""
        runtime = Runtime(Settings.of(model, options))
        reader = runtime.input_processor.reader(trusted=True)
        self._use(runtime, replace(reader, confines_paths=True))

    @classmethod
    def _for_command(cls, runtime: Runtime) -> Self:
        """Wraps a loaded model for a command, whose user may name any of their own files."""
        library = cls.__new__(cls)
        library._use(runtime, runtime.input_processor.reader(trusted=True))
        return library

    def _use(self, runtime: Runtime, reader: MessageParser) -> None:
        self._runtime = runtime
        self._async = AsyncRuntime(runtime)
        self._reader = reader
        self._transcriber = Transcriber(runtime)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the checkpoint's own, which apply when none are given."""
        return self._runtime.sampling_defaults.params({})

    def get_tokenizer(self) -> LibraryTokenizer:
        return LibraryTokenizer(self._runtime.input_processor)

    def close(self) -> None:
        """Stops the engine and frees its memory. Unfinished requests raise `EngineError`."""
        self._runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _transcribe(
        self, audio: object, options: TranscribeOptions, shows_bar: bool, interrupt: Interrupt
    ) -> Transcript:
        require_known(options, TranscribeOptions)
        own: dict[str, Any] = dict(options)
        adapter = self._adapter(own.pop("lora_request", None))
        chosen = SpeechOptions(**own, adapter=adapter)
        self._transcriber.check(chosen)
        decoded = self._transcriber.open(self._reader.local(audio, "audio", "audio"), interrupt)
        with progress("Transcribing", math.ceil(decoded.seconds), shows_bar, unit=" s") as advance:
            return self._transcriber.transcribe(decoded, chosen, interrupt, advance)

    def _watch(
        self,
        source: object,
        prompt: str | None,
        params: SamplingParams | None,
        options: WatchOptions,
    ) -> Watch:
        """Checks a watch's arguments. Unless told, it is greedy, so only the scene changes it."""
        chosen = prompt_options(options, WatchOptions)
        settings = watch_settings(prompt, options)
        checked = WatchSource(source, settings, self._runtime.settings.limits)
        usual = replace(self.get_default_sampling_params(), temperature=0, max_tokens=WATCH_TOKENS)
        adapter = self._adapter(options.get("lora_request"))
        watcher = Watcher(self._runtime, settings, params or usual, chosen, adapter)
        return partial(watcher.watch, checked)

    def _embed(
        self, prompts: object, options: PoolingOptions, shows_bar: bool, interrupt: Interrupt
    ) -> list[EmbeddingRequestOutput]:
        chosen = prompt_options(options, PoolingOptions)
        inputs = embedding_inputs(
            prompts, self._reader, self._runtime.input_processor.tokenizer, chosen
        )
        with progress("Embedding", len(inputs), shows_bar) as advance:
            return self._pooler(inputs, options, interrupt, advance).embed(inputs)

    def _score(
        self,
        data: tuple[object, object],
        options: PoolingOptions,
        shows_bar: bool,
        interrupt: Interrupt,
    ) -> list[ScoringRequestOutput]:
        chosen = prompt_options(options, PoolingOptions)
        queries = read_contents(data[0], "data_1", self._reader, chosen)
        documents = read_contents(data[1], "data_2", self._reader, chosen)
        with progress("Scoring", len(documents), shows_bar) as advance:
            pooler = self._pooler([*queries, *documents], options, interrupt, advance)
            return pooler.score(queries, documents)

    def _pooler(
        self,
        inputs: Sequence[PromptInput],
        options: PoolingOptions,
        interrupt: Interrupt,
        advance: Callable[[int], None],
    ) -> Pooler:
        """Fetches the inputs' links."""
        params = options.get("pooling_params") or PoolingParams()
        if not isinstance(params, PoolingParams):
            raise InputError("pooling_params must be one PoolingParams")
        if (limit := options.get("truncate_prompt_tokens")) is not None:
            params = replace(params, truncate_prompt_tokens=limit)
        adapter = self._adapter(options.get("lora_request"))
        if any(map(links, inputs)):
            run_on_new_loop(self._async.fetch_all(inputs))
        return Pooler(self._runtime, params, adapter, interrupt=interrupt, advance=advance)

    def _adapter(self, wanted: object) -> Adapter | None:
        if wanted is None:
            return None
        if not isinstance(wanted, LoRARequest):
            raise InputError("lora_request must be a LoRARequest")
        return self._runtime.adapters.load(wanted.lora_name, os.fspath(wanted.lora_path))

    def _chats(
        self, chats: Sequence[Any], params: Params, options: ChatOptions
    ) -> list[RequestFactory]:
        chosen = prompt_options(options, ChatOptions)
        return self._unread(
            lambda messages: Conversation(self._reader.turns(messages), chosen),
            chats,
            params,
            options,
        )

    def _prompts(
        self, prompts: Sequence[Any], params: Params, options: GenerateOptions
    ) -> list[RequestFactory]:
        chosen = prompt_options(options, GenerateOptions)
        return self._unread(
            lambda raw: parse_raw_prompt(raw, self._reader, chosen), prompts, params, options
        )

    def _unread(
        self,
        read: Callable[[Any], PromptInput],
        inputs: Sequence[Any],
        params: Params,
        options: GenerateOptions,
    ) -> list[RequestFactory]:
        def request(given: object, own: SamplingParams | None, lora: object) -> Request:
            own = own or self.get_default_sampling_params()
            return Request(read(given), own, adapter=self._adapter(lora))

        each_params = broadcast(params, len(inputs), "SamplingParams")
        loras = broadcast(options.get("lora_request"), len(inputs), "LoRARequests")
        return [partial(request, *own) for own in zip(inputs, each_params, loras, strict=True)]


class LLM(_Library):
    """A model and its engine. Any number of threads may use it; their requests are batched."""

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = False,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        """Answers a conversation, or each of a list of them."""
        batch = self._chats(as_conversations(messages), sampling_params, options)
        return self._complete(batch, use_tqdm)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        use_tqdm: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> list[RequestOutput]:
        """Continues a raw prompt, or each of a list of them. No chat template is applied."""
        batch = self._prompts(as_prompts(prompts), sampling_params, options)
        return self._complete(batch, use_tqdm)

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Yields what each token adds. Closing the generator cancels the request."""
        return self._stream(self._chats([messages], sampling_params, options)[0]())

    def stream_generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[RequestOutput, None, None]:
        return self._stream(self._prompts([prompt], sampling_params, options)[0]())

    def embed(
        self, prompts: object, *, use_tqdm: bool = False, **options: Unpack[PoolingOptions]
    ) -> list[EmbeddingRequestOutput]:
        """Embeds a text, a file, a conversation or a raw prompt, or each of a list of them."""
        return self._embed(prompts, options, use_tqdm, never_interrupt)

    def score(
        self,
        data_1: object,
        data_2: object,
        *,
        use_tqdm: bool = False,
        **options: Unpack[PoolingOptions],
    ) -> list[ScoringRequestOutput]:
        """Scores one query against each document, or each query against its own."""
        return self._score((data_1, data_2), options, use_tqdm, never_interrupt)

    def transcribe(
        self, audio: object, *, use_tqdm: bool = False, **options: Unpack[TranscribeOptions]
    ) -> Transcript:
        """Writes down what is said in a path, a URL, bytes, or a pair of samples and their rate."""
        return self._transcribe(audio, options, use_tqdm, never_interrupt)

    def watch(
        self,
        source: object,
        prompt: str | None = None,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[WatchOptions],
    ) -> Generator[Observation, None, None]:
        """Asks about the first frame of a stream, a camera, a file or pairs of seconds and a
        picture, and again whenever the scene has changed. Closing the generator stops it.
        """
        return self._watch(source, prompt, sampling_params, options)(never_interrupt)

    def _start(self, request: Request) -> tuple[RunningRequest, queue.SimpleQueue[Event]]:
        if links(request.given):
            run_on_new_loop(self._async.fetch(request))
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        return self._runtime.start(self._runtime.prepare(request), events.put), events

    def _stream(self, given: Request) -> Generator[RequestOutput, None, None]:
        request, events = self._start(given)
        try:
            while not request.finished:
                yield request.output(events.get())
        finally:
            request.cancel()

    def _complete(self, batch: list[RequestFactory], shows_bar: bool) -> list[RequestOutput]:
        """Keeps the engine full, without reading the whole batch's media at once."""
        results: list[RequestOutput] = []
        started: deque[tuple[RunningRequest, queue.SimpleQueue[Event]]] = deque()

        def finish_oldest() -> None:
            request, events = started[0]
            while not request.finished:
                request.output(events.get())
            results.append(request.whole())
            started.popleft()

        try:
            with progress("Answering", len(batch), shows_bar) as advance:
                for read in batch:
                    started.append(self._start(read()))
                    if len(started) > 4 * self._runtime.max_num_seqs:
                        finish_oldest()
                        advance(1)
                while started:
                    finish_oldest()
                    advance(1)
        finally:
            for request, _ in started:
                request.cancel()
        return results


class AsyncLLM(_Library):
    """`LLM` for asyncio. Cancelling a task cancels its request."""

    async def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        **options: Unpack[ChatOptions],
    ) -> list[RequestOutput]:
        return await self._complete(
            self._chats(as_conversations(messages), sampling_params, options)
        )

    async def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        **options: Unpack[GenerateOptions],
    ) -> list[RequestOutput]:
        return await self._complete(self._prompts(as_prompts(prompts), sampling_params, options))

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncIterator[RequestOutput]:
        return self._stream(*self._chats([messages], sampling_params, options))

    def stream_generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncIterator[RequestOutput]:
        return self._stream(*self._prompts([prompt], sampling_params, options))

    async def embed(
        self, prompts: object, **options: Unpack[PoolingOptions]
    ) -> list[EmbeddingRequestOutput]:
        return await self._async.offload(partial(self._embed, prompts, options, False))

    async def score(
        self, data_1: object, data_2: object, **options: Unpack[PoolingOptions]
    ) -> list[ScoringRequestOutput]:
        return await self._async.offload(partial(self._score, (data_1, data_2), options, False))

    async def transcribe(self, audio: object, **options: Unpack[TranscribeOptions]) -> Transcript:
        return await self._async.offload(partial(self._transcribe, audio, options, False))

    async def watch(
        self,
        source: object,
        prompt: str | None = None,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[WatchOptions],
    ) -> AsyncGenerator[Observation, None]:
        watch = await self._async.offload(
            lambda _: self._watch(source, prompt, sampling_params, options)
        )
        thread = ThreadPoolExecutor(1, "glisk-watch")  # So closing waits for a step in progress.
        with interrupt_scope() as interrupt:
            observations = watch(interrupt)
            step = partial(next, observations, None)
            try:
                while observation := await asyncio.wrap_future(thread.submit(step)):
                    yield observation
            finally:
                thread.submit(observations.close)
                thread.shutdown(wait=False)

    async def _stream(self, read: RequestFactory) -> AsyncIterator[RequestOutput]:
        prepared = await self._async.prepare(await self._async.offload(lambda _: read()))
        with self._async.running(prepared) as stream:
            async for output in stream:
                yield output

    async def _complete(self, batch: list[RequestFactory]) -> list[RequestOutput]:
        turns = asyncio.Semaphore(2 * self._runtime.max_num_seqs)

        async def complete(read: RequestFactory) -> RequestOutput:
            async with turns:
                return await self._async.complete(await self._async.offload(lambda _: read()))

        tasks = [asyncio.create_task(complete(read)) for read in batch]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
