"""Answers tasks, keeping the engine full, and gives their rows in order."""

import asyncio
import json
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from glisk.api.openai import protocol
from glisk.api.openai.completions import Order, chat_order, text_order
from glisk.batch.tables import CUT_SHORT
from glisk.batch.task import Row, Task
from glisk.config.params import SamplingParams
from glisk.errors import InputError
from glisk.inputs.conversation import Conversation, PromptOptions
from glisk.inputs.messages import Media, Turn
from glisk.runtime.asynchronous import AsyncRuntime
from glisk.runtime.runtime import Request, Runtime
from glisk.server.exchange import describe


@dataclass(frozen=True)
class Question:
    """What is asked of each file."""

    prompt: str | None
    system: str | None
    params: SamplingParams
    options: PromptOptions


class Runner:
    def __init__(self, runtime: Runtime, question: Question) -> None:
        self._runtime, self._question = runtime, question
        self._async = AsyncRuntime(runtime)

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
        return task.labels | {"error": message.removeprefix("the file: ")}

    async def _ask(self, media: Media, own_prompt: str | None) -> Row:
        question = self._question
        turns = [Turn("system", question.system)] if question.system else []
        turns.append(Turn("user", [media, own_prompt or question.prompt or ""]))
        result = await self._async.complete(
            Request(Conversation(turns, question.options), question.params)
        )
        answer = result.outputs[0]
        if not question.params.structured_outputs:
            cut = {"truncated": True} if answer.finish_reason == "length" else {}
            return {"answer": answer.text.strip()} | cut
        if answer.finish_reason == "length":
            raise InputError(CUT_SHORT)
        return {"answer": json.loads(answer.text)}

    async def _serve(self, line: Row) -> Row:
        """A line of an OpenAI batch file, answered as the server would."""
        order = await self._async.offload(lambda _: self._order(line))
        results = [await self._async.complete(request) for request in order.requests]
        response = {
            "status_code": 200,
            "request_id": results[0].request_id,
            "body": order.reply.whole(results),
        }
        return {"answer": results[0].outputs[0].text.strip(), "response": response, "error": None}

    def _order(self, line: Row) -> Order:
        runtime, model = self._runtime, self._runtime.settings.model
        url = line.get("url", "/v1/chat/completions")
        if url == "/v1/chat/completions":
            return chat_order(runtime, protocol.validate(protocol.ChatBody, line["body"]), model)
        if url == "/v1/completions":
            return text_order(
                runtime, protocol.validate(protocol.CompletionBody, line["body"]), model
            )
        raise InputError(f"the url {url} is not supported")
