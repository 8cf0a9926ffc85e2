"""What an HTTP API has to provide. The server and the Ray front know nothing else of it."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeAlias

from glisk.api.catalog import Catalog, Listing, spelling_among, unknown_model
from glisk.config.params import PoolingParams
from glisk.inputs.conversation import Conversation
from glisk.inputs.media import Media
from glisk.inputs.messages import MessageParser
from glisk.outputs.results import RequestOutput
from glisk.prompt.prompt import Adapter, Prompt
from glisk.runtime.request import Request, RequestProgress
from glisk.runtime.runtime import Runtime
from glisk.runtime.stats import RequestStats
from glisk.tasks.pooling.inputs import PromptInput
from glisk.tasks.speech.recogniser import SpeechOptions
from glisk.tasks.speech.segments import Segment
from glisk.tasks.speech.transcript import Transcript
from glisk.utils.interrupts import Interrupt
from glisk.utils.lru import LruCache
from glisk.utils.types import Json

to_json = json.JSONEncoder(separators=(",", ":")).encode

Charge: TypeAlias = Callable[[int], None]  # Counts bytes that a request is to hold, or raises.
RESPONSE_STORE_BYTES = 256 << 20
DONE = b"data: [DONE]\n\n"  # The last of OpenAI's server-sent events.


@dataclass(frozen=True)
class HttpRequest:
    """One whole HTTP request. Whoever parses the body clears it, to free its memory."""

    method: str
    path: str
    query: bytes = b""
    headers: Sequence[tuple[bytes, bytes]] = ()  # With their names in lower case.
    body: bytearray = field(default_factory=bytearray)

    def header(self, name: str) -> str:
        """Returns the first header of this name, or an empty string."""
        values = (value for key, value in self.headers if key == name.encode())
        return next(values, b"").decode("latin-1")


def bearer_token(http: HttpRequest) -> str:
    scheme, _, key = http.header("authorization").partition(" ")
    return key if scheme.lower() == "bearer" else ""


def sse_event(content: Json) -> bytes:
    return f"data: {to_json(content)}\n\n".encode()


def progress_event(progress: RequestProgress) -> bytes:
    return sse_event({"progress": progress._asdict()})


def named_event(content: Json) -> bytes:
    """Returns a server-sent event that is named for its type."""
    return f"event: {content['type']}\ndata: {to_json(content)}\n\n".encode()


def ignore(_: object) -> None:
    """The default of a callback that nobody needs."""


@dataclass(frozen=True)
class ServedModel:
    """A loaded model as an endpoint sees it, with the adapter that the request names."""

    runtime: Runtime
    names: Sequence[str]  # Requests may use any. Replies use the first.
    created: int = 0  # When the server started, in seconds since 1970.
    replica: int = 0  # Its number, on Ray.
    responses: LruCache[Any] = field(default_factory=lambda: LruCache(RESPONSE_STORE_BYTES))
    was_chosen: bool = False  # For each request, by a server of several. Then any name will do.
    may_swap: bool = False  # See `SpeechOptions`.
    adapter: Adapter | None = None
    on_finish: Callable[[RequestStats], None] = ignore  # For the metrics, as is the next.
    on_token_gap: Callable[[float], None] = ignore  # Is called with the seconds between tokens.
    charge: Charge = ignore

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def adapter_names(self) -> list[str]:
        return list(self.runtime.settings.adapter_paths)

    @property
    def catalog(self) -> Catalog:
        listing = Listing(self.names, self.adapter_names, self.runtime.description)
        return Catalog([listing], self.created)

    def parser(self) -> MessageParser:
        """Returns a parser for a client's messages, which may not name the server's files."""
        return self.runtime.input_processor.parser(trusted=False)

    def named(self, name: str | None) -> "ServedModel":
        """Returns the model, or the model with the adapter of this name."""
        if not name:
            return self
        if spelling_among(name, self.names):
            return replace(self, may_swap=False)
        if own := spelling_among(name, self.adapter_names):
            return replace(self, names=[own], adapter=self.runtime.adapters.named[own])
        if not self.was_chosen:
            raise unknown_model(name, [self.name, *self.adapter_names])
        return self


class Reply(ABC):
    """Shapes the results of a `GenerateWork`, which are numbered like its requests."""

    stream_type: str | None  # The stream's content type, or None if the reply is sent whole.

    @abstractmethod
    def whole(self, results: Sequence[RequestOutput]) -> Json: ...

    def opening(self, prompt_tokens: int) -> bytes:
        """Returns what a stream begins with, before any token."""
        return b""

    def ping(self) -> bytes:
        """Returns what shows a client that the work goes on, if its API has a way."""
        return b""

    @abstractmethod
    def chunk(self, number: int, output: RequestOutput) -> bytes:
        """Returns what one token adds to the stream, which may be nothing."""

    @abstractmethod
    def end(self, results: Sequence[RequestOutput]) -> bytes:
        """Returns what follows the last token."""


@dataclass(frozen=True)
class GenerateWork:
    """Requests to run together."""

    requests: Sequence[Request]
    reply: Reply
    requires_room: bool = False  # A `max_tokens` that does not fit is refused, and not lowered.
    sends_progress: bool = False  # The stream has a `progress_event` now and then before a token.


@dataclass(frozen=True)
class TokenizeWork:
    """A request whose prompt is to be built, however long it is, and not run."""

    request: Request
    reply: Callable[[Prompt], Json]


@dataclass(frozen=True)
class PoolingWork:
    """Inputs to embed, or to score against `queries`. `reply` shapes the `Pooler`'s results."""

    inputs: Sequence[PromptInput]
    params: PoolingParams
    reply: Callable[[Sequence[Any]], Json]
    adapter: Adapter | None = None
    priority: int = 0
    queries: Sequence[Conversation] = ()


