"""Makes the row of each task."""

import asyncio
import contextlib
import json
import uuid
from concurrent.futures import Future
from dataclasses import dataclass, replace

from glisk.api.dialect import ServedModel
from glisk.api.dispatch import Dispatcher
from glisk.api.errors import describe_error
from glisk.batch.confidence import confidences
from glisk.batch.task import BatchTask, Row, TaskResult
from glisk.config.params import PoolingParams, SamplingParams
from glisk.config.settings import Settings
from glisk.errors import InputError, InvalidAnswerError, LimitError, TransientError
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.loading.distributed.launch import Launcher
from glisk.loading.tasks import Task, require_task
from glisk.media import files
from glisk.media.blob import Blob
from glisk.media.pages import PageRanges
from glisk.media.text import has_text_suffix, read_text
from glisk.outputs.results import CompletionOutput
from glisk.runtime.async_runtime import AsyncRuntime
from glisk.runtime.request import Request
from glisk.runtime.runtime import Runtime
from glisk.tasks.extraction.asking import Asker
from glisk.tasks.extraction.extractor import Extraction, Extractor
from glisk.tasks.extraction.fields import Fields
from glisk.tasks.extraction.frames import extract_by_frames
from glisk.tasks.extraction.schema_dates import SchemaDates
from glisk.tasks.pooling.inputs import CONTENT
from glisk.tasks.pooling.pooler import Pooler
from glisk.tasks.speech.captioner import AudioCaptioner, CaptionerOptions
from glisk.utils.interrupts import Interrupt, result_or_cancel
from glisk.utils.loops import loop_thread

DEFAULT_ROUTE = "/v1/chat/completions"


@dataclass(frozen=True)
class BatchRequest:
    """What is asked of each file."""

    prompt: str | None
    system: str | None
    params: SamplingParams
    options: PromptOptions
    fields: Fields | None = None  # These are asked for one by one, beside any schema's others.
    dates: SchemaDates | None = None
    confidence: bool = False
    captioner_options: CaptionerOptions | None = None
    pooling: PoolingParams | None = None  # To embed it, with `prompt` as the instruction.
    encoding: str | None = None  # Of text files, which only an embedder takes.
    pages: PageRanges | None = None  # Of a PDF whose text is embedded.
    has_whole_requests: bool = False  # Each task is a line of an OpenAI batch file.

    @property
    def generates(self) -> bool:
        """Whether the model writes an answer, and is not only asked for fields."""
        return not self.fields or self.params.structured_outputs is not None


