"""`LLM` and `AsyncLLM`, with the methods of vLLM's classes and Glisk's own tasks."""

import asyncio
import contextlib
import math
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, Self, Unpack

from glisk.config.defaults import DEFAULT_MODEL
from glisk.config.params import LoRARequest, PoolingParams, SamplingParams
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, RawPrompt, links, parse_raw_prompt
from glisk.inputs.messages import MessageParser
from glisk.library.arguments import (
    ChatOptions,
    ExtractOptions,
    GenerateOptions,
    Messages,
    Params,
    PoolingOptions,
    PromptType,
    RequestArguments,
    TranscribeOptions,
    WatchOptions,
    as_conversations,
    as_prompts,
    chat_arguments,
    embedding_inputs,
    fields_of,
    generate_arguments,
    prompt_options,
    require_known,
    watch_settings,
)
from glisk.library.tokenizer import LibraryTokenizer
from glisk.outputs.results import RequestOutput
from glisk.prompt.prompt import Adapter
from glisk.runtime.async_runtime import AsyncRuntime, run_on_new_loop
from glisk.runtime.handles import RequestHandle
from glisk.runtime.request import Request
from glisk.runtime.runtime import Runtime
from glisk.tasks.extraction.asking import Asker
from glisk.tasks.extraction.extractor import Extraction, Extractor
from glisk.tasks.pooling.inputs import PromptInput, read_contents
from glisk.tasks.pooling.pooler import Pooler
from glisk.tasks.pooling.results import EmbeddingRequestOutput, ScoringRequestOutput
from glisk.tasks.pooling.truncation import parts_of
from glisk.tasks.speech.listener import LocalListener
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcriber import Transcriber
from glisk.tasks.speech.transcript import Transcript
from glisk.tasks.watch.observation import Observation
from glisk.tasks.watch.sources import WatchSource
from glisk.tasks.watch.watcher import Watcher
from glisk.utils.in_order import in_order
from glisk.utils.interrupts import Interrupt, interrupt_scope, never_interrupt
from glisk.utils.progress import progress

WATCH_TOKENS = 512


