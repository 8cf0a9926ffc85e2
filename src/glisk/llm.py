"""The public library."""

import asyncio
import math
import os
import queue
from collections import deque
from collections.abc import AsyncIterator, Callable, Generator, Mapping, Sequence
from typing import Any, Literal, Self, TypeAlias, TypedDict, Unpack

from glisk.config.params import SamplingParams
from glisk.config.settings import DEFAULT_MODEL, Settings
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions, RawPrompt, links, read_raw
from glisk.interrupts import Interrupt, never
from glisk.library_tokenizer import LibraryTokenizer
from glisk.outputs.generation import Event
from glisk.outputs.results import RequestOutput
from glisk.runtime.asynchronous import AsyncRuntime, run_apart
from glisk.runtime.progress import progress
from glisk.runtime.requests import Request, RunningRequest
from glisk.runtime.runtime import Runtime
from glisk.speech.recogniser import SpeechOptions
from glisk.speech.transcriber import Transcriber
from glisk.speech.transcript import Transcript

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Prompt: TypeAlias = str | Mapping[str, Any]
Params: TypeAlias = SamplingParams | Sequence[SamplingParams] | None
Read: TypeAlias = Callable[[Any], Conversation | RawPrompt]
IDLE_IF_NONE = ("lora_request", "chat_template")  # vLLM's examples pass these.


class GenerateOptions(TypedDict, total=False):
    mm_processor_kwargs: Mapping[str, Any] | None
    media_io_kwargs: Mapping[str, Any] | None
    cache_salt: str | None


class ChatOptions(GenerateOptions, total=False):
    tools: Sequence[Mapping[str, Any]] | None
    chat_template_kwargs: Mapping[str, Any] | None
    add_generation_prompt: bool
    continue_final_message: bool


class TranscribeOptions(TypedDict, total=False):
    language: str | None
    prompt: str | None
    translate: bool
    timestamps: Literal["segment", "word"] | None
    temperature: float
    seed: int | None


