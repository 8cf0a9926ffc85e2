"""The WebSocket at /v1/realtime. A session counts as one queued request for as long as it lasts."""

import asyncio
import contextlib
import json
from functools import partial
from urllib.parse import unquote

from fastapi import WebSocket, WebSocketDisconnect, status
from starlette.types import Message

from glisk.api.dialect import HttpRequest, bearer_token, ignore, to_json
from glisk.api.errors import describe_error
from glisk.api.realtime.session import Link, RefusedError, Session
from glisk.api.realtime.utterance import PATH, REALTIME, transcribe
from glisk.errors import GliskError
from glisk.media.limits import require_at_most
from glisk.server.exchange import Exchange, RequestHandler, error_response
from glisk.utils.types import Json

MAX_MESSAGE_BYTES = 16 << 20
SESSION_BYTES = 32 << 20  # For a message, and the utterances that wait.
IDLE_SECONDS = 300
SUBPROTOCOL = "realtime"
KEY_SUBPROTOCOL = "openai-insecure-api-key."  # A browser can set no header.
PAGE_KEY_SUBPROTOCOL = "glisk-key."  # The same with escapes, since it allows few characters.


def key_of(socket: WebSocket) -> str:
    if key := bearer_token(HttpRequest("GET", "", headers=socket.scope["headers"])):
        return key
    for offered in map(str, socket.scope["subprotocols"]):
        if offered.startswith(KEY_SUBPROTOCOL):
            return offered.removeprefix(KEY_SUBPROTOCOL)
        if offered.startswith(PAGE_KEY_SUBPROTOCOL):
            return unquote(offered.removeprefix(PAGE_KEY_SUBPROTOCOL), "latin-1")
    return ""


async def serve(handler: RequestHandler, socket: WebSocket) -> None:
    admission = handler.admission_for("POST")
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(admission.slot())
            charge = held.enter_context(admission.account())
            charge(SESSION_BYTES)
            link = Link(socket.send_json, partial(_transcribe, handler), charge)
            session = Session(link, socket.query_params.get("model"))
        except GliskError as error:
            await socket.send_denial_response(error_response(REALTIME, *describe_error(error)))
            return
        await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope["subprotocols"] else None)
        with contextlib.suppress(WebSocketDisconnect, asyncio.CancelledError):
            await _run(session, socket, admission.limits.max_body_bytes)


async def _run(session: Session, socket: WebSocket, max_bytes: int) -> None:
    await session.begin()
    tasks = [
        asyncio.create_task(each) for each in (session.work(), _read(session, socket, max_bytes))
    ]
    try:
        (ended, *_), _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    try:
        ended.result()
    except TimeoutError:
        await socket.close(reason=f"no event came in {IDLE_SECONDS} s")
    except GliskError as error:
        await socket.close(status.WS_1008_POLICY_VIOLATION, str(error)[:120])


async def _read(session: Session, socket: WebSocket, max_bytes: int) -> None:
    while True:
        message = await asyncio.wait_for(socket.receive(), IDLE_SECONDS)
        if message["type"] == "websocket.disconnect":
            return
        content = message.get("text") or message.get("bytes") or ""
        require_at_most(len(content), max_bytes, "bytes in an event (--max-body-bytes)")
        await session.receive(content)


async def _transcribe(handler: RequestHandler, body: Json) -> Json:
    """Has an utterance answered as a request of its own is, by the engine or by a replica."""
    messages: list[Message] = []

    async def collect(message: Message) -> None:
        messages.append(message)

    http = HttpRequest("POST", PATH, body=bytearray(to_json(body), "ascii"))
    try:
        response = await handler.answer(REALTIME, transcribe, Exchange(http, ignore, collect))
    except Exception as error:
        raise RefusedError(*describe_error(error)) from None
    data = (
        bytes(response.body) if response else b"".join(each.get("body", b"") for each in messages)
    )
    reply: Json = json.loads(data)
    if "error" in reply:
        raise RefusedError(messages[0]["status"], reply["error"]["message"])
    return reply