class _Library:
    """What `LLM` and `AsyncLLM` share."""

    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """Loads a hub name or a folder. docs/options.md lists the options."""
        runtime = Runtime(Settings.of(model, options))
        parser = runtime.input_processor.parser(trusted=True)
        self._use(runtime, replace(parser, confines_paths=True))

    @classmethod
    def _for_command(cls, runtime: Runtime) -> Self:
        """Wraps a loaded model for a command, whose user may name any of their own files."""
        library = cls.__new__(cls)
        library._use(runtime, runtime.input_processor.parser(trusted=True))
        return library

    def _use(self, runtime: Runtime, parser: MessageParser) -> None:
        self._runtime = runtime
        self._async = AsyncRuntime(runtime)
        self._parser = parser
        self._transcriber = Transcriber(LocalListener(runtime))

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the checkpoint's own, which apply when none are given."""
        return self._runtime.sampling_defaults.params({})

    def get_tokenizer(self) -> LibraryTokenizer:
        return LibraryTokenizer(self._runtime.input_processor)

    def close(self) -> None:
        """Stops the engine and frees its memory. Unfinished requests raise `EngineError`."""
        self._transcriber.close()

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
        media = self._parser.local(audio, "audio", "audio")
        decoded = self._transcriber.open(media, interrupt, track=chosen.track)
        with progress("Transcribing", math.ceil(decoded.seconds), shows_bar, unit=" s") as advance:
            return self._transcriber.transcribe(decoded, chosen, interrupt, advance)

    def _watch(
        self,
        source: object,
        prompt: str | None,
        params: SamplingParams | None,
        options: WatchOptions,
    ) -> tuple[Watcher, WatchSource]:
        """Checks a watch's arguments. By default it is greedy, so only the scene changes a line."""
        chosen = prompt_options(options, WatchOptions)
        settings = watch_settings(prompt, options)
        checked = WatchSource(source, settings, self._runtime.settings.limits)
        greedy = replace(self.get_default_sampling_params(), temperature=0, max_tokens=WATCH_TOKENS)
        adapter = self._adapter(options.get("lora_request"))
        watcher = Watcher(self._runtime, settings, params or greedy, chosen, adapter)
        return watcher, checked

    def _extract(
        self,
        inputs: object,
        fields: object,
        options: ExtractOptions,
        shows_bar: bool,
        interrupt: Interrupt,
    ) -> list[Extraction]:
        chosen = prompt_options(options, ExtractOptions)
        wanted = fields_of(fields, options.get("date_order"), options.get("decimal_mark"))
        adapter = self._adapter(options.get("lora_request"))
        extractor = Extractor(
            Asker(self._runtime, chosen, options.get("system"), adapter=adapter), wanted
        )
        contents = read_contents(inputs, "inputs", self._parser, chosen)

        def extract(given: Conversation, interrupt: Interrupt) -> Extraction:
            if links(given):
                run_on_new_loop(self._async.fetch_all([given]))
            return extractor.extract(
                parts_of(given.turns[0]), options.get("prompt") or "", interrupt
            )

        results = []
        with (
            ThreadPoolExecutor(extractor.capacity, "glisk-extract") as pool,
            interrupt_scope(interrupt) as abandoned,
            progress("Extracting", len(contents), shows_bar) as advance,
        ):
            started = (pool.submit(extract, given, abandoned) for given in contents)
            for future in in_order(started, extractor.capacity):
                results.append(future.result())
                advance(1)
        return results

    def _embed(
        self, prompts: object, options: PoolingOptions, shows_bar: bool, interrupt: Interrupt
    ) -> list[EmbeddingRequestOutput]:
        chosen = prompt_options(options, PoolingOptions)
        inputs = embedding_inputs(
            prompts, self._parser, self._runtime.input_processor.tokenizer, chosen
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
        queries = read_contents(data[0], "data_1", self._parser, chosen)
        documents = read_contents(data[1], "data_2", self._parser, chosen)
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
        """Returns the pooler for one call, once the inputs' URLs have been fetched."""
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

    def _request(self, given: RequestArguments) -> Request:
        """Parses one input, which for inline media may take long, and much memory."""
        prompt: Conversation | RawPrompt
        if given.is_chat:
            prompt = Conversation(self._parser.turns(given.value), given.options)
        else:
            prompt = parse_raw_prompt(given.value, self._parser, given.options)
        params = given.params or self.get_default_sampling_params()
        return Request(prompt, params, adapter=self._adapter(given.lora_request))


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
        batch = chat_arguments(as_conversations(messages), sampling_params, options)
        return self._complete(batch, use_tqdm)

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        use_tqdm: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> list[RequestOutput]:
        """Continues a raw prompt, or each of a list of them. No chat template is applied."""
        batch = generate_arguments(as_prompts(prompts), sampling_params, options)
        return self._complete(batch, use_tqdm)

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Yields what each token adds. Closing the generator cancels the request."""
        (given,) = chat_arguments([messages], sampling_params, options)
        return self._stream(self._request(given))

    def stream_generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[RequestOutput, None, None]:
        (given,) = generate_arguments([prompt], sampling_params, options)
        return self._stream(self._request(given))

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

    def extract(
        self,
        inputs: object,
        fields: str | Sequence[str],
        *,
        use_tqdm: bool = False,
        **options: Unpack[ExtractOptions],
    ) -> list[Extraction]:
        """Reads named, typed values from a file or a text, or from each of a list of them."""
        return self._extract(inputs, fields, options, use_tqdm, never_interrupt)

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
        """Asks about the first frame of a stream, a camera, a file or pairs of seconds and an
        image, and again whenever the scene has changed. Closing the generator stops it.
        """
        watcher, checked = self._watch(source, prompt, sampling_params, options)
        return watcher.watch(checked, never_interrupt)

    def _submit(self, request: Request) -> RequestHandle:
        if links(request.given):
            run_on_new_loop(self._async.fetch(request))
        return self._runtime.submit(request)

    def _stream(self, request: Request) -> Generator[RequestOutput, None, None]:
        with self._submit(request) as handle:
            yield from handle

    def _complete(self, batch: list[RequestArguments], shows_bar: bool) -> list[RequestOutput]:
        """Keeps the engine full, without reading the whole batch's media at once."""
        submitted = (self._submit(self._request(given)) for given in batch)
        results = []
        with (
            progress("Answering", len(batch), shows_bar) as advance,
            contextlib.closing(in_order(submitted, 4 * self._runtime.max_num_seqs)) as handles,
        ):
            for handle in handles:
                results.append(handle.result())
                advance(1)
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
            chat_arguments(as_conversations(messages), sampling_params, options)
        )

    async def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: Params = None,
        **options: Unpack[GenerateOptions],
    ) -> list[RequestOutput]:
        return await self._complete(
            generate_arguments(as_prompts(prompts), sampling_params, options)
        )

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncIterator[RequestOutput]:
        return self._stream(*chat_arguments([messages], sampling_params, options))

    def stream_generate(
        self,
        prompt: PromptType,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncIterator[RequestOutput]:
        return self._stream(*generate_arguments([prompt], sampling_params, options))

    async def embed(
        self, prompts: object, **options: Unpack[PoolingOptions]
    ) -> list[EmbeddingRequestOutput]:
        return await self._async.offload(self._embed, prompts, options, False)

    async def score(
        self, data_1: object, data_2: object, **options: Unpack[PoolingOptions]
    ) -> list[ScoringRequestOutput]:
        return await self._async.offload(self._score, (data_1, data_2), options, False)

    async def extract(
        self, inputs: object, fields: str | Sequence[str], **options: Unpack[ExtractOptions]
    ) -> list[Extraction]:
        return await self._async.offload(self._extract, inputs, fields, options, False)

    async def transcribe(self, audio: object, **options: Unpack[TranscribeOptions]) -> Transcript:
        return await self._async.offload(self._transcribe, audio, options, False)

    async def watch(
        self,
        source: object,
        prompt: str | None = None,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[WatchOptions],
    ) -> AsyncGenerator[Observation, None]:
        watcher, checked = await self._async.call(
            self._watch, source, prompt, sampling_params, options
        )
        thread = ThreadPoolExecutor(1, "glisk-watch")  # So closing waits for a step in progress.
        with interrupt_scope() as interrupt:
            observations = watcher.watch(checked, interrupt)
            step = partial(next, observations, None)
            try:
                while observation := await asyncio.wrap_future(thread.submit(step)):
                    yield observation
            finally:
                thread.submit(observations.close)
                thread.shutdown(wait=False)

    async def _stream(self, given: RequestArguments) -> AsyncIterator[RequestOutput]:
        prepared = await self._async.prepare(await self._async.call(self._request, given))
        with self._async.running(prepared) as stream:
            async for output in stream:
                yield output

    async def _complete_one(
        self, given: RequestArguments, turns: asyncio.Semaphore
    ) -> RequestOutput:
        async with turns:
            return await self._async.complete(await self._async.call(self._request, given))

    async def _complete(self, batch: list[RequestArguments]) -> list[RequestOutput]:
        turns = asyncio.Semaphore(2 * self._runtime.max_num_seqs)
        tasks = [asyncio.create_task(self._complete_one(given, turns)) for given in batch]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