class _Library:
    def __init__(self, model: str | os.PathLike[str] = DEFAULT_MODEL, **options: Any) -> None:
        """Loads a hub name or a folder. docs/options.md lists the options."""
        self._runtime = Runtime(Settings.of(model, options))
        self._async = AsyncRuntime(self._runtime)
        self._reader = self._runtime.prompter.reader(trusted=True)
        self._transcriber = Transcriber(self._runtime)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the checkpoint's own, which apply when none are given."""
        return SamplingParams(**self._runtime.sampling_defaults)

    def get_tokenizer(self) -> LibraryTokenizer:
        return LibraryTokenizer(self._runtime.prompter)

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
        _require_known(options, TranscribeOptions)
        chosen = SpeechOptions(**options)
        self._transcriber.check(chosen)
        sound = self._transcriber.open(self._reader.local(audio, "audio", "audio"), interrupt)
        with progress("Transcribing", math.ceil(sound.seconds), shows_bar) as advance:
            return self._transcriber.transcribe(sound, chosen, interrupt, advance)

    def _conversations(self, options: ChatOptions) -> Read:
        chosen = _prompt_options(options, ChatOptions)
        return lambda messages: Conversation(self._reader.turns(messages), chosen)

    def _prompts(self, options: GenerateOptions) -> Read:
        chosen = _prompt_options(options, GenerateOptions)
        return lambda prompt: read_raw(prompt, self._reader, chosen)

    def _paired(self, inputs: Sequence[Any], params: Params) -> list[tuple[Any, SamplingParams]]:
        if not isinstance(params, Sequence):
            params = [params or self.get_default_sampling_params()] * len(inputs)
        if len(params) != len(inputs):
            raise InputError(f"{len(params)} SamplingParams were given for {len(inputs)} inputs")
        return list(zip(inputs, params, strict=True))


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
        batch = self._paired(_as_conversations(messages), sampling_params)
        return self._complete(self._conversations(options), batch, use_tqdm)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        use_tqdm: bool = False,
        **options: Unpack[GenerateOptions],
    ) -> list[RequestOutput]:
        """Continues a raw prompt, or each of a list of them. No chat template is applied."""
        batch = self._paired(_as_prompts(prompts), sampling_params)
        return self._complete(self._prompts(options), batch, use_tqdm)

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[RequestOutput, None, None]:
        """Yields what each token adds. Closing the generator cancels the request."""
        return self._stream(self._conversations(options)(messages), sampling_params)

    def stream_generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[GenerateOptions],
    ) -> Generator[RequestOutput, None, None]:
        return self._stream(self._prompts(options)(prompt), sampling_params)

    def transcribe(
        self, audio: object, *, use_tqdm: bool = False, **options: Unpack[TranscribeOptions]
    ) -> Transcript:
        """Writes down what is said in a path, a URL, bytes, or a pair of samples and their rate."""
        return self._transcribe(audio, options, use_tqdm, never)

    def _start(self, request: Request) -> tuple[RunningRequest, queue.SimpleQueue[Event]]:
        if links(request.given):
            run_apart(self._async.fetch(request))
        events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        return self._runtime.start(self._runtime.prepare(request), events.put), events

    def _stream(
        self, given: Conversation | RawPrompt, params: SamplingParams | None
    ) -> Generator[RequestOutput, None, None]:
        params = params or self.get_default_sampling_params()
        request, events = self._start(Request(given, params))
        try:
            while not request.finished:
                yield request.output(events.get())
        finally:
            request.cancel()

    def _complete(
        self, read: Read, batch: list[tuple[Any, SamplingParams]], shows_bar: bool
    ) -> list[RequestOutput]:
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
                for given, params in batch:
                    started.append(self._start(Request(read(given), params)))
                    if len(started) > 4 * self._runtime.settings.max_num_seqs:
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
        batch = self._paired(_as_conversations(messages), sampling_params)
        return await self._complete(self._conversations(options), batch)

    async def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        **options: Unpack[GenerateOptions],
    ) -> list[RequestOutput]:
        batch = self._paired(_as_prompts(prompts), sampling_params)
        return await self._complete(self._prompts(options), batch)

    def stream_chat(
        self,
        messages: Messages,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncIterator[RequestOutput]:
        return self._stream(self._conversations(options), messages, sampling_params)

    def stream_generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        **options: Unpack[GenerateOptions],
    ) -> AsyncIterator[RequestOutput]:
        return self._stream(self._prompts(options), prompt, sampling_params)

    async def transcribe(self, audio: object, **options: Unpack[TranscribeOptions]) -> Transcript:
        return await self._async.offload(lambda stop: self._transcribe(audio, options, False, stop))

    async def _request(self, read: Read, given: object, params: SamplingParams | None) -> Request:
        read_input = await self._async.offload(lambda _: read(given))
        return Request(read_input, params or self.get_default_sampling_params())

    async def _stream(
        self, read: Read, given: object, params: SamplingParams | None
    ) -> AsyncIterator[RequestOutput]:
        prepared = await self._async.prepare(await self._request(read, given, params))
        with self._async.running(prepared) as stream:
            async for output in stream:
                yield output

    async def _complete(
        self, read: Read, batch: list[tuple[Any, SamplingParams]]
    ) -> list[RequestOutput]:
        turns = asyncio.Semaphore(2 * self._runtime.settings.max_num_seqs)

        async def complete(given: object, params: SamplingParams) -> RequestOutput:
            async with turns:
                return await self._async.complete(await self._request(read, given, params))

        tasks = [asyncio.create_task(complete(*pair)) for pair in batch]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


def _as_conversations(messages: Any) -> Sequence[Any]:
    many = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
    return messages if many else [messages]


def _as_prompts(prompts: Any) -> Sequence[Any]:
    return prompts if isinstance(prompts, list | tuple) else [prompts]


def _prompt_options(options: Mapping[str, Any], allowed: type) -> PromptOptions:
    options = {
        name: value
        for name, value in options.items()
        if value is not None or name not in IDLE_IF_NONE
    }
    _require_known(options, allowed)
    return PromptOptions(**options)


def _require_known(options: Mapping[str, Any], allowed: type) -> None:
    if unknown := set(options) - set(allowed.__annotations__):
        known = ", ".join(allowed.__annotations__)
        raise InputError(f"there is no option {min(unknown)}; these exist: {known}")
