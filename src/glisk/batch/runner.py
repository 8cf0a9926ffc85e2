"""Answers tasks, keeping the engine full, and gives their rows in order."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from glisk.api import bodies
from glisk.api.dialect import Generate, ServedModel
from glisk.api.errors import describe
from glisk.api.openai import protocol
from glisk.api.openai.completions import chat_completion, text_completion
from glisk.batch.confidence import confidences
from glisk.batch.encodings import read_text
from glisk.batch.tables import CUT_SHORT
from glisk.batch.task import Row, Task
from glisk.config.params import PoolingParams, SamplingParams
from glisk.config.settings import Settings
from glisk.errors import InputError
from glisk.extraction.fields import Fields
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.media import Media
from glisk.inputs.messages import Turn
from glisk.interrupts import Interrupt
from glisk.media.blob import Blob
from glisk.outputs.results import CompletionOutput
from glisk.pooling.inputs import CONTENT
from glisk.pooling.pooler import Pooler
from glisk.runtime.asynchronous import AsyncRuntime
from glisk.runtime.ranks.launch import Launcher
from glisk.runtime.requests import Request
from glisk.runtime.runtime import Runtime
from glisk.speech.narration import Narration, Narrator

TEXT_SUFFIXES = (".txt", ".md", ".markdown", ".rst")


@dataclass(frozen=True)
class Question:
    """What is asked of each file."""

    prompt: str | None
    system: str | None
    params: SamplingParams
    options: PromptOptions
    fields: Fields | None = None
    confidence: bool = False
    narration: Narration | None = None
    pooling: PoolingParams | None = None  # If it is to be embedded. `prompt` is the instruction.
    encoding: str | None = None  # Of text files, which only an embedder takes.


class Runner:
    """Loads the models."""

    def __init__(
        self, settings: Settings, question: Question, launcher: Launcher | None = None
    ) -> None:
        self._narrator = question.narration and Narrator(settings, question.narration)
        self._runtime = runtime = Runtime(settings, launcher=launcher)
        if question.pooling:  # These come first, or every row would be the same error.
            Pooler(runtime).require_embedder()
        else:
            runtime.check(question.params, question.options)
        self._question = question
        self._params = replace(
            question.params,
            skip_special_tokens=runtime.sampling_defaults.get("skip_special_tokens", True),
            logprobs=0 if question.confidence else None,
        )
        self._async = AsyncRuntime(runtime)

    def close(self) -> None:
        self._runtime.close()
        if self._narrator:
            self._narrator.close()

    async def run(self, tasks: Iterable[Task], write: Callable[[Row], None]) -> None:
        started: deque[asyncio.Task[Row]] = deque()
        try:
            for task in tasks:
                started.append(asyncio.create_task(self._row(task)))
                if len(started) >= 2 * self._runtime.settings.max_num_seqs:
                    write(await started.popleft())
            while started:
                write(await started.popleft())
        finally:
            for unwanted in started:
                unwanted.cancel()
            await asyncio.gather(*started, return_exceptions=True)

    async def _row(self, task: Task) -> Row:
        try:
            if isinstance(task.work, InputError):
                raise task.work
            if isinstance(task.work, Media) and self._question.pooling:
                return task.labels | await self._embed(task, task.work, self._question.pooling)
            if isinstance(task.work, Media):
                return task.labels | await self._ask(task.work, task.labels.get("prompt"))
            return task.labels | await self._serve(task.work)
        except Exception as error:
            if self._runtime.thread.stopped:  # That is no fault of this file's.
                raise
            status, message = describe(error)
        if isinstance(task.work, dict):
            return task.labels | {
                "response": None,
                "error": {"code": str(status), "message": message},
            }
        return task.labels | {
            "error": message.removeprefix("the input: ").removeprefix("the file: ")
        }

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

    async def _embed(self, task: Task, media: Media, params: PoolingParams) -> Row:
        question = self._question
        name = task.labels["file"]
        params = replace(params, instruction=task.labels.get("prompt") or question.prompt)
        given = Conversation([Turn(CONTENT, [media])], question.options)
        await self._async.fetch_all([given])

        def embed(interrupt: Interrupt) -> list[float]:
            content = given
            if name.lower().endswith(TEXT_SUFFIXES) and isinstance(media.source, Blob):
                text = read_text(name, media.source.read(), question.encoding)
                content = Conversation([Turn(CONTENT, text)], question.options)
            (result,) = Pooler(self._runtime, params, interrupt=interrupt).embed([content])
            return result.outputs.embedding

        return {"embedding": [float(f"{x:.8g}") for x in await self._async.offload(embed)]}

    async def _parts(self, media: Media) -> list[Media | str]:
        if not (narrator := self._narrator):
            return [media]
        return await self._async.offload(partial(narrator.parts, media, self._runtime.prompter))

    def _read_answer(self, answer: CompletionOutput) -> Row:
        question = self._question
        is_cut = answer.finish_reason == "length"
        row: Row = {"answer": answer.text.strip()}
        if question.params.structured_outputs:
            if is_cut:
                raise InputError(CUT_SHORT)
            row["answer"] = json.loads(answer.text)
        elif is_cut:
            row["truncated"] = True
        if question.fields:
            row["answer"], flags = question.fields.normalised(row["answer"])
            if flags:
                row["flags"] = flags
        if question.confidence:
            tokenizer = self._runtime.prompter.tokenizer
            row["confidence"] = confidences(answer, tokenizer, isinstance(row["answer"], dict))
        return row

    async def _serve(self, line: Row) -> Row:
        """Answers a line of an OpenAI batch file as the server would."""
        work = await self._async.offload(lambda _: self._read_line(line))
        results = [await self._async.complete(request) for request in work.requests]
        response = {
            "status_code": 200,
            "request_id": results[0].request_id,
            "body": work.reply.whole(results),
        }
        return {"answer": results[0].outputs[0].text.strip(), "response": response, "error": None}

    def _read_line(self, line: Row) -> Generate:
        model = ServedModel(self._runtime, [self._runtime.settings.model])
        url = line.get("url", "/v1/chat/completions")
        if url == "/v1/chat/completions":
            return chat_completion(model, bodies.validate(protocol.ChatBody, line["body"]))
        if url == "/v1/completions":
            return text_completion(model, bodies.validate(protocol.CompletionBody, line["body"]))
        raise InputError(f"the url {url} is not supported")
