"""One client's session: its events come in, and its utterances are transcribed in order."""

import asyncio
import base64
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import numpy as np

from glisk.api.dialect import Charge
from glisk.api.errors import describe_error
from glisk.api.realtime import events
from glisk.api.realtime.config import CODECS, AudioInput
from glisk.api.realtime.events import OpenAIEvents, Turn, VllmEvents
from glisk.errors import InputError
from glisk.media.audio import SAMPLE_RATE, Samples
from glisk.media.pcm import PcmDecoder
from glisk.tasks.speech.segments import Gap
from glisk.tasks.speech.utterances import Utterance, UtteranceCutter
from glisk.utils import json_text
from glisk.utils.types import Json

MAX_WAITING = 8  # Utterances. With more, the client's messages are not read.
STEP_BYTES = 1 << 15  # Of a message's sound, that are looked at in one go.
SILENCE = np.zeros(SAMPLE_RATE // 10, np.float32)


class RefusedError(Exception):
    """An utterance's request was answered with an error."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Link(NamedTuple):
    """A session's ways to its client and to the model."""

    send: Callable[[Json], Awaitable[None]]
    transcribe: Callable[[Json], Awaitable[Json]]  # An `UtteranceBody`. It may raise RefusedError.
    charge: Charge


class Job(NamedTuple):
    turn: Turn
    utterance: Utterance | None  # None ends the turn.
    request: Json


class Session:
    """Takes OpenAI's events, or vLLM's once an update has named a model as vLLM's clients do."""

    _input: AudioInput
    _cutter: UtteranceCutter

    def __init__(self, link: Link, model: str | None) -> None:
        self._link = link
        self._id = events.new_id("sess")
        self._events = OpenAIEvents()
        self._jobs: asyncio.Queue[Job] = asyncio.Queue(MAX_WAITING)
        self._turn = Turn()
        self._previous: Turn | None = None
        self._is_speaking = False  # As the client has been told.
        self._position = 0
        self._language: str | None = None
        self._configure(AudioInput.of_model(model))

    async def begin(self) -> None:
        await self._link.send(events.created(self._description()))

    async def receive(self, message: str | bytes) -> None:
        """Acts on one message. A wrong one gets an error event, and the session goes on."""
        try:
            event = await asyncio.to_thread(json_text.parse, message, "the event")
            if not isinstance(event, dict):
                raise InputError("an event must be a JSON object")
            await self._act_on(event)
        except InputError as error:
            await self._link.send(self._events.error(*describe_error(error)))
        except RefusedError as error:
            await self._link.send(self._events.error(error.status, str(error)))

    async def work(self) -> None:
        """Transcribes utterances as they come, until it is cancelled."""
        while True:
            turn, utterance, request = await self._jobs.get()
            if turn.is_cleared:
                continue
            if utterance:
                await self._transcribe(turn, utterance, request)
            else:
                await self._send(self._events.done(turn))

    async def _act_on(self, event: Json) -> None:
        match kind := event.get("type"):
            case "session.update" if "session" not in event:
                self._events = VllmEvents()
                await self._update(kind, AudioInput.of_vllm(event.get("model")))
            case "session.update" | "transcription_session.update":
                await self._update(kind, self._input.updated(event.get("session")))
            case "input_audio_buffer.append":
                await self._append(event.get("audio"))
            case "input_audio_buffer.commit":
                # Any but the final one of vLLM's only asks for the work to begin.
                if event.get("final") or not isinstance(self._events, VllmEvents):
                    await self._commit()
            case "input_audio_buffer.clear":
                self._turn.is_cleared = True
                self._next_turn()
                self._configure(self._input)
                await self._link.send(self._events.cleared())
            case _:
                raise InputError(f"the event {kind!s:.80} is not supported; this only transcribes")

    async def _update(self, kind: str, wanted: AudioInput) -> None:
        await self._link.transcribe(wanted.request | {"audio": _encoded(SILENCE)})  # It may refuse.
        if (wanted.format, wanted.end_pause) != (self._input.format, self._input.end_pause):
            await self._enqueue(self._cutter.close())
            self._configure(wanted)
        self._input = wanted
        await self._send(self._events.updated(kind, self._description()))

    def _configure(self, wanted: AudioInput) -> None:
        self._input = wanted
        self._decoder = PcmDecoder(CODECS[wanted.format.type], wanted.rate)
        self._cutter = UtteranceCutter(wanted.end_pause, self._position)

    def _description(self) -> Json:
        audio = {"input": self._input.model_dump(exclude_none=True)}
        name = "realtime.transcription_session"
        return {"id": self._id, "object": name, "type": "transcription", "audio": audio}

    async def _append(self, audio: object) -> None:
        try:
            data = base64.b64decode(audio, validate=True)  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise InputError("audio must be samples in base64") from None
        for start in range(0, len(data), STEP_BYTES):
            await self._enqueue(
                await asyncio.to_thread(self._hear, data[start : start + STEP_BYTES])
            )
            if self._input.turn_detection and (onset := self._cutter.onset) is not None:
                await self._announce(onset)

    def _hear(self, data: bytes) -> list[Utterance]:
        samples = self._decoder.decode(data)
        self._position += len(samples)
        return self._cutter.push(samples)

    async def _announce(self, onset: int) -> None:
        if not self._is_speaking:
            self._is_speaking = True
            await self._link.send(self._events.started(self._turn, onset))

    async def _enqueue(self, utterances: list[Utterance]) -> None:
        for utterance in utterances:
            await self._jobs.put(Job(self._turn, utterance, self._input.request))
            if self._input.turn_detection:
                await self._announce(utterance.start)
                await self._link.send(self._events.stopped(self._turn, utterance.stop))
                await self._end_turn()

    async def _commit(self) -> None:
        turn = self._turn
        await self._enqueue(self._cutter.close())
        if self._turn is turn:
            await self._end_turn()

    async def _end_turn(self) -> None:
        await self._send(self._events.committed(self._turn, self._previous))
        await self._jobs.put(Job(self._turn, None, {}))
        self._previous = self._turn
        self._next_turn()

    def _next_turn(self) -> None:
        self._turn = Turn()
        self._is_speaking = False

    async def _transcribe(self, turn: Turn, utterance: Utterance, request: Json) -> None:
        body = request | {"audio": _encoded(utterance.samples), "likely_language": self._language}
        start = utterance.start / SAMPLE_RATE
        turn.samples += len(utterance.samples)
        try:
            reply = await self._link.transcribe(body)
        except RefusedError as error:
            gap = {"start": 0, "end": len(utterance.samples) / SAMPLE_RATE, "reason": str(error)}
            reply = {"text": "", "language": None, "gaps": [gap]}
        self._language = reply["language"] or self._language
        faults = [str(Gap(**gap).moved(start)) for gap in reply["gaps"]]
        text = reply["text"] if turn.text else reply["text"].lstrip()
        self._link.charge(len(text) + sum(map(len, faults)))
        turn.faults += faults
        turn.text += text
        if text and not turn.is_cleared:
            await self._link.send(self._events.delta(turn, text))

    async def _send(self, several: list[Json]) -> None:
        for event in several:
            await self._link.send(event)


def _encoded(samples: Samples) -> str:
    integers = np.rint(samples * 2**15).clip(-(2**15), 2**15 - 1).astype("<i2")
    return base64.b64encode(integers.tobytes()).decode()
