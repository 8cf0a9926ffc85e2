"""Answers tasks, keeping the engine full, and gives their rows in order."""

import asyncio
import json
import uuid
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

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
from glisk.media.blob import Blob
from glisk.media.text import has_text_suffix, read_text
from glisk.outputs.results import CompletionOutput
from glisk.runtime.async_runtime import AsyncRuntime
from glisk.runtime.request import Request
from glisk.runtime.runtime import Runtime
from glisk.tasks.extraction.fields import Fields
from glisk.tasks.extraction.schema_dates import SchemaDates
from glisk.tasks.pooling.inputs import CONTENT
from glisk.tasks.pooling.pooler import Pooler
from glisk.tasks.speech.captioner import AudioCaptioner, CaptionerOptions
from glisk.utils.interrupts import Interrupt

DEFAULT_ROUTE = "/v1/chat/completions"


@dataclass(frozen=True)
class BatchRequest:
    """What is asked of each file."""

    prompt: str | None
    system: str | None
    params: SamplingParams
    options: PromptOptions
    fields: Fields | SchemaDates | None = None  # Converts the values that the model copies.
    confidence: bool = False
    captioner_options: CaptionerOptions | None = None
    pooling: PoolingParams | None = None  # If it is to be embedded. `prompt` is the instruction.
    encoding: str | None = None  # Of text files, which only an embedder takes.
    is_in_tasks: bool = False  # Each task is a whole request, for any route.


class BatchRunner:
    """Loads the models, and answers tasks with them."""

    def __init__(
        self, settings: Settings, question: BatchRequest, launcher: Launcher | None = None
    ) -> None:
        self._captioner = question.captioner_options and AudioCaptioner(
            settings, question.captioner_options
        )
        self._runtime = runtime = Runtime(settings, launcher=launcher)
        if question.pooling:  # These come first, or every row would be the same error.
            require_task(runtime.tasks, Task.EMBED)
        elif not question.is_in_tasks:
            runtime.check(question.params, question.options)
        self._question = question
        self._params = replace(question.params, logprobs=0 if question.confidence else None)
        self._async = AsyncRuntime(runtime)
        self._dispatcher = Dispatcher(ServedModel(runtime, [settings.model]))

    def close(self) -> None:
        self._runtime.close()
        if self._captioner:
            self._captioner.close()

    async def run(self, tasks: Iterable[BatchTask], write: Callable[[TaskResult], None]) -> None:
        started: deque[asyncio.Task[TaskResult]] = deque()
        try:
            for task in tasks:
                started.append(asyncio.create_task(self._outcome(task)))
                if len(started) >= 2 * self._runtime.max_num_seqs:
                    write(await started.popleft())
            while started:
                write(await started.popleft())
        finally:
            for unwanted in started:
                unwanted.cancel()
            await asyncio.gather(*started, return_exceptions=True)

    async def _outcome(self, task: BatchTask) -> TaskResult:
        try:
            return TaskResult(task.labels | await self._answer(task))
        except Exception as error:
            if self._runtime.stopped:  # That is no fault of this file's.
                raise
            return TaskResult(task.labels | _failure(task, error), _may_pass(error))

    async def _answer(self, task: BatchTask) -> Row:
        if isinstance(task.work, InputError):
            raise task.work
        if not isinstance(task.work, Media):
            return await self._serve(task.work)
        if self._question.pooling:
            return await self._embed(task, task.work, self._question.pooling)
        return await self._ask(task.work, task.labels.get("prompt"))

    async def _ask(self, media: Media, own_prompt: str | None) -> Row:
        question = self._question
        turns = [Turn("system", question.system)] if question.system else []
        prompts = [
            own_prompt or question.prompt,
            question.fields.prompt if question.fields else None,
        ]
        turns.append(Turn("user", [*await self._parts(media), "\n".join(filter(None, prompts))]))
        conversation = Conversation(turns, question.options)
        result = await self._async.complete(Request(conversation, self._params))
        return self._read_answer(result.outputs[0])

    async def _embed(self, task: BatchTask, media: Media, params: PoolingParams) -> Row:
        question = self._question
        name = task.labels["file"]
        params = replace(params, instruction=task.labels.get("prompt") or question.prompt)
        given = Conversation([Turn(CONTENT, [media])], question.options)
        await self._async.fetch_all([given])

        def embed(interrupt: Interrupt) -> list[float]:
            content = given
            if has_text_suffix(name) and isinstance(media.source, Blob):
                text = read_text(name, media.source, question.encoding)
                content = Conversation([Turn(CONTENT, text)], question.options)
            (result,) = Pooler(self._runtime, params, interrupt=interrupt).embed([content])
            return result.outputs.embedding

        return {"embedding": [float(f"{x:.8g}") for x in await self._async.offload(embed)]}

    async def _parts(self, media: Media) -> list[Media | str]:
        if not (captioner := self._captioner):
            return [media]
        return await self._async.offload(
            partial(captioner.parts, media, self._runtime.input_processor)
        )

    def _read_answer(self, answer: CompletionOutput) -> Row:
        question = self._question
        is_cut = answer.finish_reason == "length"
        row: Row = {"answer": answer.text.strip()}
        if question.params.structured_outputs:
            if is_cut:
                raise InputError("the JSON was cut short; raise --max-tokens")
            row["answer"] = json.loads(answer.text)
        elif is_cut:
            row["truncated"] = True
        if question.fields:
            row["answer"], flags = question.fields.normalised(row["answer"])
            if flags:
                row["flags"] = flags
        if question.confidence:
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
    return str(
        (choice["message"]["content"] if "message" in choice else choice["text"]) or ""
    ).strip()


def _failure(task: BatchTask, error: Exception) -> Row:
    status, message = describe_error(error)
    if isinstance(task.work, dict):
        return {"response": None, "error": {"code": str(status), "message": message}}
    return {"error": error.reason if isinstance(error, InputError) else message}


def _may_pass(error: Exception) -> bool:
    """Returns whether another run may succeed with the same file. A limit can be raised."""
    if isinstance(error, TransientError | LimitError):
        return True
    return not isinstance(error, InputError | InvalidAnswerError)