class TranscriptReply(Protocol):
    """Shapes the result of a `TranscribeWork`."""

    content_type: str
    streams: bool

    def chunk(self, segment: Segment) -> bytes: ...

    def end(self, transcript: Transcript) -> bytes:
        """Returns what follows the last chunk, or the whole reply if there are no chunks."""


@dataclass(frozen=True)
class TranscribeWork:
    """A recording to transcribe."""

    media: Media
    options: SpeechOptions
    reply: TranscriptReply


@dataclass(frozen=True)
class BlockingWork:
    """Work that blocks a thread of its own, and returns the reply."""

    run: Callable[[Interrupt], Json]


class StreamWork(ABC):
    """Work that blocks a thread of its own, and sends server-sent events from it."""

    @abstractmethod
    def run(self, send: Callable[[bytes], None], interrupt: Interrupt) -> None:
        """Does the work. An error before the first event still gets its HTTP status."""


Work: TypeAlias = (
    GenerateWork | TokenizeWork | PoolingWork | TranscribeWork | BlockingWork | StreamWork
)

# Returns work for the model, or else the reply itself. It runs off the event loop. It takes the
# `ServedModel`, or a `catalog` if it only tells of models, and then either the `HttpRequest` or a
# parsed `body` (see `bodies.call_endpoint`).
Endpoint: TypeAlias = Callable[[Any, Any], Work | Json]


@dataclass(frozen=True)
class Dialect:
    """An HTTP API: its routes, and how it spells keys and errors."""

    routes: Mapping[tuple[str, str], Endpoint]  # By method and path, in Starlette's notation.
    error_body: Callable[[int, str], Json]  # From a status and a message.
    stream_error: Callable[[int, str], bytes]  # The same, as the end of a stream that has begun.
    api_key: Callable[[HttpRequest], str] = bearer_token  # It is called before the body is read.
    # Returns the replica that stores what a request refers to, if it refers to anything.
    home_replica: Callable[[HttpRequest], int | None] = ignore
    # Returns the reply to a body's fields, if all that they ask is for a model to be unloaded.
    unloaded: Callable[[Json], Json | None] = ignore
    is_public: bool = True  # Otherwise its routes are neither described nor suggested.