class BatchRunner:
    """Loads a batch's models into this process, and answers any number of tasks at once."""

    def __init__(
        self, request: BatchRequest, settings: Settings, launcher: Launcher | None = None
    ) -> None:
        wanted = request.captioner_options
        self._captioner = wanted and AudioCaptioner(settings, wanted)
        runtime = Runtime(settings, launcher=launcher)
        self._runtime = runtime
        if request.pooling:  # These come first, or every row would be the same error.
            require_task(runtime.tasks, Task.EMBED)
        elif not request.has_whole_requests:
            runtime.check(request.params, request.options)
        self._request = request
        self._params = replace(request.params, logprobs=0 if request.confidence else None)
        self._extractor = None
        self.capacity = 2 * runtime.max_num_seqs  # Of tasks in flight.
        if request.fields:
            asker = Asker(runtime, request.options, request.system, request.params.max_tokens)
            self._extractor = Extractor(asker, request.fields)
            self.capacity = self._extractor.capacity
        self._async = AsyncRuntime(runtime)
        self._dispatcher = Dispatcher(ServedModel(runtime, [settings.model]))
        self._resources = contextlib.ExitStack()
        self._loop = self._resources.enter_context(loop_thread("glisk-batch"))

    def close(self) -> None:
        self._resources.close()
        self._runtime.close()
        if self._captioner:
            self._captioner.close()

    def submit(self, task: BatchTask) -> Future[TaskResult]:
        return asyncio.run_coroutine_threadsafe(self._result(task), self._loop)

    def answer(self, task: BatchTask, interrupt: Interrupt) -> TaskResult:
        return result_or_cancel(self.submit(task), interrupt)

    async def _result(self, task: BatchTask) -> TaskResult:
        try:
            return TaskResult(task.labels | await self._answer(task))
        except Exception as error:
            if self._runtime.stopped:  # That is no fault of this file's.
                raise
            return TaskResult(task.labels | _failure(task, error), _is_transient(error))

    async def _answer(self, task: BatchTask) -> Row:
        if isinstance(task.work, InputError):
            raise task.work
        if not isinstance(task.work, Media):
            return await self._serve(task.work)
        given = Conversation([Turn(CONTENT, [task.work])], self._request.options)
        await self._async.fetch_all([given])
        if self._request.pooling:
            return await self._async.offload(self._embed, task.labels, given)
        return await self._async.offload(self._ask, task.work, task.labels.get("prompt"))

    def _ask(self, media: Media, own_prompt: str | None, interrupt: Interrupt) -> Row:
        request = self._request
        parts: list[Media | str] = [media]
        if self._captioner:
            parts = self._captioner.parts(media, self._runtime.input_processor, interrupt)
        prompt = own_prompt or request.prompt or ""
        row = self._generate(parts, prompt, interrupt) if request.generates else {"answer": {}}
        if self._extractor and self._is_read_by_frames(media):
            said = [part for part in parts if isinstance(part, str)]
            self._add_fields(
                row, extract_by_frames(self._extractor, media, said, prompt, interrupt)
            )
        elif self._extractor:
            self._add_fields(row, self._extractor.extract(parts, prompt, interrupt))
        return row

    def _is_read_by_frames(self, media: Media) -> bool:
        kinds = self._runtime.input_processor.media_kinds
        takes_only_stills = "image" in kinds and "video" not in kinds
        return takes_only_stills and isinstance(media.source, Blob) and files.is_clip(media.source)

    def _generate(self, parts: list[Media | str], prompt: str, interrupt: Interrupt) -> Row:
        request = self._request
        turns = [Turn("system", request.system)] if request.system else []
        prompts = [prompt, request.dates.prompt if request.dates else None]
        turns.append(Turn("user", [*parts, "\n".join(filter(None, prompts))]))
        given = Conversation(turns, request.options)
        with self._runtime.submit(Request(given, self._params), interrupt) as handle:
            return self._read_answer(handle.result().outputs[0])

    def _add_fields(self, row: Row, extraction: Extraction) -> None:
        row["answer"] |= extraction.values
        if flags := row.get("flags", {}) | extraction.flags:
            row["flags"] = flags
        if self._request.confidence:
            row["confidence"] = row.get("confidence", {}) | extraction.confidence

    def _embed(self, labels: Row, given: Conversation, interrupt: Interrupt) -> Row:
        request = self._request
        assert request.pooling
        params = replace(request.pooling, instruction=labels.get("prompt") or request.prompt)
        pooler = Pooler(self._runtime, params, interrupt=interrupt)
        text = self._text_to_embed(labels["file"], given, interrupt)
        if text is not None:
            given = Conversation([Turn(CONTENT, text)], request.options)
        if text is None or params.truncate_prompt_tokens:
            vector = pooler.embed([given])[0].outputs.embedding
        else:
            vector = pooler.embed_whole(text)
        return {"embedding": [float(f"{x:.8g}") for x in vector]}

    def _text_to_embed(self, name: str, given: Conversation, interrupt: Interrupt) -> str | None:
        """Returns a text file's text, or that of a PDF's pages if the model takes no images."""
        (media,) = given.media
        if not isinstance(blob := media.source, Blob):
            return None
        if has_text_suffix(name):
            return read_text(name, blob, self._request.encoding)
        if "image" in self._runtime.input_processor.media_kinds or not files.is_pdf(blob):
            return None
        limits = self._runtime.settings.limits
        frames = [] if media.page is None else [media.page]
        frames = frames or list(
            files.chosen_pages(blob, self._request.pages, limits, interrupt).values()
        )
        text = "\n".join(files.page_texts(blob, frames, limits, interrupt))
        if not text.strip():
            raise InputError("it has no text layer, and this model takes only text")
        return text

    def _read_answer(self, answer: CompletionOutput) -> Row:
        request = self._request
        is_cut = answer.finish_reason == "length"
        row: Row = {"answer": answer.text.strip()}
        if request.params.structured_outputs:
            if is_cut:
                raise InputError("the JSON was cut short; raise --max-tokens")
            row["answer"] = json.loads(answer.text)
        elif is_cut:
            row["truncated"] = True
        if request.dates:
            row["answer"], flags = request.dates.normalised(row["answer"])
            if flags:
                row["flags"] = flags
        if request.confidence:
            tokenizer = self._runtime.input_processor.tokenizer
            row["confidence"] = confidences(answer, tokenizer, isinstance(row["answer"], dict))
        return row

    async def _serve(self, line: Row) -> Row:
        """Answers a line of an OpenAI batch file as the server would, whatever model it names."""
        body = line["body"]
        if isinstance(body, dict):
            body = body | {"model": None}
        reply = await self._dispatcher.answer_json(str(line.get("url", DEFAULT_ROUTE)), body)
        response = {"status_code": 200, "request_id": uuid.uuid4().hex, "body": reply}
        return {"answer": _first_text(reply), "response": response, "error": None}


def _first_text(reply: Row) -> str | None:
    """Returns the text of a completion's first choice, or None for another route's reply."""
    if not reply.get("choices"):
        return None
    choice = reply["choices"][0]
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    return str(text or "").strip()


def _failure(task: BatchTask, error: Exception) -> Row:
    status, message = describe_error(error)
    if isinstance(task.work, dict):
        return {"response": None, "error": {"code": str(status), "message": message}}
    return {"error": error.reason if isinstance(error, InputError) else message}


def _is_transient(error: Exception) -> bool:
    """Returns whether another run may succeed with the same file. A limit can be raised."""
    if isinstance(error, TransientError | LimitError):
        return True
    return not isinstance(error, InputError | InvalidAnswerError)
