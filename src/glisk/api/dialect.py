"""What an HTTP API has to provide. The server and the Ray front know nothing else of it."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

from pydantic import BaseModel

from glisk.api.errors import UnknownModelError
from glisk.config.params import PoolingParams
from glisk.inputs.media import Media
from glisk.outputs.results import RequestOutput
from glisk.prompt.prompt import Adapter, Prompt
from glisk.runtime.request import PreparedRequest, Request, RequestProgress
from glisk.runtime.runtime import Runtime
from glisk.runtime.stats import RequestStats
from glisk.tasks.pooling.inputs import PromptInput
from glisk.tasks.pooling.pooler import Pooler
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.transcript import Segment, Transcript
from glisk.utils.interrupts import Interrupt
from glisk.utils.lru import LruCache
from glisk.utils.types import Json

to_json = json.JSONEncoder(separators=(",", ":")).encode

RESPONSE_STORE_BYTES = 256 << 20


@dataclass(frozen=True)
class HttpRequest:
    """One whole HTTP request. An endpoint may clear the body once it has read it, to free it."""

    method: str
    path: str
    query: bytes = b""
    headers: Sequence[tuple[bytes, bytes]] = ()  # With their names in lower case.
    body: bytearray = field(default_factory=bytearray)

    def header(self, name: str) -> str:
        """Returns the first header of this name, or an empty string."""
        values = (value for key, value in self.headers if key == name.encode())
        return next(values, b"").decode("latin-1")


def bearer_token(call: HttpRequest) -> str:
    scheme, _, key = call.header("authorization").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def named_event(content: Json) -> bytes:
    """Returns a server-sent event that is named for its type."""
    return f"event: {content['type']}\ndata: {to_json(content)}\n\n".encode()


@dataclass(frozen=True)
class ServedModel:
    runtime: Runtime
    names: Sequence[str]  # Requests may use any. Replies use the first.
    created: int = 0  # When the server started, in seconds since 1970.
    replica: int = 0  # Its number, on Ray.
    kept: LruCache[Any] = field(
        default_factory=lambda: LruCache(RESPONSE_STORE_BYTES)
    )  # From one call to the next.
    adapter: Adapter | None = None
    count: Callable[[RequestStats], None] = lambda _: (
        None
    )  # Is called with each finished request's tally.
    # Counts bytes that the call in hand holds beyond its body, or raises.
    charge: Callable[[int], None] = lambda _: None

    @property
    def adapter_names(self) -> list[str]:
        return list(self.runtime.settings.adapter_paths)

    def named(self, name: str | None) -> "ServedModel":
        """Returns the model, or the model with the adapter of this name."""
        spellings = {str(name), f"{name}:latest"}  # Ollama's clients add and remove that tag.
        if not name or spellings & set(self.names):
            return self
        for own in spellings.intersection(self.adapter_names):
            return replace(self, names=[own], adapter=self.runtime.adapters.named[own])
        served = ", ".join([self.names[0], *self.adapter_names])
        verb = "are" if self.adapter_names else "is"
        raise UnknownModelError(f"the model {name:.200} is not served; {served} {verb}")


class Reply(Protocol):
    """Shapes the results of a `GenerateWork`, which are numbered like its requests."""

    @property
    def stream_type(self) -> str | None:
        """The content type of the stream, or None if the reply is to be sent whole."""

    def whole(self, results: Sequence[RequestOutput]) -> Json: ...

    def chunk(self, number: int, output: RequestOutput) -> bytes:
        """Returns what one token adds to the stream, which may be nothing."""

    def end(self, results: Sequence[RequestOutput]) -> bytes:
        """Returns what follows the last token."""


@dataclass(frozen=True)
class GenerateWork:
    """An endpoint's wish to have these requests run, together."""

    requests: Sequence[Request]
    reply: Reply
    check: Callable[[PreparedRequest], None] = lambda _: None  # It may raise before any is run.
    progress: Callable[[RequestProgress], bytes] | None = None  # What a stream says until a token.


@dataclass(frozen=True)
class TokenizeWork:
    """An endpoint's wish to have a request's prompt built, however long, and not run."""

    request: Request
    reply: Callable[[Prompt], Json]


@dataclass(frozen=True)
class PoolingWork:
    """An endpoint's wish for a `Pooler`, once the links in its inputs have been fetched."""

    inputs: Sequence[PromptInput]
    params: PoolingParams
    answer: Callable[[Pooler], Json]
    adapter: Adapter | None = None
    priority: int = 0


class TranscriptReply(Protocol):
    """Shapes the result of a `TranscribeWork`."""

    content_type: str
    streams: bool

    def chunk(self, segment: Segment) -> bytes: ...

    def end(self, transcript: Transcript) -> bytes:
        """Returns what follows the last chunk, or the whole reply if there are no chunks."""


@dataclass(frozen=True)
class TranscribeWork:
    """An endpoint's wish to have a recording transcribed."""

    media: Media
    options: SpeechOptions
    reply: TranscriptReply


@dataclass(frozen=True)
class StreamWork:
    """An endpoint's wish for a thread on which to send events. The first begins the reply."""

    run: Callable[[Callable[[bytes], None], Interrupt], None]


Work: TypeAlias = GenerateWork | TokenizeWork | PoolingWork | TranscribeWork | StreamWork
# It runs on a thread of its own. It returns work for the model, or else the reply itself.
Endpoint: TypeAlias = Callable[[ServedModel, HttpRequest], Work | Json]


@dataclass(frozen=True)
class Dialect:
    routes: Mapping[tuple[str, str], Endpoint]  # By method and path, in Starlette's notation.
    api_key: Callable[
        [HttpRequest], str
    ]  # Returns the key that a call gives. It comes with no body.
    error_body: Callable[[int, str], Json]  # From a status and a message.
    stream_error: Callable[[int, str], bytes]  # The same, as the end of a stream that has begun.
    # Returns what the later turns of a call's conversation will repeat, so that they can be sent to
    # the same replica. It must not raise.
    affinity: Callable[[HttpRequest], str]
    # Returns the replica that has what a call refers to, if it refers to something that is kept.
    home: Callable[[HttpRequest], int | None] = lambda _: None
    bodies: Mapping[Endpoint, type[BaseModel]] = field(default_factory=dict)  # For /openapi.json.
    is_public: bool = True  # Otherwise its routes are neither described nor suggested.
